"""Which images an evaluation scores, what it says about them, and the values that it returns."""

import csv
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch

import detector
from detector.checkpoint import load_checkpoint, save_checkpoint
from detector.datasets import load_dataset
from detector.datasets.synthetic import draw_shapes
from detector.errors import DataError, SettingError
from detector.exp import Exp
from tests.engine.fitted import fitted_run
from tests.inference.samples import CLASSES, write_checkpoint
from tests.messages import assert_told


def unsplit(folder, images=30, seed=7, **others):
    return draw_shapes(folder, train=images, val=0, size=64, seed=seed, **others)


def held_out(folder):
    return load_dataset(folder, val_fraction=0.1).splits["val"]


def scored(result):
    """The images that the log says were scored."""
    assert result.returncode == 0, result.stderr
    return result.stderr.partition("Scoring on ")[2].splitlines()[0]


@pytest.fixture
def best(learnt):
    return learnt.folder / "best_ckpt.pth"


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return fitted_run(tmp_path_factory.mktemp("fitted"))


@pytest.fixture
def trained_on_unsplit(run, cli, tmp_path):
    run.data = unsplit(tmp_path / "first")
    assert cli(*run.words("max_epoch=1 batch_size=16")).returncode == 0
    return run


@pytest.mark.parametrize(("train", "test"), [(30, 0), (1, 0), (0, 5), (30, 5)])
def test_a_new_folder_is_scored_whole_and_chooses_no_threshold(best, cli, tmp_path, train, test):
    folder = unsplit(tmp_path / "new", train, test=test)
    result = cli("eval", "-c", best, f"data_dir={folder}", "report=false")
    assert scored(result).startswith(f"new, whole: {train + test} image")
    assert_told(result.stderr, f"{load_checkpoint(best).confidence:.2f}", "chosen", "training")
    assert "flatters" not in result.stderr


def test_the_training_folder_keeps_its_hold_out_wherever_it_goes(trained_on_unsplit, cli, tmp_path):
    run, count = trained_on_unsplit, len(held_out(trained_on_unsplit.data))
    expected = f", a hold-out: {count} images held out from train"

    def evaluate(folder, *words):
        return cli("eval", "-c", run.folder / "best_ckpt.pth", f"data_dir={folder}", "report=false", *words)

    assert f"Scoring on first{expected}" in (run.folder / "train_log.txt").read_text()
    assert scored(evaluate(run.data, "report=true")) == f"first{expected}"
    assert f"first{expected}" in (run.folder / "eval_val/index.html").read_text()
    assert f"trained on {30 - count} of the 30 images" in evaluate(run.data, "--split", "all").stderr
    assert scored(evaluate(run.data, "val_fraction=0.6")).endswith(f"trained on: {count} images")
    # Another folder whose files have the same names.
    assert scored(evaluate(unsplit(tmp_path / "other", seed=8))) == "other, whole: 30 images"

    copy = shutil.copytree(run.data, tmp_path / "corrected")
    [labels] = copy.glob("annotations/*.json")
    document = json.loads(labels.read_text())
    for annotation in document["annotations"]:
        annotation["bbox"][2] -= 1
    labels.write_text(json.dumps(document))
    assert scored(evaluate(copy)) == f"corrected{expected}"
    moved = run.data.rename(tmp_path / "moved")
    assert [scored(evaluate(folder)) for folder in (moved, copy)] == [
        f"moved{expected}",
        f"corrected{expected}",
    ]


def test_an_export_is_held_against_its_checkpoint_on_the_same_hold_out(trained_on_unsplit, cli, tmp_path):
    best = trained_on_unsplit.folder / "best_ckpt.pth"
    result = cli("export", "-c", best, "--output", tmp_path / "elsewhere.onnx", "--opset", 13)
    counts = re.findall(r"(\d+) images at", result.stderr)
    assert counts == 2 * [str(len(held_out(trained_on_unsplit.data)))]
    assert "On first, a hold-out" in result.stderr


