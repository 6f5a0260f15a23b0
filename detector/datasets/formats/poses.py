"""Packing the keypoints of files in which each class may have its own."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from detector.errors import DataError
from detector.tasks import Skeleton


def on_one_skeleton(
    skeletons: Sequence[Skeleton | None], labels: NDArray[np.int32], written: NDArray[np.float64], file: str
) -> tuple[NDArray[np.float64], Skeleton]:
    """Return the (objects, points, 3) keypoints on the skeleton that joins those of the classes, and that skeleton.

    Each row of `written` begins with the points of its own class, in that class's order.
    """
    distinct = [*dict.fromkeys(filter(None, skeletons))]
    try:
        joined = Skeleton.join(distinct) if distinct[1:] else distinct[0]
    except DataError as error:
        raise DataError(f"{file}: its classes' keypoints differ. {error} Name them all.") from None
    keypoints = np.zeros((len(labels), len(joined), 3))
    for own in distinct:
        rows = np.flatnonzero(np.array([each == own for each in skeletons])[labels])
        keypoints[rows[:, None], own.places_in(joined.names)] = written[rows, : len(own)]
    return keypoints, joined
