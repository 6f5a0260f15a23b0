"""The values that pass between layers. Importing them does not import torch."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, get_args, overload

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike, NDArray

from detector.boxes import corner_points
from detector.datasets.images.pictures import Picture, to_bgr
from detector.drawing import class_colour
from detector.errors import SettingError
from detector.images import Channels, Image, Size
from detector.objects import Objects, PerObject, split_targets
from detector.standalone import Found
from detector.tasks import BOXES, Skeleton, Task, TaskName, task_named

if TYPE_CHECKING:
    import supervision
    from torch import Tensor

__all__ = ["Batch", "Detections", "Sample", "Size"]


NO_TRACK = -1
"""The track id of a detection that belongs to no track yet."""
UNMOVED = 0.01
"""A box that has moved by fewer pixels has only been rounded."""


@dataclass(frozen=True)
class Sample:
    """One training image with its ground-truth boxes, as a custom transform receives and returns it."""

    image: Image
    """(height, width, 3), uint8 BGR."""
    targets: NDArray[np.float32]
    """(n, 5): class, centre x, centre y, width, height, in the pixels of `image`."""
    files: tuple[str, ...] = ()
    """The paths of the images that show in it: several, with mosaic or mixup."""
    unreadable: tuple[str, ...] = ()
    """What was wrong with each image that had to be replaced."""
    source: int = 0
    """Which dataset of a mix it comes from."""
    seed: int = 0
    """The key for augmentation that is drawn after rendering: a custom transform, and random erasing."""
    certainty: NDArray[np.float32] | None = None
    """(n,), if the boxes are a teacher's: how likely each is right, or 0 for an uncertain one that is ignored."""
    shapes: Any = None
    """What the task has of each object: (n, 5) rotated boxes, (n, points, 3) keypoints, or the masks' polygons."""
    task: Task = BOXES

    @property
    def objects(self) -> Objects:
        """All the ground truth, as named fields."""
        return replace(
            Objects.from_targets(self.targets), certainty=self.certainty, shapes=self.shapes, task=self.task
        )

    @property
    def points(self) -> NDArray[np.floating]:
        """(m, 2): a copy of all the geometry as x and y, for any task. Move them as the pixels, and `replace` them."""
        return np.vstack([corner_points(self.boxes).reshape(-1, 2), self.task.points(self.shapes)[0]])

    @property
    def boxes(self) -> NDArray[np.floating]:
        """(n, 4): a copy of the boxes as x1, y1, x2, y2. Change them with `replace`."""
        return Objects.from_targets(self.targets).boxes

    @property
    def labels(self) -> NDArray[np.int64]:
        """(n,): a copy of the class indices."""
        return Objects.from_targets(self.targets).labels

    def replace(
        self,
        *,
        image: ArrayLike | None = None,
        boxes: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        points: ArrayLike | None = None,
    ) -> Sample:
        """Return this sample with another (height, width, 3) image, (n, 4) corner boxes, (n,) labels or `points`.

        Each may be an array, a CPU tensor or a list. To add or drop boxes, give both `boxes` and `labels`. A shape
        stays with a box that has not moved, and otherwise only `points` can say where it has gone.
        """
        shapes = self.shapes
        if points is not None:
            if boxes is not None or np.shape(points) != self.points.shape:
                raise ValueError(
                    f"Give all {len(self.points)} points, also those that leave the image, and no boxes."
                )
            of_boxes, of_shapes = np.split(np.asarray(points, np.float64), [4 * len(self.targets)])
            boxes, shapes = self.task.with_points(of_boxes.reshape(-1, 4, 2), shapes, of_shapes)
        elif boxes is not None and shapes is not None:
            shapes = shapes[self._rows_of(np.asarray(boxes).reshape(-1, 4))]
        classes, geometry = split_targets(self.targets)
        if labels is not None:
            classes = np.asarray(labels)
        if boxes is not None:
            corners = np.asarray(boxes, np.float32).reshape(len(np.asarray(boxes)), 4)
            geometry = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
        if len(classes) != len(geometry):
            raise ValueError(
                f"There are {len(geometry)} boxes but {len(classes)} labels. Replace both together."
            )
        targets = np.column_stack([classes, geometry]).astype(np.float32)
        return replace(
            self, image=self.image if image is None else np.asarray(image), targets=targets, shapes=shapes
        )

    def _rows_of(self, boxes: NDArray[np.floating]) -> NDArray[np.intp]:
        same = np.abs(boxes[:, None] - self.boxes).max(axis=2) < UNMOVED
        if same.shape[0] == same.shape[1] and same.diagonal().all():
            return np.arange(len(boxes))
        if not same.any(axis=1).all():
            raise SettingError(shapes_left_behind(self.task))
        return same.argmax(axis=1) if same.size else np.empty(0, np.intp)


