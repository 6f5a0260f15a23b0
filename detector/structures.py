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


@dataclass(frozen=True)
class Sample:
    """One network input with its labels."""

    image: Image
    targets: NDArray[np.float32]
    """(n, 5): class, centre x, centre y, width, height, in the pixels of `image`."""
    files: tuple[str, ...] = ()
    """The images that show in it."""
    unreadable: tuple[str, ...] = ()
    """What was wrong with each image that had to be replaced."""
    source: int = 0
    """Which data set of a mix it comes from."""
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
    """Stacked samples. It unpacks as `images, targets = batch`."""

    images: Tensor
    """(batch, 3, height, width), channels last; uint8 BGR as it leaves the loader."""
    targets: Tensor
    """(batch, most boxes, 5) as in `Sample`, padded with zeros."""
    counts: Tensor
    """(batch,): how many rows of `targets` are real."""
    files: tuple[str, ...] = ()
    unreadable: tuple[str, ...] = ()
    source: int = 0
    seeds: tuple[int, ...] = ()

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.targets))

    def pin_memory(self) -> Batch:
        """Called by torch's DataLoader."""
        return replace(
            self,
            images=self.images.pin_memory(),
            targets=self.targets.pin_memory(),
            counts=self.counts.pin_memory(),
        )


@dataclass(frozen=True)
class Detections:
    """What a model found in one image."""

    boxes: NDArray[np.floating]
    """(n, 4): x1, y1, x2, y2 in the image's own pixels."""
    scores: NDArray[np.floating]
    labels: NDArray[np.integer]
    """(n,): class indices."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: slice | NDArray[np.bool_] | NDArray[np.integer]) -> Detections:
        """Some of them, as in `found[found.scores > 0.5]`."""
        if isinstance(which, int | np.integer):  # Python would iterate with these, and get rows of no length.
            raise TypeError("Select with a mask, a slice or an array. To loop, zip boxes, scores and labels.")
        return Detections(self.boxes[which], self.scores[which], self.labels[which])


def snap_to_stride(length: float) -> int:
    """The nearest length that a network can train at."""
    return max(round(length / MAX_STRIDE) * MAX_STRIDE, MIN_SIDE)
