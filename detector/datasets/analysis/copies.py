"""The same picture in another file: renamed, resized or recompressed."""

from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.datasets.analysis.near_duplicates import candidates, signatures
from detector.datasets.images.digests import image_digests
from detector.datasets.images.thumbnails import Thumbnails, read_reduced, thumbnails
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
    if not len(index) or not len(originals):
        return np.zeros(len(index), np.bool_)
    digests = set(image_digests(originals))
    found = np.array([digest in digests for digest in image_digests(index)], np.bool_)
    suspects = {
        i: original for i, original in _suspects(thumbnails(index), thumbnails(originals)) if not found[i]
    }
    files = [file for i, original in suspects.items() for file in (index.files[i], originals.files[original])]

    def compare(i: int) -> str:
        pair = (index, i), (originals, suspects[i])
        return "same" if _are_same(*(read_reduced(*each, _LEAST_CELL * _MOST_CELLS) for each in pair)) else ""

    def build() -> tuple[list[str], list[str]]:
        return [*map(compare, suspects)], files

    verdicts = build()[0] if index.reader or originals.reader else cached_strings(f"{files} copies", build)
    found[list(suspects)] = [*map(bool, verdicts)]
    return found


def _suspects(images: Thumbnails, originals: Thumbnails) -> Iterator[tuple[int, int]]:
    """Yield each image whose thumbnail is all but that of an original, with the closest such one."""
    own, known = signatures(images), signatures(originals)
    for i, rows in enumerate(candidates(own, known, _CANDIDATES)):
        if len(rows := rows[known[rows] @ own[i] >= _SIMILARITY]):
            differences = np.abs(originals[rows].astype(np.int16) - images[i]).max(axis=(1, 2))
            if differences.min() <= _TOLERANCE:
                yield i, int(rows[differences.argmin()])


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
