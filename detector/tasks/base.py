"""The task of upright boxes, which every other one extends."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from hotcoco.primitives import bbox_iou
from numpy.typing import NDArray

from detector.boxes import area, clip, corner_points, hulls
from detector.choices import TaskName
from detector.drawing import Colour, draw_boxes
from detector.images import Image, Size
from detector.polygons import Points, Polygons
from detector.standalone import Found, Geometry, geometry_of

if TYPE_CHECKING:
    from detector.models import YOLOXHead
    from detector.models.branch import Branch
    from detector.tasks.keypoints.skeleton import Skeleton

Boxes = NDArray[np.floating]
"""(n, 4): x1, y1, x2, y2."""


class Labels(Protocol):
    """The columns of an index that a task reads, with a row for each object."""

    @property
    def boxes(self) -> NDArray[np.float64]: ...
    @property
    def outlines(self) -> Polygons | None: ...
    @property
    def keypoints(self) -> NDArray[np.float64] | None: ...


class Truth(NamedTuple):
    """The objects of one image, to which detections are compared."""

    boxes: Boxes
    shapes: Any
    """As `Task.truth` gives them."""
    areas: NDArray[np.float64]
    crowd: NDArray[np.bool_]


@dataclass(frozen=True)
class Task:
    """What a model finds of each object: a box, and in a subclass a shape too.

    An object's `shapes` are whatever its task makes of them. All other code only selects and joins their rows.
    """

    name: ClassVar[TaskName] = "boxes"
    """As in `task=`. It is also the field of `Detections` that holds what the task predicts."""
    needs: ClassVar[str] = "boxes"
    """The labels that it learns from, in words."""
    boxes_suffice: ClassVar[bool] = True
    """Whether an object with only a box teaches nothing wrong."""
    ap_name: ClassVar[str] = "AP"
    overlap_name: ClassVar[str] = "IoU"
    metrics: ClassVar[tuple[str, ...]] = (
        *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
        *("ar1", "ar10", "ar", "ar_small", "ar_medium", "ar_large"),
    )
    """The `stats` that COCO gives for it."""
    max_detections: ClassVar[int] = 100
    """COCO's cap on the detections of one class in one image."""
    result_key: ClassVar[str] = "bbox"
    """Under which a results file holds a prediction's shape."""
    result_form: ClassVar[str] = "[x, y, width, height]"
    """What it holds there, for messages."""
    outputs: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The name and the meaning of each output that an export has after that of the boxes."""

    @property
    def skeleton(self) -> Skeleton | None:
        """The points that it finds, if any."""
        return None

    @property
    def can_mirror(self) -> bool:
        """Whether it knows the labels of a mirrored image."""
        return True

    # From an index

    def labelled(self, labels: Labels) -> NDArray[np.bool_]:
        """Return which objects have what the task `needs`."""
        return np.ones(len(labels.boxes), np.bool_)

    def survive_rotation(self, labels: Labels) -> NDArray[np.bool_]:
        """Return which objects' labels stay tight at any angle, as an upright box does not."""
        return np.zeros(len(labels.boxes), np.bool_)

    def lie_at_all_angles(self, labels: Labels) -> bool:
        """Whether the labels themselves show that the objects have no upright, as in aerial images."""
        return False

    def columns(self, labels: Labels) -> dict[str, Any]:
        """Return the columns that an index changes in order to serve this task, and no other."""
        return {"outlines": None, "keypoints": None, "skeleton": None}

    def shapes(self, labels: Labels, rows: slice) -> Any:
        """Return the shapes in these rows of an index that has its `columns`."""
        return None

    # Through augmentation

    def points(self, shapes: Any) -> tuple[Points, NDArray[np.int64]]:
        """Return the points that make up the shapes, and the object of each."""
        return np.empty((0, 2)), np.empty(0, np.int64)

    def with_points(self, corners: NDArray[np.floating], shapes: Any, points: Points) -> tuple[Boxes, Any]:
        """Return the boxes and the shapes, once the boxes' (n, 4, 2) `corners` and the shapes' `points` have moved."""
        return np.hstack([corners.min(axis=1), corners.max(axis=1)]), shapes

    def moved(self, boxes: Boxes, shapes: Any, matrices: NDArray[np.floating]) -> tuple[Boxes, Any]:
        """Map the boxes and the shapes by one (3, 3) affine matrix, or by one each."""
        if shapes is None:
            return hulls(boxes, matrices), None
        (a, b, c), (d, e, f) = np.broadcast_to(matrices, (len(boxes), 3, 3))[:, :2].transpose(1, 2, 0)

        def mapped(points: NDArray[np.floating], i: NDArray[np.int64]) -> Points:
            x, y = points[..., 0], points[..., 1]
            return np.stack([a[i] * x + b[i] * y + c[i], d[i] * x + e[i] * y + f[i]], axis=-1)

        corners = mapped(corner_points(boxes), np.arange(len(boxes))[:, None])
        return self.with_points(corners, shapes, mapped(*self.points(shapes)))

    def clipped(self, boxes: Boxes, shapes: Any, bounds: NDArray[Any]) -> tuple[Boxes, Any]:
        """Cut them to one corner box, or to one each. An object of which nothing is left gets an empty box."""
        return clip(boxes, bounds), shapes

    def targets(self, boxes: Boxes, shapes: Any) -> NDArray[np.float32]:
        """Return the shapes as the loss takes them, with as many numbers for one object as for another."""
        return shapes.astype(np.float32)

    def from_targets(self, boxes: Boxes, targets: Any) -> Any:
        """Return the shapes that `targets` stand for, to be drawn."""
        return targets

    # Scoring

    def scored(self, labels: Labels) -> NDArray[np.bool_]:
        """Return which objects have a shape to be found. The others are ignored."""
        return np.ones(len(labels.boxes), np.bool_)

    def truth(self, labels: Labels, rows: slice, image_size: Size) -> Any:
        """Return the shapes of one image's objects, as `overlaps` takes them."""
        return self.shapes(labels, rows)

    def overlaps(self, boxes: Boxes, shapes: Any, truth: Truth) -> NDArray[np.float64]:
        """Return how well each detection fits each object, from 0 to 1. With a crowd, that is its share inside.

        This is the scorers' own arithmetic, so that an IoU right on a threshold falls on the same side.
        """
        found, true = (np.hstack([each[:, :2], each[:, 2:] - each[:, :2]]) for each in (boxes, truth.boxes))
        return bbox_iou(found, true, truth.crowd)

    def areas(self, boxes: Boxes, shapes: Any) -> NDArray[np.floating]:
        """Return the areas that make detections small, medium or large."""
        return area(boxes)

    # The network and its predictions

    def branch(self, head: YOLOXHead) -> Branch | None:
        """Build the layers that predict the shapes beside this head."""
        return None

    def to_stored(self) -> dict[str, Any]:
        """Return what a checkpoint or an export states of its task, as plain values."""
        return {"task": self.name, "skeleton": self.skeleton and asdict(self.skeleton)}

    @property
    def geometry(self) -> Geometry:
        """How its predictions go through NMS, tiles and test-time augmentation."""
        return geometry_of(**self.to_stored())

    def predicted(self, found: Found, image_size: Size) -> Any:
        """Return the shapes that a search has found in an image, as `Detections` hold them."""
        return found.shapes

    def as_labels(self, shapes: Any) -> dict[str, Any]:
        """Return predicted shapes as the fields of a `Record`."""
        return {}

    def describe(self, shape: Any) -> dict[str, Any]:
        """Return one predicted shape as entries of a JSON object."""
        return {}

    def to_result(self, shape: Any) -> Any:
        """Return one predicted shape as a results file holds it, with all its digits."""
        return shape.ravel().tolist()

    def from_result(self, value: Any, image_size: Size) -> tuple[Boxes, Any]:
        """Return the (4,) box around a shape from a results file, and the shape. Raises `ValueError` if it is none."""
        x, y, width, height = numbers(value, 4)
        return np.array([x, y, x + width, y + height]), None

    def for_supervision(self, shapes: Any) -> tuple[Any, dict[str, Any]]:
        """Return predicted shapes as the `mask` and the `data` of the supervision package's detections."""
        return None, {}

    def scaled(self, shapes: Any, scale: NDArray[np.floating]) -> Any:
        """Return predicted shapes to be drawn on their image, once that is resized by (x, y)."""
        return self.geometry.moved(shapes, scale, 0 * scale)

    def draw(
        self, image: Image, boxes: Boxes, shapes: Any, colours: Sequence[Colour], captions: Sequence[str] = ()
    ) -> Image:
        """Return a copy of a BGR image with labelled or predicted objects on it, the earlier ones on top."""
        return draw_boxes(image, boxes, colours, captions)


BOXES = Task()


def numbers(value: Any, count: int) -> NDArray[np.float64]:
    """Return a file's list as so many finite numbers, or raise `ValueError`."""
    found = np.array(value, np.float64).ravel()
    if len(found) != count or not np.isfinite(found).all():
        raise ValueError(f"Expected {count} finite numbers, got {len(found)}: {reprlib.repr(value)}")
    return found
