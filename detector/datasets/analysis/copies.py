"""The same picture in another file: renamed, resized or recompressed."""

from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.boxes import iou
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
_BOX_TOLERANCE = 8
"""The same for the mean of a box that only one of the two has."""
_BY_CHANNEL = np.array([1, 2, 2])
"""JPEG keeps less of the colour than of the brightness."""


def copies_among(index: Index, originals: Index) -> NDArray[np.bool_]:
    """Return which images of `index` are copies of one of `originals`."""
    return originals_of(index, originals) >= 0


def originals_of(index: Index, originals: Index) -> NDArray[np.int64]:
    """Return, for each image of `index`, the position of the one of `originals` that it is a copy of, or -1.

    A near-duplicate is not enough: the frames of a fixed camera are all that, and differ in what is to be detected.
    So no small part of a copy may differ, and least of all a part that is labelled in only one of them.
    """
    if not len(index) or not len(originals):
        return np.full(len(index), -1)
    positions = {digest: i for i, digest in enumerate(image_digests(originals))}
    found = np.array([positions.get(digest, -1) for digest in image_digests(index)])
    suspects = {i: int(rows[0]) for i, rows in lookalikes(index, originals) if found[i] < 0}
    files = [file for i, original in suspects.items() for file in (index.files[i], originals.files[original])]
    lone = {i: _lone_boxes((index, i), (originals, original)) for i, original in suspects.items()}

    def compare(i: int) -> str:
        pair = (index, i), (originals, suspects[i])
        first, second = (read_reduced(*each, _LEAST_CELL * _MOST_CELLS) for each in pair)
        return (
            "same" if first is not None and second is not None and _are_same(first, second, lone[i]) else ""
        )

    def build() -> tuple[list[str], list[str]]:
        return [*map(compare, suspects)], files

    key = f"{files} {lone} copies"
    verdicts = build()[0] if index.reader or originals.reader else cached_strings(key, build)
    found[list(suspects)] = [suspects[i] if same else -1 for i, same in zip(suspects, verdicts, strict=True)]
    return found


def lookalikes(index: Index, originals: Index) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield each image whose thumbnail is all but that of some originals, with those, the closest first."""
    images, others = thumbnails(index), thumbnails(originals)
    own, known = signatures(images), signatures(others)
    for i, rows in enumerate(candidates(own, known, _CANDIDATES)):
        rows = rows[known[rows] @ own[i] >= _SIMILARITY]
        differences = np.abs(others[rows].astype(np.int16) - images[i]).max(axis=(1, 2))
        if close := np.count_nonzero(differences <= _TOLERANCE):
            yield i, rows[np.argsort(differences, kind="stable")[:close]]


def _lone_boxes(*pair: tuple[Index, int]) -> list[list[float]]:
    """Return the boxes that only one of two images has, in fractions of its sides."""
    first, second = (
        index.boxes[index.rows(i)] / np.tile(index.sizes[i, ::-1].clip(1), 2) for index, i in pair
    )
    shared = iou(first[:, None], second[None]) > 0.5
    return [*first[~shared.any(axis=1)].tolist(), *second[~shared.any(axis=0)].tolist()]


def _are_same(first: Image, second: Image, lone_boxes: list[list[float]]) -> bool:
    size = np.minimum(first.shape[1::-1], second.shape[1::-1])

    def difference(grid: NDArray[np.int64]) -> NDArray[np.int16]:
        one, other = (
            cv2.cvtColor(cv2.resize(image, grid.tolist(), interpolation=cv2.INTER_AREA), cv2.COLOR_BGR2YCrCb)
            for image in (first, second)
        )
        return np.subtract(one, other, dtype=np.int16)

    if (abs(difference((size // _LEAST_CELL).clip(1, _MOST_CELLS))) > _TOLERANCE * _BY_CHANNEL).any():
        return False
    pixels = difference(size)
    corners = (np.reshape(lone_boxes, (-1, 4)).clip(0, 1) * np.tile(size, 2)).round().astype(int)
    parts = (pixels[y1:y2, x1:x2] for x1, y1, x2, y2 in corners if min(x2 - x1, y2 - y1) >= _LEAST_CELL)
    return all((abs(part.mean(axis=(0, 1))) <= _BOX_TOLERANCE * _BY_CHANNEL).all() for part in parts)
