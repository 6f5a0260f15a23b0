"""Multiscale training: rank 0 draws the sizes and broadcasts them, so that all ranks train at one size."""

import random
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from detector import distributed
from detector.data.loader import DataLoader
from detector.data.seeding import keyed_rng
from detector.errors import SettingError
from detector.images import MAX_STRIDE, MIN_SIDE, Size

_FIXED_SIZE_EPOCHS = 9
"""How long YOLOX holds the input size at the end of a run."""


@runtime_checkable
class SizeSource(Protocol):
    """The part of an experiment that decides sizes."""

    @property
    def input_size(self) -> Size:
        """The (height, width) that training ends at."""

    def holds_input_size(self, epoch: int) -> bool:
        """Tell whether this epoch trains at `input_size` alone."""

    def get_random_size(self, epoch: int, rng: np.random.Generator) -> Size:
        """Draw a (height, width) in multiples of 32."""


class SizeRange(Protocol):
    """An experiment that only states its sizes, as YOLOX's do."""

    max_epoch: int
    input_size: int | Size
    random_size: tuple[int, int]
    """The least and the greatest height, in strides of 32."""


def size_in_strides(strides: int, input_size: Size) -> Size:
    """Return the (height, width) that is `strides` × 32 high and shaped like `input_size`."""
    height, width = input_size
    return max(MAX_STRIDE * strides, MIN_SIDE), max(MAX_STRIDE * (strides * width // height), MIN_SIDE)


def random_resize(
    data_loader: DataLoader, exp: SizeSource | SizeRange, epoch: int, rank: int, is_distributed: bool
) -> Size:
    """Give the loader's next batch a new size, the same on all ranks, and return it.

    `epoch` counts from 0. The draw follows Python's `random` module on rank 0.
    """
    if is_distributed and (not distributed.is_active() or rank != distributed.rank()):
        raise SettingError(f"is_distributed is set, but this process is not rank {rank} of a process group.")

    def draw() -> Size:
        if isinstance(exp, SizeSource):
            return _draw_size(exp, epoch, rng)
        return _draw_from_range(exp, epoch, rng)

    rng = np.random.default_rng(random.getrandbits(64))
    size = distributed.on_main(draw) if is_distributed else draw()
    return data_loader.change_input_dim(multiple=size, random_range=None)


def plan_sizes(
    exp: SizeSource, seed: int, epochs: int, steps_per_epoch: int, interval: int
) -> NDArray[np.int16]:
    """Draw the (height, width) of every step of a run, as (steps, 2), changing every `interval` steps.

    They are broadcast at once, so that the training loop needs no broadcast.
    """
    steps = epochs * steps_per_epoch
    held_from = next((epoch for epoch in range(epochs) if exp.holds_input_size(epoch)), 0) * steps_per_epoch
    changes = sorted({*range(0, steps, interval), held_from})
    rng = keyed_rng(seed, "sizes")
    sizes = distributed.on_main(lambda: [_draw_size(exp, step // steps_per_epoch, rng) for step in changes])
    return np.repeat(np.array(sizes, np.int16), np.diff([*changes, steps]), axis=0)


def _draw_size(exp: SizeSource, epoch: int, rng: np.random.Generator) -> Size:
    size = exp.input_size if exp.holds_input_size(epoch) else exp.get_random_size(epoch, rng)
    if np.shape(size) != (2,) or any(side <= 0 or side % MAX_STRIDE for side in size):
        raise SettingError(f"get_random_size gave {size!r}, not a (height, width) in multiples of 32.")
    return int(size[0]), int(size[1])


def _draw_from_range(exp: SizeRange, epoch: int, rng: np.random.Generator) -> Size:
    height, width = np.broadcast_to(exp.input_size, 2).tolist()
    if epoch >= exp.max_epoch - _FIXED_SIZE_EPOCHS:
        return height, width
    least, greatest = exp.random_size
    return size_in_strides(int(rng.integers(least, greatest, endpoint=True)), (height, width))
