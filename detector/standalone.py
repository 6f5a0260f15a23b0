"""Run an export of `detector`. Copy this file to a device: it needs only NumPy, OpenCV and the export's runtime.

    python standalone.py model.onnx photo.jpg ... [--conf best | --recall 0.95]    # or model_openvino, model_ncnn, ...

or, in a program: `boxes, scores, labels = found = Model("model.onnx")(read_image("photo.jpg"))`. A model of rotated
boxes or keypoints also gives `found.shapes`, and one of masks `found.mask(i, image.shape)`.

`detector predict` and `detector eval` run exports with this very file, and checkpoints with its `search`. So a device
gets the boxes that were scored. That is why it imports nothing from the package.
"""

import argparse
import contextlib
import io
import json
import math
import os
import re
import sys
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from importlib import import_module
from itertools import islice
from pathlib import Path
from threading import Lock
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Size = tuple[int, int]
Flip = Literal["horizontal", "vertical"]
Confidence = float | str | Mapping[Any, float]
"""A number, "best", or the thresholds of some classes by name or label, as a mapping or as "cat=0.3,dog=0.1"."""
PixelRange = tuple[float, float] | Literal["each"]
"""The samples of images of more than 8 bits that become 0 and 255, or "each" to scale every image by its own."""

FORMAT_VERSION = 2
"""Of an export's metadata."""
METADATA_FILE = "metadata.json"
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
"""Without these, ONNX Runtime and OpenVINO report to their makers from their import on."""

PADDING = 114
"""The grey that fills an input where no image shows, and that shows through transparency."""
MAX_CANDIDATES = 30_000
"""With `multi_label`, only this many of an image's best go into NMS: an untrained model has a million."""
VOTING_IOU = 0.8
"""The IoU with a detection above which a candidate votes on its box."""
PAIRS_AT_A_TIME = 2**20
"""How many overlaps are held at once."""
FARTHEST = 1e6
"""Boxes are clamped to this before they are averaged: an infinite one would spoil a sum even with no weight."""
MAX_TILES = 10_000
"""An image that would be cut into more is refused."""
ONE_OBJECT_IOU = 0.65
"""The IoU above which boxes of two classes are taken for one object, unless NMS allows more within a class."""

_UNSTATED: dict[str, Any] = {
    "task": "boxes",
    "skeleton": None,
    "box_voting": False,
    "best_confidence": None,
    "settings": {},
    "lineage": None,
}
_NOT_IN_MASK = -8.0  # The logit of what a mask's patch does not cover.
_TTA_SCALE_STEP = 1.2
_SAME_OBJECT = 0.5  # The IoU above which two tiles are taken to show one object.
_TOUCH = 0.2  # With less IoU, two shapes are neighbours, however alike their upright boxes are.
_GRID = 48  # Two tiles' shapes are compared at so many points a side.
_BORDER = 0.01  # A box that ends within this share of a tile's side from its border may go on beyond it.


@dataclass(frozen=True)
class InferenceOptions:
    """All that decides which detections a network gives for an image."""

    size: Size
    """The network's input, as (height, width)."""
    confidence: float = 0.25
    """The least score that is kept, unless `class_confidence` says that for each class."""
    nms: float = 0.65
    """The IoU above which the weaker of two boxes of a class is dropped."""
    multi_label: bool = False
    """Whether an anchor gives a detection for every class, or only for its best."""
    box_voting: bool = False
    """Whether a box that NMS keeps is averaged with the candidates around it."""
    tile: int = 0
    """The side of the square tiles that are searched besides the whole image, or 0 for none."""
    overlap: float = 0.2
    """The share of their side that those tiles have in common."""
    tta: bool = False
    """Test-time augmentation: whether the boxes of up to three scaled and flipped views are fused."""
    flips: Sequence[Flip] = ()
    """Those that training used. Any other could turn one class into another."""
    labels: Sequence[int] | None = None
    """The classes to keep, if not all."""
    agnostic: bool | None = None
    """Whether NMS also drops a box that overlaps a better one of another class. With None, it does so only where both
    are one object, which thus gets one class of each of the `class_groups`."""
    clip: bool = True
    """Whether boxes are clipped to the image."""
    class_confidence: Sequence[float] | None = None
    """The least score that is kept of each class."""
    class_groups: Sequence[int] | None = None
    """Each class's group, if not all have one. Classes that share objects in the training labels are kept apart."""
    pixel_range: PixelRange = "each"
    """How images of more than 8 bits are scaled: as those that the model was trained on."""
    antialias: bool = False
    """Whether a large image is halved until it is near the input's size, as training decodes it."""

    def __post_init__(self) -> None:
        if not 0 <= self.confidence <= 1 or not 0 <= self.nms <= 1:
            raise ValueError(f"confidence and nms are from 0 to 1, but are {self.confidence} and {self.nms}.")
        if wrong := [each for each in self.class_confidence or () if not 0 <= each <= 1]:
            raise ValueError(f"A class's confidence threshold is from 0 to 1, but one is {wrong[0]}.")
        if self.tile and self.tile < 32:
            raise ValueError(f"tile is a side in pixels of at least 32, or 0 for none, but is {self.tile}.")
        if not 0 < self.overlap <= 0.9:
            raise ValueError(f"overlap is a share of the tile above 0 and up to 0.9, but is {self.overlap}.")
        ends = self.pixel_range
        if ends != "each" and (isinstance(ends, str) or np.shape(ends) != (2,) or not ends[0] < ends[1]):
            raise ValueError(f'pixel_range is (black, white), such as (0, 4095), or "each", but is {ends!r}.')

    @property
    def least_confidence(self) -> float:
        """The lowest threshold of any class. Backends cut there, and `narrow` applies each class's own."""
        return min(self.class_confidence or [self.confidence])

    def thresholds(self, classes: int) -> tuple[float, ...]:
        """Return the confidence threshold of each class."""
        return tuple(self.class_confidence or [self.confidence] * classes)

    def passes(self, scores: Array, labels: Array) -> Array:
        """Return which scores reach the threshold of their class."""
        if self.class_confidence is None:
            return scores >= self.confidence
        return scores >= np.array(self.class_confidence, scores.dtype)[labels]


class TooManyTiles(ValueError):
    """An image would be cut into more than `MAX_TILES`."""


class Geometry:
    """How the `shapes` of a task's detections are moved, compared and merged. Upright boxes have none."""

    outputs = 1
    """How many the network has."""

    def read(self, found: "Found", maps: Sequence[Array], size: Size) -> "Found":
        """Finish the shapes of what NMS has kept, given the network's further outputs for an input of `size`."""
        return found

    def moved(self, shapes: Any, scale: Array, shift: Array) -> Any:
        """Take each point p to p × `scale` + `shift`. Both are (x, y), and a negative scale mirrors."""
        return shapes

    def boxes(self, found: "Found") -> Array:
        """Return the upright boxes that go with the shapes."""
        return found.boxes

    def overlaps(self, first: "Found", second: "Found") -> Array:
        """Return the table of IoUs that NMS and voting go by."""
        return _iou(first.boxes[:, None], second.boxes)

    def suppress(self, found: "Found", threshold: float) -> Array:
        """Return the rows that NMS keeps of detections of one class, which come best first."""
        boxes = found.boxes.astype(np.float64)
        boxes[:, 2:] -= boxes[:, :2]
        ranks: Any = np.arange(len(boxes), 0, -1, dtype=np.float32)  # OpenCV would drop a score of 0.
        return np.array(cv2.dnn.NMSBoxes(boxes, ranks, 0, threshold), np.intp)  # type: ignore[arg-type]

    def mean(self, leaders: Array, votes: Array, owners: Array, weights: Array) -> Array:
        """Return each leader's shape as the mean of the `votes` that it owns, whose `weights` add up to 1."""
        shifts = np.zeros(leaders.shape)
        np.add.at(shifts, owners, ((votes - leaders[owners]).T * weights).T)
        return (leaders + shifts).astype(leaders.dtype)

    def alike(self, first: "Found", second: "Found", region: Array) -> tuple[Array, Array, Array]:
        """Return the rows of the pairs that look like one object within a corner box, and how well they agree."""
        mine, theirs = _within(first.boxes, region), _within(second.boxes, region)
        i, j = _neighbours(mine, theirs)
        agreement = _iou(mine[i], theirs[j])
        same = agreement > _SAME_OBJECT
        return i[same], j[same], agreement[same]

    def union(self, pieces: Array) -> Any:
        """Return the one shape of an object of which several tiles show a piece each, the best first."""
        return pieces[0]

    def describe(self, found: "Found", row: int) -> dict[str, Any]:
        """Return a detection's shape as entries of a JSON object."""
        return {}


