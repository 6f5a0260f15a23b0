"""The values that pass between layers. Importing them does not import torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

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
    """For augmentation that is drawn later, on the device."""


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
