"""The AP on the images that are unlike all that a model was trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from detector.datasets import Index
from detector.evaluation.coco import ignored_boxes
from detector.structures import Detections


@dataclass(frozen=True)
class WithoutNearDuplicates:
    """A split's AP once its near-duplicates of training images are left out."""

    ap: float | None
    """None if no image with boxes is left."""
    left_out: int
    images: int

    def __str__(self) -> str:
        figure = "no boxes are left" if self.ap is None else f"AP {self.ap:.4f}"
        return (
            f"Without the near-duplicates of training images ({self.left_out:,} of {self.images:,}): {figure}"
        )


def without_near_duplicates(
    index: Index,
    detections: Sequence[Detections],
    files: frozenset[str],
    ap_of: Callable[[Index, list[Detections]], float],
) -> WithoutNearDuplicates | None:
    """Score the images that are not among `files`. Returns None if that is all of them."""
    kept = [i for i, file in enumerate(index.files) if file not in files]
    if len(kept) == len(index):
        return None
    rest = index.select(kept)
    ap = None if ignored_boxes(rest).all() else ap_of(rest, [detections[i] for i in kept])
    return WithoutNearDuplicates(ap, len(index) - len(kept), len(index))
