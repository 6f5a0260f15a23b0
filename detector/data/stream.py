"""The batch sampler of a training run: one dataset or a mix, in plain or bucketed batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from loguru import logger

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
    """How a run groups its images into batches: the settings `buckets`, `input_size` and `bucket_sizes`."""

    key: Literal["none", "aspect", "boxes"]
    input_size: Size
    sizes: Sequence[Size] = ()

    def sampler(self, index: Index, batch_size: int, **options: Any) -> BucketBatchSampler:
        """Build the bucket sampler of one dataset. `options` are its `seed`, `rank` and `world_size`."""
        if self.key == "none":
            return BucketBatchSampler([0] * len(index), batch_size, **options)
        if self.key == "aspect":
            sampler = AspectRatioBatchSampler(index.sizes, batch_size, self.input_size, self.sizes, **options)
            counts = (f"{size}: {len(images)}" for size, images in sampler.buckets.items())
            logger.info(f"Buckets: {', '.join(counts)}")
            return sampler
        boxes = np.diff(index.offsets)
        # The few most crowded images share the last bucket, rather than being repeated to fill their own.
        most = max(int(np.quantile(boxes, 0.9)), 1)
        width = math.ceil(most / _BOX_COUNT_BUCKETS)
        return LengthBatchSampler(boxes.clip(1), batch_size, most, width, **options)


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
    """Build this rank's endless batch sampler, of `batch_size` images. `weights` default to the sources' sizes."""
    names = list(sources)
    if len(sources) == 1 and bucketing.key == "none" and not rank_groups:
        indices = InfiniteSampler(len(sources[names[0]]), seed=seed)
        return YoloBatchSampler(indices, batch_size, drop_last=False, plan=plan)

    def sampler_of(name: str, **ranks: int) -> BucketBatchSampler:
        source_seed = keyed_seed(seed, "source", names.index(name))
        return bucketing.sampler(sources[name], batch_size, seed=source_seed, **ranks)

    if rank_groups:
        groups = RankGroups(weights or {name: len(index) for name, index in sources.items()})
        logger.info(f"Mixing: {groups}")
        own = sampler_of(groups.name, rank=groups.rank, world_size=groups.world_size)
        batches = _EndlessBatches(own, names.index(groups.name))
    elif len(sources) == 1:
        batches = _EndlessBatches(sampler_of(names[0]))
    else:
        mix = MetaLoader({name: sampler_of(name) for name in names}, weights=weights, seed=seed)
        logger.info(f"Mixing: {mix}")
        batches = _EndlessBatches(mix)
    return YoloBatchSampler(batches, batch_size=None, drop_last=False, plan=plan)


class _EndlessBatches:
    """Repeats a `MetaLoader` of samplers, or the sampler of one `source`, and marks each index with its source."""

    endless = True

    def __init__(self, batches: BucketBatchSampler | MetaLoader, source: int = 0) -> None:
        self._batches, self._source, self._length = batches, source, len(batches)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[StreamIndex]]:
        return self.iter_from(0)

    def iter_from(self, count: int) -> Iterator[list[StreamIndex]]:
        self._batches.set_start_iter(0)
        stream = IterLoader(self._batches)
        stream.set_start_iter(count)
        for batch in stream:
            source, indices = self._source, batch
            if isinstance(self._batches, MetaLoader):
                source, indices = self._batches.names.index(batch[0]), batch[1]
            for index in indices:
                index.source = source
            yield indices
