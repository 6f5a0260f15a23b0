"""Built-in augmentation, part two: each visible image is resampled once, and the patches make the uint8 output.

Resampling and composing are apart, so that an image can give its patches to a whole batch and then be let go.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.data.augment import Plan
from detector.data.geometry import Tile
from detector.images import Image, Size
from detector.standalone import PADDING

_Affine = NDArray[np.float64]
"""The first two rows of a `Matrix`."""


class Patch(NamedTuple):
    """A tile's pixels, padded to an upright rectangle of the output, and that rectangle."""

    pixels: Image
    """BGR, perhaps with a fourth channel that means nothing."""
    corners: tuple[int, int, int, int]


_NOTHING = Patch(np.empty((0, 0, 3), np.uint8), (0, 0, 0, 0))


def resample(tile: Tile, pixels: Image, labelled_size: Sequence[int], size: Size) -> Patch:
    """Return what a tile shows in an output of `size`. Its image's `pixels` may have been decoded at a reduced size."""
    x_step, y_step = labelled_size[1] / pixels.shape[1], labelled_size[0] / pixels.shape[0]
    x1, y1, x2, y2 = (round(edge) for edge in (tile.crop / (x_step, y_step, x_step, y_step)).tolist())
    if x2 <= x1 or y2 <= y1:
        return _NOTHING
    to_labels = np.array([[x_step, 0, x1 * x_step], [0, y_step, y1 * y_step], [0, 0, 1]])
    return _patch(pixels[y1:y2, x1:x2], tile.matrix[:2] @ to_labels, size)


def compose(plan: Plan, patches: Sequence[Patch]) -> Image:
    """Draw a planned sample into a new (height, width, 3) BGR image, given a patch for each of `plan.all_tiles`."""
    image = _join(patches[: len(plan.tiles)], plan.size)
    if plan.blended:
        cv2.addWeighted(image, 0.5, _join(patches[len(plan.tiles) :], plan.size), 0.5, 0, dst=image)
    if any(plan.hsv):
        _shift_hsv(image, *plan.hsv)
    if plan.blur_sigma:
        cv2.GaussianBlur(image, (0, 0), plan.blur_sigma, dst=image)
    if plan.noise_std:
        noise = np.random.default_rng(plan.noise_seed).standard_normal(image.shape, np.float32)
        cv2.addWeighted(image, 1, noise, plan.noise_std, 0, dst=image, dtype=cv2.CV_8U)
    return image


def _patch(pixels: Image, matrix: _Affine, size: Size) -> Patch:
    if matrix[0, 0] == matrix[1, 1] == 0:  # A quarter turn is a transposition and a flip.
        pixels, matrix = np.asarray(cv2.transpose(pixels)), matrix[:, [1, 0, 2]]
    hull = _hull(pixels.shape[:2], matrix)
    x1, y1 = max(math.floor(hull[0]), 0), max(math.floor(hull[1]), 0)
    x2, y2 = min(math.ceil(hull[2]), size[1]), min(math.ceil(hull[3]), size[0])
    if x2 <= x1 or y2 <= y1:
        return _NOTHING
    if hull != [x1, y1, x2, y2] or matrix[0, 1] or matrix[1, 0]:
        return Patch(_warp(pixels, matrix, x1, y1, (y2 - y1, x2 - x1)), (x1, y1, x2, y2))
    # A whole upright image on whole pixels: resized exactly as evaluation does it.
    resized = np.asarray(cv2.resize(pixels, (x2 - x1, y2 - y1), interpolation=cv2.INTER_LINEAR), np.uint8)
    if matrix[0, 0] < 0:
        cv2.flip(resized, 1, dst=resized)
    if matrix[1, 1] < 0:
        cv2.flip(resized, 0, dst=resized)
    return Patch(resized, (x1, y1, x2, y2))


def _warp(pixels: Image, matrix: _Affine, left: int, top: int, size: Size) -> Image:
    """OpenCV warps four channels twice as fast as three, so the part that shows is given a fourth."""
    (a, b, c), (d, e, f) = matrix.tolist()
    # OpenCV puts pixel centres on whole numbers.
    shifted = np.array([[a, b, c + (a + b - 1) / 2 - left], [d, e, f + (d + e - 1) / 2 - top]])
    height, width = pixels.shape[:2]
    x1, y1, x2, y2 = (max(math.floor(edge), 1) for edge in _hull(size, cv2.invertAffineTransform(shifted)))
    shown = np.s_[min(y1, height) - 1 : y2 + 3, min(x1, width) - 1 : x2 + 3]
    wide = np.empty((height, width, 4), np.uint8)
    cv2.cvtColor(pixels[shown], cv2.COLOR_BGR2BGRA, dst=wide[shown])
    return np.asarray(cv2.warpAffine(wide, shifted, size[::-1], borderValue=(PADDING,) * 4))


def _hull(size: Sequence[int], matrix: NDArray[Any]) -> list[float]:
    """Return the corner box around a mapped image, rounded so that an edge on a whole pixel is recognised as one."""
    (height, width), ((a, b, c), (d, e, f)) = size, matrix.tolist()
    xs = c, c + a * width, c + b * height, c + a * width + b * height
    ys = f, f + d * width, f + e * height, f + d * width + e * height
    return [round(edge, 6) for edge in (min(xs), min(ys), max(xs), max(ys))]


def _join(patches: Sequence[Patch], size: Size) -> Image:
    """Tiles never overlap, so where their patches do, the differences from the padding add up. That blends seams."""
    output = np.full((*size, 3), PADDING, np.uint8)
    patches = [patch for patch in patches if patch.pixels.size]
    for number, (pixels, (left, top, right, bottom)) in enumerate(patches):
        cv2.cvtColor(pixels, cv2.COLOR_BGRA2BGR, dst=output[top:bottom, left:right])
        for earlier, (x, y, x2, y2) in patches[:number]:
            x1, y1, x2, y2 = max(x, left), max(y, top), min(x2, right), min(y2, bottom)
            if x2 > x1 and y2 > y1:
                below = cv2.cvtColor(earlier[y1 - y : y2 - y, x1 - x : x2 - x], cv2.COLOR_BGRA2BGR)
                cv2.addWeighted(output[y1:y2, x1:x2], 1, below, 1, -PADDING, dst=output[y1:y2, x1:x2])
    return output


def _shift_hsv(image: Image, hue: int, saturation: int, value: int) -> None:
    """Shift the colours in place. Hue is in OpenCV's units, of which 180 go round the circle.

    Saturating additions are several times faster than a look-up table, and a hue past 180 wraps by itself.
    """
    # Taking the channels in reverse negates the hue, so that it too only ever has to rise.
    there, back = (
        (cv2.COLOR_BGR2HSV, cv2.COLOR_HSV2BGR) if hue >= 0 else (cv2.COLOR_RGB2HSV, cv2.COLOR_HSV2RGB)
    )
    cv2.cvtColor(image, there, dst=image)
    if abs(hue) > 255 - 180:  # The addition would saturate before it wraps.
        image[..., 0], hue = (image[..., 0].astype(int) + abs(hue)) % 180, 0
    shift = np.array([abs(hue), saturation, value, 0.0])
    for operation, amounts in (cv2.add, shift.clip(0)), (cv2.subtract, (-shift).clip(0)):
        if amounts.any():
            operation(image, amounts, dst=image)
    cv2.cvtColor(image, back, dst=image)
