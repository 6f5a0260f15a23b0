"""Built-in augmentation, part one: planning a sample's random draws and boxes before any pixel is touched.

All geometry ends up in one matrix for each image, so `render` resamples it only once. A sample's tiles are
worked on together, since a NumPy call costs the same for one box as for a hundred.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detector.boxes import area, clip, hulls
from detector.data.crops import Crops
from detector.data.geometry import Matrix, Tile, frame, scaling, translation
from detector.data.seeding import draw_seed
from detector.datasets.index import Index
from detector.datasets.summary import MIN_BOX
from detector.images import Size
from detector.objects import Objects
from detector.standalone import fitted_size

_BLUR_SIGMA = (0.5, 2.0)
_NOISE_STD = (2.0, 15.0)
_MIXUP_TRIES = 20


@dataclass(frozen=True)
class Augmentation:
    """The built-in augmentation of training images. The fields are the settings of the same names."""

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
    vflip_prob: float = 0.0
    rot90_prob: float = 0.0
    """The chance of a turn by one, two or three quarters."""
    hsv_strength: tuple[float, float, float] = (5, 30, 30)
    """The greatest shifts of hue (180 go round the circle), saturation and value (both out of 255)."""
    blur_prob: float = 0.0
    noise_prob: float = 0.0
    mixup_flip_prob: float | None = None
    """By default a half, and 0 if `flip_prob` is."""


@dataclass(frozen=True)
class Plan:
    """Everything that was drawn at random for one sample. `render` turns it into pixels."""

    size: Size
    tiles: Sequence[Tile]
    """The images that show: one, or up to four in a mosaic."""
    blended: Sequence[Tile]
    """Mixup: a second image, averaged with the first."""
    hsv: Sequence[int]
    """The shifts of hue, saturation and value."""
    objects: Objects
    """The ground truth, in the sample's pixels."""
    blur_sigma: float
    """Of Gaussian blur, in pixels; 0 for none."""
    noise_std: float
    """Of Gaussian noise, in grey levels; 0 for none."""
    noise_seed: int

    @property
    def all_tiles(self) -> list[Tile]:
        """The `tiles`, and then the `blended`."""
        return [*self.tiles, *self.blended]


def plan_sample(
    index: Index,
    image: int,
    size: Size,
    mosaic: bool,
    aug: Augmentation,
    rng: np.random.Generator,
    damaged: Container[int] = (),
    window: Sequence[int] = (),
    crops: Crops | None = None,
) -> Plan:
    """Draw the augmentation of one image at `size`, and work out its ground-truth boxes.

    Without `mosaic` there is no mosaic, affine map or mixup. Their other images come from the `window`, or else from
    the whole index. With `crops`, a part of each image takes the place of the whole. Where a `damaged` image is
    drawn, the next one in the index stands in for it. Stored runs resume into the same batches only while the draws
    from `rng` keep their order.
    """

    def alone(image: int, then: Matrix) -> Tile:
        if crops is None:
            return _fitted_tile(index, image, upright, then)
        return crops.tile(index, image, frame(upright), then, size, rng)

    extras = _extras(aug, rng)
    upright, orient = _orientation(size, rng.random() < aug.flip_prob, extras.vflip, extras.turns)
    hsv = rng.uniform(-1, 1, 3) * aug.hsv_strength * rng.integers(2, size=3)
    if rng.random() >= aug.hsv_prob:
        hsv[:] = 0
    neighbours = [other for other in window if other != image]
    image = _next_readable(image, index, damaged)
    blended = []
    if mosaic and rng.random() < aug.mosaic_prob:
        images = [image, *(_next_readable(i, index, damaged) for i in _partners(index, neighbours, rng))]
        affine = orient @ _affine(upright, aug, rng)
        if crops is None:
            tiles = _mosaic(index, images, upright, affine, rng)
        else:
            quadrants = zip(images, _quadrants(upright, rng), strict=True)
            tiles = [crops.tile(index, each, region, affine, size, rng) for each, region in quadrants]
        if rng.random() < aug.mixup_prob:
            partner = _next_readable(_labelled_image(index, neighbours, rng), index, damaged)
            blended = [alone(partner, orient @ _mixup_placement(upright, aug, rng))]
    else:
        tiles = [alone(image, orient)]
    tiles = _visible(tiles, size)
    objects = _objects(index, [*tiles, *blended], size, aug.min_visibility)
    return Plan(
        size,
        tiles,
        blended,
        hsv.astype(int).tolist(),
        objects,
        extras.blur_sigma,
        extras.noise_std,
        extras.noise_seed,
    )


