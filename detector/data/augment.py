"""Planning a sample: every random draw and every box, before any pixel is touched.

Coordinates are continuous: an image spans [0, width] × [0, height], and pixel centres lie at halves.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from detector.datasets.index import Index
from detector.structures import Size

Matrix = NDArray[np.float64]
"""A 3×3 affine map of (x, y, 1)."""

HSV_SHIFTS = (5, 30, 30)
_MIXUP_TRIES = 20


@dataclass(frozen=True)
class Augmentation:
    """How training images are varied. The fields are the settings of the same names."""

    mosaic_prob: float = 1.0
    mosaic_scale: tuple[float, float] = (0.1, 2.0)
    mosaic_pivot: Literal["corner", "centre"] = "corner"
    degrees: float = 10.0
    translate: float = 0.1
    shear: float = 2.0
    min_visibility: float = 0.0
    mixup_prob: float = 1.0
    mixup_scale: tuple[float, float] = (0.5, 1.5)
    hsv_prob: float = 1.0
    flip_prob: float = 0.5


@dataclass(frozen=True)
class Tile:
    """The part `crop` (x1, y1, x2, y2) of image `index`, and the map from that image to the output."""

    index: int
    crop: NDArray[np.float64]
    matrix: Matrix


@dataclass(frozen=True)
class Plan:
    size: Size
    tiles: Sequence[Tile]
    blended: Sequence[Tile]
    """Mixup: a second picture, averaged with the first."""
    hsv: tuple[int, int, int]
    targets: NDArray[np.float32]


def plan_sample(
    index: Index,
    image: int,
    size: Size,
    mosaic: bool,
    augmentation: Augmentation,
    rng: np.random.Generator,
    usable: Callable[[int], int] = int,
) -> Plan:
    """`usable` maps each chosen image to the one to use, so that a damaged file can be stood in for."""
    aug = augmentation
    flip = _mirror(size[1]) if rng.random() < aug.flip_prob else np.eye(3)
    shifts = rng.uniform(-1, 1, 3) * HSV_SHIFTS * rng.integers(2, size=3) * (rng.random() < aug.hsv_prob)
    blended = []
    if mosaic and rng.random() < aug.mosaic_prob:
        images = [usable(i) for i in (image, *rng.integers(len(index), size=3))]
        tiles = _mosaic(index, images, size, flip @ _affine(size, aug, rng), rng)
        if rng.random() < aug.mixup_prob:
            partner = usable(_labelled_image(index, rng))
            blended = [fitted(index, partner, size, flip @ _mixup_placement(size, aug.mixup_scale, rng))]
    else:
        tiles = [fitted(index, usable(image), size, flip)]
    tiles = [tile for tile in tiles if _shows(tile, size)]
    targets = [_targets(index, tile, size, aug.min_visibility) for tile in (*tiles, *blended)]
    hue, saturation, value = (int(shift) for shift in shifts)
    everything = np.concatenate([np.empty((0, 5)), *targets], dtype=np.float32)
    return Plan(size, tiles, blended, (hue, saturation, value), everything)


def fitted_size(image_size: Sequence[int], size: Size) -> Size:
    """The largest size of the image's shape that fits, truncated as YOLOX does."""
    height, width = image_size
    ratio = min(size[0] / height, size[1] / width)
    return max(int(height * ratio), 1), max(int(width * ratio), 1)


def fitted(index: Index, image: int, size: Size, then: Matrix) -> Tile:
    """The whole image, fitted into the top-left of `size` and then moved."""
    height, width = index.sizes[image].tolist()
    new_height, new_width = fitted_size((height, width), size)
    crop = np.array([0.0, 0.0, width, height])
    return Tile(image, crop, then @ scaling(new_width / width, new_height / height))


def hulls(boxes: NDArray[np.floating], matrix: NDArray[np.floating]) -> NDArray[np.float64]:
    """The upright boxes around these corner boxes once they are mapped."""
    centre = (boxes[..., :2] + boxes[..., 2:]) / 2 @ matrix[:2, :2].T + matrix[:2, 2]
    half = (boxes[..., 2:] - boxes[..., :2]) / 2 @ np.abs(matrix[:2, :2]).T
    return np.concatenate([centre - half, centre + half], axis=-1)


