"""The one scaling to 8 bits that a dataset's deep images share, so that a darker frame stays darker."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.datasets.images.content import open_file
from detector.datasets.images.decode import UnreadableImage, is_deep_file
from detector.datasets.images.threads import map_within_budget, threads_for
from detector.datasets.index import Index
from detector.datasets.index_cache import cached_for_images
from detector.images import Image
from detector.standalone import PixelRange, range_for

_MOST_IMAGES = 500
"""Of each index, no more are measured."""
_NEVER_DEEP = (".jpg", ".jpeg")
_BYTES_PER_PIXEL = 48
"""Measuring takes a few copies in fp32."""
_FEWEST_LEVELS = 4
"""An image that keeps fewer of the 255 shows nothing."""
_MOST_BLANK = 0.1
"""The share of images that one scaling may leave blank."""
_STRAY = 4
"""Single pixels that widen the range by this factor are faults of the sensor."""


@dataclass(frozen=True)
class Depths:
    """The levels of a sample of deep images. Each array has a row for each image that is not of one value."""

    extremes: NDArray[np.float64]
    """(images, 2): the darkest sample and the brightest."""
    smooth_extremes: NDArray[np.float64]
    """(images, 2): likewise, without hot and dead pixels."""
    medians: NDArray[np.float64]
    has_boxes: NDArray[np.bool_]

    @classmethod
    def measure(cls, indexes: Sequence[Index]) -> Self:
        """Measure images from all over these indexes. The result for each is cached."""
        rows = np.array([row for index in indexes for row in _rows(index)]).reshape(-1, 6)
        return cls(rows[:, :2], rows[:, 2:4], rows[:, 4], rows[:, 5] > 0)

    def __len__(self) -> int:
        return len(self.medians)

    @property
    def span(self) -> tuple[float, float]:
        """The darkest and the brightest of all the images' samples."""
        exact, smooth = ((each.min(), each.max()) for each in (self.extremes, self.smooth_extremes))
        low, high = smooth if 0 < _STRAY * np.ptp(smooth) < np.ptp(exact) else exact
        return float(low), float(high)

    def choose(self, earlier: PixelRange = "each") -> PixelRange:
        """Return the range for these images: an `earlier` one if it fits, and "each" if no one range shows them all."""
        if not len(self):
            return earlier
        low, high = self.span
        if earlier != "each" and self._lost_share(earlier) <= _MOST_BLANK:
            black, white = earlier
            margin = (white - black) / 8
            if black - margin <= low and high <= white + margin and high - low >= margin:
                return earlier
        shared = range_for(low, high)
        return shared if self._lost_share(shared) <= _MOST_BLANK else "each"

    def is_hidden_by(self, pixel_range: PixelRange) -> bool:
        """Tell whether most of the images are lost in this range, as those of another depth are."""
        return self._lost_share(pixel_range) > 0.5

    def _lost_share(self, pixel_range: PixelRange) -> float:
        """Return the share of the labelled images that this range leaves blank, or mostly burnt out."""
        if pixel_range == "each" or not self.has_boxes.any():
            return 0.0
        black, white = pixel_range
        levels = np.ptp(self.extremes.clip(black, white), axis=1) * 255 / (white - black)
        return float(((levels < _FEWEST_LEVELS) | (self.medians > white))[self.has_boxes].mean())


def is_lost(image: Image) -> bool:
    """Tell whether scaling has left an image blank, or mostly burnt out."""
    return bool(np.ptp(image) < _FEWEST_LEVELS or np.count_nonzero(image == 255) > image.size / 2)


def _rows(index: Index) -> list[list[float]]:
    if not index.is_cacheable:
        return []
    spread = np.linspace(0, len(index) - 1, min(len(index), _MOST_IMAGES)).round().astype(int).tolist()
    chosen = index.select([i for i in spread if not index.files[i].lower().endswith(_NEVER_DEEP)])

    def cost(i: int) -> int:
        return _BYTES_PER_PIXEL * int(chosen.sizes[i].prod())

    def build() -> list[str]:
        threads = threads_for(chosen, most=2)
        return [
            *map(json.dumps, map_within_budget(partial(_levels, chosen), range(len(chosen)), cost, threads))
        ]

    measured = map(json.loads, cached_for_images(chosen, "depths", build) if len(chosen) else [])
    boxes = np.diff(chosen.offsets).tolist()
    return [[*levels, count] for levels, count in zip(measured, boxes, strict=True) if levels]


def _levels(index: Index, i: int) -> list[float]:
    """Return an image's part of `Depths`, or nothing if it has 8 bits or only one value."""
    samples = None
    with suppress(UnreadableImage):  # Whatever needs its pixels will say what is wrong.
        if (not index.is_file(i) or is_deep_file(index.path(i))) and (image := open_file(index, i)).is_deep:
            samples = image.deep_samples()
    if samples is None or not (is_known := np.isfinite(samples)).any():
        return []
    known = samples[is_known]
    low, high, median = float(known.min()), float(known.max()), float(np.median(known))
    smooth = cv2.medianBlur(np.where(is_known, samples, np.float32(median)), 3)
    return [low, high, float(smooth.min()), float(smooth.max()), median] if low < high else []
