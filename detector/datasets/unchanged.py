"""Knowing pre-labels that nobody has changed. A model that is scored on them is only compared with another."""

import hashlib
import json
import os
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detector.datasets.images.digests import image_digests
from detector.datasets.index import Index
from detector.errors import DataError
from detector.files import cache_folder, write_json

PRELABELS = ".prelabels"
"""A file in a pre-labelled dataset's folder, with the classes and boxes that were written for each image's digest."""

_ROUNDING = 1.01
"""In pixels: what a format or a labelling tool may move a box that nobody touched."""
_ELSEWHERE = 0.1
"""The same outside the record's folder, where true labels may be that close to a good model's by chance."""
_DEEPEST = 3
_DAMAGE = (OSError, ValueError, TypeError, AttributeError)

_Labels = dict[str, list[list[float]]]


def record_prelabels(folder: Path, index: Index) -> None:
    """Record the labels of `index` as a model's, for the images in and below `folder`.

    A labelling tool's export is another folder, without the record. So the cache notes where that is.
    """
    written = {digest: _labels(index, i) for i, digest in enumerate(image_digests(index))}
    write_json(record := folder.resolve() / PRELABELS, written)
    with suppress(OSError):
        write_json(_notes() / f"{hashlib.sha256(os.fsencode(record)).hexdigest()[:16]}.json", str(record))


def unchanged_prelabels(index: Index) -> NDArray[np.bool_]:
    """Return which images still have exactly the labels that `record_prelabels` recorded."""
    unchanged = np.zeros(len(index), np.bool_)
    folders = {Path(file).parent for file in ([] if index.reader else index.files)}
    records = {above / PRELABELS for folder in folders for above in [folder, *folder.parents][:_DEEPEST]}
    digests = cache(partial(image_digests, index))

    def as_in(record: Path, tolerance: float) -> NDArray[np.bool_]:
        written = json.loads(record.read_bytes())
        same = [
            digest in written and _are_same(_labels(index, i), written[digest], tolerance)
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


def _labels(index: Index, i: int) -> _Labels:
    labels, boxes = index.labels[index.rows(i)], index.boxes[index.rows(i)]
    usable = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0  # Reading drops the others.
    return {index.classes[each]: boxes[usable & (labels == each)].tolist() for each in set(labels[usable])}


def _are_same(now: _Labels, written: _Labels, tolerance: float) -> bool:
    if now.keys() != written.keys():
        return False
    near = (np.abs(np.array(now[name])[:, None] - written[name]).max(axis=2) <= tolerance for name in now)
    return all(
        len(each) == len(each.T) and each.any(axis=0).all() and each.any(axis=1).all() for each in near
    )
