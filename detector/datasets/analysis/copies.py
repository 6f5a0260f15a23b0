"""The same picture in another file: renamed, resized or recompressed."""

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.datasets.analysis.near_duplicates import candidates, signatures
from detector.datasets.images.digests import image_digests
from detector.datasets.images.thumbnails import read_reduced, thumbnails
from detector.datasets.index import Index
from detector.datasets.index_cache import cached_strings
from detector.images import Image

_SIMILARITY, _CANDIDATES = 0.85, 32
_LEAST_CELL, _MOST_CELLS = 4, 128
"""Two pictures are compared in a grid of at most so many cells a side, each of at least so many pixels."""
_TOLERANCE = 24
"""In levels of 255: how far compression may move the mean of a cell."""


def copies_among(index: Index, originals: Index) -> NDArray[np.bool_]:
    """Return which images of `index` are copies of one of `originals`.

    A near-duplicate is not enough: the frames of a fixed camera are all that, and differ in what is to be detected.
    So no small part of a copy may differ.
    """
    files = [*index.files, *originals.files]

    def build() -> tuple[list[str], list[str]]:
        digests = set(image_digests(originals))
        found = [digest in digests for digest in image_digests(index)]
        ours, theirs = thumbnails(index), thumbnails(originals)
        own, known = signatures(ours), signatures(theirs)
        for i, rows in enumerate(candidates(own, known, _CANDIDATES)):
            if found[i] or not len(rows := rows[known[rows] @ own[i] >= _SIMILARITY]):
                continue
            differences = np.abs(theirs[rows].astype(np.int16) - ours[i]).max(axis=(1, 2))
            if differences.min() <= _TOLERANCE:
                pair = (index, i), (originals, int(rows[differences.argmin()]))
                found[i] = _are_same(*(read_reduced(*each, _LEAST_CELL * _MOST_CELLS) for each in pair))
        return [file for file, is_copy in zip(index.files, found, strict=True) if is_copy], files

    if not len(index) or not len(originals):
        return np.zeros(len(index), np.bool_)
    from_code = index.reader or originals.reader
    copies = set(build()[0] if from_code else cached_strings(f"{files} {len(index)} copies", build))
    return np.array([file in copies for file in index.files], np.bool_)


def _are_same(first: Image | None, second: Image | None) -> bool:
    if first is None or second is None:
        return False
    cells = (np.minimum(first.shape[1::-1], second.shape[1::-1]) // _LEAST_CELL).clip(1, _MOST_CELLS).tolist()
    one, other = (
        cv2.cvtColor(cv2.resize(image, cells, interpolation=cv2.INTER_AREA), cv2.COLOR_BGR2YCrCb)
        for image in (first, second)
    )
    # JPEG keeps less of the colour than of the brightness.
    return bool((cv2.absdiff(one, other) <= (_TOLERANCE, 2 * _TOLERANCE, 2 * _TOLERANCE)).all())
