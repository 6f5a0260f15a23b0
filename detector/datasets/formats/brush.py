"""Regions that are painted with Label Studio's brush.

A mask is an RGBA image as a stream of bits: the number of samples, their width, and four widths that a run's length
may have. Each run then says whether it repeats one sample, which width its length has, and that length.
"""

from collections.abc import Iterator, Sequence
from io import StringIO

import numpy as np
from numpy.typing import NDArray

from detector.datasets.formats.outlines import Rings
from detector.datasets.formats.shapes import Corners
from detector.images import Size
from detector.polygons import trace

_LENGTH_BITS = (3, 4, 8, 16)


def painted_box(packed: Sequence[int], height: int, width: int) -> Corners:
    """Return the box, in pixels, around the painted ones. Raises `ValueError` if the bytes are no such mask."""
    left, right, top, bottom = width, 0, height, 0
    for first, last in _painted_runs(packed, height, width):
        (y1, x1), (y2, x2) = divmod(first, width), divmod(last, width)
        left, right = (min(left, x1), max(right, x2 + 1)) if y1 == y2 else (0, width)
        top, bottom = min(top, y1), y2 + 1
    return [left, top, right, bottom] if bottom else [0, 0, 0, 0]


def painted_outline(packed: Sequence[int], height: int, width: int) -> Rings:
    """Return the rings around the painted pixels."""
    pixels = np.zeros(height * width, np.bool_)
    for first, last in _painted_runs(packed, height, width):
        pixels[first : last + 1] = True
    return trace(pixels.reshape(height, width))


def _painted_runs(packed: Sequence[int], height: int, width: int) -> Iterator[tuple[int, int]]:
    """Yield the first and the last pixel of each run that is not transparent, counted row by row."""
    bits = StringIO("".join(f"{byte:08b}" for byte in bytes(packed)))

    def read(count: int) -> int:
        return int(bits.read(count), 2)

    total, sample_bits = read(32), read(5) + 1
    length_bits = [read(4) + 1 for _ in range(4)]
    if total != 4 * height * width:
        raise ValueError(f"it has {total // 4:,} pixels, not {width} × {height}")
    start = 0
    while start < total:
        is_repeated = read(1)
        length = read(length_bits[read(2)]) + 1
        for step in [length] if is_repeated else [1] * length:
            first, last = start // 4, (start + step) // 4 - 1  # The pixels whose alpha lies in these samples.
            if read(sample_bits) and first <= last:
                yield first, last
            start += step


def paint(left: int, top: int, pixels: NDArray[np.bool_], size: Size) -> list[int]:
    """Return the bytes of a mask that covers a part of an image of `size`, from `left` and `top`."""
    height, width = size
    rows, columns = np.nonzero(np.diff(pixels, axis=1, prepend=False, append=False))
    runs = 4 * np.diff((rows + top) * width + columns + left, prepend=0, append=height * width)
    fields = [f"{4 * height * width:032b}{8 - 1:05b}", *(f"{each - 1:04b}" for each in _LENGTH_BITS)]
    longest = 2 ** _LENGTH_BITS[-1]
    for i, run in enumerate(runs.tolist()):
        lengths = (min(longest, run - done) for done in range(0, run, longest))
        fields += [f"111{length - 1:016b}{255 * (i % 2):08b}" for length in lengths]
    bits = "".join(fields)
    return [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]
