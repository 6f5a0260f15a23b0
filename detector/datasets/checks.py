"""Checks that every format goes through: unusable boxes are dropped, and repeated boxes and images are found."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detector.boxes import to_centres
from detector.datasets.discovery.draft import Draft
from detector.datasets.index import Index, base_name, box_areas, to_xywh
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError

MAX_COORDINATE = 1e9
ROUNDING = 0.5
"""A box may overshoot its image by this many pixels before that is worth a mention."""

_LEAST_EVIDENCE = 3
_SUSPICIOUS_SHARE = 0.2
_NEARLY_ALL = 0.98

_OTHER_ORDERS = {
    "xmin, xmax, ymin, ymax": [0, 2, 1, 3],
    "ymin, xmin, ymax, xmax": [1, 0, 3, 2],
    "ymin, ymax, xmin, xmax": [2, 0, 3, 1],
    "xmax, xmin, ymax, ymin": [1, 3, 0, 2],
}
"""What a box's four numbers may really be, and how to put each order right."""

_Entry = tuple[str, str]
"""A split and a file."""


def check(draft: Draft) -> Draft:
    """Return the draft without its unusable boxes and repeated class names, each counted as a problem."""
    draft = _with_ordered_corners(_as_corners_if_shown(draft) if draft.may_be_corners else draft)
    index = draft.index
    owners = index.owners()
    x1, y1, x2, y2 = index.boxes.T
    height, width = index.sizes[owners].T
    finite = (np.abs(index.boxes) < MAX_COORDINATE).all(axis=1)
    solid = finite & (x2 > x1) & (y2 > y1)
    usable = solid & (x2 > 0) & (y2 > 0) & (x1 < width) & (y1 < height)
    spills = (x1 < -ROUNDING) | (y1 < -ROUNDING) | (x2 > width + ROUNDING) | (y2 > height + ROUNDING)
    if not draft.normalized:
        _refuse_fractions(draft, finite & (np.minimum(height, width) > 2))

    problems = list(draft.problems)
    findings = {
        Kind.NON_FINITE_BOX: ~finite,
        Kind.EMPTY_BOX: finite & ~solid,
        Kind.OUTSIDE_BOX: solid & ~usable,
        Kind.CLIPPED_BOX: usable & spills,
        Kind.IGNORED_BOX: usable & index.crowd & index.difficult,
    }
    for kind, rows in findings.items():
        problems += _per_image(draft, kind, owners[rows])
    if (solid & spills).sum() >= max(_LEAST_EVIDENCE, _SUSPICIOUS_SHARE * solid.sum()):
        _refuse_other_origin(draft, solid)
    origin = draft.origins[0] if draft.origins else ""
    for name, uses in Counter(index.classes).items():
        if uses > 1:
            problems.append(Problem(Kind.MERGED_CLASS, origin, name, uses - 1))
    index = index.keep_boxes(usable).with_classes(list(dict.fromkeys(index.classes)))
    return replace(draft, index=index, problems=problems)


def _as_corners_if_shown(draft: Draft) -> Draft:
    """Tell from the images whether four numbers that nothing explains are x, y, width, height or two corners."""
    index = draft.index
    corners, sizes = to_xywh(index.boxes), index.sizes[index.owners()]
    reading = "x, y, width, height"
    if len(corners) and _fit(corners, sizes).mean() >= _NEARLY_ALL:
        if _fit(index.boxes, sizes).mean() < _NEARLY_ALL:
            index, reading = replace(index, boxes=corners, areas=box_areas(corners)), "two corners"
        elif len(np.unique(corners, axis=0)) < 10:  # Of more corners, some would overshoot as sizes.
            raise DataError(
                f"{draft.origins[0]}: boxes such as {corners[0].round(2).tolist()} could be two corners, or x, y, "
                "width, height. Call their column bbox_xyxy or bbox_xywh."
            )
    noted = [Problem(Kind.ASSUMED_COLUMNS, origin, reading) for origin in draft.origins[:1]]
    return replace(draft, index=index, problems=draft.problems + noted)


