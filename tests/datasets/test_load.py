"""Whatever the files hold, the outcome is a sound index or our own error."""

import copy
import json
import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from detector.datasets import load_dataset, summarize
from detector.errors import DataError
from tests.datasets.samples import BOXES, coco, contents, csv, pictures, splitless, write, yolos

DARKNET = {
    "obj.data": "classes = 2\ntrain = data/train.txt\nnames = obj.names\n",
    "obj.names": "cat\ndog\n",
    "train.txt": "data/obj/a.jpg\ndata/obj/b.jpg\n",
    **pictures("obj", "ab"),
    **yolos("obj", "ab"),
}
TARGETS = {
    "result.json": splitless("coco"),
    "Annotations/a.xml": splitless("voc"),
    "ImageSets/Main/train.txt": splitless("voc") | {"ImageSets/Main/train.txt": "a\nb\nc\n"},
    "labels/a.txt": splitless("yolo"),
    "data.yaml": splitless("yolo"),
    "annotations.xml": splitless("cvat"),
    "images/a.json": splitless("labelme"),
    "boxes.csv": splitless("csv"),
    "project.json": splitless("labelstudio"),
    "via.json": splitless("via"),
    "createml.json": splitless("createml"),
    "second.csv": splitless("voc")
    | pictures("images", "d")
    | {"second.csv": csv("c").replace("c.jpg", "d.jpg")},
    **dict.fromkeys(["obj.data", "obj.names", "train.txt"], DARKNET),
}
KEYS_READ = {
    "images": {"id", "file_name", "width", "height"},
    "annotations": {"image_id", "category_id", "bbox", "area", "iscrowd"},
    "categories": {"id", "name"},
}
AWKWARD = [
    "",
    "nan",
    "inf",
    "-1",
    "1e308",
    "9" * 5000,
    "\0",
    "..",
    "x" * 300,
    "[]",
    "{}",
    "null",
    "#",
    "²",
    "\n",
]

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(AWKWARD)
values = scalars | st.lists(scalars, max_size=5) | st.lists(st.floats(), min_size=4, max_size=4) | st.just({})


def loads(root):
    """Whether the dataset loads. A refusal must name the place, and an index must be sound."""
    try:
        dataset = load_dataset(root)
    except DataError as error:
        refusal = str(error)
    else:
        assert all(line.isprintable() for line in summarize(dataset, (64, 64)))
        assert dataset.splits
        for index in dataset.splits.values():
            assert np.isfinite(index.boxes).all()
            assert (index.boxes[:, 2:] > index.boxes[:, :2]).all()
            assert set(index.labels) <= set(range(len(dataset.classes)))
            assert index.offsets[-1] == len(index.boxes) > 0
        return True
    assert str(root) in refusal
    return False


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TARGETS)
def test_any_bytes_in_any_file(tmp_path, name):
    original = (write(tmp_path, TARGETS[name]) / name).read_bytes()
    words = re.split(rb"([\w.]+)", original)
    edits = st.dictionaries(
        st.integers(0, len(words) - 1),
        st.sampled_from([word.encode() for word in AWKWARD]) | st.binary(),
        max_size=3,
    )

    @example(original + b"\n")
    @given(st.binary() | edits.map(lambda edit: b"".join(edit.get(i, word) for i, word in enumerate(words))))
    def check(data):
        if loads(write(tmp_path, {name: data})):
            accepted.add(data)

    accepted = set()
    assert loads(tmp_path)
    check()
    assert accepted - {original}, "every changed file was refused"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("section", ["images", "annotations", "categories"])
def test_any_value_in_any_coco_field(tmp_path, section):
    write(tmp_path, splitless("coco"))
    keys = [*coco()[section][0], "area", "iscrowd", "segmentation", "supercategory"]

    @given(st.dictionaries(st.sampled_from(keys), values, min_size=1, max_size=2))
    def check(changes):
        document = coco()
        document[section][0] |= changes
        outcomes.append(loads(write(tmp_path, {"result.json": json.dumps(document)})))
        if not changes.keys() & KEYS_READ[section]:
            assert outcomes[-1], "a field that is not read caused a refusal"

    outcomes = []
    check()
    assert set(outcomes) == {True, False}


def slots(document):
    """Every place in a JSON document that holds a value."""
    for key, value in document.items() if isinstance(document, dict) else enumerate(document):
        yield document, key
        if isinstance(value, dict | list):
            yield from slots(value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["images/a.json", "project.json", "via.json", "createml.json"])
def test_any_value_anywhere_in_json(tmp_path, name):
    write(tmp_path, TARGETS[name])

    @given(st.integers(0, len(list(slots(TARGETS[name][name]))) - 1), values)
    def check(position, value):
        document = copy.deepcopy(TARGETS[name][name])
        holder, key = list(slots(document))[position]
        holder[key] = value
        outcomes.append(loads(write(tmp_path, {name: json.dumps(document)})))

    outcomes = []
    check()
    assert set(outcomes) == {True, False}


@pytest.mark.parametrize("format", ["labelme", "csv", "labelstudio", "via", "createml"])
def test_any_boxes_are_read_as_they_were_written(tmp_path, monkeypatch, format):
    low, high = st.integers(0, 156).map(lambda n: n / 4), st.integers(164, 320).map(lambda n: n / 4)
    box = st.tuples(st.sampled_from(["cat", "007", "é 猫", "=A1", "<b>"]), low, low, high, high)

    @settings(max_examples=25)
    @given(st.lists(box, min_size=1, max_size=4), st.lists(box, max_size=4), st.lists(box, max_size=4))
    def check(a, b, c):
        for stem, boxes in zip("abc", (a, b, c), strict=True):
            monkeypatch.setitem(BOXES, stem, boxes)
        listed = {stem: boxes for stem, boxes in BOXES.items() if boxes or format != "csv"}
        assert contents(load_dataset(write(tmp_path, splitless(format))).splits["train"]) == listed

    check()
