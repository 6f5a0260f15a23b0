"""Splits that lists or the images' folders state, for labels that cover them all."""

import pytest

from detector.datasets import load_dataset
from detector.datasets.problems import Kind
from detector.errors import DataError
from tests.datasets.samples import BOXES, coco, contents, counts, expected, pictures, splitless, write

FORMATS = ["coco", "voc", "cvat", "labelme", "csv", "labelstudio", "via", "createml"]
RIGHT = {"train": expected("ab"), "val": expected("c")}


def labels(format):
    return {
        name.replace("images/", "labels/"): each
        for name, each in splitless(format).items()
        if ".jpg" not in name
    }


def by_split(root, **options):
    return {split: contents(index) for split, index in load_dataset(root, **options).splits.items()}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("folders", [("images/train", "images/val"), ("train/images", "valid/images")])
def test_folders_of_images_state_the_splits(tmp_path, format, folders):
    write(tmp_path, labels(format) | pictures(folders[0], "ab") | pictures(folders[1], "c"))
    assert by_split(tmp_path) == RIGHT


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "voc"])
@pytest.mark.parametrize(
    "lists", [{"val.txt": "c"}, {"train.txt": "a\nb\nc", "valid.txt": "/old/images/c.jpg"}]
)
def test_lists_state_the_splits(tmp_path, format, lists):
    assert by_split(write(tmp_path, splitless(format) | lists), val_fraction=0.5) == RIGHT


def test_a_list_holds_without_the_images(tmp_path):
    assert by_split(write(tmp_path, {"all.json": coco(), "val.txt": "c.jpg"}), need_images=False) == RIGHT


def test_an_image_that_no_list_has_is_left_out_and_counted(tmp_path):
    dataset = load_dataset(write(tmp_path, splitless("coco") | {"train.txt": "a", "test.txt": "c"}))
    assert contents(dataset.splits["train"]) == expected("a")
    assert counts(dataset) == {Kind.UNLISTED_IMAGE: 1}


def test_a_listed_validation_image_may_not_be_missing(tmp_path):
    write(tmp_path, {"all.json": coco(), "val.txt": "b\nc"} | pictures("images", "ab"))
    with pytest.raises(DataError, match="1 of 2 images are missing"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "images",
    [
        pictures("images/yard", "ab") | pictures("images/test site", "c"),
        pictures("images/train", "abc") | pictures("images/test", "xy"),
    ],
)
def test_other_folders_state_no_split(tmp_path, images):
    assert by_split(write(tmp_path, labels("csv") | images)) == {"train": BOXES}


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "voc"])
def test_unlabelled_images_are_counted_once_where_a_list_states_the_splits(tmp_path, format):
    dataset = load_dataset(write(tmp_path, splitless(format) | pictures("images", "de") | {"val.txt": "c"}))
    assert counts(dataset)[Kind.UNLABELLED_IMAGE] == 2
