"""The repairs that every format shares: boxes, image files, sizes and classes."""

import math
import time
import unicodedata
from contextlib import nullcontext

import numpy as np
import pytest

from detector.datasets import load_dataset
from detector.datasets.discovery import pairing
from detector.datasets.problems import Kind
from detector.errors import DataError
from tests.datasets import samples
from tests.datasets.samples import BOXES, coco, contents, counts, picture, pictures, splitless, voc, write

FORMATS = ["coco", "voc", "yolo", "cvat"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("box", "kind"),
    [
        ((10, 10, 10, 30), Kind.EMPTY_BOX),
        ((math.nan, 10, 20, 30), Kind.NON_FINITE_BOX),
        ((10, 10, math.inf, 30), Kind.NON_FINITE_BOX),
        ((110, 10, 120, 30), Kind.OUTSIDE_BOX),
        ((10, -30, 20, -1), Kind.OUTSIDE_BOX),
    ],
)
def test_unusable_boxes_are_dropped_and_counted_with_their_file(tmp_path, monkeypatch, format, box, kind):
    with monkeypatch.context() as patch:
        patch.setitem(BOXES, "b", [("cat", *box), *BOXES["b"]])
        write(tmp_path, splitless(format))
    dataset = load_dataset(tmp_path)
    assert contents(dataset.splits["train"]) == BOXES
    assert counts(dataset) == {kind: 1}
    assert dataset.problems[0].detail.endswith("b.jpg")


@pytest.mark.parametrize("format", [*FORMATS, "csv", "via"])
@pytest.mark.parametrize("box", [(25, 44, 5, 4), (25, 4, 5, 44), (5, 44, 25, 4)])
def test_swapped_corners_are_put_in_order_but_a_negative_size_is_dropped(tmp_path, monkeypatch, format, box):
    with monkeypatch.context() as patch:
        patch.setitem(BOXES, "b", [("dog", *box)])
        write(tmp_path, splitless(format))
    dataset = load_dataset(tmp_path)
    index = dataset.splits["train"]
    if format in ("coco", "yolo"):
        assert contents(index) == BOXES | {"b": []}
        assert counts(dataset) == {Kind.EMPTY_BOX: 1}
    else:
        assert contents(index) == BOXES
        assert counts(dataset) == {Kind.SWAPPED_BOX: 1}
        assert index.areas[2] == 800


def scattered(rewrite):
    """Boxes all over an image, each written as `rewrite` makes it of x, y, width and height."""
    rng = np.random.default_rng(0)
    sides = rng.uniform(15, 45, (40, 2))
    return [("cat", *rewrite(*row)) for row in np.hstack([rng.uniform(0, (100, 80) - sides), sides]).tolist()]


@pytest.mark.parametrize(
    ("format", "rewrite", "suspicion"),
    [
        ("yolo", lambda x, y, w, h: (x - w / 2, y - h / 2, x + w / 2, y + h / 2), "like the top left corner"),
        (
            "createml",
            lambda x, y, w, h: (x - w / 2, y - h / 2, x + w / 2, y + h / 2),
            "like the top left corner",
        ),
        (
            "yolo",
            lambda x, y, w, h: ((x - w) / 2, (y - h) / 2, (3 * x + w) / 2, (3 * y + h) / 2),
            "two corners",
        ),
        ("coco", lambda x, y, w, h: (x + w / 2, y + h / 2, x + 1.5 * w, y + 1.5 * h), "like the centre"),
        ("yolo", lambda x, y, w, h: (x - 12, y - 12, x + w + 12, y + h + 12), None),
    ],
)
def test_another_meaning_of_x_and_y_is_refused_only_where_it_fits(
    tmp_path, monkeypatch, format, rewrite, suspicion
):
    monkeypatch.setitem(BOXES, "b", scattered(rewrite))
    monkeypatch.setitem(BOXES, "a", [])
    monkeypatch.setitem(BOXES, "c", [])
    with pytest.raises(DataError, match=suspicion) if suspicion else nullcontext():
        assert Kind.CLIPPED_BOX in counts(load_dataset(write(tmp_path, splitless(format))))


@pytest.mark.parametrize("format", ["voc", "csv"])
def test_sizes_in_place_of_second_corners_are_refused(tmp_path, monkeypatch, format):
    for stem in "abc":
        monkeypatch.setitem(BOXES, stem, scattered(lambda *box: box))
    with pytest.raises(DataError, match="look like x, y, width, height"):
        load_dataset(write(tmp_path, splitless(format)))


