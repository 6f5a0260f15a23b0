from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile

from detector.datasets import ImageStore, Index, Record
from detector.datasets.images.depth import Depths

RAMP = np.linspace(0, 1, 24).repeat(3)[None].repeat(16, 0)
"""Each level is three pixels wide, so none is taken for a hot pixel."""


def index_of(folder, frames, suffix=".tiff", write=cv2.imwrite):
    paths = [folder / f"{number}{suffix}" for number in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        write(str(path), frame)
    return Index.from_records(["a"], [Record(path, RAMP.shape, [[1, 1, 9, 9]], [0]) for path in paths])


def ramp(low, high, dtype=np.uint16):
    return (low + RAMP * (high - low)).astype(dtype)


def chosen(folder, frames, earlier="each"):
    return Depths.measure([index_of(folder, frames)]).choose(earlier)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix", "bands"),
    [
        *((0, 4095, np.uint16, suffix, bands) for suffix in (".png", ".tiff") for bands in (1, 3)),
        (0, 65535, np.uint16, ".pgm", 1),
        (29_000, 29_400, np.uint16, ".png", 1),
        (-1000, 3000, np.int16, ".tiff", 1),
        (0, 255, np.float32, ".tiff", 1),
        (0, 1, np.float32, ".tiff", 1),
    ],
)
def test_a_darker_frame_stays_darker(tmp_path, low, high, dtype, suffix, bands):
    frames = [np.dstack([ramp(low, low + share * (high - low), dtype)] * bands) for share in (1, 0.2)]
    store = ImageStore(index_of(tmp_path, frames, suffix), (64, 64))
    assert [store.read(i).max() for i in range(2)] == [255, 51]


def test_the_cache_holds_each_range_apart(tmp_path):
    index = index_of(tmp_path, [ramp(0, 1000)])
    stores = [ImageStore(replace(index, pixel_range=(0, top)), (64, 64), "ram") for top in (1000, 5000)]
    assert [store.read(0).max() for store in stores] == [255, 51]


def test_a_hot_pixel_does_not_darken_the_dataset(tmp_path):
    hot = ramp(0, 4000)
    hot[5, 5] = 65535
    assert chosen(tmp_path, [hot, ramp(0, 900)]) == (0, 4095)


def test_missing_values_do_not_widen_the_range(tmp_path):
    frames = [ramp(280, 300, np.float32), ramp(280, 290, np.float32)]
    frames[0][:4], frames[1][:4] = np.nan, -9999
    index = index_of(
        tmp_path, frames, write=lambda *file: tifffile.imwrite(*file, extratags=[(42113, "s", 0, "-9999")])
    )
    assert Depths.measure([index]).choose() == (280, 300)


def test_images_that_no_range_shows_together_are_scaled_apart(tmp_path):
    assert chosen(tmp_path, [ramp(0, 60_000), ramp(0, 1, np.float32)]) == "each"


def test_images_of_8_bits_have_no_say(tmp_path):
    assert chosen(tmp_path, [ramp(0, 255, np.uint8), ramp(29_000, 29_400)]) == (29_000, 29_400)
    assert chosen(tmp_path, [ramp(0, 255, np.uint8)]) == "each"


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (ramp(0, 900), (0, 4095)),
        (ramp(0, 255, np.uint8), (0, 4095)),
        (ramp(0, 60_000), (0, 65535)),
        (ramp(0, 1, np.float32), (0, 1)),
        (ramp(3000, 3100), (3000, 3100)),
    ],
    ids=["darker", "8 bits", "deeper", "fractions", "a narrow band"],
)
def test_an_earlier_range_stays_where_it_fits(tmp_path, frame, expected):
    assert chosen(tmp_path, [frame], earlier=(0, 4095)) == expected
