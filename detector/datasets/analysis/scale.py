"""The scale at which a dataset's objects are large enough to be found, from its boxes and image sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detector.boxes import area
from detector.datasets.index import Index
from detector.images import MAX_STRIDE, Size

SMALL_BOX = 20
"""Pixels: two and a half cells of the finest grid, from which a box is placed well."""

_SMALL, _LARGE = 0.25, 0.9
"""The quantiles of the boxes that count as the small and as the large ones."""
_LEAST_ZOOM = 1.25
"""Less is not worth the slower inference."""
_LEAST_PER_CLASS = 20
"""A class with fewer boxes weighs less, so that a few stray labels decide nothing."""
_LARGEST_INPUT, _TILE_INPUT = 2048, 1024
_TILE_OVERLAP = 0.2
"""That of prediction, for the estimate of its cost."""


@dataclass(frozen=True)
class Scale:
    """How images are to be shown to the network, in place of fitting them into the training size."""

    zoom: float
    """How many times larger the objects become."""
    test_size: Size
    tile: int | None
    """The side in the image's pixels of the tiles that it is searched in, if it is too large for one input."""
    small_box: float
    """The side in pixels that the small boxes would have had."""
    cost: float
    """The network's work on a typical image, as a multiple of that at the training size."""


def choose_scale(indexes: Sequence[Index], input_size: Size) -> Scale | None:
    """Return a larger scale for objects that are small at `input_size`, or None if that size serves.

    The zoom brings the small boxes to `SMALL_BOX` pixels. It stops at the typical image's own resolution, and where
    the large boxes would fill half of a training crop. Classes weigh equally, as they do in mAP.
    """
    indexes = [index.keep_boxes(~index.crowd & (box_sides(index, input_size) > 0)) for index in indexes]
    sizes = np.concatenate([index.sizes for index in indexes])
    labels = np.concatenate([index.labels for index in indexes])
    if not len(labels):
        return None
    sides = np.concatenate([box_sides(index, input_size) for index in indexes])
    weights = 1 / np.maximum(np.bincount(labels), _LEAST_PER_CLASS)[labels]
    small, large = _quantiles(np.maximum(sides, 0.1), weights, (_SMALL, _LARGE))
    ratios = (input_size / sizes).min(axis=1)
    ratio = float(np.quantile(ratios, 0.5, method="higher"))
    zoom = min(SMALL_BOX / small, 1 / ratio, min(input_size) / 2 / large)
    if zoom < _LEAST_ZOOM:
        return None

    # Nearly every image fits. The longer side is rounded down, which keeps the scale within the resolution.
    extent = np.quantile(sizes * ratios[:, None], 0.95, axis=0) * zoom
    shrink = float((extent.max() + 1e-6) // MAX_STRIDE * MAX_STRIDE / extent.max())
    height, width = (max(math.ceil(side * shrink / MAX_STRIDE - 1e-6), 2) * MAX_STRIDE for side in extent)
    if max(height, width) <= max(_LARGEST_INPUT, 2 * max(input_size)):
        return Scale(zoom * shrink, (height, width), None, small, height * width / math.prod(input_size))
    side = max(_TILE_INPUT, *input_size)
    step = 1 - _TILE_OVERLAP
    tiles = math.prod(
        math.ceil(max(length / side - _TILE_OVERLAP, step) / step) for length in (height, width)
    )
    cost = (tiles + 1) * side**2 / math.prod(input_size)
    return Scale(zoom, (side, side), round(side / (zoom * ratio)), small, cost)


def box_sides(index: Index, input_size: Size) -> NDArray[np.float64]:
    """Return each box's side in pixels, as a square of its area, once its image is fitted into `input_size`.

    Only the part within the image counts, as in training.
    """
    owners = index.owners()
    boxes = index.boxes.clip(0, np.tile(index.sizes[owners, ::-1], 2))
    return np.sqrt(area(boxes)) * (input_size / index.sizes).min(axis=1)[owners]


def _quantiles(values: NDArray[np.float64], weights: NDArray[np.float64], at: Sequence[float]) -> list[float]:
    order = np.argsort(values)
    return values[order][np.searchsorted(np.cumsum(weights[order]) / weights.sum(), at)].tolist()