def shapes_left_behind(task: Task) -> str:
    """Say what to do about a custom transform that changes the boxes alone."""
    return (
        f"The function from get_transform moved or added boxes, which leaves the shapes of task={task.name} behind. "
        "Move `sample.points` as the pixels, and return `sample.replace(image=..., points=...)`."
    )


@dataclass(frozen=True)
class Batch:
    """The stacked samples of one step. It unpacks as `images, targets = batch`."""

    images: Tensor
    """(batch, 3, height, width): uint8 BGR and channels-last from the loader, ready for the model from a `Fetcher`."""
    targets: Tensor
    """(batch, most boxes, 5) as in `Sample`, padded with zeros."""
    counts: Tensor
    """(batch,): how many rows of `targets` are real."""
    files: tuple[str, ...] = ()
    """The paths of all the images that show in the batch."""
    unreadable: tuple[str, ...] = ()
    """What was wrong with each image that had to be replaced."""
    source: int = 0
    """Which dataset of a mix the batch comes from."""
    seeds: tuple[int, ...] = ()
    """Each sample's `seed`."""
    final_phase: bool = False
    """Whether the run is in its last epochs, without mosaic and with the L1 loss. The trainer sets it."""
    certainty: Tensor | None = None
    """(batch, most boxes) as in `Sample`, padded with zeros, in a batch of unlabelled photos."""
    shapes: Tensor | None = None
    """(batch, most boxes, ...), padded with zeros: rotated boxes or keypoints as in `Sample`, or small masks."""

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.targets))

    def pin_memory(self) -> Batch:
        """Return the batch in pinned memory. torch's DataLoader calls this."""
        return replace(self, **{name: tensor.pin_memory() for name, tensor in self._tensors().items()})

    def chunk(self, parts: int) -> list[Batch]:
        """Cut its tensors into this many equal parts."""
        tensors = self._tensors()
        chunks = zip(*(tensor.chunk(parts) for tensor in tensors.values()), strict=True)
        return [replace(self, **dict(zip(tensors, each, strict=True))) for each in chunks]

    def _tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if hasattr(value, "shape")}