@dataclass(frozen=True)
class Found:
    """The detections in one image. It unpacks as `boxes, scores, labels`."""

    boxes: Array
    """(n, 4): x1, y1, x2, y2."""
    scores: Array
    labels: Array
    shapes: Any = None
    """What the task adds: (n, 5) rotated boxes, (n, points, 3) keypoints, or (n,) `Patch`es for masks."""
    geometry: Geometry = Geometry()  # noqa: RUF009  It has no state.

    def __iter__(self) -> Iterator[Array]:
        return iter((self.boxes, self.scores, self.labels))

    def select(self, rows: Array | slice) -> "Found":
        """Return these rows of every field."""
        shapes = None if self.shapes is None else self.shapes[rows]
        return Found(self.boxes[rows], self.scores[rows], self.labels[rows], shapes, self.geometry)

    def mask(self, row: int, image_shape: Sequence[int]) -> Array:
        """Return a detection's mask as (height, width) booleans, given the `shape` of its image."""
        height, width = image_shape[:2]
        left, top, pixels = self.shapes[row].pixels(self.boxes[row].clip(0, [width, height] * 2))
        mask = np.zeros((height, width), bool)
        mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return mask

    def best_first(self) -> "Found":
        """Sort by score."""
        return self.select(np.argsort(-self.scores, kind="stable"))

    def moved(self, scale: Any = (1, 1), shift: Any = (0, 0)) -> "Found":
        """Take each point p to p × `scale` + `shift`. Both are (x, y), and a negative scale mirrors."""
        scale, shift = np.array([scale, shift], self.boxes.dtype)
        boxes = np.sort(self.boxes.reshape(-1, 2, 2) * scale + shift, axis=1).reshape(-1, 4)
        return replace(self, boxes=boxes, shapes=self.geometry.moved(self.shapes, scale, shift))

    def within(self, image_size: Sequence[int], clip: bool) -> "Found":
        """Fit the boxes to the shapes. With `clip`, they end at the image's border, and those outside are dropped."""
        boxes = self.geometry.boxes(self)
        if not clip:
            return replace(self, boxes=boxes)
        boxes = boxes.clip(0, np.array([*image_size[::-1]] * 2, boxes.dtype))
        return replace(self, boxes=boxes).select(_area(boxes) > 0)

    @staticmethod
    def join(parts: Sequence["Found"]) -> tuple["Found", Array]:
        """Return all the parts' detections, and the number of the part that each is from."""
        owners = np.repeat(np.arange(len(parts)), [len(part.scores) for part in parts])
        boxes, scores, labels = map(np.concatenate, zip(*parts, strict=True))
        shapes = None if parts[0].shapes is None else np.concatenate([part.shapes for part in parts])
        return Found(boxes, scores, labels, shapes, parts[0].geometry), owners


class Backend(Protocol):
    """A network in some runtime."""

    @property
    def resizable(self) -> bool:
        """Whether it takes inputs of any size."""

    def detect(self, images: Any, options: InferenceOptions) -> list[Found]:
        """Detect in (batch, 3, height, width) uint8 BGR images, with NMS. The boxes are in the pixels of these."""


# The shapes of the other tasks


class AreaGeometry(Geometry):
    """Shapes that cover an area. Slanted, two pieces of one have unlike upright boxes, and two neighbours like ones."""

    def covers(self, shape: Any, frame: Array) -> Array:
        """Return which points of the `_GRID` between these (2, 2) corners lie in the shape."""
        raise NotImplementedError

    def alike(self, first: Found, second: Found, region: Array) -> tuple[Array, Array, Array]:
        mine, theirs = _within(first.boxes, region), _within(second.boxes, region)
        i, j = (np.flatnonzero(_area(each) > 0) for each in (mine, theirs))
        rows, columns = np.nonzero(_iou(mine[i, None], theirs[j]))
        i, j, agreement = i[rows], j[columns], np.zeros(len(rows))
        frames = np.stack(
            [np.minimum(mine[i], theirs[j])[:, :2], np.maximum(mine[i], theirs[j])[:, 2:]], axis=1
        )
        for pair, frame in enumerate(frames):
            one, other = self.covers(first.shapes[i[pair]], frame), self.covers(second.shapes[j[pair]], frame)
            agreement[pair] = (one & other).sum() / (one | other).sum().clip(1)
        same = agreement > np.where(_iou(mine[i], theirs[j]) > _SAME_OBJECT, _TOUCH, _SAME_OBJECT)
        return i[same], j[same], agreement[same]


class RotatedGeometry(AreaGeometry):
    """Rotated boxes: centre x, centre y, width, height and angle.

    The width is the longer side. The angle turns it clockwise from the x axis, in radians from -π/2 up to π/2.
    """

    outputs = 2

    def moved(self, shapes: Array, scale: Array, shift: Array) -> Array:
        return rotated_from_corners(rotated_corners(shapes) * scale + shift)

    def boxes(self, found: Found) -> Array:
        return rotated_hulls(found.shapes)

    def overlaps(self, first: Found, second: Found) -> Array:
        return rotated_iou(first.shapes, second.shapes)

    def suppress(self, found: Found, threshold: float) -> Array:
        rows = np.arange(len(found.scores))
        kept = np.ones(len(rows), bool)
        for some in np.array_split(rows, 1 + len(rows) ** 2 // PAIRS_AT_A_TIME):
            alive = some[kept[some]]
            beats = (rotated_iou(found.shapes[alive], found.shapes) > threshold) & (alive[:, None] < rows)
            for row, beaten in zip(alive, beats, strict=True):
                if kept[row]:
                    kept[beaten] = False
        return rows[kept]

    def mean(self, leaders: Array, votes: Array, owners: Array, weights: Array) -> Array:
        """A quarter turn with swapped sides is the same box, so each vote is first written as its leader is."""
        turns = np.rint((votes[:, 4:] - leaders[owners, 4:]) / (np.pi / 2))
        sides = np.where(turns % 2, votes[:, [3, 2]], votes[:, 2:4])
        aligned = np.hstack([votes[:, :2], sides, votes[:, 4:] - turns * (np.pi / 2)])
        return rotated_from_corners(rotated_corners(super().mean(leaders, aligned, owners, weights)))

    def union(self, pieces: Array) -> Array:
        return least_rectangle(rotated_corners(pieces).reshape(-1, 2))

    def covers(self, shape: Array, frame: Array) -> Array:
        x, y = (np.linspace(frame[0], frame[1], _GRID) - shape[:2]).T
        cos, sin, y = np.cos(shape[4]), np.sin(shape[4]), y[:, None]
        return (abs(x * cos + y * sin) < shape[2] / 2) & (abs(y * cos - x * sin) < shape[3] / 2)

    def describe(self, found: Found, row: int) -> dict[str, Any]:
        return {"rotated": found.shapes[row].tolist()}


def rotated_corners(boxes: Array) -> Array:
    """Return the (n, 4, 2) corners of (n, 5) rotated boxes: clockwise, from the top left of one at the angle 0."""
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    halves = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2) * boxes[:, 2:4, None] / 2
    return boxes[:, None, :2] + np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)], boxes.dtype) @ halves


def rotated_from_corners(corners: Array) -> Array:
    """Return the (n, 5) rotated boxes with these (n, 4, 2) corners. A skewed one keeps its area and its longer axis."""
    one, other = np.moveaxis(np.array([(-1, 1, 1, -1), (-1, -1, 1, 1)], corners.dtype) @ corners / 2, 1, 0)
    area = abs(one[:, 0] * other[:, 1] - one[:, 1] * other[:, 0])
    x, y = np.where(np.hypot(*one.T) >= np.hypot(*other.T), one.T, other.T)
    width, angle = np.hypot(x, y), (np.arctan2(y, x) + np.pi / 2) % np.pi - np.pi / 2
    return np.column_stack([corners.mean(axis=1), width, area / width.clip(1e-12), angle])


def rotated_hulls(boxes: Array) -> Array:
    """Return the (n, 4) upright boxes around (n, 5) rotated ones."""
    corners = rotated_corners(boxes)
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def least_rectangle(points: Array) -> Array:
    """Return the (5,) rotated box of least area around (n, 2) points."""
    corners = cv2.boxPoints(cv2.minAreaRect((points - points[0]).astype(np.float32))) + points[0]
    return rotated_from_corners(corners[None])[0]


