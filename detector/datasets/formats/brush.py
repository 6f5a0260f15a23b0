"""The box around a region that was painted with Label Studio's brush."""

from collections.abc import Sequence
from io import StringIO

from detector.datasets.formats.shapes import Corners


def painted_box(packed: Sequence[int], height: int, width: int) -> Corners:
    """Return the box, in pixels, around the painted ones. Raises `ValueError` if the bytes are no such mask.

    The mask is an RGBA image as a stream of bits: the number of samples, their width, and four widths that a run's
    length may have. Each run then says whether it repeats one sample, which width its length has, and that length.
    """
    bits = StringIO("".join(f"{byte:08b}" for byte in bytes(packed)))

    def read(count: int) -> int:
        return int(bits.read(count), 2)

    total, sample_bits = read(32), read(5) + 1
    length_bits = [read(4) + 1 for _ in range(4)]
    if total != 4 * height * width:
        raise ValueError(f"it has {total // 4:,} pixels, not {width} × {height}")
    start, left, right, top, bottom = 0, width, 0, height, 0
    while start < total:
        is_repeated = read(1)
        length = read(length_bits[read(2)]) + 1
        for step in [length] if is_repeated else [1] * length:
            first, last = start // 4, (start + step) // 4 - 1  # The pixels whose alpha lies in these samples.
            if read(sample_bits) and first <= last:
                (y1, x1), (y2, x2) = divmod(first, width), divmod(last, width)
                left, right = (min(left, x1), max(right, x2 + 1)) if y1 == y2 else (0, width)
                top, bottom = min(top, y1), y2 + 1
            start += step
    return [left, top, right, bottom] if bottom else [0, 0, 0, 0]
