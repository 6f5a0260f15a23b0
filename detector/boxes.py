"""Box geometry, for NumPy arrays and tensors alike. The last axis is a box, and leading axes broadcast.

Importing this module does not import torch, so the data commands can use it too.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Boxes = TypeVar("Boxes", NDArray[Any], "Tensor")


def to_corners(boxes: Boxes) -> Boxes:
    """Convert (centre x, centre y, width, height) to (x1, y1, x2, y2)."""
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return _library(boxes).concatenate([centre - half, centre + half], axis=-1)


def to_centres(boxes: Boxes) -> Boxes:
    """Convert (x1, y1, x2, y2) to (centre x, centre y, width, height)."""
    sides = boxes[..., 2:] - boxes[..., :2]
    return _library(boxes).concatenate([boxes[..., :2] + sides / 2, sides], axis=-1)


def area(boxes: Boxes) -> Boxes:
    """Return the areas of (..., 4) corner boxes."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def iou(first: Boxes, second: Boxes) -> Boxes:
    """Return the intersection over union of corner boxes, which is 0 where both are empty."""
    xp = _library(first)
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = _coordinates(first), _coordinates(second)
    width = (xp.minimum(ax2, bx2) - xp.maximum(ax1, bx1)).clip(min=0)
    height = (xp.minimum(ay2, by2) - xp.maximum(ay1, by1)).clip(min=0)
    overlap = width * height
    return overlap / ((ax2 - ax1) * (ay2 - ay1) + 1e-16 + (bx2 - bx1) * (by2 - by1) - overlap)


def letterbox_ratio(image_size: Sequence[int], input_size: Sequence[int]) -> float:
    """Return the factor that fits an image into a network's input. Both sizes are (height, width)."""
    return min(input_size[0] / image_size[0], input_size[1] / image_size[1])


def fitted_size(image_size: Sequence[int], input_size: Sequence[int]) -> tuple[int, int]:
    """Return the (height, width) of an image once it is fitted into a network's input, truncated as YOLOX does."""
    ratio = letterbox_ratio(image_size, input_size)
    return max(int(image_size[0] * ratio), 1), max(int(image_size[1] * ratio), 1)


def _coordinates(boxes: Any) -> Any:
    """Put the coordinates first: a trailing axis of four would defeat vectorisation on large broadcasts."""
    last = boxes.ndim - 1  # Exported to ONNX, an axis of -1 would be invalid.
    return (
        np.moveaxis(boxes, last, 0) if isinstance(boxes, np.ndarray) else boxes.movedim(last, 0).contiguous()
    )


def _library(boxes: Any) -> Any:
    return np if isinstance(boxes, np.ndarray) else sys.modules["torch"]
