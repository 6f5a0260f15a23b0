"""Keypoints, as (n, points, 3): x, y, and a label's visibility or a prediction's confidence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from detector.drawing import Colour, draw_boxes, draw_skeletons
from detector.errors import SettingError
from detector.images import Image, Size
from detector.polygons import NO_AREA, Points
from detector.tasks.base import Boxes, Labels, Task, Truth, numbers
from detector.tasks.keypoints.skeleton import Skeleton

if TYPE_CHECKING:
    from detector.models import YOLOXHead
    from detector.models.branch import Branch

Rows = NDArray[np.floating]

SHARE_OF_BOX = 0.53
"""An object's area in OKS where its labels state none: what COCO's people fill of their boxes."""
SEEN = 0.5
"""The confidence from which a predicted point is drawn, or becomes a label."""


@dataclass(frozen=True)
class Keypoints(Task):
    """A label's visibility is COCO's: 0 for a point that is not labelled, 1 for a hidden and 2 for a visible one."""

    own_skeleton: Skeleton

    name = "keypoints"
    needs = "keypoints"
    ap_name = "keypoint AP"
    overlap_name = "OKS"
    metrics = ("ap", "ap50", "ap75", "ap_medium", "ap_large", "ar", "ar50", "ar75", "ar_medium", "ar_large")
    max_detections = 20
    result_key = "keypoints"
    result_form = "[x, y, confidence of each point, in the labels' order]"
    outputs = (("shapes", "(batch, anchors, points, 3): x, y in pixels, confidence"),)

    @property
    def skeleton(self) -> Skeleton:
        return self.own_skeleton

    @property
    def can_mirror(self) -> bool:
        return self.skeleton.flips is not None

    def labelled(self, labels: Labels) -> NDArray[np.bool_]:
        if labels.keypoints is None:
            return np.zeros(len(labels.boxes), np.bool_)
        return np.any(labels.keypoints[..., 2] > 0, axis=1)

    def columns(self, labels: Labels) -> dict[str, Any]:
        return {"outlines": None}

    def shapes(self, labels: Labels, rows: slice) -> Rows:
        assert labels.keypoints is not None
        return labels.keypoints[rows]

    def points(self, shapes: Rows) -> tuple[Points, NDArray[np.int64]]:
        return shapes[..., :2].reshape(-1, 2).astype(np.float64), np.arange(len(shapes)).repeat(
            len(self.skeleton)
        )

    def with_points(self, corners: NDArray[np.floating], shapes: Rows, points: Points) -> tuple[Boxes, Rows]:
        """Where a box's corners now run anticlockwise, the object is mirrored, and its left has become its right."""
        shapes = np.concatenate([points.reshape(shapes[..., :2].shape), shapes[..., 2:]], axis=2)
        mirrored = np.linalg.det(corners[:, [1, 3]] - corners[:, :1]) < -NO_AREA
        if mirrored.any():
            if self.skeleton.flips is None:
                raise SettingError(self.why_not_mirrored())
            shapes[mirrored] = shapes[mirrored][:, self.skeleton.flips]
        return super().with_points(corners, shapes, points)

    def why_not_mirrored(self) -> str:
        """Say what a flip lacks."""
        unchanged = ",".join(map(str, range(len(self.skeleton))))
        return (
            f"A flip must swap left and right, and nothing says which of the {self.skeleton} trade places. "
            f"Give flip_idx, such as flip_idx={unchanged} if none do, or do not flip."
        )

    def clipped(self, boxes: Boxes, shapes: Rows, bounds: NDArray[Any]) -> tuple[Boxes, Rows]:
        """A point outside is no longer labelled."""
        inside = (shapes[..., :2] >= bounds[..., None, :2]) & (shapes[..., :2] <= bounds[..., None, 2:])
        visibility = shapes[..., 2:] * inside.all(axis=2, keepdims=True)
        return super().clipped(boxes, np.concatenate([shapes[..., :2], visibility], axis=2), bounds)

    def scored(self, labels: Labels) -> NDArray[np.bool_]:
        return self.labelled(labels)

    def overlaps(self, boxes: Boxes, shapes: Rows, truth: Truth) -> NDArray[np.float64]:
        """COCO's OKS. An object without points has all of them anywhere within its own size of its box."""
        seen = truth.shapes[..., 2] > 0
        has_points = seen.any(axis=1)[:, None, None]
        first, last = truth.boxes[:, None, :2], truth.boxes[:, None, 2:]
        low = np.where(has_points, truth.shapes[..., :2], 2 * first - last)
        high = np.where(has_points, truth.shapes[..., :2], 2 * last - first)
        spreads = 8 * np.square(self.skeleton.sigmas) * (truth.areas[:, None] + np.spacing(1))
        counted, total = seen | ~has_points[..., 0], np.zeros((len(shapes), len(seen)))
        for k in range(len(self.skeleton)):  # All at once would take gigabytes in a crowded image.
            points = shapes[:, None, k, :2]
            distances = np.square(points - points.clip(low[:, k], high[:, k])).sum(axis=2)
            total += np.where(counted[:, k], np.exp(-distances / spreads[:, k]), 0)
        return total / counted.sum(axis=1)

    def branch(self, head: YOLOXHead) -> Branch:
        from detector.tasks.keypoints.branch import KeypointBranch  # noqa: PLC0415

        return KeypointBranch(head, self.skeleton.sigmas)

    def as_labels(self, shapes: Rows) -> dict[str, Any]:
        return {
            "keypoints": np.dstack([shapes[..., :2], np.full(shapes.shape[:2], 2)])
            * (shapes[..., 2:] >= SEEN)
        }

    def describe(self, shape: Rows) -> dict[str, Any]:
        points = shape.tolist()
        return {
            "keypoints": [value for x, y, p in points for value in (round(x, 2), round(y, 2), round(p, 5))]
        }

    def from_result(self, value: Any, image_size: Size) -> tuple[Boxes, Rows]:
        shape = numbers(value, 3 * len(self.skeleton)).reshape(-1, 3)
        return np.hstack([shape[:, :2].min(axis=0), shape[:, :2].max(axis=0)]), shape

    def for_supervision(self, shapes: Rows) -> tuple[Any, dict[str, Any]]:
        return None, {
            "keypoints_xy": shapes[..., :2].astype(np.float32),
            "keypoints_confidence": shapes[..., 2].astype(np.float32),
            "keypoints_visible": shapes[..., 2] >= SEEN,
            "keypoints_class_name": np.tile(self.skeleton.names, (len(shapes), 1)),
        }

    def draw(
        self,
        image: Image,
        boxes: Boxes,
        shapes: Rows,
        colours: Sequence[Colour],
        captions: Sequence[str] = (),
    ) -> Image:
        seen = np.where(shapes[..., 2:] >= SEEN, shapes[..., :2], np.nan)
        return draw_skeletons(draw_boxes(image, boxes, colours, captions), seen, self.skeleton.edges, colours)
