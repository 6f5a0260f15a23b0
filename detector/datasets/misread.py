"""Refusing boxes that their images show to be misread, so that none is clipped into a wrong label."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from detector.boxes import to_centres, to_corners
from detector.datasets.discovery.draft import Draft
from detector.datasets.index import to_xywh
from detector.errors import DataError

NEARLY_ALL = 0.98
LEAST_EVIDENCE = 3

_MANY = 10
_SUSPICIOUS_SHARE, _TELLING_SHARE = 0.2, 0.05
_SLACK, _TIGHT_SLACK = 0.02, 0.002

_OTHER_ORDERS = {
    "xmin, xmax, ymin, ymax": [0, 2, 1, 3],
    "ymin, xmin, ymax, xmax": [1, 0, 3, 2],
    "ymin, ymax, xmin, xmax": [2, 0, 3, 1],
    "xmax, xmin, ymax, ymin": [1, 3, 0, 2],
}
"""What a box's four numbers may really be, and how to put each order right."""

_FOR_LARGER_IMAGES = "the boxes look like those of larger images, which were resized or cropped since"

_Boxes = NDArray[np.float64]
_Reading = tuple[str, _Boxes]
"""What the numbers may really mean, and the corners if they do."""


def refuse_misread(draft: Draft, rows: NDArray[np.bool_]) -> None:
    """Raise if many of the boxes in `rows` are impossible, yet would fit in another reading or in larger images.

    They are not moved, since a smaller split with the same fault may not show it.
    """
    owners = draft.index.owners()[rows]
    boxes, sizes = draft.index.boxes[rows], draft.index.sizes[owners]
    if found := _suspicion(boxes, sizes):
        cause, wrong = found
        remedy = (
            "Use the images that were labelled, scale the boxes, or state the size that they are for."
            if cause == _FOR_LARGER_IMAGES
            else "Write them as the format has them (in a table, rename the columns; a centre is cx and cy), "
            "or clip them if they do overhang."
        )
        raise DataError(
            f"{draft.origins[owners[wrong.argmax()]]}: {cause}. {wrong.sum():,} of {len(boxes):,} boxes leave their "
            f"image or end before they begin, yet they fit that way. {remedy}"
        )


def fit(boxes: _Boxes, sizes: NDArray[np.int32], slack: float = _SLACK) -> NDArray[np.bool_]:
    """Tell which of (n, 4) corners are in order and, within a share `slack`, inside images of (n, 2) sizes."""
    return np.all(~_faults(boxes, sizes, slack), axis=1)


def _suspicion(boxes: _Boxes, sizes: NDArray[np.int32]) -> tuple[str, NDArray[np.bool_]] | None:
    """Return the fault that the boxes point to, if any, and which of them are impossible."""
    wrong = ~fit(boxes, sizes)
    if wrong.sum() >= _SUSPICIOUS_SHARE * len(boxes):
        distinct = _distinct(boxes[wrong])
        is_backwards = (boxes[:, 2:] < boxes[:, :2]).any()  # People do drag boxes so.
        if distinct >= LEAST_EVIDENCE * (2 if is_backwards else 1):
            readings = chain(_other_origins(boxes), _other_columns(boxes))
            if cause := _first_that_fits(readings, sizes, wrong, _SLACK):
                return cause, wrong
        if distinct >= _MANY and _are_for_larger_images(boxes, sizes):
            return _FOR_LARGER_IMAGES, wrong
    # Small boxes seldom reach an edge, and never far past it. Objects that are truly cut off may all be so at one.
    faults = _faults(boxes, sizes, _TIGHT_SLACK)
    wrong = faults[:, 0] | faults[:, 1]
    if min(_distinct(boxes[axis]) for axis in faults.T) < _MANY / 2:
        return None
    cause = _first_that_fits(_other_origins(boxes), sizes, wrong, _TIGHT_SLACK)
    return (cause, wrong) if cause else None


def _first_that_fits(
    readings: Iterable[_Reading], sizes: NDArray[np.int32], wrong: NDArray[np.bool_], slack: float
) -> str | None:
    """Return a reading in which nearly all boxes fit, and far fewer are impossible than the `wrong` ones."""
    allowed = min((1 - NEARLY_ALL) * len(wrong), wrong.sum() / _MANY)
    return next((cause for cause, boxes in readings if (~fit(boxes, sizes, slack)).sum() <= allowed), None)


def _other_origins(boxes: _Boxes) -> Iterator[_Reading]:
    shift = np.tile((boxes[:, 2:] - boxes[:, :2]) / 2, 2)
    yield "x, y look like the top left corner, not the centre", boxes + shift
    yield "x, y look like the centre, not the top left corner", boxes - shift


def _other_columns(boxes: _Boxes) -> Iterator[_Reading]:
    for order, columns in _OTHER_ORDERS.items():
        yield f"what is given as xmin, ymin, xmax, ymax looks like {order}", boxes[:, columns]
    start, end = boxes[:, :2], boxes[:, 2:]
    yield "the four numbers look like two corners, not a centre and a size", to_centres(boxes)
    yield "the four numbers look like two corners, not x, y, width, height", to_xywh(boxes)
    yield "the boxes look like x, y, width, height, not two corners", np.hstack([start, start + end])
    yield "the boxes look like a centre and a size, not two corners", to_corners(boxes)


def _are_for_larger_images(boxes: _Boxes, sizes: NDArray[np.int32]) -> bool:
    """Tell whether boxes pass only the right and the bottom edge, with some past each or wholly outside.

    Those of a tile, or of objects that are labelled with their hidden parts, pass the left edge too.
    """
    limits = sizes[:, ::-1]
    if fit(np.minimum(boxes, np.hstack([limits - 1, limits])), sizes).mean() < NEARLY_ALL:
        return False
    lost = (boxes[:, :2] >= limits).any(axis=1).mean()
    return bool(max(lost, _faults(boxes, sizes, _SLACK).mean(axis=0).min()) >= _TELLING_SHARE)


def _faults(boxes: _Boxes, sizes: NDArray[np.int32], slack: float) -> NDArray[np.bool_]:
    """Return (n, 2): whether each box is impossible across its image, and down it."""
    start, end, limits = boxes[:, :2], boxes[:, 2:], sizes[:, ::-1]
    return ~((start >= -slack * limits) & (end > start) & (end <= (1 + slack) * limits))


def _distinct(boxes: _Boxes) -> int:
    return len(np.unique(boxes, axis=0))