def rotated_iou(first: Array, second: Array, crowds: Any = False) -> Array:
    """Return the exact (n, m) IoUs of rotated boxes. With one of the `crowds`, it is the share of the first in it."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    shared = np.zeros((len(first), len(second)))
    i, j = np.nonzero(_iou(rotated_hulls(first)[:, None], rotated_hulls(second)))
    shared[i, j] = _rotated_intersection(first[i], second[j])
    own, other = first[:, 2:4].prod(axis=1, keepdims=True), second[:, 2:4].prod(axis=1)
    return shared / (np.where(crowds, own, own + other - shared) + 1e-16)


def _rotated_intersection(first: Array, second: Array) -> Array:
    """Return the area that each pair shares.

    Seen from the first box, that is the integral of y dx around the second, with x and y clamped to the first.
    """
    (x, y), cos, sin = (second - first)[:, :2].T, np.cos(first[:, 4]), np.sin(first[:, 4])
    seen = np.column_stack([x * cos + y * sin, y * cos - x * sin, second[:, 2:4], (second - first)[:, 4]])
    (x, y), right, bottom = np.moveaxis(rotated_corners(seen), 2, 0), first[:, 2:3] / 2, first[:, 3:4] / 2
    next_x, next_y = np.roll(x, -1, axis=1), np.roll(y, -1, axis=1)
    start, end = x.clip(-right, right), next_x.clip(-right, right)
    slope = (next_y - y) / np.where(start == end, 1, next_x - x)
    heights = y + slope * (np.stack([start, end]) - x)
    clamped = heights.clip(-bottom, bottom)
    [rise], [gain] = np.diff(heights, axis=0), np.diff(clamped * (heights - clamped / 2), axis=0)
    mean = np.divide(gain, rise, out=clamped[0], where=abs(rise) > 1e-6)
    return abs((mean * (end - start)).sum(axis=1))


@dataclass(frozen=True)
class KeypointGeometry(Geometry):
    """Keypoints: x, y, and the confidence that the point is there to be seen."""

    flips: Sequence[int] | None = None
    """The point that each becomes in a mirror. A model that does not know was trained, and is run, without flips."""

    outputs = 2

    def moved(self, shapes: Array, scale: Array, shift: Array) -> Array:
        if scale.prod() < 0 and self.flips:
            shapes = shapes[:, list(self.flips)]
        return np.concatenate([shapes[..., :2] * scale + shift, shapes[..., 2:]], axis=2)

    def union(self, pieces: Array) -> Array:
        return pieces[pieces[..., 2].argmax(axis=0), np.arange(pieces.shape[1])]

    def describe(self, found: Found, row: int) -> dict[str, Any]:
        return {"keypoints": found.shapes[row].tolist()}


@dataclass(frozen=True)
class Patch:
    """An object's mask, as logits at the network's resolution. Only `pixels` works at the image's."""

    logits: Array
    frame: Array
    """(2, 2): the x and y of the first and of the last corner of `logits`. In a mirror, the last comes first."""

    def pixels(self, box: Array) -> tuple[int, int, Array]:
        """Return the first column and row of the pixels whose centres lie in the object's box, and their mask."""
        left, top, right, bottom = np.ceil(box - 0.5).astype(int).tolist()
        if right <= left or bottom <= top:
            return left, top, np.zeros((0, 0), bool)
        frame = np.array([(left, top), (right, bottom)])
        return left, top, self.resampled(frame, (bottom - top, right - left), cv2.BORDER_REPLICATE) > 0

    def resampled(self, frame: Array, size: Sequence[int], border: int = cv2.BORDER_CONSTANT) -> Array:
        """Return the logits on another grid, which has this (height, width) and `frame`."""
        own = (self.frame[1] - self.frame[0]) / self.logits.shape[::-1]
        cell = (frame[1] - frame[0]) / size[::-1]
        matrix = np.column_stack([np.diag(cell / own), (frame[0] + cell / 2 - self.frame[0]) / own - 0.5])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(self.logits, matrix, (size[1], size[0]), None, flags, border, (_NOT_IN_MASK,))


class PrototypeGeometry(Geometry):
    """Masks as a network gives them: each object's coefficients for the image's (prototypes, height, width)."""

    outputs = 3

    def read(self, found: Found, maps: Sequence[Array], size: Size) -> Found:
        [prototypes] = maps
        limits, stride = np.array(prototypes.shape[:0:-1]), size[0] / prototypes.shape[1]
        starts = np.floor(found.boxes[:, :2] / stride - 0.5).clip(0, limits - 1).astype(int)
        ends = np.ceil(found.boxes[:, 2:] / stride + 0.5).clip(starts + 1, limits).astype(int)
        patches = (
            Patch(
                np.einsum("k,kyx->yx", weights, prototypes[:, y1:y2, x1:x2]),
                stride * np.array([(x1, y1), (x2, y2)]),
            )
            for weights, (x1, y1), (x2, y2) in zip(found.shapes, starts.tolist(), ends.tolist(), strict=True)
        )
        return replace(found, shapes=np.fromiter(patches, object), geometry=PatchGeometry())


