"""Images that show nearly the same thing: resized or recompressed copies, and neighbouring frames of a video."""

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.structures import Image

Signature = NDArray[np.float32]
"""An image's coarse structure: a (SIGNATURE_LENGTH,) unit vector, or zeros for an image of one flat tone."""

_THUMBNAIL = 64
_FREQUENCIES = 16
_SIMILARITY = 0.8

SIGNATURE_LENGTH = _FREQUENCIES**2

# A photo's amplitudes fall as 1 / frequency. Unweighted, any two with a bright sky would be alike.
_WEIGHTS = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES))).astype(np.float32)


def signature(image: Image) -> Signature:
    """Return the signature of (height, width, 3) BGR pixels, which size, brightness and compression hardly change.

    These are the low frequencies of a perceptual hash, not rounded to bits: among billions of pairs, 64 bits agree
    by chance.
    """
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    thumbnail = cv2.resize(grey, (_THUMBNAIL, _THUMBNAIL), interpolation=cv2.INTER_AREA).astype(np.float32)
    amplitudes = (cv2.dct(thumbnail)[:_FREQUENCIES, :_FREQUENCIES] * _WEIGHTS).ravel()
    length = np.linalg.norm(amplitudes)
    if length < 1:
        return np.zeros(SIGNATURE_LENGTH, np.float32)
    return (amplitudes / length).astype(np.float32)


def are_near_duplicates(first: Signature, second: Signature) -> NDArray[np.bool_]:
    """Compare (n, length) signatures with (m, length) others, and return (n, m) answers.

    Either may be a single (length,) signature, whose axis the result then lacks.
    """
    return first @ second.T >= _SIMILARITY
