"""Images that show nearly the same thing: resized or recompressed copies, and neighbouring frames of a video."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from loguru import logger
from numpy.typing import NDArray

from detector.datasets.images.decode import EncodedImage, UnreadableImage
from detector.datasets.index import Index
from detector.images import Image
from detector.progress import progress

Signature = NDArray[np.float32]
"""An image's coarse structure: a (SIGNATURE_LENGTH,) unit vector, or zeros for an image of one flat tone."""

_THUMBNAIL = 64
_FREQUENCIES = 16
SIGNATURE_LENGTH = _FREQUENCIES**2

_SIMILARITY = 0.75
_LONGEST_PAN = 6
"""In pixels of the thumbnail, along each axis."""
_COARSE_FREQUENCIES, _CANDIDATES = 5, 256
_THREADS, _READ_AHEAD = 8, 256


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
    return _signatures(_thumbnail(image), _STILL)[0]


def are_near_duplicates(first: Signature, second: Signature) -> NDArray[np.bool_]:
    """Compare (n, length) signatures with (m, length) others, and return (n, m) answers.

    Either may be a single (length,) signature, whose axis the result then lacks.
    """
    return first @ second.T >= _SIMILARITY


def find_near_duplicates(train: Index, others: Mapping[str, Index]) -> list[NearDuplicate]:
    """Return the images of the other splits that have a near-duplicate in `train`, the most similar first.

    Each image is also tried as if the camera had panned a little. That is too slow for all pairs, so it is done
    for the training images that agree best in their lowest frequencies, which a pan hardly changes.
    """
    if not len(train) or not others:
        return []
    found = []
    with progress("Comparing the splits' images", len(train) + sum(map(len, others.values()))) as advance:
        known = np.empty((len(train), SIGNATURE_LENGTH), np.float32)
        for i, thumbnail in enumerate(_thumbnails(train)):
            known[i] = _signatures(thumbnail, _STILL)[0]
            advance(1)
        coarse, most = _coarse(known), min(_CANDIDATES, len(train))
        for split, index in others.items():
            for file, thumbnail in zip(index.files, _thumbnails(index), strict=True):
                agreement = coarse @ _coarse(_signatures(thumbnail, _STILL))[0]
                candidates = np.argpartition(agreement, -most)[-most:]
                similarities = (known[candidates] @ _signatures(thumbnail, _PANNED).T).max(axis=1)
                if (best := float(similarities.max())) >= _SIMILARITY:
                    found.append(
                        NearDuplicate(split, file, train.files[candidates[similarities.argmax()]], best)
                    )
                advance(1)
    return sorted(found, key=lambda pair: -pair.similarity)


def _cosines(pans: range) -> NDArray[np.float32]:
    """Return (pans × frequencies, pixels) weights: the cosine transform of a line of pixels, moved by each pan.

    Frequency 0 is left out, and with it all that spans the image: letterbox bars and horizons, which many share.
    """
    pixels = np.arange(_THUMBNAIL)
    cosines = np.cos(np.pi * np.outer(np.arange(1, _FREQUENCIES + 1), pixels + 0.5) / _THUMBNAIL)
    moves = [np.eye(_THUMBNAIL)[(pixels + pan).clip(0, _THUMBNAIL - 1)] for pan in pans]
    return np.concatenate([cosines @ move for move in moves]).astype(np.float32)


_STILL, _PANNED = _cosines(range(1)), _cosines(range(-_LONGEST_PAN, _LONGEST_PAN + 1))
# A photo's amplitudes fall as 1 / frequency. Unweighted, any two with a bright middle would be alike.
_WEIGHTS = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES)) + 1).astype(np.float32)


def _signatures(thumbnail: NDArray[Any], cosines: NDArray[np.float32]) -> Signature:
    """Return (pans², length) signatures: one for each pan down with each pan across."""
    pans = len(cosines) // _FREQUENCIES
    amplitudes = cosines @ (thumbnail - thumbnail.mean(dtype=np.float32)) @ cosines.T
    amplitudes = amplitudes.reshape(pans, _FREQUENCIES, pans, _FREQUENCIES).swapaxes(1, 2) * _WEIGHTS
    return _unit_rows(amplitudes.reshape(-1, SIGNATURE_LENGTH), least_length=10)


def _coarse(signatures: Signature) -> NDArray[np.float32]:
    """Keep only the lowest frequencies of (n, length) signatures."""
    lowest = signatures.reshape(-1, _FREQUENCIES, _FREQUENCIES)[:, :_COARSE_FREQUENCIES, :_COARSE_FREQUENCIES]
    return _unit_rows(lowest.reshape(len(signatures), -1), least_length=1e-6)


def _unit_rows(rows: NDArray[np.float32], least_length: float) -> NDArray[np.float32]:
    """Scale each row to length 1. One under `least_length` holds only rounding errors, and becomes zeros."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.divide(rows, lengths, out=np.zeros_like(rows), where=lengths >= least_length)


def _thumbnail(image: Image) -> NDArray[Any]:
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    return cv2.resize(grey, (_THUMBNAIL, _THUMBNAIL), interpolation=cv2.INTER_AREA)


def _thumbnails(index: Index) -> Iterator[NDArray[Any]]:
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(index), _READ_AHEAD):
            yield from pool.map(
                partial(_read_thumbnail, index), range(len(index))[start : start + _READ_AHEAD]
            )


def _read_thumbnail(index: Index, i: int) -> NDArray[Any]:
    """Decode image `i` at the smallest size that will do. An unreadable one is blank, and so like no other."""
    try:
        image = EncodedImage(index.path(i))
        surplus = max(min(image.header.turned_size) // _THUMBNAIL, 1)
        reduction = min(1 << (surplus.bit_length() - 1), 8)
        return _thumbnail(image.decode(apply_exif=bool(index.apply_exif[i]), reduction=reduction))
    except UnreadableImage as error:
        logger.warning(str(error))
        return np.zeros((_THUMBNAIL, _THUMBNAIL), np.uint8)
