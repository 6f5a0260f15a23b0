"""A run's index stream: one source or a mix, in plain or bucketed batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from loguru import logger

from detector import distributed
from detector.data.buckets import AspectRatioBatchSampler, BucketBatchSampler, LengthBatchSampler
from detector.data.loader import IterLoader
from detector.data.mixing import MetaLoader, RankGroups
from detector.data.samplers import InfiniteSampler, StepPlan, StreamIndex, YoloBatchSampler
from detector.data.seeding import keyed_seed
from detector.datasets.index import Index
from detector.structures import Size

_BOX_COUNT_BUCKETS = 4


@dataclass(frozen=True)
class Bucketing:
    key: Literal["none", "aspect", "boxes"]
    input_size: Size
    sizes: Sequence[Size] = ()


def training_batches(
    sources: dict[str, Index],
    weights: dict[str, float] | None,
    *,
    batch_size: int,
    seed: int,
    plan: StepPlan,
    bucketing: Bucketing,
    rank_groups: bool,
) -> YoloBatchSampler:
    """This rank's batches, of `batch_size` images each. `weights` default to the sources' sizes."""
    names = list(sources)
    if len(sources) == 1 and bucketing.key == "none" and not rank_groups:
        return YoloBatchSampler(
            InfiniteSampler(len(sources[names[0]]), seed=seed), batch_size, False, plan=plan
        )

    rank, world_size, read = distributed.rank(), distributed.world_size(), names
    if rank_groups:
        groups = RankGroups(weights or {name: len(index) for name, index in sources.items()})
        rank, world_size, read = groups.rank, groups.world_size, [groups.name]
        logger.info(f"Mixing: {groups}")
    batches = partial(_bucketed, bucketing, batch_size=batch_size, rank=rank, world_size=world_size)
    samplers = {
        name: batches(sources[name], seed=keyed_seed(seed, "source", names.index(name))) for name in read
    }
    if len(samplers) == 1:
        return YoloBatchSampler(_Mix(names, read[0], samplers[read[0]]), None, False, plan=plan)
    mix = MetaLoader(samplers, weights=weights, seed=seed)
    logger.info(f"Mixing: {mix}")
    return YoloBatchSampler(_Mix(names, None, mix), None, False, plan=plan)


class _Mix:
    """Endless batches of indices that know their source, from one source's sampler or from a `MetaLoader`."""

    endless = True

    def __init__(self, names: list[str], only: str | None, batches: BucketBatchSampler | MetaLoader) -> None:
        self._names, self._only, self._length = names, only, len(batches)
        self._batches = batches

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[StreamIndex]]:
        return self.iter_from(0)

    def iter_from(self, count: int) -> Iterator[list[StreamIndex]]:
        self._batches.set_start_iter(0)
        stream = IterLoader(self._batches)
        stream.set_start_iter(count)
        for batch in stream:
            name, indices = batch if self._only is None else (self._only, batch)
            for index in indices:
                index.source = self._names.index(name)
            yield indices


def _bucketed(
    bucketing: Bucketing, index: Index, *, batch_size: int, seed: int, rank: int, world_size: int
) -> BucketBatchSampler:
    if bucketing.key == "aspect":
        sizes = bucketing.input_size, bucketing.sizes
        sampler = AspectRatioBatchSampler(
            index.sizes, batch_size, *sizes, seed=seed, rank=rank, world_size=world_size
        )
        logger.info(
            "Buckets: " + ", ".join(f"{size}: {len(images)}" for size, images in sampler.buckets.items())
        )
        return sampler
    boxes = np.diff(index.offsets) if bucketing.key == "boxes" else np.zeros(len(index), int)
    # The few most crowded images share the last bucket, rather than being repeated to fill their own.
    most = max(int(np.quantile(boxes, 0.9)), 1)
    width = -(-most // _BOX_COUNT_BUCKETS)
    return LengthBatchSampler(
        boxes.clip(1), batch_size, most, width, seed=seed, rank=rank, world_size=world_size
    )
