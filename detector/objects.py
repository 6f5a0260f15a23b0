"""Objects in an image as named fields, which are selected, joined, moved and padded together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from detector.boxes import Boxes, to_centres, to_corners
from detector.tasks import BOXES, Task


@dataclass(frozen=True)
class PerObject:
    """The base of tables with a row for each object. Every field that holds an array is a column."""

    def __len__(self) -> int:
        return len(next(iter(self._columns().values())))

    def __getitem__(self, which: slice | NDArray[np.bool_] | NDArray[np.integer]) -> Self:
        """Select some of the objects, as in `detections[detections.scores > 0.5]`."""
        if isinstance(which, int | np.integer):  # Python would iterate with these, and get rows of no length.
            raise TypeError("Select with a mask, a slice or an array. To loop, zip the fields.")
        return replace(self, **{name: column[which] for name, column in self._columns().items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Return the objects of one part or more, in order."""
        columns = {
            name: getattr(column, "join", np.concatenate)([getattr(part, name) for part in parts])
            for name, column in parts[0]._columns().items()
        }
        return replace(parts[0], **columns)

    def _columns(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if hasattr(value, "shape")}


@dataclass(frozen=True)
class Objects(PerObject):
    """Ground truth, from the index through augmentation. A batch holds it packed as `targets`."""

    boxes: NDArray[np.floating]
    """(n, 4): x1, y1, x2, y2."""
    labels: NDArray[np.int64]
    """(n,): class indices."""
    certainty: NDArray[np.float32] | None = None
    """(n,), for pseudo-labels: how likely each is right. 0 marks an uncertain box, which is to be ignored."""
    shapes: Any = None
    """What the `task` has of each beside its box."""
    task: Task = BOXES

    def moved(self, matrices: NDArray[np.floating]) -> Self:
        """Map them by one (3, 3) affine matrix, or by one each."""
        boxes, shapes = self.task.moved(self.boxes, self.shapes, matrices)
        return replace(self, boxes=boxes, shapes=shapes)

    def clipped(self, bounds: NDArray[Any]) -> Self:
        """Clip them to one corner box, or to one each."""
        boxes, shapes = self.task.clipped(self.boxes, self.shapes, bounds)
        return replace(self, boxes=boxes, shapes=shapes)

    def to_targets(self) -> NDArray[np.float32]:
        """Pack them as (n, 5) rows of class, centre x, centre y, width and height."""
        return np.column_stack([self.labels, to_centres(self.boxes)]).astype(np.float32)

    @classmethod
    def from_targets(cls, targets: NDArray[np.float32]) -> Self:
        """Unpack what `to_targets` gave."""
        labels, boxes = split_targets(targets)
        return cls(to_corners(boxes), labels.astype(np.int64))


def split_targets(targets: Boxes) -> tuple[Boxes, Boxes]:
    """Return views of packed targets: (...) classes as floats, and (..., 4) centres and sides."""
    return targets[..., 0], targets[..., 1:]


def pad_targets(targets: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Stack several images' targets, padded with zeros to the longest, and to one row at least."""
    padded = np.zeros((len(targets), max(*map(len, targets), 1), *targets[0].shape[1:]), np.float32)
    for rows, own in zip(padded, targets, strict=True):
        rows[: len(own)] = own
    return padded
