"""Which images a model is scored on, and under which settings, whether it is a checkpoint or its export."""

import json
import shutil
import tarfile
from pathlib import Path

import onnxruntime
import pytest

import detector
from detector.checkpoint import load_checkpoint
from detector.datasets import load_dataset
from detector.errors import DataError, UsageError
from detector.exp import Exp
from detector.exp.data import lineage_of
from tests.engine.runs import Run
from tests.inference.samples import CLASSES, SETTINGS, write_checkpoint, write_picture

OWN, NEW = range(24), range(100, 112)
VAL_FRACTION = 0.4
SAME_AP = 0.02
"""Runtimes round differently, which may swap two boxes whose scores all but tie."""


def write_data(folder, model, numbers, name="{}.png", split="train", file=None, boxes=6):
    """Write pictures whose ids are their seeds, labelled with the model's best detections."""
    images, annotations = [], []
    for number in numbers:
        images.append({"id": number, "file_name": name.format(number)})
        found = model(write_picture(folder / split / name.format(number), number, model.size))
        for row, label in zip(found[:boxes].to_dicts(), found.labels.tolist(), strict=False):
            box = {"image_id": number, "category_id": label, "bbox": row["bbox"]}
            annotations.append({"id": len(annotations), **box})
    categories = [{"id": label, "name": each} for label, each in enumerate(CLASSES)]
    path = folder / (file or f"annotations/instances_{split}.json")
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return folder


def write_run(folder, data, **settings):
    """Return the best checkpoint of a run on this data, and its export, which lies beside it."""
    settings = {"data_dir": str(data), "val_fraction": VAL_FRACTION} | settings
    lineage = lineage_of({"data": Exp().update(**settings).get_data(data, ["train", "val"])})
    best = write_checkpoint(folder / "best_ckpt.pth", settings=SETTINGS | settings, lineage=lineage)
    return best, export(best, folder / "model.onnx")


def export(checkpoint, path):
    return detector.export(detector.load(checkpoint, device="cpu"), path, opset=17, score=False)


def ship(path, folder):
    """Copy a file away from its run."""
    (folder / "shipped").mkdir(exist_ok=True)
    return Path(shutil.copy(path, folder / "shipped"))


def held_out(data):
    names = load_dataset(data, val_fraction=VAL_FRACTION).splits["val"].names
    return {int(Path(name).stem) for name in names}


@pytest.fixture
def score(tmp_path):
    def score(model, data=None, **arguments):
        """Return the results, and the ids of the scored images. At a threshold of 0 each has detections."""
        file = tmp_path / "found.json"
        exp = Exp().update(device="cpu", num_threads=1, data_num_workers=0, test_conf=0, data_dir=data)
        results = detector.evaluate(exp, model, results_file=file, **arguments)
        return results, {row["image_id"] for row in json.loads(file.read_text())}

    return score


@pytest.fixture(scope="module")
def data(small, tmp_path_factory):
    """It has no validation split."""
    return write_data(tmp_path_factory.mktemp("own") / "data", small, OWN)


@pytest.fixture(scope="module")
def models(data):
    best, beside = write_run(data.with_name("run"), data)
    return {"checkpoint": best, "export in its run": beside, "shipped export": ship(beside, data.parent)}


@pytest.fixture(params=["checkpoint", "export in its run", "shipped export"])
def model(request, models):
    return models[request.param]


def test_an_export_is_scored_as_its_checkpoint_is(score, data, models, model):
    results, images = score(model, data)
    assert images == held_out(data)
    assert images != set(OWN)
    assert results.ap > 0.5
    assert results.ap == pytest.approx(score(models["checkpoint"])[0].ap, abs=SAME_AP)


def test_an_export_in_its_run_finds_its_data(score, data, models):
    assert score(models["export in its run"])[1] == held_out(data)


