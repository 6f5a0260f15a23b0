"""Whatever the files hold, the outcome is a sound index or our own error."""

import json
import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from detector.datasets import load_dataset, summarize
from detector.errors import DataError
from tests.datasets.samples import coco, pictures, splitless, write, yolos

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