def scaling(x: float, y: float) -> Matrix:
    return np.array([[x, 0, 0], [0, y, 0], [0, 0, 1.0]])


def translation(x: float, y: float) -> Matrix:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])


def _mirror(width: float) -> Matrix:
    return translation(width, 0) @ scaling(-1, 1)


def _mosaic(
    index: Index, images: list[int], size: Size, affine: Matrix, rng: np.random.Generator
) -> list[Tile]:
    """Four images that meet at one point of a double-size canvas, which is never drawn."""
    canvas = np.array([0.0, 0.0, 2 * size[1], 2 * size[0]])
    x, y = int(rng.uniform(0.5, 1.5) * size[1]), int(rng.uniform(0.5, 1.5) * size[0])
    tiles = []
    for image, (left, above) in zip(images, [(1, 1), (0, 1), (1, 0), (0, 0)], strict=True):
        height, width = fitted_size(index.sizes[image].tolist(), size)
        whole = fitted(index, image, size, translation(x - left * width, y - above * height))
        crop = _clip(whole.crop, hulls(canvas, np.linalg.inv(whole.matrix)))
        tiles.append(Tile(image, crop, affine @ whole.matrix))
    return tiles


def _affine(size: Size, aug: Augmentation, rng: np.random.Generator) -> Matrix:
    """From the mosaic's canvas to the output."""
    height, width = size
    angle, shear_x, shear_y = np.radians(rng.uniform(-1, 1, 3) * (aug.degrees, aug.shear, aug.shear))
    scale = rng.uniform(*aug.mosaic_scale)
    cos, sin = scale * math.cos(angle), scale * math.sin(angle)
    turn = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    shear = np.array([[1, math.tan(shear_y), 0], [math.tan(shear_x), 1, 0], [0, 0, 1]])
    matrix = shear @ turn
    if aug.mosaic_pivot == "centre":
        matrix = translation(width / 2, height / 2) @ matrix @ translation(-width, -height)
    return translation(*rng.uniform(-aug.translate, aug.translate, 2) * (width, height)) @ matrix


def _mixup_placement(size: Size, scales: tuple[float, float], rng: np.random.Generator) -> Matrix:
    """Scale a fitted image, mirror it half the time, and crop at random what no longer fits."""
    scale = rng.uniform(*scales)
    mirror = _mirror(size[1]) if rng.random() < 0.5 else np.eye(3)
    top, left = np.floor(rng.random(2) * max(scale - 1, 0) * np.array(size))
    return translation(-left, -top) @ scaling(scale, scale) @ mirror


def _labelled_image(index: Index, rng: np.random.Generator) -> int:
    """An image with boxes, unless they are so rare that a few tries find none."""
    tries = rng.integers(len(index), size=_MIXUP_TRIES)
    return int(tries[np.argmax(index.offsets[tries + 1] > index.offsets[tries])])


def _shows(tile: Tile, size: Size) -> bool:
    """Whether the tile meets the output: two rectangles do unless an axis of either one separates them."""
    output = np.array([0.0, 0.0, size[1], size[0]])
    return bool(
        _areas(_clip(hulls(tile.crop, tile.matrix), output)) > 0
        and _areas(_clip(hulls(output, np.linalg.inv(tile.matrix)), tile.crop)) > 0
    )


def _targets(index: Index, tile: Tile, size: Size, min_visibility: float) -> NDArray[np.float64]:
    boxes, labels = index.targets(tile.index)
    cropped = _clip(boxes, tile.crop)
    moved = _clip(hulls(cropped, tile.matrix), np.array([0.0, 0.0, size[1], size[0]]))
    sides = moved[:, 2:] - moved[:, :2]
    keep = (sides.min(axis=1) > 1) & (_areas(cropped) > 0)
    if min_visibility:
        keep &= _areas(moved) >= min_visibility * _areas(hulls(boxes, tile.matrix))
    return np.column_stack([labels, moved[:, :2] + sides / 2, sides])[keep]


def _clip(boxes: NDArray[np.floating], bounds: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.minimum(np.maximum(boxes, bounds[[0, 1, 0, 1]]), bounds[[2, 3, 2, 3]])


def _areas(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