def test_an_export_in_another_run_does_not_take_that_runs_data(score, small, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    best, _ = write_run(tmp_path / "other", write_data(tmp_path / "new", small, NEW))
    with pytest.raises(UsageError, match="data_dir"):
        score(shutil.copy(models["shipped export"], best.with_name("stranger.onnx")))


def test_an_export_in_a_run_with_rect_eval_is_scored_at_its_fixed_size(score, data, tmp_path):
    _, exported = write_run(tmp_path / "run", data, rect_eval=True)
    assert score(exported)[1] == held_out(data)


def test_an_export_keeps_max_detections(score, small, tmp_path):
    data = write_data(tmp_path / "data", small.with_options(confidence=0), OWN, boxes=90)
    best, exported = write_run(tmp_path / "run", data, max_detections=11)
    capped = score(best)[0].ap
    assert capped < score(small, data, hold_out=True)[0].ap - 5 * SAME_AP
    assert score(ship(exported, tmp_path), data)[0].ap == pytest.approx(capped, abs=SAME_AP)


def test_an_export_keeps_the_classes_that_were_chosen(score, small, tmp_path):
    data = write_data(tmp_path / "data", small, OWN)
    best, exported = write_run(tmp_path / "run", data, classes=CLASSES)
    file = data / "annotations/instances_train.json"
    document = json.loads(file.read_text())
    document["categories"].append({"id": 9, "name": "left out"})
    document["annotations"] += [
        {"id": 1000 + number, "image_id": number, "category_id": 9, "bbox": [1, 1, 9, 9]} for number in OWN
    ]
    file.write_text(json.dumps(document))
    assert set(score(best)[0].per_class) == set(CLASSES)
    assert set(score(ship(exported, tmp_path), data)[0].per_class) == set(CLASSES)


def test_an_export_keeps_val_fraction(score, small, models, tmp_path):
    """Only the fraction can tell which of the new images are held out."""
    grown = write_data(tmp_path / "grown", small, [*OWN, *NEW])
    assert score(models["shipped export"], grown, hold_out=True)[1] == held_out(grown)


@pytest.mark.parametrize("absolute", [False, True], ids=["relative", "absolute"])
def test_an_export_keeps_val_ann_and_no_path_of_this_machine(score, small, tmp_path, absolute):
    data = write_data(tmp_path / "data", small, OWN)
    write_data(data, small, NEW, split="val")
    write_data(data, small, NEW[:5], split="val", file="annotations/chosen.json")
    inside = data if absolute else Path()
    paths = {"val_ann": str(inside / "annotations/chosen.json"), "val_images": str(inside / "val")}
    best, exported = write_run(tmp_path / "run", data, **paths, output_dir=str(tmp_path))
    assert score(best)[1] == set(NEW[:5])
    assert score(ship(exported, tmp_path), data.rename(tmp_path / "moved"))[1] == set(NEW[:5])
    assert tmp_path.name not in str(metadata_of(exported))


def metadata_of(path):
    return onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map


def test_moved_data_is_recognised(score, small, tmp_path):
    data = write_data(tmp_path / "data", small, OWN)
    expected, models = held_out(data), write_run(tmp_path / "run", data)
    moved = data.rename(tmp_path / "moved")
    for model in models:
        assert score(model, moved)[1] == expected


def test_copied_data_is_recognised(score, data, model, tmp_path):
    assert score(model, shutil.copytree(data, tmp_path / "copy"))[1] == held_out(data)


def test_renamed_images_are_recognised(score, small, data, model, tmp_path):
    assert score(model, write_data(tmp_path / "renamed", small, OWN, "photo-{}.png"))[1] == held_out(data)


def test_grown_data_keeps_its_hold_out(score, small, data, model, tmp_path):
    grown = write_data(tmp_path / "grown", small, [*OWN, *NEW])
    assert score(model, grown)[1] == held_out(grown)
    assert held_out(grown) > held_out(data)


def test_images_that_were_renamed_in_the_runs_own_folder_are_recognised(score, small, tmp_path):
    data = write_data(tmp_path / "data", small, OWN)
    expected, (best, _) = held_out(data), write_run(tmp_path / "run", data)
    shutil.rmtree(data)
    write_data(data, small, OWN, "photo-{}.png")
    assert score(best)[1] == expected


def test_new_data_is_scored_whole(score, small, model, tmp_path):
    assert score(model, write_data(tmp_path / "new", small, NEW))[1] == set(NEW)


def test_an_export_that_does_not_state_its_data_is_scored_whole_only_on_request(score, small, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "deploy/exports_2.tar.xz") as archive:
        archive.extract("raw.onnx", tmp_path, filter="data")
    folder = write_data(tmp_path / "new", small, NEW)
    assert score(tmp_path / "raw.onnx", folder)[1] < held_out(folder)  # At the default val_fraction.
    assert score(tmp_path / "raw.onnx", folder, split="all")[1] == set(NEW)


def test_a_folder_with_some_training_images_is_scored_without_them(score, small, data, model, tmp_path):
    trained = sorted(set(OWN) - held_out(data))
    assert score(model, write_data(tmp_path / "mixed", small, [*trained[:5], *NEW]))[1] == set(NEW)


def test_a_folder_of_only_training_images_is_scored_only_on_request(score, small, data, model, tmp_path):
    trained = set(OWN) - held_out(data)
    folder = write_data(tmp_path / "seen", small, sorted(trained))
    with pytest.raises(DataError):
        score(model, folder)
    assert score(model, folder, split="all")[1] == trained


def test_a_model_knows_what_its_ancestors_were_trained_on(score, cli, small, data, models, tmp_path):
    parent = models["checkpoint"]
    for generation, numbers in enumerate([NEW, range(200, 212)]):
        run = Run(write_data(tmp_path / f"data{generation}", small, numbers), tmp_path, f"run{generation}")
        done = cli(*run.words("max_epoch=1 val_fraction=0.4"), "-c", parent)
        assert done.returncode == 0, done.stderr
        parent = run.folder / "best_ckpt.pth"
    assert load_checkpoint(parent).lineage.trained > load_checkpoint(models["checkpoint"]).lineage.trained

    trained = sorted({*OWN, *NEW} - held_out(data) - held_out(tmp_path / "data0"))
    mixed = write_data(tmp_path / "mixed", small, [*trained, 300, 301])
    for model in (parent, export(parent, tmp_path / "grandchild.onnx")):
        assert score(model, mixed)[1] == {300, 301}


@pytest.mark.parametrize("split", ["val", "test"])
def test_no_split_is_scored_on_the_models_training_images(score, small, data, models, tmp_path, split):
    trained, model = sorted(set(OWN) - held_out(data))[:3], models["shipped export"]
    mixed, seen = (write_data(tmp_path / name, small, range(200, 203)) for name in ("mixed", "seen"))
    write_data(mixed, small, [*trained, *NEW[:3]], split=split)
    write_data(seen, small, trained, split=split)
    assert score(model, mixed, split=split)[1] == set(NEW[:3])
    with pytest.raises(DataError, match="trained on all"):
        score(model, seen, split=split)
    assert score(model, seen, split="all")[1] > set(trained)