class PatchGeometry(AreaGeometry):
    """Masks as a `Patch` each."""

    def moved(self, shapes: Array, scale: Array, shift: Array) -> Array:
        return np.fromiter((Patch(each.logits, each.frame * scale + shift) for each in shapes), object)

    def mean(self, leaders: Array, votes: Array, owners: Array, weights: Array) -> Array:
        means = [Patch(np.zeros_like(leader.logits), leader.frame) for leader in leaders]
        for vote, owner, weight in zip(votes, owners, weights, strict=True):
            mean = means[owner]
            mean.logits[:] += weight * vote.resampled(mean.frame, mean.logits.shape, cv2.BORDER_REPLICATE)
        return np.fromiter(means, object)

    def union(self, pieces: Array) -> Patch:
        corners = np.concatenate([piece.frame for piece in pieces])
        frame, best = np.array([corners.min(axis=0), corners.max(axis=0)]), pieces[0]
        size = np.ceil(np.ptp(frame, axis=0)[::-1] / np.ptp(best.frame, axis=0)[::-1] * best.logits.shape)
        return Patch(np.max([piece.resampled(frame, size.astype(int)) for piece in pieces], axis=0), frame)

    def covers(self, shape: Patch, frame: Array) -> Array:
        return shape.resampled(frame, (_GRID, _GRID)) > 0

    def describe(self, found: Found, row: int) -> dict[str, Any]:
        """The outermost pixels of each part and around each hole, which `cv2.fillPoly` turns into the mask."""
        left, top, pixels = found.shapes[row].pixels(found.boxes[row])
        rings, _ = cv2.findContours(pixels.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        return {"polygons": [np.add(ring[:, 0], (left, top)).tolist() for ring in rings]}


def geometry_of(task: str, skeleton: Mapping[str, Any] | None) -> Geometry:
    """Return the geometry of a network's outputs, given the `task` and the `skeleton` that its file states."""
    return {
        "boxes": Geometry(),
        "rotated": RotatedGeometry(),
        "keypoints": KeypointGeometry(skeleton["flips"] if skeleton else None),
        "masks": PrototypeGeometry(),
    }[task]


# Choosing confidence thresholds


def choose_thresholds(
    options: InferenceOptions,
    model: Mapping[str, Any],
    confidence: Confidence | None,
    recall: float | None,
    warn: Callable[[str], object],
) -> InferenceOptions:
    """Return the options with the thresholds that `confidence` or `recall` ask for. Classes left out keep theirs.

    `model` has the `classes`, `best_confidence` and `by_class` of an export's metadata.
    """
    classes, best, by_class = model["classes"], model["best_confidence"], model.get("by_class")
    if recall is not None:
        if confidence is not None:
            raise ValueError("A recall chooses the confidence thresholds. Give one or the other.")
        if by_class is None or best is None:
            raise ValueError(
                "This model holds no validated recall: training stores it in best_ckpt.pth. Give a threshold."
            )
        return replace(options, confidence=best, class_confidence=_for_recall(recall, model, warn))
    if confidence is None:
        return options
    if confidence == "best":
        if best is None:
            raise ValueError(
                "This model holds no validated confidence threshold: training stores one in best_ckpt.pth. "
                "Give a number, such as the one with the best F1 in an evaluation's report."
            )
        return replace(options, confidence=best, class_confidence=by_class and tuple(by_class["confidence"]))
    if isinstance(confidence, Mapping):
        given = list(confidence.items())
    elif isinstance(confidence, str) and "=" in confidence:
        if "".join(map("".join, entries := re.findall(r"(.+?)(=[^,=]*)(,|$)", confidence))) != confidence:
            raise ValueError(f"Thresholds by class are like cat=0.3,dog=0.1, not {confidence}.")
        given = [(name.strip(), value[1:]) for name, value, _ in entries]
    else:
        return replace(options, confidence=_probability(confidence), class_confidence=None)
    own: dict[int, float] = {}
    for name, value in given:
        if not (labels := labels_named(name, classes)):
            raise ValueError(f"The model has no class {name!r}. Its first are {', '.join(classes[:10])}.")
        if labels[0] in own:
            raise ValueError(f"The class {name!r} is given two confidence thresholds.")
        own |= dict.fromkeys(labels, _probability(value))
    before = enumerate(options.thresholds(len(classes)))
    return replace(options, class_confidence=tuple(own.get(label, each) for label, each in before))


def labels_named(name: str | int, classes: Sequence[str]) -> list[int]:
    """Return the labels that have this name, else have it in another letter case, else this number."""
    exact = [label for label, each in enumerate(classes) if each == name]
    loose = [
        label
        for label, each in enumerate(classes)
        if isinstance(name, str) and each.casefold() == name.casefold()
    ]
    return exact or loose or [label for label in range(len(classes)) if str(label) == str(name)]


def _probability(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 <= float(value) <= 1:
            return float(value)
    raise ValueError(f"A confidence threshold is a number from 0 to 1, or best, but is {value!r}.")


def _for_recall(recall: float, model: Mapping[str, Any], warn: Callable[[str], object]) -> tuple[float, ...]:
    """Return each class's highest threshold that finds this share of its validation boxes, or as many as any does.

    A class of which nothing was found takes the threshold of all boxes together.
    """
    if not 0 < recall <= 1:
        raise ValueError(f"recall is a share above 0 and up to 1, such as 0.95, but is {recall}.")
    found, boxes = (np.array(model["by_class"][key]) for key in ("true_positives", "boxes"))

    def highest(counts: Array, total: int) -> float:
        return float(np.flatnonzero(counts >= min(recall * total - 1e-9, counts[0]))[-1] / (len(counts) - 1))

    rows = list(zip(model["classes"], found, boxes, strict=True))
    if short := [f"{name} ({row[0]} of {n})" for name, row, n in rows if row[0] < recall * n - 1e-9]:
        warn(
            f"A recall of {recall:g} is out of reach for {', '.join(short)}: no threshold finds more of their "
            "validation boxes, so they get the highest that finds those."
        )
    if unknown := [name for name, _, n in rows if not n]:
        warn(f"The recall of {', '.join(unknown)} is not known, since the validation data has no such boxes.")
    common = highest(found.sum(axis=0), boxes.sum())
    return tuple(highest(row, n) if row[0] else common for _, row, n in rows)


# From a file to a network's input


def read_image(path: str | Path) -> Array:
    """Decode an image file to upright BGR or BGRA pixels of its own depth, which a `Model` scales as it was trained."""
    return decode_image(Path(path).read_bytes(), str(path))


def decode_image(encoded: bytes, name: str = "the image") -> Array:
    """Do as `read_image` does, given the file's bytes."""
    content = np.frombuffer(encoded, np.uint8)
    if not content.size or (pixels := cv2.imdecode(content, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)) is None:
        raise ValueError(f"OpenCV cannot read {name}.")
    # Any file but a JPEG may have transparency. Only this mode keeps that, and it ignores the orientation.
    stored = None if content[0] == 0xFF else cv2.imdecode(content, cv2.IMREAD_UNCHANGED)
    if stored is not None and stored.shape[2:] == (4,):
        turned = (np.rot90(each, turns) for each in (stored, stored[:, ::-1]) for turns in range(4))
        pixels = next((each for each in turned if np.array_equal(each[..., :3], pixels)), stored)
    return pixels


def as_bgr(pixels: Array, pixel_range: PixelRange = "each") -> Array:
    """Convert (height, width) grey, or (height, width, 3 or 4) BGR or BGRA, to (height, width, 3) BGR uint8."""
    if pixels.ndim == 2:
        return cv2.cvtColor(as_8_bits(pixels, pixel_range), cv2.COLOR_GRAY2BGR)
    colour, alpha = as_8_bits(pixels[..., :3], pixel_range), pixels[..., 3:]
    # Some programs write an alpha channel that they never fill in.
    if not alpha.any() or alpha.min() == full_scale(alpha):
        return colour
    return on_backdrop(colour, alpha)


def on_backdrop(colour: Array, alpha: Array) -> Array:
    """Blend (height, width, channels) colours with grey, by (height, width, 1) alpha of any depth."""
    opacity = (alpha / np.float32(full_scale(alpha))).clip(0, 1)
    return np.rint(colour * opacity + PADDING * (1 - opacity)).astype(np.uint8)


def as_8_bits(samples: Array, pixel_range: PixelRange) -> Array:
    """Scale samples of any depth to 0–255. Those that are not finite count as 0."""
    if samples.dtype == np.uint8:
        return samples
    values = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    black, white = (
        range_for(float(values.min()), float(values.max())) if pixel_range == "each" else pixel_range
    )
    return np.rint((values - black) * (255 / (white - black))).clip(0, 255).astype(np.uint8)


def range_for(darkest: float, brightest: float) -> tuple[float, float]:
    """Return black and white for such samples. Files do not state the sensor's bits, so the brightest decides."""
    white = next((2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if brightest < 2**bits - 0.5), 0)
    # Thermal and medical images use a narrow or signed band, which would come out as one flat tone.
    if not white or darkest < 0 or 0 < brightest - darkest < white / 8:
        return darkest, brightest if brightest > darkest else darkest + abs(darkest) + 1
    return 0.0, float(white)


def full_scale(samples: Array) -> int:
    """Return the value that means "all" in the samples' type: 255, 65,535, or 1 for floats."""
    return np.iinfo(samples.dtype).max if samples.dtype.kind in "iu" else 1


def letterbox_ratio(image_size: Sequence[int], input_size: Sequence[int]) -> float:
    """Return the factor that fits an image into a network's input. Both sizes are (height, width)."""
    return min(input_size[0] / image_size[0], input_size[1] / image_size[1])


def fitted_size(image_size: Sequence[int], input_size: Sequence[int]) -> Size:
    """Return the (height, width) of an image once it is fitted into a network's input, truncated as YOLOX does."""
    ratio = letterbox_ratio(image_size, input_size)
    return max(int(image_size[0] * ratio), 1), max(int(image_size[1] * ratio), 1)


def resize(image: Array, size: Size, antialias: bool = False) -> Array:
    """Resize an image bilinearly. That skips pixels where it shrinks by 2 or more, so `antialias` halves it first."""
    height, width = size
    while antialias and image.shape[0] >= 2 * height and image.shape[1] >= 2 * width:
        half = (image.shape[1] + 1) // 2, (image.shape[0] + 1) // 2
        image = cv2.resize(image, half, interpolation=cv2.INTER_AREA)
    return cv2.resize(image, (width, height))


def letterbox(
    image: Array, fit: Size, canvas: Size, image_size: Sequence[int] | None = None, antialias: bool = False
) -> Array:
    """Scale an image into `fit`, keeping its shape, and put it at the top-left of a padded `canvas`.

    This is what a network sees outside training. If the image was decoded reduced, `image_size` is its full size.
    """
    height, width = size = fitted_size(image_size or image.shape[:2], fit)
    output = np.full((*canvas, 3), PADDING, np.uint8)
    output[:height, :width] = resize(image, size, antialias)
    return output


# Searching an image, with any backend


def search(
    backend: Backend, images: Iterable[Array], options: InferenceOptions, batch_size: int
) -> Iterator[Found]:
    """Yield the detections in each uint8 BGR image, best first, in its own pixels."""
    if not options.tile:
        yield from _detect_in_views(backend, images, options, batch_size)
        return
    # Two tiles may give one object different classes, so it gets its class once they are merged.
    loose = replace(
        options, confidence=options.least_confidence, class_confidence=None, agnostic=False, labels=None
    )
    for image in images:
        regions = windows(image.shape[:2], options.tile, options.overlap)
        tiles = (image[y1:y2, x1:x2] for x1, y1, x2, y2 in regions)
        in_tiles = list(_detect_in_views(backend, tiles, options if options.agnostic else loose, batch_size))
        found = merge(in_tiles, regions, bool(options.agnostic)).within(image.shape[:2], clip=True)
        yield found if options.agnostic else narrow(found, options)


def to_image(found: Found, image_size: Sequence[int], fit: Size, clip: bool) -> Found:
    """Undo the letterbox. With `clip`, boxes end at the image's border, and those in the padding are dropped."""
    ratio = letterbox_ratio(image_size, fit)
    with np.errstate(over="ignore"):  # An untrained model's boxes can be of any size.
        shapes = found.geometry.moved(
            found.shapes, np.full(2, 1 / ratio, np.float32), np.zeros(2, np.float32)
        )
        return replace(found, boxes=found.boxes / ratio, shapes=shapes).within(image_size, clip)


def narrow(found: Found, options: InferenceOptions) -> Found:
    """Apply what follows the backend's NMS: one class an object, the thresholds, `labels` and `agnostic`.

    An object's class comes first. So no threshold or filter changes it, and what was measured at a low threshold
    holds at any higher one.
    """
    if options.agnostic is None:
        found = found.select(one_class_each(found, options))
    found = found.select(options.passes(found.scores, found.labels))
    if options.labels is not None:
        found = found.select(np.isin(found.labels, options.labels))
    if options.agnostic:
        found = found.select(suppress(replace(found, labels=0 * found.labels), options.nms))
    return found


def one_class_each(found: Found, options: InferenceOptions) -> Array:
    """Return the rows that remain, best first, when each object keeps its best class of each of the `class_groups`."""
    groups = np.array(options.class_groups)[found.labels] if options.class_groups else 0 * found.labels
    return suppress(replace(found, labels=groups), max(options.nms, ONE_OBJECT_IOU))


class View(NamedTuple):
    """One way of showing an image to the network: flipped, fitted into `size`, and padded to `canvas`."""

    size: Size
    canvas: Size
    flip: Flip | None = None

    def __str__(self) -> str:
        return "{}×{}".format(*self.size) + (f" with a {self.flip} flip" if self.flip else "")

    def render(self, image: Array, antialias: bool) -> Array:
        """Flip and letterbox an image. The padding stays at the right and bottom, as in training."""
        flipped = cv2.flip(image, int(self.flip == "horizontal")) if self.flip else image
        return letterbox(flipped, self.size, self.canvas, antialias=antialias)

    def undo(self, found: Found, image_size: Size, clip: bool) -> Found:
        """Move detections from the view's pixels to the image's."""
        found = to_image(found, image_size, self.size, clip)
        mirrored = np.array([self.flip == "horizontal", self.flip == "vertical"])
        return found.moved(1 - 2 * mirrored, mirrored * image_size[::-1]) if self.flip else found


def views_of(options: InferenceOptions, resizable: bool) -> list[View]:
    """Return the plain view and, with `tta`, up to two more, which take one of the `flips` each.

    They are 1.2 and 1.44 times as large. A network that is not `resizable` takes no larger input, so there they
    are of the same size and 1.2 times smaller.
    """
    height, width = size = options.size
    if not options.tta:
        sizes = [size]
    elif resizable:
        factors = (_TTA_SCALE_STEP**power for power in range(3))
        sizes = [(32 * round(height * factor / 32), 32 * round(width * factor / 32)) for factor in factors]
    else:
        sizes = [size, size, (round(height / _TTA_SCALE_STEP), round(width / _TTA_SCALE_STEP))]
    pairs = zip(sizes, [None, *options.flips, None, None], strict=False)
    return list(dict.fromkeys(View(each, each if resizable else size, flip) for each, flip in pairs))


def _view_confidence(options: InferenceOptions) -> float:
    """With TTA, weak boxes count in the mean score."""
    return min(options.least_confidence, 0.01) if options.tta else options.least_confidence


def _detect_in_views(
    backend: Backend, images: Iterable[Array], options: InferenceOptions, batch_size: int
) -> Iterator[Found]:
    views = views_of(options, backend.resizable)
    of_a_view = replace(options, confidence=_view_confidence(options), class_confidence=None)
    # Each is letterboxed as it arrives: only one is held at full size, and a video may reuse its buffer.
    rendered = (
        (image.shape[:2], *(view.render(image, options.antialias) for view in views)) for image in images
    )
    while batch := list(islice(rendered, batch_size)):
        sizes, *inputs = zip(*batch, strict=True)
        passes = [backend.detect(np.stack(each).transpose(0, 3, 1, 2), of_a_view) for each in inputs]
        for size, *in_views in zip(sizes, *passes, strict=True):
            # Before clipping too, as a graph with NMS has to.
            if options.agnostic is None and not options.tta:
                in_views = [each.select(one_class_each(each, options)) for each in in_views]
            found, *others = (
                view.undo(each, size, options.clip) for view, each in zip(views, in_views, strict=True)
            )
            if options.tta:
                found = fuse([found, *others], options.nms).within(size, options.clip)
            yield narrow(found, options)


def fuse(views: Sequence[Found], threshold: float) -> Found:
    """Fuse the detections of an image's views into one for each object, best first.

    NMS at the IoU `threshold` picks a box for each object, and every other box joins the one of its class that
    it overlaps most. An object's box is the mean of its boxes, weighted by score. Its score is the mean of each
    view's best, with 0 for a view that missed it.
    """
    found, view = Found.join(views)
    kept, objects = suppress(found, threshold), np.zeros(len(view), np.intp)
    for rows, leaders, overlap in _overlaps_within_classes(found, found.select(kept)):
        objects[rows] = leaders[overlap.argmax(axis=1)]
    weights = found.scores.astype(np.float64) + 1e-12  # A score can be 0.
    weights /= np.bincount(objects, weights)[objects]
    boxes, scores = np.zeros((len(kept), 4)), np.zeros((len(kept), len(views)), found.scores.dtype)
    np.add.at(boxes, objects, weights[:, None] * found.boxes)
    np.maximum.at(scores, (objects, view), found.scores)
    fused = replace(found.select(kept), boxes=boxes.astype(found.boxes.dtype), scores=scores.mean(axis=1))
    if found.shapes is not None:
        fused = replace(fused, shapes=found.geometry.mean(fused.shapes, found.shapes, objects, weights))
    return fused.best_first()


def windows(size: Sequence[int], tile: int, overlap: float) -> list[tuple[int, int, int, int]]:
    """Return corner boxes: the whole image, for objects larger than a tile, then evenly spaced tiles that cover it."""
    height, width = size

    def starts(length: int) -> list[int]:
        spare = max(length - tile, 0)
        steps = math.ceil(spare / max(tile * (1 - overlap), 1))
        return np.linspace(0, spare, steps + 1).round().astype(int).tolist()

    rows, columns = starts(height), starts(width)
    if (count := len(rows) * len(columns)) > MAX_TILES:
        raise TooManyTiles(
            f"Tiles of {tile} that overlap by {overlap:g} cut an image of {width}×{height} into {count:,}, and the "
            f"limit is {MAX_TILES:,}. Use larger tiles, or less overlap."
        )
    corners = [(x, y) for y in rows for x in columns] if tile < max(size) else []
    return [(0, 0, width, height), *((x, y, min(x + tile, width), min(y + tile, height)) for x, y in corners)]


def merge(in_tiles: Sequence[Found], regions: Sequence[Sequence[int]], agnostic: bool = False) -> Found:
    """Merge the detections of each window, given in its own pixels, into one for each object, best first.

    Two boxes are compared only in the region that both their windows show. That matches a piece with its whole,
    or with the next piece, yet leaves a small object alone that lies inside a large one. An object takes the
    best score of its boxes, and the best shape that no border cuts, or else the union of its pieces. With
    `agnostic`, boxes of different classes can be one object too.
    """
    placed = zip(in_tiles, regions, strict=True)
    found, window = Found.join([each.moved(shift=region[:2]) for each, region in placed])
    frames = np.array(regions, np.float32)
    own = frames[window]
    boxes = _within(found.boxes, own)
    margin = _BORDER * (own[:, 2:] - own[:, :2])[:, [0, 1, 0, 1]]
    is_cut = ((abs(boxes - own) <= margin) & (own != frames[0])).any(axis=1)

    matches = _matches(replace(found, boxes=boxes, labels=found.labels * (not agnostic)), window, frames)
    free, kept = _area(boxes) > 0, []
    for best in np.argsort(-found.scores, kind="stable").tolist():
        if not free[best]:
            continue
        kept.append(best)
        members, seen = [best], {window[best]}
        for member in members:  # Each window gives one box at most, having had its own NMS.
            for match in matches.get(member, ()):
                if free[match] and window[match] not in seen:
                    members.append(match)
                    seen.add(window[match])
        group = np.array(members)
        free[group] = False
        if len(whole := group[~is_cut[group]]):
            group = whole[[found.scores[whole].argmax()]]
        boxes[best] = [*boxes[group, :2].min(axis=0), *boxes[group, 2:].max(axis=0)]
        if found.shapes is not None:
            pieces = found.shapes[group]
            found.shapes[best] = found.geometry.union(pieces) if len(pieces) > 1 else pieces[0]
    return replace(found, boxes=boxes).select(np.array(kept, int))


def _matches(found: Found, window: Array, frames: Array) -> dict[int, list[int]]:
    """Return, for each box, those of other windows that may show its object, the most alike first."""
    rows = np.split(np.arange(len(window)), np.searchsorted(window, range(1, len(frames))))
    parts = [found.select(each) for each in rows]
    pairs: list[tuple[float, int, int]] = []
    for first, frame in enumerate(frames):
        shared = _within(frames[:first], frame)
        for second in np.flatnonzero(_area(shared) > 0):
            i, j, agreement = found.geometry.alike(parts[first], parts[second], shared[second])
            i, j = rows[first][i], rows[second][j]
            same = found.labels[i] == found.labels[j]
            pairs += zip((-agreement[same]).tolist(), i[same].tolist(), j[same].tolist(), strict=True)
    matches = defaultdict(list)
    for _, one, other in sorted(pairs):
        matches[one].append(other)
        matches[other].append(one)
    return matches


def _neighbours(mine: Array, theirs: Array) -> tuple[Array, Array]:
    """Return the rows of the pairs in which my box spans the centre x of theirs, as any IoU above 0.5 needs."""
    visible, centres = np.flatnonzero(_area(theirs) > 0), (theirs[:, 0] + theirs[:, 2]) / 2
    order = visible[centres[visible].argsort()]
    starts, stops = np.searchsorted(centres[order], mine[:, [0, 2]].T)
    counts = np.where(_area(mine) > 0, stops - starts, 0)
    places = np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)
    return np.repeat(np.arange(len(mine)), counts), order[places]


# From a network's output to detections


def postprocess(
    outputs: Sequence[Array],
    options: InferenceOptions,
    geometry: Geometry,
    size: Size,
    anchors: Array | None = None,
) -> Found:
    """Turn a network's outputs for one image of `size` into detections.

    The first is (anchors, 5 + classes), and in the `raw` form if there are `anchors`. A task adds one with the shape
    at each anchor, and then any maps.
    """
    output, shapes = outputs[0], outputs[1] if outputs[1:] else None
    # No score is above its objectness, which rules out most anchors before their classes are read.
    likely = output[:, 4] >= options.least_confidence
    centres, sides, objectness, classes = np.split(output[likely], [2, 4, 5], axis=1)
    with np.errstate(over="ignore", invalid="ignore"):  # An untrained model's boxes can be of any size.
        if anchors is not None:
            cells, strides = np.split(anchors[likely], [2], axis=1)
            centres, sides = (centres + cells) * strides, np.exp(sides) * strides
        boxes = np.hstack([centres - sides / 2, centres + sides / 2])
    scores = objectness * classes
    passes = (scores >= options.least_confidence) & np.isfinite(boxes).all(axis=1, keepdims=True)
    if not options.multi_label:
        passes &= np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None]
    rows, labels = np.nonzero(passes)
    shapes = None if shapes is None else shapes[likely][rows]
    candidates = Found(boxes[rows], scores[rows, labels], labels, shapes, geometry).best_first()
    candidates = candidates.select(slice(MAX_CANDIDATES if options.multi_label else None))
    found = candidates.select(suppress(candidates, options.nms))
    return geometry.read(_voted(found, candidates) if options.box_voting else found, outputs[2:], size)


