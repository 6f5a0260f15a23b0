import json
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

from detector.datasets import Dataset, Index, Record, load_dataset
from detector.datasets.formats import FORMATS
from detector.datasets.images.decode import read_image
from detector.datasets.write import write_dataset
from detector.errors import DataError
from tests.datasets.samples import BOXES, coco, contents, picture, pictures, splitless, voc, write

TARGETS = ["coco", "yolo", "voc", "cvat", "labelme", "labelstudio"]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("format", ["coco", "yolo", "csv"])
def test_each_format_is_written_and_the_source_is_untouched(cli, tmp_path, format, to):
    before = snapshot(write(tmp_path / "in", splitless(format)))
    assert cli("convert", tmp_path / "in", tmp_path / "out", "--to", to).returncode == 0
    dataset = load_dataset(tmp_path / "out")
    assert dataset.layout == FORMATS[to].name
    assert dataset.problems == ()
    assert contents(dataset.splits["train"]) == BOXES
    assert snapshot(tmp_path / "in") == before


awkward = st.sampled_from(
    ["no", "1", "=A1", "<a & 'b'>", "../x", "$HOME", "# x", "a.b", "a.txt", "CON", "A", "a"]
)
names = awkward | st.text(min_size=1, max_size=8).filter(
    lambda s: s.isprintable() and s == unicodedata.normalize("NFC", s.strip())
)
boxes = st.tuples(st.floats(0, 49), st.floats(0, 39), st.floats(51, 100), st.floats(41, 80))


@pytest.mark.parametrize("to", TARGETS)
@settings(max_examples=20)
@given(classes=st.lists(names, min_size=1, max_size=4, unique=True), data=st.data())
def test_any_dataset_comes_back_as_it_was_written(to, classes, data):
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)

        def split():
            records = []
            for name in data.draw(st.lists(names, min_size=1, max_size=3)):
                rows = data.draw(st.lists(boxes, min_size=not records, max_size=3))
                labels = [data.draw(st.integers(0, len(classes) - 1)) for _ in rows]
                records.append(Record(f"{name}.jpg", (80, 100), rows, labels))
            return Index.from_records(classes, records)

        def rows(index):
            return sorted([i.tolist() for i in index.targets(n)[::-1]] for n in range(len(index)))

        splits = {"train": split(), "val": split()}
        write_dataset(Dataset("VOC", folder, tuple(classes), splits), folder / "out", to, copy_images=False)
        if to == "yolo":
            for labels in list(folder.glob("out/labels/*/*")):
                write(folder / "out/images", {f"{labels.parent.name}/{labels.stem}.jpg": picture()})
        if to == "labelstudio":  # It states the size of an image only in its boxes.
            for task in (
                task for file in folder.glob("out/*.json") for task in json.loads(file.read_bytes())
            ):
                write(folder / "out", {unquote(task["data"]["image"].partition("?d=")[2]): picture()})
        again = load_dataset(folder / "out", need_images=False)
        assert [entry.name for entry in folder.iterdir()] == ["out"]
    assert again.classes == tuple(classes)
    for name, index in splits.items():
        assert len(again.splits[name]) == len(index)
        for labels, corners in rows(index):
            assert any(
                other == labels and np.allclose(found, corners, atol=1e-4)
                for other, found in rows(again.splits[name])
            )


def test_coco_output_suits_pycocotools_and_keeps_ids_crowds_and_areas(cli, tmp_path):
    document = coco(first_id=7)
    document["annotations"][0] |= {"iscrowd": 1, "area": 12.5}
    write(tmp_path / "in", {"val.json": document} | pictures("images", "abc"))
    cli("convert", tmp_path / "in", tmp_path / "out", "--to", "coco")
    written = COCO(tmp_path / "out/annotations/instances_val.json")
    assert list(written.imgs) == [7, 8, 9]
    assert list(written.cats) == [7, 8]
    assert written.anns[1] == {"id": 1, "segmentation": [], **document["annotations"][0]}


def test_difficult_marks_survive_a_trip_through_coco(cli, tmp_path):
    write(
        tmp_path / "0", splitless("voc") | {"Annotations/b.xml": voc("b", extra="<difficult>1</difficult>")}
    )
    cli("convert", tmp_path / "0", tmp_path / "1", "--to", "coco")
    cli("convert", tmp_path / "1", tmp_path / "2", "--to", "voc")
    assert load_dataset(tmp_path / "2").splits["train"].difficult.tolist() == [False, False, True, False]


def test_what_the_format_cannot_hold_is_said(cli, tmp_path):
    document = coco()
    document["annotations"][0]["iscrowd"] = document["annotations"][1]["difficult"] = 1
    write(tmp_path / "in", splitless("coco") | {"result.json": document})
    output = cli("convert", tmp_path / "in", tmp_path / "out", "--to", "yolo").stdout
    assert "Crowd boxes left out: 1" in output
    assert "ordinary ones: 1" in output
    assert contents(load_dataset(tmp_path / "out").splits["train"]) == BOXES | {"a": BOXES["a"][1:]}


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_on_an_unturned_photo_stay_on_their_pixels(cli, tmp_path, orientation, to):
    photo = PIL.Image.new("RGB", (100, 80))
    photo.paste("white", BOXES["b"][0][1:])
    exif = photo.getexif()
    exif[274] = orientation
    photo.save(write(tmp_path / "in", {"b.xml": voc("b")}) / "b.jpg", exif=exif)
    cli("convert", tmp_path / "in", tmp_path / "out", "--to", to)
    index = load_dataset(tmp_path / "out").splits["train"]
    ys, xs = np.nonzero(read_image(index.path(0), apply_exif=index.apply_exif[0])[..., 0] > 128)
    assert index.boxes.round().tolist() == [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]


