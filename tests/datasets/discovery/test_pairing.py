"""Each label gets its own image, and never a namesake from another folder."""

import pytest

from detector.datasets import load_dataset
from detector.datasets.problems import Kind
from tests.datasets.samples import (
    BOXES,
    coco,
    contents,
    counts,
    picture,
    pictures,
    write,
    yolos,
)

NAMES = "names: [cat, dog]\n"


def named(*file_names):
    """COCO annotations with one box in each of these images."""
    document = coco("c" * len(file_names))
    for image, name in zip(document["images"], file_names, strict=True):
        image["file_name"] = name
    return document


def test_a_listed_frame_never_takes_another_clips_labels(tmp_path):
    frames = ["images/one/a.jpg", "images/one/b.jpg", "images/empty/c.jpg"]
    labels = yolos("labels/one", "a") | yolos("labels/two", "bc") | yolos("labels/three", "c")
    files = {"data.yaml": f"train: train.txt\n{NAMES}", "train.txt": "\n".join(frames)}
    dataset = load_dataset(write(tmp_path, files | labels | dict.fromkeys(frames, picture())))
    assert contents(dataset.splits["train"]) == {"a": BOXES["a"]}
    assert counts(dataset) == {Kind.UNREAD_LABELS: 3, Kind.UNLABELLED_IMAGE: 2}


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
