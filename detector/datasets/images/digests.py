"""Knowing an image again by its content."""

import hashlib
from base64 import b64encode
from functools import partial

from detector.datasets.images.threads import decoding_bytes, map_within_budget, threads_for
from detector.datasets.index import Index
from detector.datasets.index_cache import cached_for_images
from detector.errors import DataError

DIGEST_LENGTH = 8
"""In characters. Its 48 bits keep millions of images apart."""


def digest_of(content: bytes) -> str:
    """Return the digest of a file's content."""
    return b64encode(hashlib.sha256(content).digest())[:DIGEST_LENGTH].decode()


def image_digests(index: Index) -> list[str]:
    """Return a digest of each image's file, or of its pixels if its `reader` gives those. They are cached."""
    if index.digests is not None and all(index.digests):
        return list(index.digests)

    def digest(i: int) -> str:
        if index.digests is not None and index.digests[i]:
            return index.digests[i]
        try:
            content = (
                index.reader(index.files[i])
                if index.reader and not index.is_file(i)
                else index.path(i).read_bytes()
            )
        except (OSError, DataError):
            # It is the same as itself only. Reading its pixels will say what is wrong.
            content = ascii(index.files[i]).encode()
        return digest_of(content if isinstance(content, bytes) else content.tobytes())

    def build() -> list[str]:
        cost = partial(decoding_bytes, index, reduction=8)
        return list(map_within_budget(digest, range(len(index)), cost, threads_for(index, most=4)))

    return cached_for_images(index, "digests", build)
