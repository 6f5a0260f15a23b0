"""Images and their sizes."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]
"""(height, width) in pixels."""

Image = NDArray[np.uint8]
"""(height, width, 3), BGR."""

Channels = Literal["rgb", "bgr"]
"""The order of an array's colours."""

MAX_STRIDE = 32
"""The coarsest feature map's stride: every input size is a multiple of it."""

MIN_SIDE = 2 * MAX_STRIDE
"""The least height or width of a training input."""

WINDOW_BYTES = 128 * 2**20
"""How much of a mosaic's window a loader keeps decoded from one batch to the next. It changes no pixel."""


def snap_to_stride(length: float) -> int:
    """Round a length in pixels to the nearest that a network can train at."""
    return max(round(length / MAX_STRIDE) * MAX_STRIDE, MIN_SIDE)
