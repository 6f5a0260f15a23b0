"""YOLO's labels: whose names number them, and which rows are no boxes."""

import pytest

from detector.datasets import load_dataset
from detector.errors import DataError
from tests.datasets.samples import (
    contents,
    expected,
    pictures,
    write,
    yolo,
)

ROW = "0 0.5 0.5 0.2 0.2"


def classes_by_image(dataset):
    images = (item for index in dataset.splits.values() for item in contents(index).items())
    return {stem: [box[0] for box in boxes] for stem, boxes in images}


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


def test_motchallenge_text_is_not_taken_for_yolo(tmp_path):
    write(tmp_path, {"train/clip/gt/gt.txt": "1,1,12,44,17,19,1,1,0.8"} | pictures("train/clip/img1", "1"))
    with pytest.raises(DataError, match="MOTChallenge"):
        load_dataset(tmp_path)