def suppress(found: Found, threshold: float) -> Array:
    """Return the rows that non-maximum suppression keeps within each class, best first."""
    order = np.argsort(-found.scores, kind="stable")
    kept = np.zeros(len(order), bool)
    for label in np.unique(found.labels):
        rows = np.flatnonzero(found.labels[order] == label)
        kept[rows[found.geometry.suppress(found.select(order[rows]), threshold)]] = True
    return order[kept]


def _voted(found: Found, candidates: Found) -> Found:
    """Make each box and shape the mean of the candidates of its class that overlap it, weighted by score × IoU."""
    found, candidates = (
        replace(each, boxes=each.boxes.clip(-FARTHEST, FARTHEST)) for each in (found, candidates)
    )
    for rows, voters, overlap in _overlaps_within_classes(found, candidates):
        weights = (overlap > VOTING_IOU) * overlap * candidates.scores[voters].astype(np.float64)
        total, own = weights.sum(axis=1, keepdims=True), found.boxes[rows]
        found.boxes[rows] = own + (weights @ candidates.boxes[voters] - total * own) / total.clip(1e-12)
        if found.shapes is not None:
            owners, votes = np.nonzero(weights)
            shares = weights[owners, votes] / total[owners, 0]
            found.shapes[rows] = found.geometry.mean(
                found.shapes[rows], candidates.shapes[voters[votes]], owners, shares
            )
    return found