@pytest.mark.parametrize("to", TARGETS)
def test_labels_without_images_convert_at_their_stated_sizes(cli, tmp_path, to):
    write(tmp_path, {"in/result.json": coco()} | pictures("photos", "abc"))
    result = cli("convert", tmp_path / "in", tmp_path / "out", "--to", to)
    assert result.returncode == 0
    assert "Only the labels" in result.stderr
    assert contents(load_dataset(tmp_path / "out", images=tmp_path / "photos").splits["train"]) == BOXES


def test_images_can_be_left_where_they_are(cli, tmp_path):
    cli(
        "convert", write(tmp_path / "in", splitless("voc")), tmp_path / "out", "--to", "coco", "--labels-only"
    )
    assert [path.name for path in snapshot(tmp_path / "out")] == ["instances_train.json"]


@pytest.mark.parametrize("out", [".", "images", "result.json"])
def test_nothing_is_overwritten(cli, tmp_path, out):
    before = snapshot(write(tmp_path, splitless("coco")))
    result = cli("convert", tmp_path, tmp_path / out, "--to", "coco")
    assert result.returncode == 2
    assert "not an empty folder" in result.stderr
    assert snapshot(tmp_path) == before


def test_a_failure_leaves_no_half_written_dataset(cli, tmp_path, monkeypatch):
    def refuse(source, target):
        raise PermissionError(13, "Permission denied", source)

    monkeypatch.setattr(shutil, "copyfile", refuse)
    result = cli("convert", write(tmp_path / "in", splitless("voc")), tmp_path / "out", "--to", "yolo")
    assert result.returncode == 2
    assert list((tmp_path / "out").iterdir()) == []
    assert "Permission denied" in result.stderr


KILLED = """
import os, shutil, sys
from detector.cli import main
shutil.copyfile = lambda *_: os._exit(9)
main(sys.argv[1:])
"""


def test_a_killed_conversion_can_be_repeated(cli, tmp_path):
    words = ["convert", write(tmp_path / "in", splitless("voc")), tmp_path / "out", "--to", "yolo"]
    assert subprocess.run([sys.executable, "-c", KILLED, *words], check=False).returncode == 9
    assert [entry.name[0] for entry in (tmp_path / "out").iterdir()] == ["."]
    assert cli(*words).returncode == 0
    assert sorted(entry.name for entry in (tmp_path / "out").iterdir()) == ["data.yaml", "images", "labels"]


def test_a_conversion_in_progress_is_not_taken_for_a_leftover(cli, tmp_path, monkeypatch):
    dataset, out, copy = (
        load_dataset(write(tmp_path / "in", splitless("voc"))),
        tmp_path / "out",
        shutil.copyfile,
    )

    def copy_after_a_rival_has_tried(source, target):
        with pytest.raises(DataError, match="Another process is writing"):
            write_dataset(dataset, out, "coco", copy_images=False)
        copy(source, target)

    monkeypatch.setattr(shutil, "copyfile", copy_after_a_rival_has_tried)
    write_dataset(dataset, out, "yolo", copy_images=True)
    assert contents(load_dataset(out).splits["train"]) == BOXES


def test_the_output_declares_what_datumaro_asks_for(cli, tmp_path):
    """`tools/benchmarks/label_tools.py` runs the parser itself, which is too large to install here."""
    write(tmp_path / "in", {"train.json": coco("ab"), "val.json": coco("c")} | pictures("images", "abc"))
    for to in ("cvat", "voc"):
        cli("convert", tmp_path / "in", tmp_path / to, "--to", to)
    subsets = ElementTree.parse(tmp_path / "cvat/annotations.xml").iterfind("meta/project/tasks/task/subset")
    assert [subset.text for subset in subsets] == ["train", "val"]
    assert json.loads((tmp_path / "voc/dataset_meta.json").read_bytes()) == {"labels": ["cat", "dog"]}
    assert load_dataset(tmp_path / "voc").problems == load_dataset(tmp_path / "cvat").problems == ()


@pytest.mark.parametrize(("task", "numbers"), [("boxes", 5), ("rotated", 9), ("keypoints", 14)])
def test_a_task_chooses_which_labels_are_written(cli, shapes, tmp_path, task, numbers):
    assert cli("convert", shapes, tmp_path / "out", "--to", "yolo", "--task", task).returncode == 0
    rows = [row for file in tmp_path.glob("out/labels/*/*.txt") for row in file.read_text().splitlines()]
    assert {len(row.split()) for row in rows} == {numbers}
