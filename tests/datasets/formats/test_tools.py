"""What labelling tools write besides one plain box on one image."""

import base64
import shutil
from itertools import groupby

import numpy as np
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
    labelme,
    labelstudio,
    picture,
    pictures,
    region,
    splitless,
    via,
    with_attributes,
    write,
    yolo,
)


@pytest.fixture
def read(tmp_path):
    def read(files):
        return contents(load_dataset(write(tmp_path, pictures("images", "abc") | files)).splits["train"])

    return read


def results(stem, **fields):
    return [each | fields for each in labelstudio(stem)[0]["annotations"][0]["result"]]


def task(data, *regions):
    return {"tasks.json": [{"data": data, "annotations": [{"result": list(regions)}]}]}


def minimal(stem):
    return [each["value"] | {"original_width": 100, "original_height": 80} for each in results(stem)]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"updated_at": "2026-03-02T11:00:00+02:00"}, {"updated_at": "2026-03-02T10:00:00Z"}),
        ({}, {"created_at": "2026-03-02T10:00:00Z"}),
        ({"annotation_id": 9}, {"annotation_id": 10}),
    ],
)
def test_the_latest_annotation_holds_wherever_it_stands(read, old, new, step):
    rows = [{"image": "a.jpg", "label": minimal("b")} | old, {"image": "a.jpg", "label": minimal("a")} | new]
    assert read({"export.json": rows[::step]}) == expected("a")


def test_a_minimal_export_may_keep_shapes_and_classes_apart(read):
    shapes = [
        {key: value for key, value in each.items() if key != "rectanglelabels"} for each in minimal("a")
    ]
    labels = [shape | {"labels": [box[0]]} for shape, box in zip(shapes, BOXES["a"], strict=True)]
    assert read({"export.json": [{"ocr": "a.jpg", "bbox": shapes, "label": labels[::-1]}]}) == expected("a")


@pytest.mark.parametrize(
    ("data", "first", "second"),
    [
        ({"image": "a.jpg", "other": "b.jpg"}, {"to_name": "image"}, {"to_name": "other"}),
        ({"pages": ["a.jpg", "b.jpg"]}, {"item_index": 0}, {"item_index": 1}),
    ],
)
def test_each_region_goes_to_its_own_image_of_a_task(read, data, first, second):
    assert read(task(data, *results("b", **second), *results("a", **first))) == expected("ab")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"image": "a.jpg", "other": "b.jpg"}, "does not name one image"),
        ({"image": ["a.jpg", "b.jpg"]}, "item_index"),
    ],
)
def test_a_region_that_could_be_on_either_image_is_refused(read, data, cause):
    with pytest.raises(DataError, match=cause):
        read(task(data, *results("a", to_name="right")))


def test_nested_choices_are_no_obstacle(read):
    choice = region({"choices": [["outdoor", "night"]]}, "choices")
    assert read(task({"image": "a.jpg"}, *results("a"), choice)) == expected("a")


def brushed(mask, repeats):
    """A mask as Label Studio packs it: short runs as literals, unless all are to be `repeats`."""
    samples = np.repeat(mask.ravel(), 4).tolist()
    bits = f"{len(samples):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for value, run in groupby(samples):
        length = len(list(run))
        if repeats or length > 256:
            bits += f"111{length - 1:016b}{value:08b}"
        else:
            bits += f"010{length - 1:08b}" + f"{value:08b}" * length
    return [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]


@pytest.mark.parametrize("repeats", [True, False])
@pytest.mark.parametrize("box", [(10, 20, 50, 60), (0, 3, 100, 9), (99, 79, 100, 80)])
def test_a_brush_region_gives_its_box(read, box, repeats):
    mask = np.zeros((80, 100), np.uint8)
    mask[box[1] : box[3], box[0] : box[2]] = 255
    painted = region({"format": "rle", "rle": brushed(mask, repeats), "brushlabels": ["cat"]}, "brushlabels")
    assert read(task({"image": "a.jpg"}, painted)) == {"a": [("cat", *box)]}


def test_a_damaged_brush_region_is_refused(read):
    cut = brushed(np.eye(80, 100, dtype=np.uint8), True)[:20]
    with pytest.raises(DataError, match="brush region is damaged"):
        read(task({"image": "a.jpg"}, region({"rle": cut, "brushlabels": ["cat"]})))


