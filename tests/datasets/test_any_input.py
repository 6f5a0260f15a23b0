"""Whatever the files hold, the outcome is a sound index or our own error."""

import json
import re
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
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


def load_or_refuse(root):
    with suppress(DataError):
        dataset = load_dataset(root)
        assert all(line.isprintable() for line in summarize(dataset, (64, 64)))
        for index in dataset.splits.values():
            assert np.isfinite(index.boxes).all()
            assert (index.boxes[:, 2:] > index.boxes[:, :2]).all()
            assert set(index.labels) <= set(range(len(dataset.classes)))
            assert index.offsets[-1] == len(index.boxes)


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

    @given(st.binary() | edits.map(lambda edit: b"".join(edit.get(i, word) for i, word in enumerate(words))))
    def check(data):
        load_or_refuse(write(tmp_path, {name: data}))

    check()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("section", ["images", "annotations", "categories"])
def test_any_value_in_any_coco_field(tmp_path, section):
    write(tmp_path, splitless("coco"))
    keys = [*coco()[section][0], "area", "iscrowd", "segmentation", "supercategory"]

    @given(st.dictionaries(st.sampled_from(keys), values, min_size=1, max_size=2))
    def check(changes):
        document = coco()
        document[section][0] |= changes
        load_or_refuse(write(tmp_path, {"result.json": json.dumps(document)}))

    check()