def _overlaps_within_classes(first: Found, second: Found) -> Iterator[tuple[Array, Array, Array]]:
    """Yield some rows of `first`, the rows of `second` that have their class, and the table of their IoUs."""
    for label in np.unique(first.labels):
        rows, columns = np.flatnonzero(first.labels == label), np.flatnonzero(second.labels == label)
        for some in np.array_split(rows, 1 + len(rows) * len(columns) // PAIRS_AT_A_TIME):
            yield some, columns, first.geometry.overlaps(first.select(some), second.select(columns))


def _area(boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _iou(first: Array, second: Array) -> Array:
    sides = (
        np.minimum(first[..., i + 2], second[..., i + 2]) - np.maximum(first[..., i], second[..., i])
        for i in (0, 1)
    )
    shared = math.prod(side.clip(0) for side in sides)
    return shared / (_area(first) + 1e-16 + _area(second) - shared)


def _within(boxes: Array, frames: Array) -> Array:
    return np.clip(boxes, frames[..., [0, 1, 0, 1]], frames[..., [2, 3, 2, 3]])


# Opening an export in its runtime


class Session(NamedTuple):
    """An export that is ready to run."""

    run: Callable[[Array], Sequence[Array]]
    """Maps (batch, 3, height, width) fp32 pixels to the outputs. Several threads may call it at once."""
    input_shape: Sequence[Any]
    """What is not an int stands for any size."""
    metadata: Mapping[str, Any] | None
    """Only our own exports have it."""
    on_gpu: bool = False


class Runtime(NamedTuple):
    """How a format is recognised and opened."""

    name: str
    library: str
    suffix: str
    """That of the model's file."""
    open: Callable[[ModuleType, Path, int | None, int], Session]
    """Takes the library, the model's file, the number of a GPU that is wished for, and the number of threads."""
    folder: tuple[str, ...] = ()
    """If the export is a folder, the names of its files, with the model's first."""


def _open_onnx(onnxruntime: ModuleType, path: Path, gpu: int | None, threads: int) -> Session:
    options, cuda = onnxruntime.SessionOptions(), "CUDAExecutionProvider"
    options.intra_op_num_threads = threads
    # Idle threads would spin on the cores that decoding and NMS need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    wished = (
        [(cuda, {"device_id": gpu})]
        if gpu is not None and cuda in onnxruntime.get_available_providers()
        else []
    )
    # From memory, so that a file cannot make the runtime read others.
    session = onnxruntime.InferenceSession(
        path.read_bytes(), options, providers=[*wished, "CPUExecutionProvider"]
    )
    [images], metadata = session.get_inputs(), {}
    for key, value in session.get_modelmeta().custom_metadata_map.items():
        with contextlib.suppress(ValueError):  # Other tools add entries of their own, which need not be JSON.
            metadata[key] = json.loads(value)
    dtype = np.float16 if images.type == "tensor(float16)" else np.float32
    return Session(
        lambda pixels: session.run(None, {images.name: pixels.astype(dtype, copy=False)}),
        images.shape,
        metadata if "detector_version" in metadata else None,
        on_gpu=cuda in session.get_providers(),  # One that lacks its libraries falls back to the CPU.
    )


def _open_program(torch: ModuleType, path: Path, gpu: int | None, threads: int) -> Session:
    """Read the archive as data, and call its operators in turn.

    `torch.export.load` would run the file's own code: it unpickles weights, constants and sample inputs, evaluates
    sizes and guards as Python, pastes names into Python source, and loads compiled libraries.
    """
    import_module("torchvision")  # It provides the operator of the `nms` form.
    with zipfile.ZipFile(path) as archive:
        files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    for name, content in files.items():
        if name.startswith("data/aotinductor/") or (name.endswith(".pt") and _holds_code(torch, content)):
            raise ValueError(f"loading it would run code ({name}).")
    program = json.loads(files["models/model.json"])["graph_module"]
    stored = _stored_tensors(torch, files, "weights") | _stored_tensors(torch, files, "constants")
    *held, given = program["signature"]["input_specs"]
    weights = [stored[spec[f"{kind}_name"]] for each in held for kind, spec in each.items()]
    images = program["graph"]["tensor_values"][given["user_input"]["arg"]["as_tensor"]["name"]]
    forward = _as_function(torch, program["graph"])
    count = sum("user_output" in each for each in program["signature"]["output_specs"])

    def run(pixels: Array) -> list[Array]:
        with torch.no_grad():
            return [each.numpy() for each in forward(*weights, torch.from_numpy(pixels))[-count:]]

    shape = [side.get("as_int") for side in images["sizes"]]
    return Session(run, shape, json.loads(files.get(f"extra/{METADATA_FILE}", "null")))


_TORCH_CONSTANTS = {
    "as_scalar_type": dict(
        enumerate(["uint8", "int8", "int16", "int32", "int64", "half", "float", "double"], 1)
    )
    | {12: "bool", 13: "bfloat16"},
    "as_memory_format": {1: "contiguous_format", 2: "channels_last", 4: "preserve_format"},
    "as_layout": {7: "strided"},
}
"""What the numbers in a .pt2 file stand for."""
_CALLABLE = re.compile(
    r"_operator\.(eq|ne|[lg][et]|neg|pos|add|sub|mul|(floor|true)div|mod|pow|and_|or_)"
    r"|math\.trunc|torch\.sym_(not|int|float|ite|max|min|sqrt)"
    r"|torch\.ops\.higher_order\.(cond|wrap_with_(set_grad_enabled|autocast))"
    r"|torch\.ops\.(aten|torchvision)\.(?!from_file\.|save\.|\w*sparse)"
    r"([a-z]\w*|__i?(and|x?or)__|_(assert|upsample|native_batch_norm)\w+|_to_copy|_softmax|_local_scalar_dense)"
    r"\.[A-Za-z][A-Za-z0-9_]*"
)
"""What a .pt2 file may call: arithmetic, and tensor operators other than those that open files or skip checks."""


def _holds_code(torch: ModuleType, pickled: bytes) -> bool:
    try:
        return bool(pickled and torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(pickled)))
    except Exception:  # It is not what `torch.save` writes.
        return True


