"""Class names that differ only in letter case."""

import pytest

from detector.datasets import load_dataset
from detector.datasets.join import join_datasets
from detector.datasets.problems import Kind
from tests.datasets.samples import (
    BOXES,
    coco,
    contents,
    counts,
    csv,
    pictures,
    splitless,
    voc,
    vocs,
    write,
    yolos,
)

SHOUTED = [{"id": 1, "name": "CAT"}, {"id": 2, "name": "dog"}]


@pytest.mark.parametrize(
    "files",
    [
        {"train.json": coco("ab"), "val.json": coco("c") | {"categories": SHOUTED}},
        {"1.csv": csv("ab"), "2.csv": csv("c").replace("cat", "Cat")},
        vocs("Annotations/1", "ab") | {"Annotations/2/c.xml": voc("c").replace("cat", "Cat")},
        yolos("labels/1", "ab")
        | yolos("labels/2", "c")
        | {"labels/1/classes.txt": "cat\ndog", "labels/2/classes.txt": "Cat"},
    ],
)
def test_two_spellings_in_two_places_are_one_class(tmp_path, files):
    dataset = load_dataset(write(tmp_path, files | pictures("images", "abc")), splits=["all"])
    assert dataset.classes == ("cat", "dog")
    assert contents(dataset.splits["all"]) == BOXES


def test_joined_folders_share_a_class_in_any_letter_case(tmp_path):
    first = load_dataset(write(tmp_path / "1", splitless("csv")))
    second = load_dataset(
        write(tmp_path / "2", splitless("csv") | {"boxes.csv": csv().replace("cat", "Cat")})
    )
    train = join_datasets([first, second]).splits["train"]
    assert train.classes == ("cat", "dog")
    assert train.labels.tolist() == [0, 1, 1, 0] * 2


def test_spellings_that_one_file_tells_apart_stay_apart(tmp_path):
    files = {"train.csv": csv("ab").replace("dog", "Cat"), "val.csv": csv("c")} | pictures("images", "abc")
    dataset = load_dataset(write(tmp_path, files))
    assert dataset.classes == ("Cat", "cat")
    assert contents(dataset.splits["val"]) == {"c": BOXES["c"]}
    assert Kind.MERGED_CLASS not in counts(dataset)
