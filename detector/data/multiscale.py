"""Multiscale sizes: rank 0 draws them and broadcasts them, so that all ranks train at one size."""

import random
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from detector import distributed
from detector.data.loader import DataLoader
from detector.data.seeding import keyed_rng
from detector.errors import SettingError
from detector.structures import MAX_STRIDE, MIN_SIDE, Size


class SizeSource(Protocol):
    """The part of an experiment that decides sizes."""

    @property
    def input_size(self) -> Size: ...

    def holds_input_size(self, epoch: int) -> bool: ...

    def get_random_size(self, epoch: int, rng: np.random.Generator) -> Size: ...


def size_in_strides(strides: int, input_size: Size) -> Size:
    """The size that is `strides` × 32 high and shaped like `input_size`."""
    height, width = input_size
    return max(MAX_STRIDE * strides, MIN_SIDE), max(MAX_STRIDE * (strides * width // height), MIN_SIDE)


def random_resize(
    data_loader: DataLoader, exp: SizeSource, epoch: int, rank: int, is_distributed: bool
) -> Size:
    """Give the loader's next batch a new size, the same on all ranks, and return it.

    `epoch` counts from 0. The draw follows Python's `random` module on rank 0.
    """
    rng = np.random.default_rng(random.getrandbits(64))
    [size] = _draw_on_rank_zero(exp, [epoch], rng, rank, is_distributed)
    return data_loader.change_input_dim(multiple=size, random_range=None)


def plan_sizes(
    exp: SizeSource, seed: int, epochs: int, steps_per_epoch: int, interval: int
) -> NDArray[np.int16]:
    """(steps, 2): a whole run's sizes, in one broadcast, so that the step loop needs none."""
    steps = epochs * steps_per_epoch
    held_from = next((epoch for epoch in range(epochs) if exp.holds_input_size(epoch)), 0) * steps_per_epoch
    changes = sorted({*range(0, steps, interval), held_from})
    sizes = _draw_on_rank_zero(
        exp,
        [step // steps_per_epoch for step in changes],
        keyed_rng(seed, "sizes"),
        distributed.rank(),
        distributed.is_active(),
    )
    return np.repeat(np.array(sizes, np.int16), np.diff([*changes, steps]), axis=0)


def _draw_on_rank_zero(
    exp: SizeSource, epochs: Sequence[int], rng: np.random.Generator, rank: int, is_distributed: bool
) -> list[Size]:
    def draw() -> list[Size]:
        return [
            _checked(exp.input_size if exp.holds_input_size(epoch) else exp.get_random_size(epoch, rng))
            for epoch in epochs
        ]

    if not is_distributed:
        return draw()
    if not distributed.is_active() or rank != distributed.rank():
        raise SettingError(f"is_distributed is set, but this process is not rank {rank} of a process group.")
    return distributed.on_main(draw)


def _checked(size: Size) -> Size:
    if np.shape(size) != (2,) or any(side <= 0 or side % MAX_STRIDE for side in size):
        raise SettingError(f"A training size must be (height, width) in multiples of 32, but is {size}.")
    return int(size[0]), int(size[1])
