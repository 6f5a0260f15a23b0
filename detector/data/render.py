"""Rendering a plan: each visible image is resampled once, straight into the uint8 output."""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from detector.data.plan import Matrix, Plan, Tile, fitted_size, hulls, scaling, translation
from detector.structures import Image, Size

PADDING = 114

Reader = Callable[[int], tuple[Image, Sequence[int]]]
"""An image's pixels, perhaps decoded at a reduced size, and the (height, width) that its labels refer to."""


def render(plan: Plan, read: Reader) -> Image:
    image = _draw(plan.tiles, plan.size, read)
    if plan.blended:
        cv2.addWeighted(image, 0.5, _draw(plan.blended, plan.size, read), 0.5, 0, dst=image)
    if any(plan.hsv):
        _shift_hsv(image, *plan.hsv)
    return image


def letterbox(image: Image, fit: Size, canvas: Size, image_size: Sequence[int] | None = None) -> Image:
    """The image as a network sees it outside training: scaled into `fit`, top-left on a padded `canvas`."""
    height, width = fitted_size(image_size or image.shape[:2], fit)
    output = _blank(canvas)
    cv2.resize(image, (width, height), dst=output[:height, :width], interpolation=cv2.INTER_LINEAR)
    return output


def _blank(size: Size) -> Image:
    return np.full((*size, 3), PADDING, np.uint8)


def _draw(tiles: Sequence[Tile], size: Size, read: Reader) -> Image:
    output = _blank(size)
    for tile in tiles:
        pixels, (height, width) = read(tile.index)
        x_step, y_step = width / pixels.shape[1], height / pixels.shape[0]
        x1, y1, x2, y2 = (round(edge) for edge in tile.crop / (x_step, y_step, x_step, y_step))
        if x2 > x1 and y2 > y1:
            _paste(pixels[y1:y2, x1:x2], tile.matrix @ scaling(x_step, y_step) @ translation(x1, y1), output)
    return output


def _paste(pixels: Image, matrix: Matrix, output: Image) -> None:
    """Resample into the part of the output that the pixels cover, and leave the rest alone."""
    hull = hulls(np.array([0.0, 0.0, pixels.shape[1], pixels.shape[0]]), matrix)
    x1, y1 = (max(math.floor(edge + 1e-6), 0) for edge in hull[:2])
    x2, y2 = (math.ceil(edge - 1e-6) for edge in hull[2:])
    window = output[y1 : max(y2, 0), x1 : max(x2, 0)]
    if window.size == 0:
        return
    window_size = window.shape[1], window.shape[0]
    if (
        matrix[0, 1] == matrix[1, 0] == 0
        and np.abs(hull - (x1, y1, x1 + window_size[0], y1 + window_size[1])).max() < 1e-6
    ):
        # A whole upright image on whole pixels: resized exactly as evaluation does it.
        cv2.resize(pixels, window_size, dst=window, interpolation=cv2.INTER_LINEAR)
        if matrix[0, 0] < 0:
            cv2.flip(window, 1, dst=window)
        return
    # OpenCV puts pixel centres on whole numbers.
    shifted = translation(-x1 - 0.5, -y1 - 0.5) @ matrix @ translation(0.5, 0.5)
    cv2.warpAffine(pixels, shifted[:2], window_size, window, cv2.INTER_LINEAR, cv2.BORDER_TRANSPARENT)


def _shift_hsv(image: Image, hue: int, saturation: int, value: int) -> None:
    levels = np.arange(256)[:, None] + (hue, saturation, value)
    levels[:, 0] %= 180
    cv2.cvtColor(image, cv2.COLOR_BGR2HSV, dst=image)
    cv2.LUT(image, levels.clip(0, 255).astype(np.uint8)[None], dst=image)
    cv2.cvtColor(image, cv2.COLOR_HSV2BGR, dst=image)