def _stored_tensors(torch: ModuleType, files: Mapping[str, bytes], kind: str) -> dict[str, Any]:
    """Return a .pt2 file's "weights" or "constants" by name."""
    tensors = {}
    for name, entry in json.loads(files[f"data/{kind}/model_{kind}_config.json"])["config"].items():
        if entry["use_pickle"]:
            raise ValueError(f"loading it would run code (the pickle {name}).")
        meta, content = entry["tensor_meta"], bytearray(files[f"data/{kind}/{entry['path_name']}"])
        dtype = getattr(torch, _TORCH_CONSTANTS["as_scalar_type"][meta["dtype"]])
        flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        sizes, strides = ([side["as_int"] for side in meta[key]] for key in ("sizes", "strides"))
        tensors[name] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return tensors


def _as_function(torch: ModuleType, graph: Mapping[str, Any]) -> Callable[..., tuple[Any, ...]]:
    """Return a function that computes a graph of a .pt2 file."""
    nodes: list[tuple[Any, Mapping[str, Any], list[str]]] = []
    last_reader: dict[str, int] = {}
    for number, node in enumerate(graph["nodes"]):
        if not _CALLABLE.fullmatch(target := node["target"]):
            raise ValueError(f"it would run code that is no tensor operator ({target}).")
        module, *attributes = target.split(".")
        nodes.append((reduce(getattr, attributes, import_module(module)), node, _names_in(node["outputs"])))
        last_reader |= dict.fromkeys(_names_in([each["arg"] for each in node["inputs"]]), number)
    spent = defaultdict(list)
    for name in last_reader.keys() - set(_names_in(graph["outputs"])):
        spent[last_reader[name]].append(name)

    def forward(*inputs: Any) -> tuple[Any, ...]:
        values = dict(zip(_names_in(graph["inputs"]), inputs, strict=True))
        for number, (operator, node, results) in enumerate(nodes):
            given = [(each, _argument(torch, each["arg"], values)) for each in node["inputs"]]
            keywords = {each["name"]: value for each, value in given if each["kind"] == 2}
            result = operator(*(value for each, value in given if each["kind"] != 2), **keywords)
            values.update(
                zip(results, result if isinstance(result, tuple | list) else [result], strict=False)
            )
            for name in spent.get(number, ()):
                values.pop(name, None)
        return tuple(_argument(torch, each, values) for each in graph["outputs"])

    return forward


def _names_in(arguments: Any) -> list[str]:
    """Return the names of the graph's values that these arguments refer to, in order."""
    if isinstance(arguments, list):
        return [name for each in arguments for name in _names_in(each)]
    if not isinstance(arguments, dict) or arguments.keys() & {"as_graph", "as_device"}:
        return []
    [(kind, content)] = arguments.items()
    return [content] if kind in ("name", "as_name") else _names_in(content)


def _argument(torch: ModuleType, argument: Any, values: Mapping[str, Any]) -> Any:
    """Return the value of an operator's argument, which is a constant or among the graph's `values`."""
    if isinstance(argument, list):
        return [_argument(torch, each, values) for each in argument]
    if not isinstance(argument, dict):
        return argument
    [(kind, content)] = argument.items()
    if kind in _TORCH_CONSTANTS:
        return getattr(torch, _TORCH_CONSTANTS[kind][content])
    match kind:
        case "name" | "as_name":
            return values[content]
        case "as_none":
            return None
        case "as_float":
            return float(content)  # Infinity is stored as text.
        case "as_device":
            return torch.device("cpu")
        case "as_graph":
            return _as_function(torch, content["graph"])
    return _argument(torch, content, values)


def _open_openvino(openvino: ModuleType, path: Path, gpu: int | None, threads: int) -> Session:
    # Left to itself, it would compute in bf16 or fp16 on processors that have them, and pin our threads.
    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    model = openvino.Core().compile_model(path, "CPU", options)
    shape = [side.get_length() if side.is_static else None for side in model.input().partial_shape]
    return Session(
        lambda pixels: model.create_infer_request().infer([pixels]).to_tuple(), shape, _metadata_beside(path)
    )


def _open_ncnn(ncnn: ModuleType, path: Path, gpu: int | None, threads: int) -> Session:
    if (metadata := _metadata_beside(path)) is None:
        raise ValueError(f"there is no {METADATA_FILE} beside it.")
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads or net.opt.num_threads, False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise ValueError("ncnn cannot read it.")
    # It lists every unread blob.
    names = sorted(name for name in net.output_names() if name.startswith("out"))

    def run(pixels: Array) -> list[Array]:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(pixels[0]).clone())
            statuses, outputs = zip(*map(extractor.extract, names), strict=True)
            if any(statuses):
                raise ValueError(f"ncnn failed with status {min(statuses)}.")
            return [np.array(output)[None] for output in outputs]

    return Session(run, (1, 3, *metadata["size"]), metadata)


def _open_litert(litert: ModuleType, path: Path, gpu: int | None, threads: int) -> Session:
    runner = litert.Interpreter(
        model_content=path.read_bytes(), num_threads=threads or None
    ).get_signature_runner()
    [(name, images)], one_at_a_time = runner.get_input_details().items(), Lock()

    def run(pixels: Array) -> list[Array]:
        with one_at_a_time:  # An interpreter has one set of buffers.
            outputs = runner(**{name: pixels})
        return [outputs[key] for key in sorted(outputs)]

    return Session(run, images["shape"].tolist(), _metadata_beside(path))


def _metadata_beside(path: Path) -> Mapping[str, Any] | None:
    file = path.with_name(METADATA_FILE)
    return json.loads(file.read_bytes()) if file.is_file() else None


RUNTIMES = {
    "onnx": Runtime("ONNX Runtime", "onnxruntime", ".onnx", _open_onnx),
    "pt2": Runtime("torch.export", "torch", ".pt2", _open_program),
    "openvino": Runtime(
        "OpenVINO", "openvino", ".xml", _open_openvino, ("model.xml", "model.bin", METADATA_FILE)
    ),
    "ncnn": Runtime("ncnn", "ncnn", ".param", _open_ncnn, ("model.param", "model.bin", METADATA_FILE)),
    "litert": Runtime(
        "LiteRT", "ai_edge_litert.interpreter", ".tflite", _open_litert, ("model.tflite", METADATA_FILE)
    ),
}
"""The runtime of each format."""


def find_export(path: Path) -> tuple[str, Path] | None:
    """Return the format and the model's file, if `path` names an export: its file, or its folder."""
    for format, runtime in RUNTIMES.items():
        if runtime.folder and (path / runtime.folder[0]).is_file():
            return format, path / runtime.folder[0]
        if path.suffix.lower() == runtime.suffix:
            return format, path
    return None