@dataclass(frozen=True)
class Detections(PerObject):
    """The boxes that a model predicts in one image, with their confidence scores and classes."""

    boxes: NDArray[np.floating]
    """(n, 4): x1, y1, x2, y2 in the image's own pixels."""
    scores: NDArray[np.floating]
    """(n,): confidences, from 0 to 1."""
    labels: NDArray[np.integer]
    """(n,): class indices."""
    classes: tuple[str, ...] = field(default=(), repr=False)
    """The names of all the model's classes, which `labels` index. Calling a `Detector` fills them in."""
    track_ids: NDArray[np.integer] | None = None
    """(n,), with tracking: each object's id, from 1, or -1 for one that has none yet."""
    rotated: NDArray[np.floating] | None = None
    """(n, 5), from a model of rotated boxes: centre x, centre y, the longer and the shorter side, and the angle."""
    keypoints: NDArray[np.floating] | None = None
    """(n, points, 3), from a model of keypoints: x, y and confidence."""
    masks: NDArray[np.object_] | None = None
    """(n,), from a model of masks: a `Mask` each."""
    skeleton: Skeleton | None = field(default=None, repr=False)
    """The names of the `keypoints`, and the lines between them."""

    @classmethod
    def from_found(cls, found: Found, image_size: Size, classes: tuple[str, ...], task: Task) -> Self:
        """Return what a search has found in an image, with a model of these classes and this task."""
        fields: dict[str, Any] = {task.name: task.predicted(found, image_size), "boxes": found.boxes}
        return cls(
            scores=found.scores, labels=found.labels, classes=classes, skeleton=task.skeleton, **fields
        )

    def to_found(self) -> Found:
        """Return them as far as the runner's NMS needs them."""
        return Found(self.boxes, self.scores, self.labels, self.rotated, self.task.geometry)

    @property
    def task(self) -> Task:
        """The task whose field is filled in."""
        name = next((name for name in get_args(TaskName)[::-1] if getattr(self, name) is not None), "boxes")
        points = 0 if self.keypoints is None else self.keypoints.shape[1]
        return task_named(name, self.skeleton or Skeleton.of(points))

    @property
    def shapes(self) -> Any:
        """That field: the `rotated` boxes, the `keypoints` or the `masks`, and else the `boxes`."""
        return getattr(self, self.task.name)

    @property
    def names(self) -> list[str]:
        """The class name of each detection. Without `classes`, that is its label as text."""
        return [self.classes[label] if self.classes else str(label) for label in self.labels.tolist()]

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return each detection's "bbox" as x, y, width, height, its "score", its "name" and any "track_id".

        A task adds "rotated", or COCO's "keypoints" or "segmentation".
        """
        rows: list[dict[str, Any]] = []
        boxes = self.boxes.astype(float).round(2).tolist()
        for (x1, y1, x2, y2), score, name in zip(boxes, self.scores.tolist(), self.names, strict=True):
            box = [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]
            rows.append({"bbox": box, "score": round(score, 5), "name": name})
        describe = self.task.describe
        for row, shape in zip(rows, self.shapes, strict=True):
            row.update(describe(shape))
        if self.track_ids is not None:
            for row, track_id in zip(rows, self.track_ids.tolist(), strict=True):
                row["track_id"] = None if track_id == NO_TRACK else track_id
        return rows

    def to_json(self) -> str:
        """Return `to_dicts()` as JSON text."""
        return json.dumps(self.to_dicts())

    def to_supervision(self) -> supervision.Detections:
        """Convert to the `supervision` package's detections, for its annotators, zones and line counters."""
        import supervision  # noqa: PLC0415  Only those who call this have it.

        mask, data = self.task.for_supervision(self.shapes)
        return supervision.Detections(
            xyxy=self.boxes.astype(np.float32),
            mask=mask,
            confidence=self.scores.astype(np.float32),
            class_id=self.labels.astype(int),
            tracker_id=None if self.track_ids is None else self.track_ids.astype(int),
            data={"class_name": np.array(self.names, str), **data},
        )

    @overload
    def draw(self, picture: Image, *, channels: Channels) -> Image: ...

    @overload
    def draw(self, picture: str | PathLike[str] | PIL.Image.Image) -> PIL.Image.Image: ...

    def draw(self, picture: Picture, *, channels: Channels | None = None) -> PIL.Image.Image | Image:
        """Return a copy of the image that these were detected in, with their shapes, names and scores on it.

        A path or a PIL image gives a PIL image. An array needs `channels`, and gives an array in that order.
        """
        captions = [
            f"{name} {score:.2f}" for name, score in zip(self.names, self.scores.tolist(), strict=True)
        ]
        if self.track_ids is not None:
            for row in np.flatnonzero(self.track_ids != NO_TRACK):
                captions[row] = f"#{self.track_ids[row]} {captions[row]}"
        colours = [class_colour(label) for label in self.labels.tolist()]
        drawn = self.task.draw(to_bgr(picture, channels), self.boxes, self.shapes, colours, captions)
        if not isinstance(picture, np.ndarray):
            return PIL.Image.fromarray(drawn[..., ::-1])
        return drawn if channels == "bgr" else np.ascontiguousarray(drawn[..., ::-1])
