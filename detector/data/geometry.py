"""Affine maps, and the tiles that a sample is made of.

Coordinates are continuous: an image spans [0, width] × [0, height], and pixel centres lie at halves.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]
"""A 3×3 affine map of (x, y, 1)."""


@dataclass(frozen=True)
class Tile:
    """One image's part in a sample: the `crop` (x1, y1, x2, y2) of image `index`, and its map to the output."""

    index: int
    crop: NDArray[np.float64]
    matrix: Matrix


def frame(size: Sequence[int]) -> NDArray[np.float64]:
    """Return the corner box that covers an image of this (height, width)."""
    return np.array([0.0, 0.0, size[1], size[0]])


def scaling(x: float, y: float) -> Matrix:
    """Return the matrix that scales about the origin."""
    return np.array([[x, 0, 0], [0, y, 0], [0, 0, 1.0]])


def translation(x: float, y: float) -> Matrix:
    """Return the matrix that shifts right and down."""
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])
