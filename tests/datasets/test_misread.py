"""Boxes that their images show to be misread are refused, and those that merely overhang are not."""

import numpy as np
import pytest

from detector.datasets import load_dataset
from detector.datasets.problems import Kind
from detector.errors import DataError
from tests.datasets.samples import BOXES, counts, picture, splitless, voc, write

SIZE = np.array([100, 80])


def scattered(sides=(15, 45), count=40):
    """(count, 2) top left corners all over an image, and the boxes' sides."""
    rng = np.random.default_rng(0)
    sides = rng.uniform(*sides, (count, 2))
    return rng.uniform(0, SIZE - sides), sides


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(format, start, end):
        for stem in "abc":
            monkeypatch.setitem(BOXES, stem, [])
        BOXES["b"] = [("cat", *box) for box in np.hstack([start, end]).tolist()]
        return load_dataset(write(tmp_path, splitless(format)))

    return load


@pytest.mark.parametrize(("format", "shift", "cause"), [("yolo", -0.5, "top left"), ("coco", 0.5, "centre")])
def test_another_origin_shows_in_small_boxes_too(load, format, shift, cause):
    start, sides = scattered((3, 6), 400)
    with pytest.raises(DataError, match=f"look like the {cause}"):
        load(format, start + shift * sides, start + (1 + shift) * sides)


@pytest.mark.parametrize("format", ["voc", "csv"])
def test_a_centre_and_a_size_in_place_of_corners_are_refused(load, format):
    start, sides = scattered()
    with pytest.raises(DataError, match="look like a centre and a size"):
        load(format, start + sides / 2, sides)


def test_second_corners_in_place_of_sizes_are_refused(load):
    start, sides = scattered()
    with pytest.raises(DataError, match="look like two corners"):
        load("via", start, 2 * start + sides)


@pytest.mark.parametrize("format", ["via", "createml", "voc"])
@pytest.mark.parametrize("factor", [(2, 2), (1.3, 1.3), (2, 1)])
def test_boxes_of_larger_images_are_refused_where_no_size_says_so(load, format, factor):
    start, sides = scattered()
    with pytest.raises(DataError, match="larger images"):
        load(format, start * factor, (start + sides) * factor)


@pytest.mark.parametrize(
    "overhang",
    [
        pytest.param(lambda start, end: (start, end + np.array([0, 25])), id="hidden legs"),
        pytest.param(lambda start, end: (3 * start - SIZE, 3 * end - SIZE), id="a tile"),
        pytest.param(lambda start, end: (start / 10, 0 * end + SIZE + 1), id="large and counted from 1"),
    ],
)
def test_boxes_that_do_overhang_are_clipped(load, overhang):
    start, sides = scattered()
    assert Kind.CLIPPED_BOX in counts(load("voc", *overhang(start, start + sides)))


def test_images_that_were_stretched_to_a_larger_size_are_refused(tmp_path):
    start, sides = scattered()
    boxes = [("cat", *box) for box in np.hstack([start, start + sides]).tolist()]
    write(tmp_path, {"a.xml": voc("a", boxes), "a.jpg": picture(size=(160, 160))})
    with pytest.raises(DataError, match="cropped, stretched"):
        load_dataset(tmp_path)