def _with_ordered_corners(draft: Draft) -> Draft:
    """Put in order the corners of boxes that were dragged up or to the left."""
    index = draft.index
    if draft.written_with_sides:
        return draft
    swapped = (index.boxes[:, 2:] < index.boxes[:, :2]).any(axis=1) & np.isfinite(index.boxes).all(axis=1)
    if not swapped.any():
        return draft
    owners = index.owners()
    if swapped.sum() >= max(10, _SUSPICIOUS_SHARE * len(owners)):
        as_sides = index.boxes.clip(-MAX_COORDINATE, MAX_COORDINATE)
        as_sides[:, 2:] += as_sides[:, :2]
        distinct = np.unique(index.boxes[swapped], axis=0)
        if len(distinct) >= 10 and _fit(as_sides, index.sizes[owners]).mean() >= _NEARLY_ALL:
            raise DataError(
                f"{draft.origins[owners[swapped.argmax()]]}: the boxes look like x, y, width, height. "
                f"{swapped.sum():,} of {len(owners):,} end before they begin, such as "
                f"{index.boxes[swapped.argmax()].tolist()}, yet all fit with those as sizes. Write them as corners."
            )
    _refuse_other_order(draft, np.all(np.isfinite(index.boxes), axis=1), least=2 * _LEAST_EVIDENCE)
    boxes = np.sort(index.boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    index = replace(index, boxes=boxes, areas=np.where(swapped, box_areas(boxes), index.areas))
    problems = draft.problems + _per_image(draft, Kind.SWAPPED_BOX, owners[swapped])
    return replace(draft, index=index, problems=problems)


def _refuse_other_order(draft: Draft, rows: NDArray[np.bool_], least: int) -> None:
    """Raise if many boxes, and `least` distinct ones, are impossible, yet nearly all fit in another order."""
    owners = draft.index.owners()[rows]
    boxes, sizes = draft.index.boxes[rows], draft.index.sizes[owners]
    wrong = ~_fit(boxes, sizes)
    if wrong.mean() < _SUSPICIOUS_SHARE or len(np.unique(boxes[wrong], axis=0)) < least:
        return
    for order, columns in _OTHER_ORDERS.items():
        if _fit(boxes[:, columns], sizes).mean() >= _NEARLY_ALL:
            raise DataError(
                f"{draft.origins[owners[wrong.argmax()]]}: the columns seem to be in another order. What is given as "
                f"xmin, ymin, xmax, ymax looks like {order}: {wrong.sum():,} of {len(boxes):,} boxes leave their "
                "image or end before they begin, yet they fit that way. Rename or reorder the columns."
            )


def _refuse_other_origin(draft: Draft, rows: NDArray[np.bool_]) -> None:
    """Raise if many boxes leave their images, yet nearly all would fit had x, y been read otherwise.

    They are not moved, since a smaller split with the same fault may not show it.
    """
    owners = draft.index.owners()[rows]
    boxes, sizes = draft.index.boxes[rows], draft.index.sizes[owners]
    outside = ~_fit(boxes, sizes)
    if outside.sum() < max(_LEAST_EVIDENCE, _SUSPICIOUS_SHARE * len(boxes)):
        return
    shift = np.tile((boxes[:, 2:] - boxes[:, :2]) / 2, 2)
    readings = {
        "the four numbers look like two corners, not a centre and a size": to_centres(boxes),
        "x, y look like the top left corner, not the centre": boxes + shift,
        "x, y look like the centre, not the top left corner": boxes - shift,
    }
    for suspicion, other in readings.items():
        if _fit(other, sizes).mean() >= _NEARLY_ALL:
            raise DataError(
                f"{draft.origins[owners[outside.argmax()]]}: {suspicion}. {outside.sum():,} of {len(boxes):,} boxes "
                "leave their image, yet they fit that way. Write them as the format has them (in a table, call a "
                "centre cx and cy), or clip them if they do overhang."
            )
    _refuse_other_order(draft, rows, _LEAST_EVIDENCE)


def _fit(boxes: NDArray[np.float64], sizes: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Tell which of (n, 4) corners are in order and, within 2%, inside images of (n, 2) sizes."""
    start, end, limits = boxes[:, :2], boxes[:, 2:], sizes[:, ::-1]
    return np.all((start >= -0.02 * limits) & (end > start) & (end <= 1.02 * limits), axis=1)


def _per_image(draft: Draft, kind: Kind, owners: NDArray[np.int64]) -> list[Problem]:
    """Return one problem for each image that owns some of the boxes in question."""
    counts = Counter(owners.tolist())
    return [Problem(kind, draft.origins[i], draft.index.files[i], times) for i, times in counts.items()]


def _refuse_fractions(draft: Draft, telling: NDArray[np.bool_]) -> None:
    """Raise if every box lies in its image's first pixel or two, as boxes that were never scaled do."""
    if not telling.any() or draft.index.boxes.max(where=telling[:, None], initial=0) > 2:
        return
    boxes = draft.index.boxes[telling]
    if (boxes[:, :2] <= 1).all() and (boxes[:, 2:] - boxes[:, :2] <= 1.001).all() and (boxes % 1).any():
        origin = draft.origins[draft.index.owners()[telling.argmax()]]
        raise DataError(
            f"{origin}: the boxes look like fractions of the image, since none is over a pixel wide. "
            "This format takes pixels: multiply by the image's width and height."
        )


def repeated_boxes(splits: Mapping[str, Index]) -> list[Problem]:
    """Return a problem for each image in which a box has the same class and corners as another."""
    problems = []
    for split, index in splits.items():
        rows = np.column_stack([index.owners(), index.labels, index.boxes])
        rows = rows[np.lexsort(rows.T)]
        repeats = rows[1:][(rows[1:] == rows[:-1]).all(axis=1)]
        for i, times in sorted(Counter(repeats[:, 0].astype(np.int64).tolist()).items()):
            problems.append(Problem(Kind.DUPLICATE_BOX, index.files[i], "", times, split))
    return problems


def repeated_images(splits: Mapping[str, Index], *, thorough: bool) -> list[Problem]:
    """Return a problem for each file whose bytes repeat another's, in its split or from train to val.

    Unless `thorough`, only files of the same name in train and val are compared, which is quick.
    """
    entries = [(split, file) for split, index in splits.items() for file in index.files]
    groups = [entries]
    if not thorough:
        groups = _refine(groups, base_name)
        groups = [group for group in groups if {"train", "val"} <= {split for split, _ in group}]
    problems = []
    for group in _identical(groups):
        first: dict[str, str] = {}
        for split, file in group:
            if split in first:
                problems.append(Problem(Kind.DUPLICATE_IMAGE, file, f"same as {first[split]}", split=split))
            elif split == "val" and "train" in first:
                problems.append(Problem(Kind.LEAKED_IMAGE, file, f"same as {first['train']}", split=split))
            first.setdefault(split, file)
    return problems


def copies_of(originals: Iterable[str], files: Iterable[str]) -> set[str]:
    """Return those of the files whose bytes repeat an original's."""
    entries = [*(("original", file) for file in originals), *(("other", file) for file in files)]
    groups = _identical([entries], lambda group: group[0][0] != group[-1][0])
    return {file for group in groups for side, file in group if side == "other"}


def _identical(
    groups: list[list[_Entry]], matters: Callable[[list[_Entry]], bool] = bool
) -> list[list[_Entry]]:
    """Split groups into those of identical files. Each step reads more of fewer files."""
    for key in (os.path.getsize, lambda file: _digest(file, 8192), _digest):
        groups = list(filter(matters, _refine(groups, key)))
    return groups


def _refine(groups: Iterable[list[_Entry]], key: Callable[[str], Hashable]) -> list[list[_Entry]]:
    """Split each group by `key`, and keep what is still alike. An unreadable file is like no other."""
    alike = defaultdict(list)
    for number, group in enumerate(groups):
        for entry in group:
            with suppress(OSError, ValueError):
                alike[number, key(entry[1])].append(entry)
    return [group for group in alike.values() if len(group) > 1]


def _digest(file: str, size: int = -1) -> bytes:
    with Path(file).open("rb") as stream:
        return hashlib.sha256(stream.read(size)).digest()
