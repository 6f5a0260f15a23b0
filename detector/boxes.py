"""Box geometry, for NumPy arrays and tensors alike. The last axis is a box, and leading axes broadcast.

Importing this module does not import torch, so the data commands can use it too.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Boxes = TypeVar("Boxes", NDArray[Any], "Tensor")

_STARTS, _ENDS = np.array([0, 1, 0, 1]), np.array([2, 3, 2, 3])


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


def corner_points(boxes: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return the (n, 4, 2) corners of (n, 4) corner boxes, clockwise from the top left."""
    return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def hulls(boxes: NDArray[np.floating], matrix: NDArray[np.floating]) -> NDArray[np.float64]:
    """Map (..., 4) corner boxes by (..., 3, 3) affine matrices, and return the upright boxes around them."""
    start, end, linear = boxes[..., :2, None], boxes[..., 2:, None], matrix[..., :2, :2]
    centre = linear @ ((start + end) / 2) + matrix[..., :2, 2:]
    half = np.abs(linear) @ ((end - start) / 2)
    return np.concatenate([centre - half, centre + half], axis=-2)[..., 0]


def clip(boxes: NDArray[np.floating], bounds: NDArray[Any]) -> NDArray[np.float64]:
    """Clip (..., 4) corner boxes to others."""
    return np.minimum(np.maximum(boxes, bounds.take(_STARTS, -1)), bounds.take(_ENDS, -1))


def _coordinates(boxes: Any) -> Any:
    """Put the coordinates first: a trailing axis of four would defeat vectorisation on large broadcasts."""
    last = boxes.ndim - 1  # Exported to ONNX, an axis of -1 would be invalid.
    return (
        np.moveaxis(boxes, last, 0) if isinstance(boxes, np.ndarray) else boxes.movedim(last, 0).contiguous()
    )


def _library(boxes: Any) -> Any:
    return np if isinstance(boxes, np.ndarray) else sys.modules["torch"]
