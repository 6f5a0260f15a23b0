"""The pixels of an index's images, no larger than the network needs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, get_args

import cv2
import numpy as np
import PIL
from loguru import logger

from detector import __version__
from detector.datasets.images.cache import CacheKind, ImageCache, file_stamp, reclaim_memory
from detector.datasets.images.content import open_image
from detector.datasets.images.decode import EncodedImage, UnreadableImage
from detector.datasets.images.depth import Depths
from detector.datasets.images.threads import decoding_bytes, map_within_budget, threads_for
from detector.datasets.index import Index
from detector.errors import SettingError
from detector.images import Image, Size
from detector.standalone import fitted_size, resize

_SHAPE_TOLERANCE = 0.01
"""How far width / height may stray from the labels', beyond the rounding of a resized copy."""


class ImageStore:
    """Reads the images of `index`, each of which will be fitted into an input of at most `largest`.

    With a `cache` they are decoded once, for all the workers and ranks of a machine, to the same pixels.
    With `fitted` they are decoded whole and resized to fit `largest`, exactly as prediction does it, with or without
    `antialias`. Otherwise large ones are decoded at a reduced size, which is faster and gives slightly other pixels.
    """

    def __init__(
        self,
        index: Index,
        largest: Size,
        cache: CacheKind | Literal["off"] | None = None,
        *,
        fitted: bool = False,
        antialias: bool = False,
    ) -> None:
        if cache not in (None, "off", *get_args(CacheKind)):
            raise SettingError(f"cache must be 'ram', 'disk' or 'off', not {cache!r}.")
        self.index = index
        self._largest, self._fitted, self._antialias = largest, fitted, antialias
        self._pixel_range = index.pixel_range or Depths.measure([index]).choose()
        reclaim_memory()
        self._cache = None if cache in (None, "off") else self._open_cache(cache)

    def read(self, i: int) -> Image:
        """Return image `i` as its labels see it: (height, width, 3) BGR uint8, which must not be written to.

        A large image comes reduced, so scale its boxes by its shape, not by `index.sizes[i]`.
        """
        cached = self._cache.get(i) if self._cache else None
        return self._decode(i) if cached is None else cached

    def read_whole(self, i: int) -> Image:
        """Return image `i` as `read` does, but at the size of its file, and never from the cache."""
        return self._decode(i, whole=True)

    def reading_bytes(self, i: int) -> int:
        """Estimate the memory that `read` takes while it works."""
        return 0 if self._cache and self._cache.get(i) is not None else self._decoding_bytes(i)

    def _decoding_bytes(self, i: int) -> int:
        reduction = 1 if self._fitted else _reduction(self.index.sizes[i].tolist(), self._largest)
        return decoding_bytes(self.index, i, reduction)

    def _decode_all(self, images: Sequence[int]) -> Iterator[Image | None]:
        """Yield None for a damaged image: reading it later raises its error."""

        def decode(i: int) -> Image | None:
            try:
                return self._decode(i)
            except UnreadableImage:
                return None

        return map_within_budget(decode, images, self._decoding_bytes, threads_for(self.index))

    def _open_cache(self, kind: CacheKind) -> ImageCache | None:
        index = self.index
        if not index.is_cacheable:
            logger.warning("Images that come from code are not cached, since nothing tells when they change.")
            return None
        decoders = __version__, cv2.__version__, PIL.__version__
        options = tuple(self._largest), self._fitted, self._antialias, self._pixel_range
        recipe = f"{decoders} {options}".encode() + index.sizes.tobytes() + index.apply_exif.tobytes()
        stamps = [
            index.digests[i].encode() if index.digests and index.digests[i] else file_stamp(index.path(i))
            for i in range(len(index))
        ]
        try:
            return ImageCache(
                kind, [index.path(i) for i in range(len(index))], stamps, recipe, self._decode_all
            )
        except OSError as error:
            logger.warning(f"Images are not cached, because the {kind} cache cannot be written: {error}")
            return None

    def _decode(self, i: int, whole: bool = False) -> Image:
        if not isinstance(image := open_image(self.index, i), EncodedImage):
            return image.copy()  # The code may use its buffer again.
        path, apply_exif = self.index.files[i], bool(self.index.apply_exif[i])
        size = image.header.turned_size if apply_exif else (image.header.height, image.header.width)
        height, width = self.index.sizes[i].tolist()
        if not same_shape(size, (height, width)):
            raise UnreadableImage(
                f"{path}: it is {size[1]}×{size[0]} pixels, but its labels are for {width}×{height}, so its "
                "boxes would be misplaced. Restore the image that was labelled, or correct the stated size."
            )
        decode = partial(image.decode, apply_exif=apply_exif, pixel_range=self._pixel_range)
        if whole:
            return decode(reduction=1)
        if self._fitted:
            return resize(decode(reduction=1), fitted_size((height, width), self._largest), self._antialias)
        return decode(reduction=_reduction(size, self._largest))


def decoded_bytes(index: Index, largest: Size, *, fitted: bool = False) -> int:
    """Return how much an `ImageStore` with these arguments would cache, going by the sizes that the labels state."""
    total = 0
    shapes, counts = np.unique(index.sizes, axis=0, return_counts=True)
    for shape, count in zip(shapes.tolist(), counts.tolist(), strict=True):
        reduction = _reduction(shape, largest)
        height, width = fitted_size(shape, largest) if fitted else (-(-side // reduction) for side in shape)
        total += count * height * width * 3
    return total


def _reduction(size: Size, largest: Size) -> int:
    """The largest power of two that leaves an image at least as large as it is when fitted."""
    surplus = max(size[0] // largest[0], size[1] // largest[1], 1)
    return 1 << (surplus.bit_length() - 1)


def same_shape(first: Size, second: Size) -> bool:
    """Tell whether an image of one (height, width) could be a resized copy of an image of the other."""
    (small_height, small_width), (height, width) = sorted((first, second))
    one, other = small_height * width, small_width * height
    return abs(one - other) <= max(height, width, _SHAPE_TOLERANCE * one)
