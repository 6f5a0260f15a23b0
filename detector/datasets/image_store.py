"""The pixels of an index's images, no larger than the network needs."""

from typing import Literal

from detector.datasets.images import EncodedImage, UnreadableImage
from detector.datasets.index import Index
from detector.structures import Image, Size

__all__ = ["ImageStore"]

_SHAPE_TOLERANCE = 0.01
"""How far width / height may stray from the labels', beyond the rounding of a resized copy."""


class ImageStore:
    """Reads the images of `index`, each of which will be fitted into an input of at most `largest`."""

    def __init__(self, index: Index, largest: Size, cache: Literal["ram", "disk"] | None = None) -> None:
        self.index = index
        self._largest = largest

    def read(self, i: int) -> Image:
        """Image `i` as its labels see it, perhaps smaller than `index.sizes[i]`: scale by its real shape."""
        return self._decode(i)

    def _decode(self, i: int) -> Image:
        path, apply_exif = self.index.path(i), bool(self.index.apply_exif[i])
        image = EncodedImage(path)
        size = image.header.turned_size if apply_exif else (image.header.height, image.header.width)
        height, width = self.index.sizes[i].tolist()
        if not _same_shape(size, (height, width)):
            raise UnreadableImage(
                f"{path}: it is {size[1]}×{size[0]} pixels, but its labels are for {width}×{height}, so its "
                "boxes would be misplaced. Restore the image that was labelled, or correct the stated size."
            )
        return image.decode(apply_exif=apply_exif, reduction=_reduction(size, self._largest))


def _reduction(size: Size, largest: Size) -> int:
    """The largest power of two that leaves an image at least as large as it is when fitted."""
    surplus = max(size[0] // largest[0], size[1] // largest[1], 1)
    return 1 << (surplus.bit_length() - 1)


def _same_shape(first: Size, second: Size) -> bool:
    """Whether one could be a resized copy of the other."""
    (small_height, small_width), (height, width) = sorted((first, second))
    one, other = small_height * width, small_width * height
    return abs(one - other) <= max(height, width, _SHAPE_TOLERANCE * one)