def upgrade(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return an export's metadata in the present format. No other code knows of older ones."""
    required = "format_version", "form", "classes", "size", "strides", "pixels", "thresholds"
    if missing := [key for key in required if key not in metadata]:
        raise ValueError(f"its metadata has no {', '.join(missing)}.")
    if metadata["format_version"] > FORMAT_VERSION:
        raise ValueError("a later version of detector wrote it.")
    if metadata["format_version"] == 1:
        settings = metadata.get("settings", {})
        flips = {"horizontal": settings.get("flip_prob"), "vertical": settings.get("vflip_prob")}
        search = {
            "tile": settings.get("test_tile") or 0,
            "flips": [flip for flip, used in flips.items() if used],
            "agnostic": False,
        }
        metadata = {**_UNSTATED, **metadata, "search": search, "format_version": 2}
        metadata["settings"] = {**settings, "split_by": "name"}
    return dict(metadata)


class Model:
    """An export, file or folder, in its own runtime. Call it on an image.

    `confidence` is a number, one for each of some classes, or "best" for those with the best F1 on the validation
    data. `recall` takes those that found this share of each class there. `overrides` are other `InferenceOptions`.
    What is left out is as it was at export. `gpu` and `threads` are wishes, and `pixels` is for a file from YOLOX's
    exporter, which states nothing about itself.
    """

    resizable = False

    def __init__(
        self,
        path: str | Path,
        confidence: Confidence | None = None,
        *,
        recall: float | None = None,
        gpu: int | None = None,
        threads: int = 0,
        pixels: Mapping[str, Any] | None = None,
        **overrides: Any,
    ) -> None:
        if (found := find_export(Path(path))) is None or not found[1].is_file():
            raise ValueError(f"there is no exported model {path}.")
        for name, value in NO_TELEMETRY.items():
            os.environ.setdefault(name, value)
        self.runtime = RUNTIMES[found[0]]
        self.session = self.runtime.open(import_module(self.runtime.library), found[1], gpu, threads)
        self.batch_size, _, *size = (
            side if isinstance(side, int) else None for side in self.session.input_shape
        )
        """How many images the graph takes at a time, or None for any number."""
        self.metadata = metadata = upgrade(self.session.metadata or self._describe_yolox(size, pixels))
        self.classes, (height, width) = metadata["classes"], metadata["size"]
        self.geometry = geometry_of(metadata["task"], metadata["skeleton"])
        stored = {**metadata["thresholds"], "box_voting": metadata["box_voting"], **metadata["search"]}
        stored = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
        exported = InferenceOptions((height, width), **stored)
        self.built_in = exported if metadata["form"] == "nms" else None
        """The options that the graph applies itself, if it has NMS in it."""
        chosen = choose_thresholds(
            exported, metadata, confidence, recall, lambda text: print(text, file=sys.stderr)
        )
        self.options = replace(chosen, **overrides)
        self.check(self.options)
        self._anchors = _anchors((height, width), metadata["strides"]) if metadata["form"] == "raw" else None
        if self.runtime.folder:
            self._check_metadata()

    def __call__(self, image: Array) -> Found:
        """Return the detections in a BGR or grey image of any depth, best first."""
        return next(
            search(self, [as_bgr(image, self.options.pixel_range)], self.options, self.batch_size or 1)
        )

    def describe(self, found: Found) -> list[dict[str, Any]]:
        """Return each detection as a JSON object: its `name`, `label`, `score` and `box`, and any shape."""
        return [
            {"name": self.classes[label], "label": label, "score": score, "box": box}
            | found.geometry.describe(found, row)
            for row, (box, score, label) in enumerate(zip(*(each.tolist() for each in found), strict=True))
        ]

    def check(self, options: InferenceOptions) -> None:
        """Refuse options that the graph has fixed otherwise."""
        built = self.built_in or replace(options, size=tuple(self.metadata["size"]))
        for name in ("size", "nms", "multi_label", "box_voting"):
            if (fixed := getattr(built, name)) != (wish := getattr(options, name)):
                raise ValueError(f"This export takes only the {name} {fixed}. For {wish}, export it again.")
        if self.built_in is None:
            return
        if built.agnostic is None and options.agnostic is False:
            raise ValueError("This export gives an object one class. Export it again with --no-agnostic.")
        count = len(self.classes)
        wishes = [_view_confidence(options)] * count if options.tta else options.thresholds(count)
        for name, needed, least in zip(self.classes, wishes, built.thresholds(count), strict=True):
            if needed < least:
                scores = f"scores of {name}" if built.class_confidence else "scores"
                raise ValueError(
                    f"This export drops {scores} below {least}. Export it again with --conf {min(wishes)}."
                )

    def detect(self, images: Any, options: InferenceOptions) -> list[Found]:
        """Detect in (batch, 3, height, width) uint8 BGR images."""
        each = self.outputs(images)
        if self.built_in is None:
            return [postprocess(own, options, self.geometry, options.size, self._anchors) for own in each]
        tables = (rows[rows[:, 5] >= options.least_confidence] for [rows] in each)
        return [Found(rows[:, 1:5], rows[:, 5], rows[:, 6].astype(np.int64)) for rows in tables]

    def outputs(self, images: Any) -> Iterator[list[Array]]:
        """Yield the graph's outputs for each of such images. A fixed batch is filled up with copies."""
        pixels, batch = _as_input(np.asarray(images), self.metadata["pixels"]), self.batch_size or len(images)
        for part in np.split(pixels, range(batch, len(pixels), batch)):
            outputs = self.run(part[np.arange(batch).clip(max=len(part) - 1)])[: self.geometry.outputs]
            for image in range(len(part)):
                yield [each[each[:, 0] == image if self.built_in else image] for each in outputs]

    def run(self, pixels: Array) -> list[Array]:
        """Return the graph's own outputs, in fp32, for a batch of the size that it takes."""
        outputs = self.session.run(np.ascontiguousarray(pixels))
        return [each.astype(np.float32, copy=False) for each in outputs]

    def _run_blank(self, size: Sequence[int], pixels: Mapping[str, Any]) -> list[Array]:
        return self.run(_as_input(np.full((self.batch_size or 1, 3, *size), PADDING), pixels))

    def _check_metadata(self) -> None:
        """A folder's metadata is a file of its own, which may have been edited, or belong to another model."""
        outputs = self._run_blank(self.options.size, self.metadata["pixels"])
        if len(outputs) != (count := self.geometry.outputs):
            raise ValueError(f"it has {len(outputs)} outputs, but {METADATA_FILE} describes {count}.")
        shape = outputs[0].shape[1:]
        anchors = shape[0] if self._anchors is None else len(self._anchors)
        expected = (7,) if self.metadata["form"] == "nms" else (anchors, 5 + len(self.classes))
        if shape != expected:
            raise ValueError(f"its output is {shape}, but {METADATA_FILE} describes {expected}.")

    def _describe_yolox(self, size: Sequence[Any], pixels: Mapping[str, Any] | None) -> dict[str, Any]:
        """Describe a file from YOLOX's exporter, which writes no metadata, by its output for a blank image."""
        if len(size) != 2 or None in size:
            raise ValueError(
                f"its input is {self.session.input_shape}, not (batch, 3, height, width) of a fixed size."
            )
        pixels, strides = pixels or {"channels": "bgr", "mean": None, "std": None}, (8, 16, 32)
        output, anchors = self._run_blank(size, pixels)[0], len(_anchors(size, strides))
        if output.ndim != 3 or output.shape[1] != anchors or output.shape[2] < 6:
            raise ValueError(f"its output is {output.shape}, not (batch, {anchors}, 5 + classes).")
        return {
            "format_version": FORMAT_VERSION,
            **_UNSTATED,
            # Offsets average less than a cell, and decoded centres about half the image.
            "form": "decoded" if output[..., 0].mean() > size[1] / 4 else "raw",
            "classes": [str(label) for label in range(output.shape[2] - 5)],
            "size": size,
            "strides": strides,
            "pixels": pixels,
            "thresholds": {},
            "search": {"flips": ["horizontal"]},
        }


def _anchors(size: Sequence[int], strides: Sequence[int]) -> Array:
    """Return the (anchors, 3) column, row and stride that each row of the `raw` form refers to."""
    cells = [
        (x, y, stride)
        for stride in strides
        for y in range(math.ceil(size[0] / stride))
        for x in range(math.ceil(size[1] / stride))
    ]
    return np.array(cells, np.float32)


def _as_input(images: Array, pixels: Mapping[str, Any]) -> Array:
    """Convert (batch, 3, height, width) BGR images from 0 to 255 to what the network was trained on."""
    values = (images[:, ::-1] if pixels["channels"] == "rgb" else images).astype(np.float32, order="C")
    if not pixels["mean"]:
        return values
    mean, std = ((255 * np.array(pixels[key])).astype(np.float32)[:, None, None] for key in ("mean", "std"))
    return (values - mean) / std


def main() -> None:
    """Print each detection in the images as a line of JSON."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("images", nargs="+")
    parser.add_argument(
        "--conf", metavar="X|best|A=X,B=Y", help="the confidence thresholds (default: as at export)"
    )
    parser.add_argument(
        "--recall", type=float, metavar="X", help="take those that find this share of each class"
    )
    args = parser.parse_args()
    try:
        model = Model(args.model, args.conf, recall=args.recall)
        for file in args.images:
            for detection in model.describe(model(read_image(file))):
                print(json.dumps({"file": file} | detection))
    except Exception as error:  # The runtimes' errors share no other base.
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
