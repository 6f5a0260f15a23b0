"""Knowing an image again by its content."""

import hashlib
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from detector.datasets.index import Index
from detector.datasets.index_cache import cached_for_images
from detector.errors import DataError

DIGEST_LENGTH = 8
"""In characters. Its 48 bits keep millions of images apart."""


def digest_of(content: bytes) -> str:
    """Return the digest of a file's content."""
    return b64encode(hashlib.sha256(content).digest())[:DIGEST_LENGTH].decode()


def image_digests(index: Index) -> list[str]:
    """Return a digest of each image's file, or of its pixels if it comes from code. They are cached."""
    reader = index.reader

    def digest(file: str) -> str:
        try:
            content = reader(file).tobytes() if reader else Path(file).read_bytes()
        except (
            OSError,
            DataError,
        ):  # It is the same as itself only. Reading its pixels will say what is wrong.
            content = ascii(file).encode()
        return digest_of(content)

    def build() -> list[str]:
        with ThreadPoolExecutor(4) as pool:  # Custom code need not be thread-safe.
            return list((map if reader else pool.map)(digest, index.files))

    return cached_for_images(index, "digests", build)
