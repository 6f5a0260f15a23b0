"""Images that nobody has labelled, and labels that were corrected in another file."""

import pytest

from detector.datasets import load_dataset
from detector.datasets.problems import Kind
from tests.datasets.samples import (
    BOXES,
    contents,
    counts,
    csv,
    labelme,
    labelmes,
    picture,
    pictures,
    splitless,
    voc,
    vocs,
    write,
    yolo,
    yolos,
)

FORMATS = ["coco", "voc", "yolo", "cvat", "labelme", "csv", "labelstudio", "via", "createml"]
PRE_LABELS = {f"labels/{stem}.txt": yolo(stem, [("cat", 1, 1, 9, 9)]) for stem in "abc"}


def train(dataset):
    return contents(dataset.splits["train"])


@pytest.mark.parametrize("format", FORMATS)
def test_the_rest_of_a_half_labelled_folder_is_left_out_and_counted(tmp_path, format):
    dataset = load_dataset(
        write(tmp_path, splitless(format) | pictures("images", "de") | {"images/f.jpg": b"-"})
    )
    assert train(dataset) == BOXES
    assert counts(dataset).get(Kind.UNLABELLED_IMAGE, 0) + counts(dataset).get(Kind.UNREADABLE_IMAGE, 0) == 3


@pytest.mark.parametrize(
    ("format", "empty"),
    [
        ("voc", {"Annotations/d.xml": voc("d", [])}),
        ("voc", {"images/d.json": labelme("a") | {"shapes": []}}),
        ("yolo", {"labels/d.txt": ""}),
        ("csv", {"boxes.csv": csv() + "d.jpg,,,,,,,\n"}),
    ],
)
def test_an_image_that_is_stated_to_be_empty_is_background(tmp_path, format, empty):
    dataset = load_dataset(write(tmp_path, splitless(format) | pictures("images", "defg") | empty))
    assert train(dataset) == BOXES | {"d": []}


def test_a_listed_image_without_a_label_file_is_left_out(tmp_path):
    files = splitless("voc") | pictures("images", "d") | {"ImageSets/Main/train.txt": "a\nb\nc\nd"}
    assert train(load_dataset(write(tmp_path, files))) == BOXES


def test_a_copy_of_a_labelled_image_is_never_background(tmp_path):
    dataset = load_dataset(write(tmp_path, splitless("yolo") | {"images/a - Copy.jpg": picture("a")}))
    assert train(dataset) == BOXES


def test_a_yolo_image_whose_labels_were_not_read_is_never_background(tmp_path):
    files = splitless("yolo") | pictures("images", "d") | {"images/d.json": {"at": [60, 40, 80, 56]}}
    dataset = load_dataset(write(tmp_path, files))
    assert train(dataset) == BOXES
    assert counts(dataset)[Kind.FALSE_BACKGROUND] == 1


def test_a_test_split_without_labels_keeps_its_images(tmp_path):
    files = yolos("labels/train", "ab") | pictures("images/train", "ab") | pictures("images/test", "c")
    files["data.yaml"] = "train: images/train\ntest: images/test\nnames: [cat, dog]"
    assert contents(load_dataset(write(tmp_path, files)).splits["test"]) == {"c": []}


@pytest.mark.parametrize("corrections", [labelmes, vocs])
def test_corrections_beside_the_images_replace_pre_labels(tmp_path, corrections):
    dataset = load_dataset(write(tmp_path, splitless("yolo") | PRE_LABELS | corrections("images", "abc")))
    assert train(dataset) == BOXES
    assert counts(dataset) == {Kind.CORRECTED_IMAGE: 3}


def test_a_correction_may_delete_every_box(tmp_path):
    dataset = load_dataset(
        write(tmp_path, splitless("yolo") | {"images/c.json": labelme("c") | {"shapes": []}})
    )
    assert train(dataset) == BOXES | {"c": []}


def test_labels_replace_predictions_whichever_file_comes_first(tmp_path):
    predicted = "file,class,x1,y1,x2,y2,score\n" + "".join(f"{stem}.jpg,cat,1,1,9,9,0.5\n" for stem in "abc")
    assert train(load_dataset(write(tmp_path, splitless("csv") | {"auto.csv": predicted}))) == BOXES
