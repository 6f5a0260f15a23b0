import json
import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from filelock import FileLock

import detector
from detector.datasets import Dataset, Index, Record, index_cache, load_dataset
from detector.datasets.unchanged import PRELABELS, unchanged_prelabels
from detector.errors import DataError
from detector.exp import Exp
from detector.exp.data import lineage_of, load_sources
from detector.inference.frames import Prediction
from detector.inference.inputs import Input
from detector.inference.prelabels import DatasetWriter
from detector.structures import Detections
from tests.datasets.footage import clip, fixed_camera, jpeg, photo, with_object, yolo
from tests.datasets.samples import write

SPLIT = {f"train/{i}.jpg": photo(i) for i in range(6)} | {"val/v.jpg": photo(10), "test/t.jpg": photo(11)}
COPIES = {
    "renamed": lambda image: image,
    "recompressed": lambda image: jpeg(image, 30),
    "resized": lambda image: cv2.resize(image, (150, 120)),
}


def of_run(split, exp=None, **settings):
    sources = load_sources((exp or Exp()).update(**settings), ["train", "val"])
    return {Path(file).name for dataset in sources.values() for file in dataset.splits[split].files}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("where", ["data_dir", "extra_data", "sources"])
def test_copies_of_validation_and_test_images_are_trained_on_in_no_folder(tmp_path, copy, where):
    copies = {f"train/copy{name}.jpg": COPIES[copy](photo(seed)) for name, seed in (("v", 10), ("t", 11))}
    first = yolo(tmp_path / "first", SPLIT | (copies if where == "data_dir" else {}))
    second = yolo(tmp_path / "second", copies | {"train/new.jpg": photo(20), "val/w.jpg": photo(21)})
    settings = {"sources": [first, second]} if where == "sources" else {"data_dir": first}
    settings |= {"extra_data": [second]} if where == "extra_data" else {}
    everything = of_run("train", split_by="name", replace_labels=False, **settings)
    assert everything - of_run("train", **settings) == {"copyv.jpg", "copyt.jpg"}


def test_no_cache_entry_is_built_inside_another(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "FileLock", lambda _: FileLock(tmp_path / "one lock for all"))
    data = yolo(tmp_path / "data", SPLIT | {"train/copy.jpg": jpeg(photo(10), 30)})
    assert "copy.jpg" not in of_run("train", data_dir=data)


def test_the_frames_of_a_fixed_camera_are_no_copies(tmp_path):
    frames = {f"{'val' if i < 4 else 'train'}/{i}.jpg": frame for i, frame in enumerate(fixed_camera(20))}
    assert len(of_run("train", data_dir=yolo(tmp_path, frames))) == 16


def test_a_faint_object_makes_another_picture_and_another_label_alone_does_not(tmp_path):
    files = {"classes.txt": "cat"}
    for name, shown, labelled in [("val/a", 8, 8), ("train/moved", 56, 56), ("train/relabelled", 8, 32)]:
        files[f"{name}.jpg"] = jpeg(with_object(photo(0), shown, 40, 16, 15), 90 - labelled)
        files[f"{name}.txt"] = f"0 {(labelled + 8) / 96} .5 {16 / 96} {16 / 96}"
    assert of_run("train", data_dir=write(tmp_path, files)) == {"moved.jpg"}


@pytest.mark.parametrize("count", [10, 20], ids=["the same clips", "new ones too"])
def test_clips_keep_their_side_in_extra_data_and_eval_scores_the_same(run, cli, tmp_path, count):
    clips = [clip(n, 5) for n in range(20)]
    run.data = yolo(tmp_path / "data", {f"s{n}_{i}.jpg": clips[n][i] for n in range(10) for i in (0, 2, 4)})
    more = {f"{n}x{i}y.jpg": clips[n][i] for n in range(count) for i in (1, 3)}
    extra = yolo(tmp_path / "more", more)
    train, val = (
        of_run(each, data_dir=run.data, extra_data=[extra], val_fraction=0.3) for each in ("train", "val")
    )

    def clips_in(names):
        return {re.search(r"\d+", name)[0] for name in names}

    assert not clips_in(train) & clips_in(val)
    assert len(clips_in(train | val)) == count
    cli(*run.words(f"max_epoch=1 val_fraction=0.3 extra_data={extra}"))
    assert f" {len(val)} images at" in cli("eval", "-c", run.folder, "report=false").stderr


def test_a_test_split_that_is_the_training_split_takes_nothing_away(tmp_path):
    (yolo(tmp_path, SPLIT) / "data.yaml").write_text("train: train\nval: val\ntest: train\nnames: [cat]")
    assert len(of_run("train", data_dir=tmp_path)) == 6


def test_a_stored_runs_rule_reaches_a_custom_get_data(tmp_path):
    class Custom(Exp):
        def get_data(self, folder, splits):
            return load_dataset(folder, splits=splits, val_fraction=0.1)

    yolo(tmp_path, {f"{i}.jpg": frame for i, frame in enumerate(clip(0, 30))})
    assert of_run("val", Custom(), data_dir=tmp_path, split_by="name") == {"4.jpg", "9.jpg", "15.jpg"}


