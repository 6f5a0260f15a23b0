"""One object's mask at its image's size, which is kept run-length coded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from hotcoco import mask as rle
from numpy.typing import NDArray

from detector.images import Size
from detector.polygons import Points, Polygons, trace
from detector.ragged import owners_of


@dataclass(frozen=True, slots=True)
class Mask:
    """An object's pixels. They take some hundred bytes, until `to_array` is called."""

    size: Size
    """The image's (height, width)."""
    counts: bytes = field(repr=False)
    """COCO's compressed run lengths."""

    @classmethod
    def from_array(cls, pixels: NDArray[Any], size: Size | None = None, left: int = 0, top: int = 0) -> Self:
        """Encode a (height, width) mask, or one that covers a part of an image of `size`, from `left` and `top`."""
        height, width = size or pixels.shape
        inside = pixels[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)] != 0
        edges = np.diff(inside, axis=0, prepend=False, append=False)
        rows, columns = np.divmod(np.flatnonzero(edges), max(edges.shape[1], 1))
        changes = (columns + max(left, 0)) * height + rows + max(top, 0)
        # A run that goes on in the next column ends and begins in one place.
        places, times = np.unique(changes[changes < height * width], return_counts=True)
        runs = np.diff(places[times == 1], prepend=0, append=height * width)
        return cls.from_rle({"size": [height, width], "counts": runs.tolist()})

    @classmethod
    def from_rle(cls, coded: Mapping[str, Any]) -> Self:
        """Take COCO's `size` and `counts`, compressed or not."""
        (height, width), counts = coded["size"], coded["counts"]
        if isinstance(counts, list):
            counts = rle.frPyObjects(dict(coded), height, width)["counts"]
        return cls((height, width), counts.encode() if isinstance(counts, str) else counts)

    @classmethod
    def from_rings(cls, rings: Sequence[Points], size: Size) -> Self:
        """Fill an object's rings: to the very pixel as pycocotools does, unless it has holes, which COCO's lack."""
        outline = Polygons.pack([rings])
        if rings and len(set(np.sign(outline.ring_areas())) - {0}) < 2:
            return cls.from_rle(rle.merge(rle.frPyObjects([ring.ravel().tolist() for ring in rings], *size)))
        left, top, right, bottom = outline.bounds()[0].clip(0, [*size[::-1]] * 2).round().astype(int).tolist()
        moved = Polygons(outline.points - (left, top), outline.ring_offsets, outline.offsets)
        return cls.from_array(moved.rasterize(bottom - top, right - left)[0], size, left, top)

    @property
    def area(self) -> int:
        """The number of its pixels."""
        return int(rle.area(self.to_rle()))

    def to_array(self) -> NDArray[np.bool_]:
        """Return it as (height, width) booleans."""
        return rle.decode(self.to_rle()).view(np.bool_)

    def to_box(self) -> NDArray[np.float64]:
        """Return the corners of the box around its pixels: x1, y1, x2, y2."""
        return rle.toBbox(self.to_rle()).reshape(2, 2).cumsum(axis=0).ravel()

    def to_crop(self) -> tuple[int, int, NDArray[np.bool_]]:
        """Return the first column and row that it covers, and its pixels from there to the last."""
        left, top, right, bottom = map(int, self.to_box())
        height, width = bottom - top, right - left
        columns, rows = np.divmod(self._runs().cumsum(), self.size[0])
        ends = ((columns - left) * height + (rows - top).clip(0, height)).clip(0, height * width)
        pixels = (np.arange(len(ends)) % 2 == 1).repeat(np.diff(ends, prepend=0))
        return left, top, pixels.reshape(width, height).T

    def to_polygons(self) -> list[Points]:
        """Return (points, 2) rings along its pixels' edges: clockwise around parts, and anticlockwise around holes."""
        left, top, pixels = self.to_crop()
        return trace(pixels, left, top) if pixels.size else []

    def to_rle(self) -> dict[str, Any]:
        """Return it as COCO's files hold it, and as pycocotools takes it."""
        return {"size": list(self.size), "counts": self.counts.decode()}

    def _runs(self) -> NDArray[np.int64]:
        """Return the run lengths. COCO stores them five bits a character, from the fourth on less the last but one."""
        codes = np.frombuffer(self.counts, np.uint8).astype(np.int64) - ord("0")
        is_last = codes < 32
        offsets = np.append(0, np.flatnonzero(is_last) + 1)
        digits = codes % 32 - 32 * (is_last & (codes >= 16))
        runs = np.add.reduceat(
            digits << 5 * (np.arange(len(codes)) - offsets[owners_of(offsets)]), offsets[:-1]
        )
        runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
        return runs
