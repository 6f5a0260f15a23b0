"""Samples of any depth, with or without transparency, to 8-bit BGR."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

BACKDROP = 114
"""What shows through transparency: the grey of the padding, on which black and white are both visible."""


def as_bgr(pixels: NDArray[Any]) -> NDArray[Any]:
    """Convert (height, width) grey, or (height, width, 3 or 4) BGR or BGRA, to (height, width, 3) BGR uint8."""
    if pixels.ndim == 2:
        return cv2.cvtColor(as_8_bits(pixels), cv2.COLOR_GRAY2BGR)
    colour, alpha = as_8_bits(pixels[..., :3]), pixels[..., 3:]
    # Some programs write an alpha channel that they never fill in.
    if not alpha.any() or alpha.min() == full_scale(alpha):
        return colour
    return on_backdrop(colour, alpha)


def on_backdrop(colour: NDArray[np.uint8], alpha: NDArray[Any]) -> NDArray[np.uint8]:
    """Blend (height, width, channels) colours with the backdrop, by (height, width, 1) alpha of any depth."""
    opacity = (alpha / np.float32(full_scale(alpha))).clip(0, 1)
    return np.rint(colour * opacity + BACKDROP * (1 - opacity)).astype(np.uint8)


def as_8_bits(samples: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale samples to 0–255. Files do not say how much of their range the sensor used, so the brightest decides."""
    if samples.dtype == np.uint8:
        return samples
    values = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    white = next((2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if high < 2**bits - 0.5), 0.0)
    # Thermal and medical images use a narrow or signed band, which would come out as one flat tone.
    if not white or low < 0 or 0 < high - low < white / 8:
        values, white = values - low, high - low or 1
    return np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8)


def full_scale(samples: NDArray[Any]) -> int:
    """Return the value that means "all" in the samples' type: 255, 65,535, or 1 for floats."""
    return np.iinfo(samples.dtype).max if samples.dtype.kind in "iu" else 1
