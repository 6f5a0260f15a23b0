"""Rows of unequal length, packed end to end: row `i` is `values[offsets[i]:offsets[i + 1]]`."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Offsets = NDArray[np.int64]


def offsets_of(lengths: ArrayLike) -> Offsets:
    """Return the (rows + 1,) offsets of rows of these lengths."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def owners_of(offsets: Offsets) -> NDArray[np.int64]:
    """Return the row of every value."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def span(offsets: Offsets, i: int) -> slice:
    """Return where the values of row `i` lie."""
    return slice(offsets[:-1][i], offsets[1:][i])


def gather(offsets: Offsets, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], Offsets]:
    """Return where the values of the chosen rows lie, one row after another, and their new offsets."""
    lengths = offsets[1:][rows] - offsets[:-1][rows]
    packed = offsets_of(lengths)
    return np.arange(packed[-1]) + np.repeat(offsets[:-1][rows] - packed[:-1], lengths), packed