class _Extras(NamedTuple):
    """The draws of the augmentations that most runs do without."""

    vflip: bool = False
    turns: int = 0
    blur_sigma: float = 0
    noise_std: float = 0
    noise_seed: int = 0


def _extras(aug: Augmentation, rng: np.random.Generator) -> _Extras:
    """Each has a generator of its own, so that switching it on changes no other draw."""
    if not (aug.vflip_prob or aug.rot90_prob or aug.blur_prob or aug.noise_prob):
        return _Extras()
    vflip, rot90, blur, noise = rng.spawn(4)
    return _Extras(
        vflip=vflip.random() < aug.vflip_prob,
        turns=int(rot90.integers(1, 4)) if rot90.random() < aug.rot90_prob else 0,
        blur_sigma=blur.uniform(*_BLUR_SIGMA) if blur.random() < aug.blur_prob else 0,
        noise_std=noise.uniform(*_NOISE_STD) if noise.random() < aug.noise_prob else 0,
        noise_seed=draw_seed(noise),
    )


def _fitted_tile(index: Index, image: int, size: Size, then: Matrix) -> Tile:
    """Fit the whole image into the top-left of `size`, and `then` move it."""
    height, width = index.sizes[image].tolist()
    new_height, new_width = fitted_size((height, width), size)
    return Tile(image, frame((height, width)), then @ scaling(new_width / width, new_height / height))


def _mirror(width: float) -> Matrix:
    return translation(width, 0) @ scaling(-1, 1)


def _orientation(size: Size, flip: bool, vflip: bool, turns: int) -> tuple[Size, Matrix]:
    """Return the size to lay a sample out at, and the map that flips it and turns it anticlockwise into `size`.

    An odd number of quarter turns swaps height and width, so a sample that is not square starts out transposed.
    """
    matrix = np.eye(3)
    for _ in range(turns):  # From the output backwards.
        matrix = matrix @ np.array([[0, 1, 0], [-1, 0, size[0]], [0, 0, 1]])
        size = size[1], size[0]
    if vflip:
        matrix = matrix @ translation(0, size[0]) @ scaling(1, -1)
    if flip:
        matrix = matrix @ _mirror(size[1])
    return size, matrix


def _mosaic(
    index: Index, images: list[int], size: Size, affine: Matrix, rng: np.random.Generator
) -> list[Tile]:
    """Place four images so that they meet at one point of a double-size canvas, which is never drawn."""
    x, y = _meeting_point(size, rng)
    crops, matrices = [], []
    for image, (is_left, is_above) in zip(images, [(1, 1), (0, 1), (1, 0), (0, 0)], strict=True):
        height, width = index.sizes[image].tolist()
        new_height, new_width = fitted_size((height, width), size)
        x_scale, left = new_width / width, x - is_left * new_width
        y_scale, top = new_height / height, y - is_above * new_height
        right, bottom = (2 * size[1] - left) / x_scale, (2 * size[0] - top) / y_scale
        crops.append(
            (max(-left / x_scale, 0), max(-top / y_scale, 0), min(right, width), min(bottom, height))
        )
        matrices.append(((x_scale, 0, left), (0, y_scale, top), (0, 0, 1)))
    return list(map(Tile, images, np.array(crops, np.float64), affine @ np.array(matrices)))


def _meeting_point(size: Size, rng: np.random.Generator) -> tuple[int, int]:
    return int(rng.uniform(0.5, 1.5) * size[1]), int(rng.uniform(0.5, 1.5) * size[0])


