"""The batch sampler of a training run: one dataset or a mix, in plain or bucketed batches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, cast

import numpy as np
from loguru import logger

from detector.data.buckets import AspectRatioBatchSampler, BucketBatchSampler, LengthBatchSampler
from detector.data.loader import IterLoader
from detector.data.mixing import MetaLoader, RankGroups
from detector.data.samplers import InfiniteSampler, Item, StepPlan, StreamIndex, Window, YoloBatchSampler
from detector.data.seeding import keyed_seed
from detector.datasets.index import Index
from detector.images import Size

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
    window: int = 0,
) -> YoloBatchSampler:
    """Build this rank's endless batch sampler, of `batch_size` images. `weights` default to the sources' sizes.

    With a `window`, each index carries about that many of its neighbours in the stream, as its mosaic's partners.
    """
    names = list(sources)
    windows: dict[int, _Windows] = {}
    if len(sources) == 1 and bucketing.key == "none" and not rank_groups:
        indices = InfiniteSampler(len(sources[names[0]]), seed=seed)
        if window:
            windows[0] = _Windows(indices, batch_size, window)
        return _WindowedBatches(indices, batch_size, plan, windows)

    def sampler_of(name: str, **ranks: int) -> BucketBatchSampler:
        source = names.index(name)
        sampler = bucketing.sampler(
            sources[name], batch_size, seed=keyed_seed(seed, "source", source), **ranks
        )
        if window:
            windows[source] = _Windows(sampler, batch_size, window)
        return sampler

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
    return _WindowedBatches(batches, None, plan, windows)


class _Windows:
    """Cuts one sampler's stream into windows of about `size` images, by position and global batch size alone.

    A worker renders one rank's share of a batch, and the windows follow that, so that it decodes each image once. A
    window larger than the batch is a run of whole batches. A smaller one takes every n-th image, as a rank does.
    """

    def __init__(self, sampler: InfiniteSampler | BucketBatchSampler, batch_size: int, size: int) -> None:
        global_batch = batch_size * sampler.world_size
        self._span = global_batch * max(size // global_batch, 1)
        self._stride = max(global_batch // size, 1)
        self._lap = lru_cache(maxsize=2)(sampler.lap)
        self._lap_length = len(self._lap(0))
        self._window = lru_cache(maxsize=self._stride)(self._build)

    def around(self, position: int) -> Window:
        """Return the window that holds this position of the stream."""
        offset = position % self._span
        return self._window(position - offset, offset % self._stride)

    def _build(self, start: int, first: int) -> Window:
        positions = range(start + first, start + self._span, self._stride)
        places = (divmod(position, self._lap_length) for position in positions)
        return Window(start, tuple(dict.fromkeys(int(self._lap(lap)[offset]) for lap, offset in places)))


class _WindowedBatches(YoloBatchSampler):
    """A run's batch sampler, which gives each index its window if its source has `windows`."""

    def __init__(
        self, sampler: Iterable[Any], batch_size: int | None, plan: StepPlan, windows: dict[int, _Windows]
    ) -> None:
        super().__init__(sampler, batch_size, drop_last=False, plan=plan)
        self._windows = windows

    def items(self, step: int, indices: Sequence[int]) -> list[Item]:
        if self._windows:
            for index in cast(Sequence[StreamIndex], indices):
                index.window = self._windows[index.source or 0].around(index.position)
        return super().items(step, indices)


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
