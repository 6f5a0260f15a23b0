"""Labels that could land on the wrong class or image, or go unread, without anyone noticing."""

import os
from pathlib import Path

import pytest

from detector.datasets import load_dataset
from detector.datasets.problems import Kind
from detector.errors import DataError
from tests.datasets.samples import (
    BOXES,
    coco,
    contents,
    counts,
    cvat,
    expected,
    picture,
    pictures,
    voc,
    vocs,
    write,
    yolo,
    yolos,
)

ROW = "0 0.5 0.5 0.2 0.2"
NAMES = "names: [cat, dog]\n"


def classes_by_image(dataset):
    images = (item for index in dataset.splits.values() for item in contents(index).items())
    return {stem: [box[0] for box in boxes] for stem, boxes in images}


def named(*file_names):
    """COCO annotations with one box in each of these images."""
    document = coco("c" * len(file_names))
    for image, name in zip(document["images"], file_names, strict=True):
        image["file_name"] = name
    return document


@pytest.mark.parametrize("folders", [("train", "eval/val"), ("monday", "tuesday")])
@pytest.mark.parametrize(
    ("names_file", "first", "second"),
    [
        ("classes.txt", "cat\ndog", "dog\ncat"),
        ("labels/classes.txt", "cat", "dog"),
        ("_darknet.labels", "cat\ndog", "dog"),
        ("data.yaml", "names: [cat]", "names: {0: dog, 1: cat}"),
    ],
)
def test_each_yolo_folder_is_numbered_by_its_own_names(tmp_path, folders, names_file, first, second):
    for folder, stem, names in zip(folders, "ab", (first, second), strict=True):
        write(tmp_path / folder, {names_file: names, f"labels/{stem}.txt": ROW} | pictures("images", stem))
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ("cat", "dog")
    assert classes_by_image(dataset) == {"a": ["cat"], "b": ["dog"]}


def test_a_yolo_folder_without_names_is_refused_where_the_others_disagree(tmp_path):
    for stem in "abc":
        write(tmp_path / stem, {f"{stem}.txt": ROW} | pictures(".", stem))
    write(tmp_path, {"a/classes.txt": "cat", "b/classes.txt": "dog"})
    with pytest.raises(DataError, match="c: no class names"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("points", [1, 2, 17])
def test_a_pose_without_its_description_is_no_polygon(tmp_path, points):
    row = yolo("c").strip() + " 0.7 0.6 2" + " 0 0 0" * (points - 1)
    write(tmp_path, {"classes.txt": "cat", "labels/c.txt": row} | pictures("images", "c"))
    assert contents(load_dataset(tmp_path).splits["train"]) == expected("c")


def test_voc_objects_may_be_wrapped(tmp_path):
    wrapped = voc("b").replace("<object>", "<objects><object>").replace("</object>", "</object></objects>")
    write(tmp_path, vocs(".", "ac") | {"b.xml": wrapped} | pictures(".", "abc"))
    assert contents(load_dataset(tmp_path).splits["train"]) == BOXES


def test_a_listed_frame_never_takes_another_clips_labels(tmp_path):
    frames = ["images/one/a.jpg", "images/one/b.jpg", "images/empty/c.jpg"]
    labels = yolos("labels/one", "a") | yolos("labels/two", "bc") | yolos("labels/three", "c")
    files = {"data.yaml": f"train: train.txt\n{NAMES}", "train.txt": "\n".join(frames)}
    dataset = load_dataset(write(tmp_path, files | labels | dict.fromkeys(frames, picture())))
    assert contents(dataset.splits["train"]) == {"a": BOXES["a"], "b": [], "c": []}
    assert counts(dataset) == {Kind.UNREAD_LABELS: 3}


@pytest.mark.parametrize("inner", ["", "/img1"])
def test_a_missing_frame_never_takes_another_clips_image(tmp_path, inner):
    files = {"annotations/train.json": named(f"one{inner}/1.jpg", f"one{inner}/2.jpg")}
    files |= pictures(f"videos/one{inner}", "1") | pictures(f"videos/two{inner}", "12")
    dataset = load_dataset(write(tmp_path, files))
    assert list(dataset.splits["train"].files) == [str(tmp_path / f"videos/one{inner}/1.jpg")]
    assert counts(dataset)[Kind.UNREADABLE_IMAGE] == 1


def test_an_image_moved_to_another_folder_is_found_while_stems_are_distinct(tmp_path):
    files = {"x.json": named("one/1.jpg", "one/2.jpg")} | pictures("one", "1") | pictures("two", "2")
    assert len(load_dataset(write(tmp_path, files)).splits["train"]) == 2


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("/data/upload/1/my%20cat.jpg", "my cat.jpg"),
        ("/data/local-files/?d=pets%5Ccat.jpg", "cat.jpg"),
        ("https://example.org/cat.jpg?signature=a/b.c", "cat.jpg"),
        ("/elsewhere/100%25.jpg", "100%25.jpg"),
    ],
)
def test_an_image_may_be_named_by_its_address(tmp_path, address, file):
    write(tmp_path, {"result.json": named(address), f"images/{file}": picture()})
    assert load_dataset(tmp_path).splits["train"].path(0).name == file


@pytest.mark.parametrize(
    ("files", "unread"),
    [
        ({"instances_train.json": coco("a"), "instances_more.json": coco("b")}, ["instances_more.json"]),
        ({"train.xml": cvat("a"), "more.xml": cvat("b")}, ["more.xml"]),
        (vocs("Annotations", "ab") | {"ImageSets/Main/val.txt": "a"}, ["b.xml"]),
        (
            yolos("labels", "a")
            | yolos("more", "b")
            | {"labels/2/c.txt": ROW, "data.yaml": f"train: labels/2\n{NAMES}"},
            ["a.txt", "b.txt"],
        ),
    ],
    ids=["COCO", "CVAT", "VOC", "YOLO"],
)
def test_labels_that_no_split_takes_are_named(tmp_path, files, unread):
    dataset = load_dataset(write(tmp_path, files | pictures("images", "abc")), images=tmp_path / "images")
    assert [Path(p.file).name for p in dataset.problems if p.kind is Kind.UNREAD_LABELS] == unread


@pytest.mark.parametrize("stranger", [-7, -1, 0, 4, 10**6, 2**70])
def test_a_box_of_an_unlisted_image_joins_no_other(tmp_path, stranger):
    document = coco()
    document["annotations"].append(document["annotations"][0] | {"image_id": stranger})
    dataset = load_dataset(write(tmp_path, {"x.json": document}), need_images=False)
    assert contents(dataset.splits["train"]) == BOXES
    assert counts(dataset) == {Kind.ORPHAN_BOX: 1}


def test_a_closed_folder_matters_only_if_it_could_hold_labels(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    write(tmp_path / "coco", {"x.json": coco(), "closed/x": ""} | pictures("photos", "abc"))
    write(tmp_path / "yolo", yolos("labels", "a") | yolos("labels/closed", "b") | pictures("images", "ab"))
    monkeypatch.setattr(os, "scandir", scandir)
    assert contents(load_dataset(tmp_path / "coco").splits["train"]) == BOXES
    with pytest.raises(DataError, match="closed cannot be listed"):
        load_dataset(tmp_path / "yolo")


def test_motchallenge_text_is_not_taken_for_yolo(tmp_path):
    write(tmp_path, {"train/clip/gt/gt.txt": "1,1,12,44,17,19,1,1,0.8"} | pictures("train/clip/img1", "1"))
    with pytest.raises(DataError, match="MOTChallenge"):
        load_dataset(tmp_path)