def test_a_runs_folder_stands_for_its_best_checkpoint(fitted, cli, tmp_path):
    of_file = cli("eval", "-c", fitted.folder / "best_ckpt.pth", "report=false")
    assert cli("eval", "-c", fitted.folder, "report=false").stdout == of_file.stdout != ""
    result = cli("eval", "-c", tmp_path)
    assert result.returncode == 2
    assert "has no best_ckpt.pth" in result.stderr


def test_weights_that_do_not_state_their_data_are_told_how_to_score_the_hold_out(
    trained_on_unsplit, cli, tmp_path
):
    run = trained_on_unsplit
    words = "-n", "yolox-tiny", "width=0.0625", "test_size=64", f"data_dir={run.data}", "report=false"
    torch.save({"model": run.checkpoint("best")["model"]}, tmp_path / "bare.pth")
    result = cli("eval", "-c", tmp_path / "bare.pth", *words)
    assert scored(result) == "first, whole: 30 images"
    assert "--split val" in result.stderr
    assert "a hold-out" in scored(cli("eval", "-c", tmp_path / "bare.pth", *words, "--split", "val"))


def test_each_joined_folder_is_named_for_what_it_is(run, cli, tmp_path):
    extra, new = unsplit(tmp_path / "extra"), unsplit(tmp_path / "new", 12, seed=8)
    files = list(held_out(extra).files)
    expected = f"shapes, its val split: 10 images; extra, a hold-out: {len(files)} images held out from train"
    result = cli(*run.words(f"max_epoch=1 batch_size=16 extra_data={extra}"))
    assert scored(result) == expected
    assert f"; {len(files)} held out of train" in result.stderr
    assert (run.folder / "held_out.txt").read_text().splitlines() == files

    result = cli("eval", "-c", run.folder / "best_ckpt.pth", f"extra_data={extra},{new}")
    assert scored(result) == f"{expected}; new, whole: 12 images"
    assert f"{10 + len(files) + 12} images at" in result.stderr
    assert "the best for F1 here" not in result.stderr


def test_only_validation_data_chooses_a_threshold(best, tmp_path):
    exp = Exp().update(data_dir=draw_shapes(tmp_path / "data", train=6, val=8, test=7, size=64, seed=9))
    for stored in (0.93, None):
        save_checkpoint(replace(load_checkpoint(best), confidence=stored), tmp_path / "model.pth")
        for split in ("train", "test", "all"):
            assert detector.evaluate(exp, tmp_path / "model.pth", split=split).confidence == stored
        assert 0 < detector.evaluate(exp, tmp_path / "model.pth").confidence < 0.9
    save_checkpoint(replace(load_checkpoint(best), confidence=0.93), tmp_path / "model.pth")
    detector.evaluate(
        exp, detector.load(tmp_path / "model.pth"), split="test", report_dir=tmp_path / "report"
    )
    with (tmp_path / "report/summary.csv").open(encoding="utf-8-sig") as file:
        assert float(next(csv.DictReader(file))["threshold"]) == 0.93


def test_a_wrong_split_is_refused(best, cli):
    with pytest.raises(SettingError, match="train, val, test, all"):
        detector.evaluate(Exp(), best, split="valid")
    for words, cause in [(["--test", "--split", "val"], "Give one"), (["--split", "test"], "no test split")]:
        result = cli("eval", "-c", best, *words)
        assert result.returncode == 2, result.stderr
        assert cause in result.stderr, result.stderr


def test_the_values_agree_with_each_other_and_with_the_ground_truth(fitted, tmp_path):
    results = detector.evaluate(Exp(), fitted.folder / "best_ckpt.pth", results_file=tmp_path / "found.json")
    index = load_dataset(fitted.data).splits["val"]
    matrix = results.confusion_matrix
    assert list(results.per_class) == list(index.classes)
    assert matrix[:-1].sum(axis=1).tolist() == np.bincount(index.labels).tolist()
    assert results.recall == pytest.approx(matrix.trace() / len(index.boxes))
    assert results.precision == pytest.approx(matrix.trace() / matrix[:, :-1].sum())
    assert results.f1 == pytest.approx(2 / (1 / results.precision + 1 / results.recall))
    deployed = detector.load(fitted.folder, confidence=results.class_confidence)(index.files)
    scored = json.loads((tmp_path / "found.json").read_text())
    assert matrix[:, :-1].sum() == sum(map(len, deployed)) < len(scored)


