"""The values that pass between layers. Importing them does not import torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Batch", "Detections", "Sample", "Size"]

Size = tuple[int, int]
"""(height, width) in pixels."""

Image = NDArray[np.uint8]
"""(height, width, 3), BGR."""

MAX_STRIDE = 32
"""The coarsest feature map's stride: every input size is a multiple of it."""

MIN_SIDE = 2 * MAX_STRIDE
"""The least height or width of a training input."""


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

    @property
    def boxes(self) -> NDArray[np.float32]:
        """(n, 4): a copy of the boxes as x1, y1, x2, y2. Change them with `replace`."""
        centres, sides = self.targets[:, 1:3], self.targets[:, 3:]
        return np.hstack([centres - sides / 2, centres + sides / 2])

    @property
    def labels(self) -> NDArray[np.int64]:
        """(n,): a copy of the class indices."""
        return self.targets[:, 0].astype(np.int64)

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
        classes = self.targets[:, 0] if labels is None else np.asarray(labels)
        geometry = self.targets[:, 1:]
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

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.targets))

    def pin_memory(self) -> Batch:
        """Return the batch in pinned memory. torch's DataLoader calls this."""
        return replace(
            self,
            images=self.images.pin_memory(),
            targets=self.targets.pin_memory(),
            counts=self.counts.pin_memory(),
        )


@dataclass(frozen=True)
class Detections:
    """The boxes that a model predicts in one image, with their confidence scores and classes."""

    boxes: NDArray[np.floating]
    """(n, 4): x1, y1, x2, y2 in the image's own pixels."""
    scores: NDArray[np.floating]
    """(n,): confidences, from 0 to 1."""
    labels: NDArray[np.integer]
    """(n,): class indices."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: slice | NDArray[np.bool_] | NDArray[np.integer]) -> Detections:
        """Select some of the detections, as in `detections[detections.scores > 0.5]`."""
        if isinstance(which, int | np.integer):  # Python would iterate with these, and get rows of no length.
            raise TypeError("Select with a mask, a slice or an array. To loop, zip boxes, scores and labels.")
        return Detections(self.boxes[which], self.scores[which], self.labels[which])


def snap_to_stride(length: float) -> int:
    """Round a length in pixels to the nearest that a network can train at."""
    return max(round(length / MAX_STRIDE) * MAX_STRIDE, MIN_SIDE)
