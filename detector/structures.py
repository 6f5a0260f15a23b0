"""The values that pass between layers. Importing them does not import torch."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike, NDArray

from detector.datasets.images.pictures import Picture, to_bgr
from detector.drawing import class_colour, draw_boxes
from detector.images import Channels, Image, Size
from detector.objects import Objects, PerObject, split_targets

if TYPE_CHECKING:
    import supervision
    from torch import Tensor

__all__ = ["Batch", "Detections", "Sample", "Size"]


NO_TRACK = -1
"""The track id of a detection that belongs to no track yet."""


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
    ) -> Sample:
        """Return this sample with another (height, width, 3) image, (n, 4) corner boxes or (n,) labels.

        Each may be an array, a CPU tensor or a list. To add or drop boxes, give both `boxes` and `labels`.
        """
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
        return replace(self, image=self.image if image is None else np.asarray(image), targets=targets)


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

    @property
    def names(self) -> list[str]:
        """The class name of each detection. Without `classes`, that is its label as text."""
        return [self.classes[label] if self.classes else str(label) for label in self.labels.tolist()]

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return each detection's "bbox" as x, y, width, height, its "score", its "name" and any "track_id"."""
        rows: list[dict[str, Any]] = []
        boxes = self.boxes.astype(float).round(2).tolist()
        for (x1, y1, x2, y2), score, name in zip(boxes, self.scores.tolist(), self.names, strict=True):
            box = [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]
            rows.append({"bbox": box, "score": round(score, 5), "name": name})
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

        return supervision.Detections(
            xyxy=self.boxes.astype(np.float32),
            confidence=self.scores.astype(np.float32),
            class_id=self.labels.astype(int),
            tracker_id=None if self.track_ids is None else self.track_ids.astype(int),
            data={"class_name": np.array(self.names, str)},
        )

    @overload
    def draw(self, picture: Image, *, channels: Channels) -> Image: ...

    @overload
    def draw(self, picture: str | PathLike[str] | PIL.Image.Image) -> PIL.Image.Image: ...

    def draw(self, picture: Picture, *, channels: Channels | None = None) -> PIL.Image.Image | Image:
        """Return a copy of the image that these were detected in, with their boxes, names and scores on it.

        A path or a PIL image gives a PIL image. An array needs `channels`, and gives an array in that order.
        """
        captions = [
            f"{name} {score:.2f}" for name, score in zip(self.names, self.scores.tolist(), strict=True)
        ]
        if self.track_ids is not None:
            for row in np.flatnonzero(self.track_ids != NO_TRACK):
                captions[row] = f"#{self.track_ids[row]} {captions[row]}"
        colours = [class_colour(label) for label in self.labels.tolist()]
        drawn = draw_boxes(to_bgr(picture, channels), self.boxes, colours, captions)
        if not isinstance(picture, np.ndarray):
            return PIL.Image.fromarray(drawn[..., ::-1])
        return drawn if channels == "bgr" else np.ascontiguousarray(drawn[..., ::-1])
