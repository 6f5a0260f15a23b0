"""Images that show nearly the same thing: copies, mirrored or not, and neighbouring frames of a video."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.datasets.images.thumbnails import SIDE, Thumbnails, thumbnail, thumbnails
from detector.datasets.index import Index
from detector.images import Image

Signature = NDArray[np.float32]
"""An image's coarse structure: a (SIGNATURE_LENGTH,) unit vector, or zeros for an image of one flat tone."""

_FREQUENCIES = 16
SIGNATURE_LENGTH = _FREQUENCIES**2
SIMILARITY = 0.75
"""From which two images are near-duplicates."""

_STEPS, _LONGEST_PAN = 64, 6
"""A pan is counted in so many steps to the image's side, along each axis."""
_COARSE_FREQUENCIES = 5
_TABLES, _WINDOW, _CANDIDATES = 4, 1024, 32
_AT_ONCE = 256


class NearDuplicate(NamedTuple):
    """An image of `split`, the training image that is most like it, and their similarity, up to 1."""

    split: str
    file: str
    train_file: str
    similarity: float


def signature(image: Image) -> Signature:
    """Return the signature of (height, width, 3) BGR pixels, which size, brightness and compression hardly change.

    These are the low frequencies of a perceptual hash, not rounded to bits: among billions of pairs, 64 bits agree
    by chance.
    """
    return signatures(thumbnail(image)[None])[0]


def signatures(images: Thumbnails) -> Signature:
    """Return the (n, length) signatures of thumbnails."""
    found = np.empty((len(images), SIGNATURE_LENGTH), np.float32)
    for start in range(0, len(images), _AT_ONCE):
        some = images[start : start + _AT_ONCE]
        amplitudes = _STILL @ (some - some.mean(axis=(1, 2), keepdims=True, dtype=np.float32)) @ _STILL.T
        found[start : start + _AT_ONCE] = _unit_rows((amplitudes * _WEIGHTS).reshape(len(some), -1))
    return found


def are_near_duplicates(first: Signature, second: Signature) -> NDArray[np.bool_]:
    """Compare (n, length) signatures with (m, length) others, and return (n, m) answers.

    Either may be a single (length,) signature, whose axis the result then lacks.
    """
    return first @ second.T >= SIMILARITY


def find_near_duplicates(train: Index, others: Mapping[str, Index]) -> list[NearDuplicate]:
    """Return the images of the other splits that have a near-duplicate in `train`, the most similar first."""
    if not len(train) or not others:
        return []
    known, found = signatures(thumbnails(train)), []
    for split, index in others.items():
        rows, alike = most_alike(thumbnails(index), known)
        for file, own_rows, own in zip(index.files, rows, alike, strict=True):
            if own.max() >= SIMILARITY:
                found.append(
                    NearDuplicate(split, file, train.files[own_rows[own.argmax()]], float(own.max()))
                )
    return sorted(found, key=lambda pair: -pair.similarity)