def test_a_runs_history_is_read_even_while_it_is_written(learnt, tmp_path):
    with pytest.raises(DataError, match="Give a run's folder"):
        detector.read_history(tmp_path)
    text = (learnt.folder / "metrics.jsonl").read_text()
    for written in (text, text.rstrip(), text + '{"step": 9'):
        (tmp_path / "metrics.jsonl").write_text(written)
        assert detector.read_history(tmp_path) == learnt.rows()
    for damage in ("{\n", "7\n"):
        (tmp_path / "metrics.jsonl").write_text(damage + text)
        with pytest.raises(DataError, match="damaged"):
            detector.read_history(tmp_path)


def test_nameless_weights_in_another_class_order_are_told_the_names_that_mend_it(fitted, cli, tmp_path):
    checkpoint, order = load_checkpoint(fitted.folder / "best_ckpt.pth"), [1, 2, 0]
    weights = {key: value[order] if "cls_preds" in key else value for key, value in checkpoint.model.items()}
    torch.save({"model": weights}, tmp_path / "rotated.pth")
    torch.save({"model": checkpoint.model}, tmp_path / "straight.pth")
    words = "-n", "yolox-tiny", "width=0.0625", "test_size=64x96", f"data_dir={fitted.data}", "report=false"
    straight = cli("eval", "-c", tmp_path / "straight.pth", *words)
    assert "another order" not in straight.stderr

    advice = cli("eval", "-c", tmp_path / "rotated.pth", *words).stderr.partition("Give --names as ")[2]
    names = advice.splitlines()[0]
    assert names == ",".join(checkpoint.classes[label] for label in order)
    assert cli("eval", "-c", tmp_path / "rotated.pth", *words, "--names", names).stdout == straight.stdout
    assert cli("eval", "-c", tmp_path / "rotated.pth", *words, "--names", "a,b").returncode == 2


def test_detections_that_scoring_cannot_use_are_not_kept(best, tmp_path):
    exp = Exp().update(test_conf=0, multi_label=True, max_detections=11, nmsthre=0.99)
    detector.evaluate(exp, best, results_file=tmp_path / "results.json")
    rows = json.loads((tmp_path / "results.json").read_text())
    _, counts = np.unique([(row["image_id"], row["category_id"]) for row in rows], axis=0, return_counts=True)
    assert set(counts) == {11}


def test_evaluate_takes_paths_as_text_and_leaves_the_experiment_for_the_next_checkpoint(shapes, tmp_path):
    exp = Exp().update(data_dir=shapes, device="cpu", data_num_workers=0)
    ckpt, before = write_checkpoint(tmp_path / "small.pth", classes=("triangle", "b", "c")), dict(vars(exp))
    detector.evaluate(exp, str(ckpt), results_file=str(tmp_path / "found.json"))
    assert json.loads((tmp_path / "found.json").read_text())
    assert vars(exp) == before


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("cache", [None, "disk"])
def test_evaluation_and_prediction_see_the_same_pixels_of_a_large_photo(tmp_path, suffix, cache):
    data, size = tmp_path / "data", (700, 1001)
    (data / "val").mkdir(parents=True)
    photo = data / f"val/noise{suffix}"
    PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)).save(photo)
    labels = {
        "images": [{"id": 1, "file_name": photo.name, "height": size[0], "width": size[1]}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 0, "bbox": [9, 9, 300, 300]}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES)],
    }
    (data / "val/_annotations.coco.json").write_text(json.dumps(labels))
    model, seen = detector.load(write_checkpoint(tmp_path / "model.pth")), []
    model.backend.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(photo)
    detector.evaluate(Exp().update(data_dir=data, cache=cache), model)
    assert len(seen) == 2
    assert torch.equal(*seen)
