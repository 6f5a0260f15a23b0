"""The one scaling to 8 bits that a dataset's deep images share, so that a darker frame stays darker."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.datasets.images.decode import UnreadableImage, read_deep_samples
from detector.datasets.index import Index
from detector.datasets.index_cache import cached_strings
from detector.images import Image
from detector.standalone import PixelRange, range_for

_MOST_IMAGES = 500
"""Of each index, no more are measured."""
_NEVER_DEEP = (".jpg", ".jpeg")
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
    if index.reader is not None:
        return []
    spread = np.linspace(0, len(index) - 1, min(len(index), _MOST_IMAGES)).round().astype(int).tolist()
    chosen = [i for i in spread if not index.files[i].lower().endswith(_NEVER_DEEP)]
    files, boxes = [index.files[i] for i in chosen], np.diff(index.offsets)[chosen].tolist()

    def build() -> tuple[list[str], list[str]]:
        with ThreadPoolExecutor(2) as pool:
            return [json.dumps(levels) for levels in pool.map(_levels, files)], files

    measured = map(json.loads, cached_strings(f"{files} depths", build) if files else [])
    return [[*levels, count] for levels, count in zip(measured, boxes, strict=True) if levels]


def _levels(file: str) -> list[float]:
    """Return an image's part of `Depths`, or nothing if it has 8 bits or only one value."""
    samples = None
    with suppress(UnreadableImage):  # Whatever needs its pixels will say what is wrong.
        samples = read_deep_samples(Path(file))
    if samples is None or not (is_known := np.isfinite(samples)).any():
        return []
    known = samples[is_known]
    low, high, median = float(known.min()), float(known.max()), float(np.median(known))
    smooth = cv2.medianBlur(np.where(is_known, samples, np.float32(median)), 3)
    return [low, high, float(smooth.min()), float(smooth.max()), median] if low < high else []