def most_alike(images: Thumbnails, known: Signature) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Return for each thumbnail some rows of `known` that may be like it, and how like it they are, both as (n, k).

    Each is tried as if the camera had panned a little, and mirrored either way. That is too slow for all pairs, so
    it is done for a fixed number of candidates, and time and memory grow in step with the images.
    """
    own = signatures(images)
    rows = [candidates(own, known, _CANDIDATES)]
    alike = [panned_similarities(images, known, rows[0])]
    for signs in _MIRRORS:
        rows.append(candidates(own * signs, known, _TABLES))
        alike.append(
            np.column_stack([np.einsum("ij,j,ij->i", own, signs, known[each]) for each in rows[-1].T])
        )
    return np.hstack(rows), np.hstack(alike)


def panned_similarities(images: Thumbnails, known: Signature, rows: NDArray[Any]) -> NDArray[np.float32]:
    """Return how like its (n, k) `rows` of `known` each thumbnail is, after the pan that suits each best."""
    alike, pans = np.empty(rows.shape, np.float32), 2 * _LONGEST_PAN + 1
    for i, image in enumerate(images):
        amplitudes = _PANNED @ (image - image.mean(dtype=np.float32)) @ _PANNED.T
        amplitudes = amplitudes.reshape(pans, _FREQUENCIES, pans, _FREQUENCIES).swapaxes(1, 2)
        moved = _unit_rows(amplitudes.reshape(-1, SIGNATURE_LENGTH) * _WEIGHTS.ravel())
        alike[i] = (known[rows[i]] @ moved.T).max(axis=1)
    return alike


def candidates(queries: Signature, known: Signature, count: int) -> NDArray[np.int32]:
    """Return the (n, up to count) rows of `known` that agree best with each query in the lowest frequencies.

    A pan hardly changes those. Among many, the search is locality-sensitive hashing: `known` is sorted by the signs
    of random projections, several times over, and a query meets only the window around its own place.
    """
    queries, known = _coarse(queries), _coarse(known)
    if len(known) <= _TABLES * _WINDOW:
        return _best(queries, known, min(count, len(known)))
    found, step = np.empty((_TABLES, len(queries), count // _TABLES), np.int32), _WINDOW // 2
    # NumPy keeps this generator's stream in every version, and the hold-out depends on it.
    for table, planes in zip(found, np.random.RandomState(0).randn(_TABLES, known.shape[1], 64), strict=True):
        codes, wanted = (
            np.packbits(each @ planes > 0, axis=1).view(">u8")[:, 0] for each in (known, queries)
        )
        order = np.argsort(codes, kind="stable")
        places = np.searchsorted(codes[order], wanted) // step
        by_place = np.argsort(places, kind="stable")
        for some in np.split(by_place, np.flatnonzero(np.diff(places[by_place])) + 1) if len(places) else ():
            start = np.clip(places[some[0]] * step - step // 2, 0, len(known) - _WINDOW)
            window = order[start : start + _WINDOW]
            table[some] = window[_best(queries[some], known[window], table.shape[1])]
    return np.hstack(list(found))


def _best(queries: NDArray[np.float32], known: NDArray[np.float32], count: int) -> NDArray[np.int32]:
    rows = np.empty((len(queries), count), np.int32)
    for start in range(0, len(queries), _AT_ONCE):
        agreement = queries[start : start + _AT_ONCE] @ known.T
        best = agreement.argmax(axis=1)[:, None] if count == 1 else np.argpartition(agreement, -count)
        rows[start : start + _AT_ONCE] = best[:, -count:]
    return rows


def _cosines(pans: range) -> NDArray[np.float32]:
    """Return (pans × frequencies, pixels) weights: the cosine transform of a line of pixels, moved by each pan.

    Frequency 0 is left out, and with it all that spans the image: letterbox bars and horizons, which many share.
    """
    steps = np.arange(_STEPS)
    cosines = np.cos(np.pi * np.outer(np.arange(1, _FREQUENCIES + 1), steps + 0.5) / _STEPS)
    enlarged = cv2.resize(np.eye(SIDE), (SIDE, _STEPS), interpolation=cv2.INTER_CUBIC)
    moves = [enlarged[(steps + pan).clip(0, _STEPS - 1)] for pan in pans]
    return np.concatenate([cosines @ move for move in moves]).astype(np.float32)


_STILL, _PANNED = _cosines(range(1)), _cosines(range(-_LONGEST_PAN, _LONGEST_PAN + 1))
_ORDERS = np.indices((_FREQUENCIES, _FREQUENCIES)) + 1
# A photo's amplitudes fall as 1 / frequency. Unweighted, any two with a bright middle would be alike.
_WEIGHTS = np.hypot(*_ORDERS).astype(np.float32)
_MIRRORS = ((-1) ** _ORDERS).reshape(2, -1).astype(np.float32)
"""Mirroring an image changes the sign of its odd frequencies along that axis."""


def _coarse(rows: Signature) -> NDArray[np.float32]:
    """Keep only the lowest frequencies of (n, length) signatures."""
    lowest = rows.reshape(-1, _FREQUENCIES, _FREQUENCIES)[:, :_COARSE_FREQUENCIES, :_COARSE_FREQUENCIES]
    return _unit_rows(lowest.reshape(len(rows), _COARSE_FREQUENCIES**2), least_length=1e-6)


def _unit_rows(rows: NDArray[np.float32], least_length: float = 10) -> NDArray[np.float32]:
    """Scale each row to length 1. One under `least_length` holds only rounding errors, and becomes zeros."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    return rows * np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths >= least_length)
