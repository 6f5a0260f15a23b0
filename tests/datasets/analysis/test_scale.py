import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.datasets import Index, Record
from detector.datasets.analysis.findings import scale_finding
from detector.datasets.analysis.scale import SMALL_BOX, choose_scale

PRESET = (416, 416)


def index_of(size, sides, labels=None, images=30):
    """Like images, each with a square box of every side."""
    boxes = [(0, 0, side, side) for side in sides]
    return Index.from_records(["a", "b"], [Record("x", size, boxes, labels or [0] * len(sides))] * images)


def test_small_objects_in_wide_frames_get_the_frames_own_size_and_shape():
    scale = choose_scale([index_of((720, 1280), [12, 30])], PRESET)
    assert scale.test_size == (736, 1280)
    assert scale.tile is None
    assert scale.zoom == pytest.approx(1280 / 416)
    assert scale.cost == pytest.approx(736 * 1280 / 416**2)


@pytest.mark.parametrize(
    "index",
    [
        pytest.param(index_of((720, 1280), [80, 200]), id="large objects"),
        pytest.param(index_of((200, 200), [3, 5]), id="no more resolution"),
        pytest.param(index_of((720, 1280), [12, 700]), id="objects that would not fit a crop"),
        pytest.param(index_of((720, 1280), []), id="no boxes"),
    ],
)
def test_the_presets_size_stays_where_a_larger_one_would_not_help(index):
    assert choose_scale([index], PRESET) is None


def test_a_rare_small_class_counts_as_much_as_a_common_one_but_a_stray_label_does_not():
    common = index_of((720, 1280), [90] * 20)
    assert choose_scale([common, index_of((720, 1280), [10], [1])], PRESET) is not None
    assert choose_scale([common, index_of((720, 1280), [10], [1], images=2)], PRESET) is None


def test_frames_too_large_for_one_input_are_tiled_at_the_same_scale():
    scale = choose_scale([index_of((4000, 6000), [25])], PRESET)
    assert 25 * scale.test_size[0] / scale.tile == pytest.approx(SMALL_BOX, abs=0.1)
    assert scale.cost > 4000 * 6000 * (SMALL_BOX / 25 / 416) ** 2


def test_objects_under_a_pixel_are_not_said_to_have_none():
    assert "only 0.42 pixels" in scale_finding([index_of((8000, 8000), [8])], PRESET).fact


@given(st.integers(640, 5000), st.integers(640, 5000), st.integers(2, 14))
def test_the_scale_grows_but_never_passes_the_images_resolution(height, width, side):
    scale = choose_scale([index_of((height, width), [side])], PRESET)
    shown = (
        scale.test_size[0] / scale.tile if scale.tile else min(np.divide(scale.test_size, (height, width)))
    )
    assert 416 / max(height, width) < shown <= 1
    assert not np.any(np.mod(scale.test_size, 32))


@pytest.mark.parametrize("stray", [(1270, 710, 4000, 3000), (-3000, -3000, 12, 12), (2000, 2000, 4000, 4000)])
def test_what_lies_outside_the_image_does_not_count(stray):
    index = Index.from_records(["a"], [Record("x", (720, 1280), [(0, 0, 12, 12), stray], 0)] * 30)
    assert choose_scale([index], PRESET).test_size == (736, 1280)
