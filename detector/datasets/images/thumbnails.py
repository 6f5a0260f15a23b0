"""Small grey pictures of a split's images, which is all that comparing them needs."""

from base64 import b64decode, b64encode
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.datasets.images.content import open_image
from detector.datasets.images.decode import EncodedImage, UnreadableImage
from detector.datasets.images.threads import decoding_bytes, map_within_budget, threads_for
from detector.datasets.index import Index
from detector.datasets.index_cache import cached_for_images
from detector.images import Image, Size
from detector.progress import progress

Thumbnails = NDArray[np.uint8]
"""(images, SIDE, SIDE)."""

SIDE = 32

_DECODED_SIDE = 4 * SIDE


def thumbnails(index: Index) -> Thumbnails:
    """Return each image's thumbnail. An unreadable one's is black. They are cached."""

    def cost(i: int) -> int:
        return decoding_bytes(index, i, _reduction(index.sizes[i].tolist(), _DECODED_SIDE))

    def build() -> list[str]:
        encoded: list[str] = []
        with progress("Comparing images", len(index)) as advance:
            for each in map_within_budget(
                partial(_encoded, index), range(len(index)), cost, threads_for(index)
            ):
                encoded.append(each)
                advance(1)
        return encoded

    encoded = cached_for_images(index, "thumbnails", build)
    return np.frombuffer(b"".join(map(b64decode, encoded)), np.uint8).reshape(-1, SIDE, SIDE)


def thumbnail(image: Image) -> Thumbnails:
    """Return the (SIDE, SIDE) thumbnail of BGR pixels."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    return np.asarray(cv2.resize(grey, (SIDE, SIDE), interpolation=cv2.INTER_AREA), np.uint8)


def read_reduced(index: Index, i: int, least_side: int) -> Image | None:
    """Decode image `i` at the smallest size that keeps `least_side` pixels, or return None if it is unreadable."""
    try:
        if not isinstance(image := open_image(index, i), EncodedImage):
            return image
        reduction = _reduction(image.header.turned_size, least_side)
        return image.decode(apply_exif=bool(index.apply_exif[i]), reduction=reduction)
    except UnreadableImage:  # Whatever needs its pixels will say what is wrong.
        return None


def _reduction(size: Size, least_side: int) -> int:
    surplus = max(min(size) // least_side, 1)
    return min(1 << (surplus.bit_length() - 1), 8)


def _encoded(index: Index, i: int) -> str:
    image = read_reduced(index, i, _DECODED_SIDE)
    return b64encode(bytes(SIDE**2) if image is None else thumbnail(image).tobytes()).decode()
