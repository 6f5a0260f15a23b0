"""Knowing pre-labels that nobody has changed. A model that is scored on them is only compared with another."""

import hashlib
import json
import os
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.boxes import corner_points
from detector.datasets.images.digests import image_digests
from detector.datasets.index import Index
from detector.errors import DataError
from detector.files import cache_folder, write_json
from detector.images import Size
from detector.tasks import Mask

PRELABELS = ".prelabels"
"""A file in a pre-labelled dataset's folder, with the objects that were written for each image's digest."""

_ROUNDING = 1.01
"""In pixels: what a format or a labelling tool may move a box that nobody touched."""
_ELSEWHERE = 0.1
"""The same outside the record's folder, where true labels may be that close to a good model's by chance."""
_DEEPEST = 3
_DAMAGE = (OSError, ValueError, TypeError, AttributeError, LookupError)

_THIN = np.ones((3, 3), np.uint8)
"""Two fillings of one outline differ only in slivers, into which this does not fit."""

_Labels = dict[str, list[list[Any]]]
"""Each class's objects: four corners, and then their shapes if they have any."""


def record_prelabels(folder: Path, index: Index) -> None:
    """Record the labels of `index` as a model's, for the images in and below `folder`.

    A labelling tool's export is another folder, without the record. So the cache notes where that is.
    """
    written = {digest: _labels(index, i) for i, digest in enumerate(image_digests(index))}
    write_json(record := folder.resolve() / PRELABELS, written)
    with suppress(OSError):
        write_json(_notes() / f"{hashlib.sha256(os.fsencode(record)).hexdigest()[:16]}.json", str(record))


def unchanged_prelabels(index: Index) -> NDArray[np.bool_]:
    """Return which images still have exactly the labels that `record_prelabels` recorded.

    Shapes count where the index has them: for a task of boxes, a corrected keypoint corrects nothing.
    """
    unchanged = np.zeros(len(index), np.bool_)
    folders = {Path(file).parent for i, file in enumerate(index.files) if index.is_file(i)}
    records = {above / PRELABELS for folder in folders for above in [folder, *folder.parents][:_DEEPEST]}
    digests = cache(partial(image_digests, index))

    def as_in(record: Path, tolerance: float) -> NDArray[np.bool_]:
        written = json.loads(record.read_bytes())
        same = [
            digest in written and _are_same(index, i, written[digest], tolerance)
            for i, digest in enumerate(digests())
        ]
        return np.array(same, np.bool_)

    for note in _notes().glob("*.json") if folders else ():
        with suppress(*_DAMAGE):  # That neither has a box is no sign of where the labels come from.
            unchanged |= as_in(Path(json.loads(note.read_bytes())), _ELSEWHERE) & (np.diff(index.offsets) > 0)
    for record in filter(Path.is_file, sorted(records)):
        try:
            unchanged |= as_in(record, _ROUNDING)
        except _DAMAGE as error:
            raise DataError(
                f"{record} cannot be read ({error}). If all its folder's labels have been checked, delete it."
            ) from None
    return unchanged


def _notes() -> Path:
    return cache_folder() / "prelabels"


def _rows_by_class(index: Index, i: int) -> dict[str, list[int]]:
    own = index.rows(i)
    labels, boxes = index.labels[own], index.boxes[own]
    usable = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0  # Reading drops the others.
    return {
        index.classes[each]: (own.start + np.flatnonzero(usable & (labels == each))).tolist()
        for each in set(labels[usable])
    }


def _labels(index: Index, i: int) -> _Labels:
    height, width = index.sizes[i].tolist()

    def entry(row: int) -> list[Any]:
        shapes: dict[str, Any] = {}
        if index.outlines is not None:
            shapes["mask"] = _mask(index, row, (height, width)).to_rle()
        if index.skeleton and index.keypoints is not None:
            shapes["keypoints"] = dict(
                zip(index.skeleton.names, index.keypoints[row].round(2).tolist(), strict=True)
            )
        return index.boxes[row].tolist() + ([shapes] if shapes else [])

    return {name: [*map(entry, rows)] for name, rows in _rows_by_class(index, i).items()}


def _are_same(index: Index, i: int, written: _Labels, tolerance: float) -> bool:
    now = _rows_by_class(index, i)
    return now.keys() == written.keys() and all(
        _pair_up(index, rows, written[name], tolerance) for name, rows in now.items()
    )


def _pair_up(index: Index, rows: list[int], written: list[list[Any]], tolerance: float) -> bool:
    """Tell whether each object in these rows is one of those written, and the other way round."""

    def covers(same: NDArray[np.bool_]) -> bool:
        return len(rows) == len(written) and bool(same.any(axis=0).all() and same.any(axis=1).all())

    same = np.abs(index.boxes[rows, None] - [entry[:4] for entry in written]).max(axis=2) <= tolerance
    for a, b in np.argwhere(same).tolist() if covers(same) else ():
        same[a, b] = all(
            _has_mask(index, rows[a], shapes) and _has_keypoints(index, rows[a], shapes, tolerance)
            for shapes in written[b][4:]
        )
    return covers(same)


def _mask(index: Index, row: int, size: Size) -> Mask:
    """Fill an object's outline, or else its box, which is how a tool writes a rotated box that stands upright."""
    rings = index.outlines.rings(row) if index.outlines else []
    return Mask.from_rings(rings or [*corner_points(index.boxes[[row]])], size)


def _has_mask(index: Index, row: int, shapes: dict[str, Any]) -> bool:
    if index.outlines is None or "mask" not in shapes:
        return True
    before = Mask.from_rle(shapes["mask"])
    if (now := _mask(index, row, before.size)) == before:
        return True
    differences = np.ascontiguousarray(now.to_array() ^ before.to_array()).view(np.uint8)
    return not cv2.erode(differences, _THIN, borderValue=(0,)).any()


def _has_keypoints(index: Index, row: int, shapes: dict[str, Any], tolerance: float) -> bool:
    if not index.skeleton or index.keypoints is None or not (before := shapes.get("keypoints")):
        return True
    # A format may have kept only the points' order, or only the names of those that are labelled.
    by_order = not index.skeleton.is_named and len(index.skeleton) == len(before)
    now = dict(zip(before if by_order else index.skeleton.names, index.keypoints[row].tolist(), strict=True))
    old, new = (np.array([each.get(name, (0, 0, 0)) for name in before | now]) for each in (before, now))
    moved = (np.abs(new - old)[:, :2].max(axis=1) > tolerance) & (old[:, 2] > 0)
    return not (moved | (new[:, 2] != old[:, 2])).any()
