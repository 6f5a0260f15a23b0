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

from detector.datasets.discovery.draft import Draft
from detector.datasets.images.digests import image_digests
from detector.datasets.index import Index, base_name, box_areas, to_xywh
from detector.datasets.misread import LEAST_EVIDENCE, NEARLY_ALL, fit, refuse_misread
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError
from detector.polygons import NO_AREA
from detector.ragged import owners_of
from detector.tasks.keypoints import SEEN

MAX_COORDINATE = 1e9
ROUNDING = 0.5
"""A box may overshoot its image by this many pixels before that is worth a mention."""

_Entry = tuple[str, str]
"""A split and a file."""


def check(draft: Draft) -> Draft:
    """Return the draft without its unusable boxes, shapes and repeated class names, each counted as a problem."""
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
    if (solid & spills).sum() >= LEAST_EVIDENCE:
        refuse_misread(draft, solid)
    origin = draft.origins[0] if draft.origins else ""
    for name, uses in Counter(index.classes).items():
        if uses > 1:
            problems.append(Problem(Kind.MERGED_CLASS, origin, name, uses - 1))
    index = index.keep_boxes(usable).with_classes(list(dict.fromkeys(index.classes)))
    return _with_usable_keypoints(_with_usable_outlines(replace(draft, index=index, problems=problems)))


def _with_usable_outlines(draft: Draft) -> Draft:
    """Drop the rings that are not finite or enclose nothing. Their objects keep their boxes."""
    index = draft.index
    if (outlines := index.outlines) is None:
        return draft
    usable = abs(outlines.ring_areas()) > NO_AREA
    far = np.flatnonzero(~((outlines.points > -MAX_COORDINATE) & (outlines.points < MAX_COORDINATE))) // 2
    usable[np.searchsorted(outlines.ring_offsets, far, side="right") - 1] = False
    if usable.all():
        return draft
    objects = owners_of(outlines.offsets)[~usable]
    areas, most = index.areas.copy(), box_areas(index.boxes[objects])
    own = areas[objects]  # Where the file states none, it came from these rings.
    areas[objects] = np.where((own > NO_AREA) & (own < most), own, most)
    return replace(
        draft,
        index=replace(index, outlines=outlines.keep_rings(usable), areas=areas),
        problems=draft.problems + _per_image(draft, Kind.BAD_OUTLINE, index.owners()[objects]),
    )


def _with_usable_keypoints(draft: Draft) -> Draft:
    """Give every point one of COCO's three visibilities, and zeros to those that are not labelled or not finite."""
    index = draft.index
    if index.keypoints is None:
        return draft
    visibility = index.keypoints[..., 2]
    finite = (np.abs(index.keypoints) < MAX_COORDINATE).all(axis=2)
    labelled = visibility >= SEEN  # Pre-labels have a confidence in its place.
    keypoints = np.dstack([index.keypoints[..., :2], np.where(visibility == 1, 1, 2)])
    keypoints[~(finite & labelled)] = 0
    objects, _ = np.nonzero(labelled & ~finite)
    problems = draft.problems + _per_image(draft, Kind.BAD_KEYPOINT, index.owners()[objects])
    return replace(draft, index=replace(index, keypoints=keypoints), problems=problems)


def _as_corners_if_shown(draft: Draft) -> Draft:
    """Tell from the images whether four numbers that nothing explains are x, y, width, height or two corners."""
    index = draft.index
    corners, sizes = to_xywh(index.boxes), index.sizes[index.owners()]
    reading = "x, y, width, height"
    if len(corners) and fit(corners, sizes).mean() >= NEARLY_ALL:
        if fit(index.boxes, sizes).mean() < NEARLY_ALL:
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
    refuse_misread(draft, np.all(np.abs(index.boxes) < MAX_COORDINATE, axis=1))
    boxes = np.sort(index.boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    index = replace(index, boxes=boxes, areas=np.where(swapped, box_areas(boxes), index.areas))
    problems = draft.problems + _per_image(draft, Kind.SWAPPED_BOX, index.owners()[swapped])
    return replace(draft, index=index, problems=problems)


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
    """Return a problem for each image in which an object has the same class, corners and shapes as another."""
    problems = []
    for split, index in splits.items():
        owners = index.owners()
        rows = np.column_stack([owners, index.labels, index.boxes])
        order = np.lexsort(rows.T)
        same = (rows[order[1:]] == rows[order[:-1]]).all(axis=1)
        alike = np.union1d(order[1:][same], order[:-1][same]).tolist()
        uses = Counter((int(owners[row]), rows[row].tobytes(), _shapes_of(index, row)) for row in alike)
        repeats = Counter(key[0] for key, times in uses.items() for _ in range(times - 1))
        for i, times in sorted(repeats.items()):
            problems.append(Problem(Kind.DUPLICATE_BOX, index.files[i], "", times, split))
    return problems


def _shapes_of(index: Index, row: int) -> Hashable:
    """Return what tells one object's shapes from another's, wherever its rings begin."""
    rings = [] if index.outlines is None else index.outlines.rings(row)
    points = frozenset(point.tobytes() for ring in rings for point in ring)
    return points, None if index.keypoints is None else index.keypoints[row].tobytes()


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
    if any(index.reader for index in splits.values()):
        digests = {file: digest for index in splits.values() for file, digest in _digests(index).items()}
        groups = _refine(groups, digests.__getitem__)
    else:
        groups = _identical(groups)
    for group in groups:
        first: dict[str, str] = {}
        for split, file in group:
            if split in first:
                problems.append(Problem(Kind.DUPLICATE_IMAGE, file, f"same as {first[split]}", split=split))
            elif split == "val" and "train" in first:
                problems.append(Problem(Kind.LEAKED_IMAGE, file, f"same as {first['train']}", split=split))
            first.setdefault(split, file)
    return problems


def _digests(index: Index) -> dict[str, str]:
    return dict(zip(index.files, image_digests(index), strict=True))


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
