"""The checks and repairs that the boxes of every format go through."""

from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detector.datasets.discovery.layout import Draft
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError

MAX_COORDINATE = 1e9
ROUNDING = 0.5
"""A box may overshoot its image by this many pixels before that is worth a mention."""


def check(draft: Draft) -> Draft:
    """The draft without its unusable boxes and repeated class names, each of them counted."""
    index = draft.index
    owners = index.owners()
    x1, y1, x2, y2 = index.boxes.T
    height, width = index.sizes[owners].T
    finite = (np.abs(index.boxes) < MAX_COORDINATE).all(axis=1)
    solid = finite & (x2 > x1) & (y2 > y1)
    usable = solid & (x2 > 0) & (y2 > 0) & (x1 < width) & (y1 < height)
    spills = (x1 < -ROUNDING) | (y1 < -ROUNDING) | (x2 > width + ROUNDING) | (y2 > height + ROUNDING)
    if not draft.fractions:
        _refuse_fractions(draft, finite & (np.minimum(height, width) > 2))

    problems = list(draft.problems)
    findings = {
        Kind.NON_FINITE_BOX: ~finite,
        Kind.EMPTY_BOX: finite & ~solid,
        Kind.OUTSIDE_BOX: solid & ~usable,
        Kind.CLIPPED_BOX: usable & spills,
    }
    for kind, rows in findings.items():
        problems += _blame(draft, kind, owners[rows])
    for name, uses in Counter(index.classes).items():
        if uses > 1:
            problems.append(
                Problem(Kind.MERGED_CLASS, draft.origins[0] if draft.origins else "", name, uses - 1)
            )
    index = index.keep_boxes(usable).with_classes(list(dict.fromkeys(index.classes)))
    return replace(draft, index=index, problems=problems)


def _blame(draft: Draft, kind: Kind, owners: NDArray[np.int64]) -> list[Problem]:
    """One problem for each image that owns some of the boxes in question."""
    images, counts = np.unique(owners, return_counts=True)
    return [
        Problem(kind, draft.origins[i], draft.index.files[i], times)
        for i, times in zip(images.tolist(), counts.tolist(), strict=True)
    ]


def _refuse_fractions(draft: Draft, telling: NDArray[np.bool_]) -> None:
    """Boxes that all lie in their image's first pixel or two were never scaled."""
    if not telling.any() or draft.index.boxes.max(where=telling[:, None], initial=0) > 2:
        return
    boxes = draft.index.boxes[telling]
    if (boxes[:, :2] <= 1).all() and (boxes[:, 2:] - boxes[:, :2] <= 1.001).all() and (boxes % 1).any():
        origin = draft.origins[draft.index.owners()[telling.argmax()]]
        raise DataError(
            f"{origin}: the boxes look like fractions of the image, since none is over a pixel wide. "
            "This format takes pixels: multiply by the image's width and height."
        )
