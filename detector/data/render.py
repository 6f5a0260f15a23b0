"""Built-in augmentation, part two: each visible image is resampled once, straight into the uint8 output."""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from detector.data.augment import Plan
from detector.data.geometry import Matrix, Tile, scaling, translation
from detector.images import Image, Size
from detector.standalone import PADDING

Reader = Callable[[int], tuple[Image, Sequence[int]]]
"""Gives an image's pixels, perhaps decoded at a reduced size, and the (height, width) that its labels refer to."""


def render(plan: Plan, read: Reader) -> Image:
    """Draw a planned sample into a new (height, width, 3) BGR image."""
    image = _draw(plan.tiles, plan.size, read)
    if plan.blended:
        cv2.addWeighted(image, 0.5, _draw(plan.blended, plan.size, read), 0.5, 0, dst=image)
    if any(plan.hsv):
        _shift_hsv(image, *plan.hsv)
    if plan.blur_sigma:
        cv2.GaussianBlur(image, (0, 0), plan.blur_sigma, dst=image)
    if plan.noise_std:
        noise = np.random.default_rng(plan.noise_seed).standard_normal(image.shape, np.float32)
        cv2.addWeighted(image, 1, noise, plan.noise_std, 0, dst=image, dtype=cv2.CV_8U)
    return image


def _draw(tiles: Sequence[Tile], size: Size, read: Reader) -> Image:
    output = np.full((*size, 3), PADDING, np.uint8)
    for number, tile in enumerate(tiles):
        pixels, (height, width) = read(tile.index)
        x_step, y_step = width / pixels.shape[1], height / pixels.shape[0]
        x1, y1, x2, y2 = (round(edge) for edge in (tile.crop / (x_step, y_step, x_step, y_step)).tolist())
        if x2 > x1 and y2 > y1:
            matrix = tile.matrix @ scaling(x_step, y_step) @ translation(x1, y1)
            _paste(pixels[y1:y2, x1:x2], matrix, output, onto_blank=number == 0)
    return output


def _paste(pixels: Image, matrix: Matrix, output: Image, onto_blank: bool) -> None:
    """Resample into the part of the output that the pixels cover."""
    if matrix[0, 0] == matrix[1, 1] == 0:  # A quarter turn is a transposition and a flip.
        pixels, matrix = np.asarray(cv2.transpose(pixels)), matrix[:, [1, 0, 2]]
    hull = _hull(pixels.shape[:2], matrix)
    x1, y1 = (max(math.floor(edge), 0) for edge in hull[:2])
    x2, y2 = (max(math.ceil(edge), 0) for edge in hull[2:])
    window = output[y1:y2, x1:x2]
    height, width = window.shape[:2]
    if window.size == 0:
        return
    if matrix[0, 1] == matrix[1, 0] == 0 and hull == [x1, y1, x1 + width, y1 + height]:
        # A whole upright image on whole pixels: resized exactly as evaluation does it.
        cv2.resize(pixels, (width, height), dst=window, interpolation=cv2.INTER_LINEAR)
        if matrix[0, 0] < 0:
            cv2.flip(window, 1, dst=window)
        if matrix[1, 1] < 0:
            cv2.flip(window, 0, dst=window)
        return
    # OpenCV puts pixel centres on whole numbers.
    shifted = (translation(-x1 - 0.5, -y1 - 0.5) @ matrix @ translation(0.5, 0.5))[:2]
    warped = cv2.warpAffine(
        pixels, shifted, (width, height), window if onto_blank else None, borderValue=(PADDING,) * 3
    )
    if not onto_blank:
        # Tiles never overlap, so their differences from the padding add up. That blends the seams, and is
        # twice as fast as OpenCV's transparent border.
        cv2.addWeighted(window, 1, warped, 1, -PADDING, dst=window)


def _hull(size: Sequence[int], matrix: Matrix) -> list[float]:
    """Return the corner box around a mapped image, rounded so that an edge on a whole pixel is recognised as one."""
    corners = [(0, 0), (size[1], 0), (0, size[0]), (size[1], size[0])]
    xs, ys = ([a * x + b * y + c for x, y in corners] for a, b, c in matrix[:2].tolist())
    return [round(edge, 6) for edge in (min(xs), min(ys), max(xs), max(ys))]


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
    cv2.add(image, np.array([abs(hue), max(saturation, 0), max(value, 0), 0.0]), dst=image)
    cv2.subtract(image, np.array([0, max(-saturation, 0), max(-value, 0), 0.0]), dst=image)
    cv2.cvtColor(image, back, dst=image)