@pytest.mark.parametrize("prefix", ["0a1b2c3d-", "0a1b2c3d__"])
def test_label_files_may_have_an_uploads_prefix(read, prefix):
    labels = {f"labels/{prefix}{stem}.txt": yolo(stem) for stem in "abc"}
    assert read(labels | {"classes.txt": "cat\ndog"}) == BOXES


def test_two_uploads_of_one_name_never_share_an_image(read):
    labels = {
        "labels/0a1b2c3d-a.txt": yolo("a"),
        "labels/1a1b2c3d-a.txt": yolo("b"),
        "labels/c.txt": yolo("c"),
    }
    assert read(labels | {"classes.txt": "cat\ndog"}) == expected("c")


@pytest.mark.parametrize(
    "document",
    [
        with_attributes(lambda name: {"name": "not_defined", "type": name, "image_quality": {"good": True}}),
        with_attributes(lambda name: {"pet": name, "model_score": "0.8", "notes": "blurred"}),
        {
            "_via_img_metadata": with_attributes(lambda name: {"kind": str(1 + (name == "dog"))}),
            "_via_attributes": {"region": {"kind": {"type": "radio", "options": {"1": "cat", "2": "dog"}}}},
        },
    ],
)
def test_vias_class_is_the_attribute_that_tells_objects_apart(read, document):
    assert read({"via.json": document}) == BOXES


def test_two_via_images_of_one_name_are_refused(read):
    a, b = via("ab").values()
    with pytest.raises(DataError, match="two images called"):
        read({"via.json": {"1": a | {"size": 1}, "2": b | {"filename": "a.jpg", "size": 2}}})


def test_cvats_tags_and_skeletons_are_no_classes(tmp_path):
    others = {
        "blurry": "<type>tag</type>",
        "body": "<type>skeleton</type>",
        "1": "<parent>body</parent>",
        "wire": "",
        "fox": "",
    }
    labels = "".join(f"<label><name>{name}</name>{more}</label>" for name, more in others.items())
    text = (
        cvat()
        .replace("</labels>", f"{labels}</labels>")
        .replace("</image>", '<polyline label="wire"/></image>')
    )
    dataset = load_dataset(write(tmp_path, splitless("cvat") | {"annotations.xml": text}))
    assert dataset.classes == ("cat", "dog", "fox")
    assert counts(dataset)[Kind.NOT_A_CLASS] == 4


@pytest.mark.parametrize("is_crowd", [False, True])
def test_a_mask_in_cvats_coco_export_is_one_object_unless_it_says_otherwise(tmp_path, is_crowd):
    document = coco()
    mask = {"iscrowd": 1, "segmentation": {"size": [80, 100], "counts": [8000]}}
    document["annotations"][0] |= mask | {"attributes": {"occluded": False, "is_crowd": is_crowd}}
    dataset = load_dataset(write(tmp_path, splitless("coco") | {"result.json": document}))
    assert dataset.splits["train"].crowd.sum() == is_crowd


@pytest.mark.parametrize(
    ("format", "change", "unused"),
    [
        ("yolo", {"labels/b.txt": "0 .1 .1 .5 .2 .3 .6"}, "task=masks"),
        (
            "coco",
            {"result.json": coco() | {"annotations": [coco()["annotations"][0] | {"keypoints": [1, 2, 2]}]}},
            "task=keypoints",
        ),
    ],
)
def test_labels_besides_boxes_are_named_as_unused(tmp_path, format, change, unused):
    [problem] = load_dataset(write(tmp_path, splitless(format) | change)).problems
    assert problem.kind is Kind.UNUSED_FIELD
    assert unused in problem.detail


def test_labelmes_embedded_images_are_used_and_the_folder_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTOR_CACHE", str(tmp_path / "cache"))
    files = {
        f"{stem}.json": labelme(stem) | {"imageData": base64.b64encode(picture(stem)).decode()}
        for stem in "abc"
    }
    root = write(tmp_path / "set", files)
    load_dataset(root)
    shutil.rmtree(tmp_path / "cache" / "embedded")
    index = load_dataset(root).splits["train"]
    assert contents(index) == BOXES
    assert index.path(1).read_bytes() == picture("b")
    assert sorted(path.name for path in root.iterdir()) == list(files)
