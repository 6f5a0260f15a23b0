"""Samplers: the order of the images, and the size and mosaic flag of each batch."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from detector import distributed
from detector.data.seeding import keyed_rng, shared_seed
from detector.errors import SettingError
from detector.images import Size, snap_to_stride

Item = tuple[Size | None, int, bool]
"""What a dataset is asked for: (dim, index, mosaic). A dim of None means the dataset's own size."""


@dataclass(frozen=True)
class Window:
    """The images near a place in the stream, from which the sample there draws its mosaic and mixup partners."""

    start: int
    """The position at which its first batch begins. A loader keeps decoded images until this changes."""
    images: tuple[int, ...]


class StreamIndex(int):
    """An image's index that also knows its place in the stream, from which its augmentation is drawn.

    To any other dataset it is a plain int.
    """

    seed: int
    position: int
    """How many samples come before it in the stream that all ranks share."""
    source: int | None = None
    """Which dataset of a mix it indexes."""
    bucket: tuple[Size, Size] | None = None
    """Its bucket's size, and the input size that this stands for."""
    window: Window | None = None
    """Where its partners come from, if not from the whole dataset."""

    @classmethod
    def at(cls, index: int, seed: int, position: int) -> Self:
        """Return `index` as it stands at `position` of the stream that `seed` shuffles."""
        placed = cls(index)
        placed.seed, placed.position = seed, position
        return placed


class InfiniteSampler(Sampler[int]):
    """An endless stream of shuffles of `range(size)`, of which this rank takes every `world_size`-th.

    Unless a `world_size` is given, rank and world size come from the process group, if there is one.
    `seed=None` agrees on a fresh seed across ranks. `start` is a position in the stream that all ranks share.
    """

    endless = True

    def __init__(
        self,
        size: int,
        shuffle: bool = True,
        seed: int | None = 0,
        rank: int = 0,
        world_size: int = 1,
        *,
        start: int = 0,
    ) -> None:
        if size < 1 or start < 0:
            raise SettingError(f"A sampler needs size >= 1 and start >= 0, but got {size} and {start}.")
        if world_size == 1 and distributed.is_active():
            rank, world_size = distributed.rank(), distributed.world_size()
        self.size, self.shuffle, self.start = size, shuffle, start
        self.rank, self.world_size = resolve_rank(rank, world_size)
        self.seed = shared_seed() if seed is None else seed

    def __len__(self) -> int:
        return self.size // self.world_size

    def __iter__(self) -> Iterator[int]:
        return self.iter_from(0)

    def iter_from(self, count: int) -> Iterator[int]:
        """Yield this rank's stream without its first `count` indices, which cost nothing to skip."""
        position = self.start + (self.rank - self.start) % self.world_size + count * self.world_size
        while True:
            lap, offset = divmod(position, self.size)
            for index in self.lap(lap)[offset :: self.world_size]:
                yield StreamIndex.at(index, self.seed, position)
                position += self.world_size

    def lap(self, number: int) -> NDArray[np.int64]:
        """Return one pass over the dataset, in the order of the stream that all ranks share."""
        if self.shuffle:
            return keyed_rng(self.seed, "order", number).permutation(self.size)
        return np.arange(self.size)


@dataclass(frozen=True)
class StepPlan:
    """The input size and the use of mosaic at every step of a run, decided before it starts."""

    sizes: NDArray[np.int16]
    """(steps, 2). Batches prefetched past the end take the last size."""
    mosaic_steps: int
    """How many steps, from the first, use mosaic and mixup."""

    def size_at(self, step: int) -> Size:
        """Return the (height, width) of a step, counted from 0."""
        height, width = self.sizes[min(step, len(self.sizes) - 1)].tolist()
        return height, width


class YoloBatchSampler(Sampler[list[Item]]):
    """A batch sampler that yields lists of `(dim, index, mosaic)`, with one dim and one mosaic flag a batch.

    They are the current `input_dim` and `mosaic`, or are looked up by step in a `plan`. A size that is left in
    `new_input_dim` becomes `input_dim` at the next batch.
    With `batch_size=None`, `sampler` already yields lists of indices, as the bucket samplers do.
    """

    def __init__(
        self,
        sampler: Iterable[int] | Iterable[Sequence[int]],
        batch_size: int | None,
        drop_last: bool,
        input_dimension: Size | None = None,
        mosaic: bool = True,
        *,
        plan: StepPlan | None = None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise SettingError(f"batch_size must be at least 1, but is {batch_size}.")
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last
        self.input_dimension, self.mosaic, self.plan = input_dimension, mosaic, plan
        self.new_input_dim: Size | None = None
        self.start_iter = 0

    @property
    def input_dim(self) -> Size | None:
        """YOLOX's name for `input_dimension`."""
        return self.input_dimension

    @input_dim.setter
    def input_dim(self, size: Size | None) -> None:
        self.input_dimension = size

    def __len__(self) -> int:
        batches = len(cast(Sequence[int], self.sampler)) / (self.batch_size or 1)
        return math.floor(batches) if self.drop_last else math.ceil(batches)

    def __iter__(self) -> Iterator[list[Item]]:
        return itertools.starmap(self.items, self.steps())

    def set_start_iter(self, batches: int) -> None:
        """Begin this many batches in, until a pass has been completed."""
        self.start_iter = batches

    def steps(self) -> Iterator[tuple[int, Sequence[int]]]:
        """Yield each step's number and its indices, from `start_iter` on."""
        stream = _skip(self.sampler, self.start_iter * (self.batch_size or 1))
        batches = self._chunks(stream, self.batch_size) if self.batch_size else stream
        yield from enumerate(batches, self.start_iter)
        self.start_iter = 0

    def next_dim(self) -> Size | None:
        """Return the `input_dim` that the next batch will have."""
        if self.new_input_dim is None:
            return self.input_dimension
        return self.new_input_dim[0], self.new_input_dim[1]

    def items(self, step: int, indices: Sequence[int]) -> list[Item]:
        """Return a step's items, at the size and with the mosaic flag that hold now."""
        self.input_dimension, self.new_input_dim = self.next_dim(), None
        dim, mosaic = self.input_dimension, self.mosaic
        if self.plan is not None:
            dim, mosaic = dim or self.plan.size_at(step), mosaic and step < self.plan.mosaic_steps
        if bucket := getattr(indices[0], "bucket", None):
            # Multiscale scales a bucket's size as it scales the input size.
            (height, width), base = bucket
            drawn = dim or base
            dim = snap_to_stride(height * drawn[0] / base[0]), snap_to_stride(width * drawn[1] / base[1])
        return [(dim, index, mosaic) for index in indices]

    def _chunks(self, stream: Iterator[int], size: int) -> Iterator[list[int]]:
        while chunk := list(itertools.islice(stream, size)):
            if len(chunk) == size or not self.drop_last:
                yield chunk


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return a checked rank and world size, taking either from the process group where it is None."""
    rank = distributed.rank() if rank is None else rank
    world_size = distributed.world_size() if world_size is None else world_size
    if not 0 <= rank < world_size:
        raise SettingError(f"rank must be at least 0 and below world_size ({world_size}), but is {rank}.")
    return rank, world_size


def _skip(sampler: Iterable[Any], count: int) -> Iterator[Any]:
    if hasattr(sampler, "iter_from"):
        return sampler.iter_from(count)
    return itertools.islice(sampler, count, None)
