"""A dataset that is drawn, not downloaded: shapes on varied backgrounds, in COCO's layout, labelled for every task."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.datasets.formats import coco
from detector.datasets.formats.output import OutputSplit
from detector.datasets.index import Dataset, Index, Record
from detector.images import Image
from detector.tasks import Skeleton

Outline = NDArray[np.float64]
"""(corners, 2): x and y."""

_SUBPIXEL_BITS = 4
_MAX_TURN = np.radians(15)
_ELONGATION = (2.2, 1)
_MAX_OVERLAP = 0.1
_MIN_CONTRAST = 70


def _star(points: int, *radii: float, turn: float = 0.0) -> Outline:
    """Corners evenly spaced around a circle, their distance cycling through `radii`."""
    angles = np.linspace(0, 2 * np.pi, points * len(radii), endpoint=False) + turn
    return np.tile(radii, points)[:, None] * np.stack([np.sin(angles), -np.cos(angles)], axis=1)


def _cross(arm: float) -> Outline:
    quarter = np.array([arm - 1j, arm - arm * 1j, 1 - arm * 1j])
    corners = np.concatenate([quarter * 1j**turns for turns in range(4)])
    return np.stack([corners.real, corners.imag], axis=1)


SHAPES = {
    "circle": _star(48, 1),
    "square": _star(4, 1, turn=np.pi / 4),
    "triangle": _star(3, 1),
    "cross": _cross(0.28),
}
SKELETON = Skeleton.of(("top", "left", "right"), edges=((0, 1), (0, 2)))
"""A shape's furthest points upwards, and down to either side, before it is turned."""


class _Shape(NamedTuple):
    label: int
    box: list[float]
    """x, y, width, height."""
    outline: Outline


def draw_shapes(
    folder: Path,
    *,
    train: int = 512,
    val: int = 64,
    test: int = 0,
    size: int = 128,
    seed: int = 0,
    elongated: bool = False,
) -> Path:
    """Draw this many images for each split, about `size` pixels a side, into `folder`, and return it.

    Shapes are about as wide as high and nearly upright, which suits keypoints. `elongated` ones lie at any angle,
    which suits rotated boxes.
    """
    for number, (split, count) in enumerate({"train": train, "val": val, "test": test}.items()):
        if count:
            _draw_split(folder, split, count, size, elongated, np.random.default_rng([seed, number]))
    return folder


def _draw_split(
    folder: Path, split: str, count: int, size: int, elongated: bool, rng: np.random.Generator
) -> None:
    (folder / split).mkdir(parents=True, exist_ok=True)
    records = []
    for image_id in range(1, count + 1):
        image, name = _background(size, rng), f"{split}_{image_id:06d}.jpg"
        shapes = _add_shapes(image, elongated, rng)
        labels, boxes, outlines = zip(*shapes, strict=True)
        record = Record(
            name,
            image.shape[:2],
            [(x, y, x + width, y + height) for x, y, width, height in boxes],
            labels,
            areas=[round(width * height, 2) for _, _, width, height in boxes],
            outlines=[[outline] for outline in outlines],
            keypoints=[_keypoints(shape) for shape in shapes],
        )
        records.append(record)
        (folder / split / name).write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
    index = Index.from_records(list(SHAPES), records, skeleton=SKELETON)
    output = OutputSplit(split, index, split, list(index.names), scores=None)
    coco.write(Dataset("drawn", folder, index.classes, {split: index}), [output], folder)


def _background(size: int, rng: np.random.Generator) -> Image:
    """A gradient or soft blotches, under a few thin lines."""
    stretch = np.exp(rng.uniform(-0.2, 0.2))
    height, width = round(size * stretch), round(size / stretch)
    cells = rng.choice([2, 2, 4, 8])
    coarse = rng.uniform(20, 235, 3) + rng.normal(0, 18, (cells, cells, 3))
    smooth = cv2.resize(coarse.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
    image = (smooth + rng.normal(0, 3, (height, width, 1))).clip(0, 255).astype(np.uint8)
    for _ in range(rng.integers(4)):
        start, stop = rng.integers(0, (width, height), (2, 2)).tolist()
        cv2.line(image, start, stop, rng.integers(256, size=3).tolist(), 1, cv2.LINE_AA)
    return image


def _add_shapes(image: Image, elongated: bool, rng: np.random.Generator) -> list[_Shape]:
    """Paint one to five shapes, and return them."""
    extent = np.array(image.shape[1::-1])
    ground = image.mean(axis=(0, 1))
    placed: list[_Shape] = []
    for _ in range(rng.integers(1, 6)):
        label = int(rng.integers(len(SHAPES)))
        outline = _pose(list(SHAPES.values())[label], rng.uniform(0.15, 0.45) * extent.min(), elongated, rng)
        span = outline.max(axis=0)
        spots = (np.concatenate([rng.uniform(0, extent - span), span]) for _ in range(10))
        box = next((box for box in spots if all(_apart(box, np.array(other.box)) for other in placed)), None)
        if box is not None:
            # OpenCV puts a pixel's centre at its index; boxes put its corner there.
            corners = np.rint((outline + box[:2] - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
            cv2.fillPoly(image, [corners], _colour_against(ground, rng), cv2.LINE_AA, _SUBPIXEL_BITS)
            box = box.round(2)
            placed.append(_Shape(label, box.tolist(), (outline / span * box[2:] + box[:2]).round(2)))
    return placed


def _keypoints(shape: _Shape) -> NDArray[np.float64]:
    """The (3, 3) points of `SKELETON`. Where two corners reach as far, the point is between them."""
    reach = _star(3, 1)[[0, 2, 1]] @ list(SHAPES.values())[shape.label].T
    furthest = np.isclose(reach, reach.max(axis=1, keepdims=True))
    points = furthest @ shape.outline / furthest.sum(axis=1, keepdims=True)
    return np.column_stack([points.round(2), [2] * len(points)])


def _pose(outline: Outline, longest: float, elongated: bool, rng: np.random.Generator) -> Outline:
    """The outline stretched, turned and scaled, with its box's corner at the origin."""
    outline, turn = (outline * _ELONGATION, np.pi) if elongated else (outline, _MAX_TURN)
    angle = rng.uniform(-turn, turn)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    posed = (outline * rng.uniform(0.85, 1.15, 2)) @ rotation
    posed -= posed.min(axis=0)
    return posed * longest / posed.max()


def _apart(first: NDArray[np.float64], second: NDArray[np.float64]) -> bool:
    shared = np.minimum(first[:2] + first[2:], second[:2] + second[2:]) - np.maximum(first[:2], second[:2])
    return bool(shared.clip(0).prod() <= _MAX_OVERLAP * min(first[2:].prod(), second[2:].prod()))


def _colour_against(ground: NDArray[np.float64], rng: np.random.Generator) -> list[float]:
    while True:
        colour = rng.uniform(0, 255, 3)
        if np.abs(colour - ground).mean() >= _MIN_CONTRAST:
            return colour.tolist()