@pytest.mark.parametrize("format", FORMATS)
def test_a_box_partly_outside_is_clipped_for_training_and_scored_as_written(tmp_path, monkeypatch, format):
    monkeypatch.setitem(BOXES, "b", [("cat", -10, 60, 20, 100)])
    dataset = load_dataset(write(tmp_path, splitless(format)))
    assert dataset.splits["train"].targets(1)[0].tolist() == [[0, 60, 20, 80]]
    assert contents(dataset.splits["train"]) == BOXES
    assert counts(dataset) == {Kind.CLIPPED_BOX: 1}


def test_thousands_of_boxes_in_one_image_are_all_kept(tmp_path, monkeypatch):
    monkeypatch.setitem(BOXES, "b", [("cat", i % 50, i // 50, i % 50 + 9, i // 50 + 9) for i in range(2000)])
    assert len(load_dataset(write(tmp_path, splitless("yolo"))).splits["train"].targets(1)[0]) == 2000


def named(name):
    document = coco()
    document["images"][0]["file_name"] = name
    return {"result.json": document} | pictures("images", "bc")


@pytest.mark.parametrize(
    ("written", "actual"),
    [
        ("..\\..\\upload\\1\\a.jpg", "a.jpg"),
        ("/home/someone/photos/a.jpg", "batch/a.jpg"),
        ("a.png", "a.jpg"),
        ("A.JPG", "a.jpg"),
        ("v1.2 final", "v1.2 final.jpeg"),
        (unicodedata.normalize("NFD", "été 猫.jpg"), "été 猫.jpg"),
        ("x" * 300 + "/\0/a.jpg", "a.jpg"),
    ],
)
def test_an_image_is_found_where_exactly_one_file_fits(tmp_path, written, actual):
    index = load_dataset(write(tmp_path, named(written) | {f"images/{actual}": picture()})).splits["train"]
    assert index.path(0).samefile(tmp_path / "images" / actual)
    assert len(index.targets(0)[0]) == 2


@pytest.mark.parametrize(
    ("written", "files", "cause"),
    [
        ("a.jpg", {}, "no image fits 'a.jpg'"),
        ("a.jpg", pictures("images/x", "a") | pictures("images/y", "a"), "could be any of"),
        ("elsewhere/b.jpg", {}, "no image fits"),
        ("b.png", {}, "no image fits"),
        ("a.jpg", {"images/a.jpg": b""}, "empty"),
        ("a.jpg", {"images/a.jpg": picture()[:-60]}, "cut off"),
    ],
)
def test_a_training_image_that_cannot_be_used_is_named_and_left_out(tmp_path, written, files, cause):
    dataset = load_dataset(write(tmp_path, named(written) | files))
    assert contents(dataset.splits["train"]) == samples.expected("bc")
    assert counts(dataset) == {Kind.UNREADABLE_IMAGE: 1}
    assert cause in dataset.problems[0].detail


def test_a_slow_disk_changes_nothing_but_the_wait(tmp_path, monkeypatch):
    read_header = pairing.read_header
    monkeypatch.setattr(pairing, "read_header", lambda path: time.sleep(0.02) or read_header(path))
    monkeypatch.setattr(pairing, "_HEADERS_TIMED", 1)
    write(tmp_path, splitless("yolo") | {f"images/d{i}.jpg": picture(size=(i, i)) for i in range(1, 10)})
    write(tmp_path, {f"labels/d{i}.txt": "" for i in range(1, 10)})
    assert load_dataset(tmp_path).splits["train"].sizes[:, 0].tolist() == [80, 80, 80, *range(1, 10)]


def test_validation_may_lose_no_image(tmp_path):
    write(tmp_path, {"train.json": coco("a"), "val.json": coco("bc")} | pictures("images", "ab"))
    with pytest.raises(DataError, match=r"1 of 2 images are missing.*'c\.jpg'"):
        load_dataset(tmp_path)


def test_training_may_lose_only_a_small_share(tmp_path):
    stems = ["a", *map(str, range(19))]
    write(tmp_path, {"result.json": coco(stems)} | pictures("images", stems[:14]))
    with pytest.raises(DataError, match="6 of 20 images are missing"):
        load_dataset(tmp_path)


def test_a_yolo_label_file_left_without_its_image_is_only_named(tmp_path):
    files = samples.yolos("labels/val", "ab") | pictures("images/val", "a") | {"classes.txt": "cat\ndog"}
    assert counts(load_dataset(write(tmp_path, files))) == {Kind.UNREADABLE_IMAGE: 1}


@pytest.mark.parametrize("need_images", [True, False])
def test_a_few_yolo_images_without_a_label_file_are_background(tmp_path, need_images):
    write(tmp_path, splitless("yolo") | pictures("images", "d") | pictures("runs", "e"))
    index = load_dataset(tmp_path, need_images=need_images).splits["train"]
    assert contents(index) == BOXES | {"d": []}
    assert index.image_id(3) == "d"


@pytest.mark.parametrize("format", ["coco", "voc", "cvat"])
def test_stated_sizes_spare_the_images_when_they_are_not_needed(tmp_path, format):
    write(tmp_path, splitless(format) | {"images/a.jpg": b"not an image"})
    (tmp_path / "images/b.jpg").unlink()
    dataset = load_dataset(tmp_path, need_images=False)
    assert contents(dataset.splits["train"]) == BOXES
    assert dataset.problems == ()


@pytest.mark.parametrize(
    ("orientation", "stated", "size", "turned", "kinds"),
    [
        (6, (100, 80), [80, 100], False, {Kind.UNTURNED_IMAGE}),
        (6, (80, 100), [100, 80], True, set()),
        (8, None, [100, 80], True, set()),
        (3, (100, 80), [80, 100], True, set()),
        (6, (640, 480), [100, 80], True, {Kind.WRONG_SIZE}),
        (1, (80, 100), [80, 100], True, {Kind.WRONG_SIZE}),
    ],
)
def test_pixels_follow_the_labels(tmp_path, orientation, stated, size, turned, kinds):
    dataset = load_dataset(
        write(tmp_path, {"b.xml": voc("b", size=stated), "b.jpg": picture(orientation=orientation)})
    )
    index = dataset.splits["train"]
    assert index.sizes[0].tolist() == size
    assert index.apply_exif[0] == turned
    assert set(counts(dataset)) == kinds
    assert contents(index) == samples.expected("b")


EITHER, ONLY_TURNED, ONLY_STORED = (5, 5, 25, 25), (5, 60, 25, 98), (60, 5, 98, 25)


@pytest.mark.parametrize(
    ("stated", "boxes", "turned", "kinds"),
    [
        ((100, 80), [EITHER, ONLY_TURNED], [True, True], {Kind.TURNED_IMAGE: 2}),
        ((100, 80), [EITHER, ONLY_STORED], [False, False], {Kind.UNTURNED_IMAGE: 2}),
        (
            (100, 80),
            [EITHER, ONLY_STORED, ONLY_TURNED],
            [False, False, True],
            {Kind.UNTURNED_IMAGE: 2, Kind.TURNED_IMAGE: 1},
        ),
        (None, [EITHER, ONLY_STORED], [False, False], {Kind.UNTURNED_IMAGE: 2}),
        (None, [EITHER, ONLY_STORED, ONLY_TURNED], [True, False, True], {Kind.UNTURNED_IMAGE: 1}),
        ((80, 100), [ONLY_STORED, *[ONLY_TURNED] * 6], [True] * 7, {Kind.CLIPPED_BOX: 1}),
    ],
)
def test_boxes_overrule_a_stated_size_that_they_do_not_fit(tmp_path, stated, boxes, turned, kinds):
    for i, box in enumerate(boxes):
        write(
            tmp_path, {f"{i}.xml": voc(str(i), [("cat", *box)], stated), f"{i}.jpg": picture(orientation=6)}
        )
    dataset = load_dataset(tmp_path)
    index = dataset.splits["train"]
    assert index.apply_exif.tolist() == turned
    assert counts(dataset) == kinds
    assert index.sizes.tolist() == [[100, 80] if each else [80, 100] for each in turned]


def test_splits_are_matched_by_class_name_whichever_are_read(tmp_path):
    files = {"train.json": coco("ab", ["dog", "ant", "cat"]), "val.json": coco("c", ["fox", "cat"])}
    write(tmp_path, files | pictures("images", "abc"))
    for splits in (None, ["train"], ["val"]):
        assert load_dataset(tmp_path, splits=splits).classes == ("dog", "ant", "cat", "fox")
    val = load_dataset(tmp_path, splits=["val"]).splits["val"]
    assert val.labels.tolist() == [2]
    assert val.category_ids == (3, 4, 2, 1)


def test_reading_val_alone_needs_neither_the_boxes_nor_the_images_of_train(tmp_path):
    files = {"train.json": coco("ab") | {"annotations": "unread"}, "val.json": coco("c")}
    assert list(load_dataset(write(tmp_path, files | pictures("images", "c")), splits=["val"]).splits) == [
        "val"
    ]