def _quadrants(size: Size, rng: np.random.Generator) -> NDArray[np.float64]:
    """Cut the mosaic's canvas into four corner boxes."""
    (x, y), right, bottom = _meeting_point(size, rng), 2 * size[1], 2 * size[0]
    return np.array([(0, 0, x, y), (x, 0, right, y), (0, y, x, bottom), (x, y, right, bottom)], np.float64)


def _affine(size: Size, aug: Augmentation, rng: np.random.Generator) -> Matrix:
    """Draw the rotation, scale, shear and shift that map the mosaic's canvas to the output."""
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


def _mixup_placement(size: Size, aug: Augmentation, rng: np.random.Generator) -> Matrix:
    """Scale a fitted image, perhaps mirror it, and crop at random what no longer fits."""
    scale = rng.uniform(*aug.mixup_scale)
    usual = 0.5 if aug.flip_prob else 0.0
    chance = usual if aug.mixup_flip_prob is None else aug.mixup_flip_prob
    mirror = _mirror(size[1]) if rng.random() < chance else np.eye(3)
    top, left = np.floor(rng.random(2) * max(scale - 1, 0) * np.array(size))
    return translation(-left, -top) @ scaling(scale, scale) @ mirror


def _partners(index: Index, neighbours: list[int], rng: np.random.Generator) -> list[int]:
    """Draw a mosaic's other three images: different neighbours, or any images if there are too few of those."""
    if len(neighbours) < 3:
        return rng.integers(len(index), size=3).tolist()
    return rng.permutation(neighbours)[:3].tolist()


def _labelled_image(index: Index, neighbours: list[int], rng: np.random.Generator) -> int:
    """Draw a neighbour with boxes, or else any image with boxes, unless a few tries find none."""
    if labelled := [image for image in neighbours if index.offsets[image + 1] > index.offsets[image]]:
        return labelled[rng.integers(len(labelled))]
    tries = rng.integers(len(index), size=_MIXUP_TRIES)
    return int(tries[np.argmax(index.offsets[tries + 1] > index.offsets[tries])])


def _next_readable(image: int, index: Index, damaged: Container[int]) -> int:
    while image in damaged:
        image = (image + 1) % len(index)
    return int(image)


def _visible(tiles: Sequence[Tile], size: Size) -> list[Tile]:
    """Return the tiles that meet the output: two rectangles do unless an axis of either separates them."""
    (crops, matrices), output = _stacked(tiles), frame(size)
    visible = area(clip(hulls(crops, matrices), output)) > 0
    if matrices[:, 0, 1].any() or matrices[:, 1, 0].any():  # Otherwise they have the output's axes.
        visible &= area(clip(hulls(output, np.linalg.inv(matrices)), crops)) > 0
    return list(compress(tiles, visible))


def _objects(index: Index, tiles: Sequence[Tile], size: Size, min_visibility: float) -> Objects:
    """Return the tiles' objects, clipped to the output. Boxes of a pixel or less are dropped."""
    if not tiles:
        return index.objects(0)[:0]
    each = [index.objects(tile.index) for tile in tiles]
    crops, matrices = (part.repeat(list(map(len, each)), axis=0) for part in _stacked(tiles))
    whole = Objects.join(each)
    cropped = whole.clipped(crops)
    moved = cropped.moved(matrices).clipped(frame(size))
    keep = ((moved.boxes[:, 2:] - moved.boxes[:, :2]).min(axis=1) > MIN_BOX) & (area(cropped.boxes) > 0)
    if min_visibility:
        keep &= area(moved.boxes) >= min_visibility * area(whole.moved(matrices).boxes)
    return moved[keep]


def _stacked(tiles: Sequence[Tile]) -> tuple[NDArray[np.float64], Matrix]:
    """Return the (n, 4) crops and the (n, 3, 3) matrices."""
    return np.array([tile.crop for tile in tiles]), np.array([tile.matrix for tile in tiles])
