"""Rotated boxes, as (n, 5) rows in the convention of the runner's `RotatedGeometry`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from detector.boxes import area, clip, corner_points
from detector.drawing import Colour, draw_boxes
from detector.images import Image, Size
from detector.polygons import Points, Polygons
from detector.standalone import (
    least_rectangle,
    rotated_corners,
    rotated_from_corners,
    rotated_hulls,
    rotated_iou,
)
from detector.tasks.base import Boxes, Labels, Task, Truth, numbers

if TYPE_CHECKING:
    from detector.models import YOLOXHead
    from detector.models.branch import Branch

Rows = NDArray[np.floating]

_ROUNDING = 0.02
"""A shape that is off by no more than this share is a rectangle."""
_TILT, _TILTED_SHARE, _FEWEST_TILTED = np.radians(15), 1 / 3, 20
"""Of evenly spread angles, two thirds are further than this from both axes. Of text or of shelves, few are."""


@dataclass(frozen=True)
class Rotated(Task):
    """An object is the least rectangle around its outline, or else its upright box."""

    name = "rotated"
    needs = "rotated boxes or polygons"
    boxes_suffice = False
    ap_name = "rotated AP"
    result_key = "rotated"
    result_form = "[centre x, centre y, width, height, clockwise angle in radians]"
    outputs = (
        (
            "shapes",
            "(batch, anchors, 5): centre x, centre y, width, height in pixels, clockwise angle in radians",
        ),
    )

    def labelled(self, labels: Labels) -> NDArray[np.bool_]:
        if (outlines := labels.outlines) is None:
            return np.zeros(len(labels.boxes), np.bool_)
        return outlines.areas() < (1 - _ROUNDING) * area(outlines.bounds())

    def survive_rotation(self, labels: Labels) -> NDArray[np.bool_]:
        return np.ones(len(labels.boxes), np.bool_)

    def lie_at_all_angles(self, labels: Labels) -> bool:
        angles = self.shapes(labels, slice(None))[:, 4]
        tilted = abs(np.sin(2 * angles)) > np.sin(2 * _TILT)
        return bool(tilted.sum() > max(_TILTED_SHARE * len(angles), _FEWEST_TILTED))

    def columns(self, labels: Labels) -> dict[str, Any]:
        rotated = rotated_from_corners(corner_points(labels.boxes))
        if (outlines := labels.outlines) is not None:
            drawn = outlines.counts() > 0
            rotated[drawn] = rectangles_around(outlines[drawn])
        return super().columns(labels) | {
            "outlines": Polygons.of_corners(rotated_corners(rotated)),
            "boxes": rotated_hulls(rotated),
            "areas": rotated[:, 2] * rotated[:, 3],
        }

    def shapes(self, labels: Labels, rows: slice) -> Rows:
        assert labels.outlines is not None
        return rotated_from_corners(labels.outlines.points.reshape(-1, 4, 2)[rows])

    def points(self, shapes: Rows) -> tuple[Points, NDArray[np.int64]]:
        return rotated_corners(shapes).reshape(-1, 2), np.arange(len(shapes)).repeat(4)

    def with_points(self, corners: NDArray[np.floating], shapes: Rows, points: Points) -> tuple[Boxes, Rows]:
        shapes = rotated_from_corners(points.reshape(-1, 4, 2))
        return rotated_hulls(shapes), shapes

    def clipped(self, boxes: Boxes, shapes: Rows, bounds: NDArray[Any]) -> tuple[Boxes, Rows]:
        """A box keeps its angle, and shrinks along its own sides to what is left of it."""
        left = Polygons.of_corners(rotated_corners(shapes)).clipped(bounds)
        owners, (x, y) = left.owners(), left.points.T
        cos, sin = np.cos(shapes[:, 4]), np.sin(shapes[:, 4])
        turned_back = np.column_stack([x * cos[owners] + y * sin[owners], y * cos[owners] - x * sin[owners]])
        u, v = corner_points(Polygons(turned_back, left.ring_offsets, left.offsets).bounds()).T
        shapes = rotated_from_corners(np.array([u * cos - v * sin, u * sin + v * cos]).T)
        return clip(rotated_hulls(shapes), bounds) * (shapes[:, 3:4] > 1), shapes

    def overlaps(self, boxes: Boxes, shapes: Rows, truth: Truth) -> NDArray[np.float64]:
        return rotated_iou(shapes, truth.shapes, truth.crowd)

    def areas(self, boxes: Boxes, shapes: Rows) -> NDArray[np.floating]:
        return shapes[:, 2] * shapes[:, 3]

    def branch(self, head: YOLOXHead) -> Branch:
        from detector.tasks.rotated.branch import RotatedBranch  # noqa: PLC0415

        return RotatedBranch(head)

    def as_labels(self, shapes: Rows) -> dict[str, Any]:
        return {"outlines": Polygons.of_corners(rotated_corners(shapes))}

    def describe(self, shape: Rows) -> dict[str, Any]:
        *box, angle = shape.tolist()
        return {"rotated": [*(round(value, 2) for value in box), round(angle, 5)]}

    def from_result(self, value: Any, image_size: Size) -> tuple[Boxes, Rows]:
        shape = numbers(value, 5)
        if min(shape[2:4]) < 0:
            raise ValueError(f"Expected sides of 0 or more, got {shape[2:4].tolist()}")
        return rotated_hulls(shape[None])[0], shape

    def for_supervision(self, shapes: Rows) -> tuple[Any, dict[str, Any]]:
        return None, {"xyxyxyxy": rotated_corners(shapes).astype(np.float32)}

    def draw(
        self,
        image: Image,
        boxes: Boxes,
        shapes: Rows,
        colours: Sequence[Colour],
        captions: Sequence[str] = (),
    ) -> Image:
        return draw_boxes(image, rotated_corners(shapes), colours, captions)


def are_rectangles(outlines: Polygons) -> NDArray[np.bool_]:
    """Return which objects are one rectangle, at any angle."""
    found = (outlines.counts() == 4) & (np.diff(outlines.offsets) == 1)
    corners = outlines[found].points.reshape(-1, 4, 2)
    # Its corners are all equally far from their centre, and opposite ones lie on a line through it.
    spokes = corners - corners.mean(axis=1, keepdims=True)
    lengths, gaps = np.linalg.norm(spokes, axis=2), np.linalg.norm(spokes[:, 0] + spokes[:, 2], axis=1)
    found[found] = np.maximum(np.ptp(lengths, axis=1), gaps) <= np.maximum(_ROUNDING * lengths[:, 0], 1)
    return found


def rectangles_around(outlines: Polygons) -> NDArray[np.float64]:
    """Return the (n, 5) least rectangles around objects that all have an outline."""
    rotated, exact = np.empty((len(outlines), 5)), are_rectangles(outlines)
    rotated[exact] = rotated_from_corners(outlines[exact].points.reshape(-1, 4, 2))
    for i in np.flatnonzero(~exact).tolist():
        rotated[i] = least_rectangle(np.concatenate(outlines.rings(i)))
    return rotated
