"""A validation split for data that comes without one."""

import hashlib

import numpy as np

from detector.datasets.discovery.finder import fold, stem
from detector.datasets.index import Index
from detector.errors import DataError

DEFAULT_VAL_FRACTION = 0.1

_SEED = b"hold-out 1"  # Changing it would move images between the splits of every existing run.


def hold_out(index: Index, fraction: float) -> tuple[Index, Index]:
    """Split an index into train and val, with about `fraction` of the images in val.

    An image's side follows from its file's stem alone, so adding or moving files or folders changes no other's.
    The one exception is a set so small that one side would get no boxes, and is lent an image until it has its own.
    """
    draws = np.array([_draw(name) for name in index.names])
    labelled = draws[np.unique(index.owners()[~index.crowd])]
    if len(np.unique(labelled)) < 2:
        raise DataError(
            "There is no validation split, and too few labelled images to hold some out. "
            "Add images, or a validation split."
        )
    # However few the images, each side gets one with boxes.
    held = (draws < min(fraction, labelled.max())) | (draws == labelled.min())
    return index.select(~held), index.select(held)


def _draw(name: str) -> float:
    """Hash a name to [0, 1). Roboflow's augmented copies of a photo, `photo.rf.<hash>`, get the same."""
    photo = fold(stem(name)).partition(".rf.")[0]
    digest = hashlib.blake2b(photo.encode(errors="surrogatepass"), digest_size=6, key=_SEED).digest()
    return int.from_bytes(digest) / 2**48