def test_a_training_image_from_code_is_read_once_for_its_digest_and_once_for_its_thumbnail(tmp_path):
    reads = Counter()

    def reader(name):
        reads[name] += 1
        return photo(int(name))

    def index(*names):
        records = [Record(name, (96, 96), [(9, 9, 30, 30)], [0]) for name in names]
        return replace(Index.from_records(["cat"], records), reader=reader)

    dataset = Dataset("own", tmp_path, ("cat",), {"train": index("1", "2"), "val": index("3")})
    lineage_of(load_sources(Exp().update(data_dir=tmp_path), ["train", "val"], lambda _: dataset))
    assert reads["1"] == 2


def test_the_ap_without_near_duplicates_is_in_the_log_the_report_and_the_json(run, cli, tmp_path):
    frames = clip(30, 2, step=4)
    run.data = yolo(tmp_path / "data", SPLIT | {"train/first.jpg": frames[0], "val/next.jpg": frames[1]})
    assert "(1 of 2): AP" in cli(*run.words("max_epoch=1 report=false")).stderr
    cli("eval", "-c", run.folder, "--json", tmp_path / "scores.json", "--report", tmp_path / "report")
    assert json.loads((tmp_path / "scores.json").read_text())["without_near_duplicates"]["left_out"] == 1
    assert "(1 of 2): AP" in next((tmp_path / "report").glob("*.html")).read_text()


def test_images_that_only_one_model_was_trained_on_do_not_decide_a_comparison(run, other_run, cli, tmp_path):
    run.data = yolo(tmp_path / "data", SPLIT)
    other_run.data = yolo(tmp_path / "other", {"train/v.jpg": photo(10), "val/w.jpg": photo(21)})
    cli(*run.words(f"max_epoch=1 report=false extra_data={prelabelled(tmp_path)}"))
    cli(*other_run.words("max_epoch=1 report=false"))
    second = detector.compare([other_run.folder, run.folder]).models[1]
    assert second.left_out == 1
    assert second.difference is None


def prelabelled(root, to="yolo"):
    """Twelve photos, in each of which a model has found one box."""
    yolo(root / "photos", {f"p{i}.jpg": photo(40 + i) for i in range(12)})
    sources = [Input("image", str(file), file.stem, "photos") for file in sorted(root.glob("photos/*.jpg"))]
    writer = DatasetWriter(root / "round", to, ["cat"], sources)
    found = Detections(np.array([[10.4, 20.6, 50.5, 60.2]]), np.array([0.9]), np.array([0]))
    for source in sources:
        writer.write(Prediction(source=source, number=None, image=photo(0), detections=found))
    writer.finish()
    return root / "round"


@pytest.mark.parametrize("to", ["coco", "voc", "yolo", "cvat", "labelme", "labelstudio"])
def test_prelabels_are_known_in_every_format(tmp_path, to):
    assert unchanged_prelabels(load_dataset(prelabelled(tmp_path, to), splits=["all"]).splits["all"]).all()


def test_unchanged_prelabels_are_trained_on_but_never_validate(tmp_path):
    data, extra = yolo(tmp_path / "data", SPLIT), prelabelled(tmp_path)
    assert of_run("val", data_dir=data, extra_data=[extra]) == {"v.jpg"}
    assert len(of_run("train", data_dir=data, extra_data=[extra])) == 6 + 12
    with pytest.raises(DataError, match=PRELABELS):
        of_run("val", data_dir=extra)


@pytest.mark.parametrize(
    "change", ["0 .5 .5 .4 .4", "0 .317 .421 .418 .413\n0 .8 .8 .1 .1"], ids=["moved", "added"]
)
def test_a_corrected_image_may_validate(tmp_path, change):
    next((folder := prelabelled(tmp_path)).rglob("p3.txt")).write_text(change)
    assert of_run("val", data_dir=folder, val_fraction=0.5) == {"p3.jpg"}
    assert len(of_run("train", data_dir=folder, val_fraction=0.5)) == 11


def test_prelabels_are_known_in_a_labelling_tools_export_until_their_record_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTOR_CACHE", str(tmp_path / "cache"))
    written = prelabelled(tmp_path)
    export = shutil.copytree(written, tmp_path / "corrected", ignore=shutil.ignore_patterns(PRELABELS))
    next(export.rglob("p3.txt")).write_text("0 .5 .5 .4 .4")
    assert of_run("val", data_dir=export, val_fraction=0.5) == {"p3.jpg"}
    (written / PRELABELS).unlink()
    assert len(of_run("val", data_dir=export, val_fraction=0.5)) > 1


def test_a_damaged_record_is_named(tmp_path):
    (prelabelled(tmp_path) / PRELABELS).write_text("{")
    with pytest.raises(DataError, match=PRELABELS):
        of_run("val", data_dir=tmp_path / "round")
