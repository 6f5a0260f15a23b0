"""The batches of a run, from any step on."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from loguru import logger

from detector import distributed
from detector.data import DataLoader, Fetcher, TrainDataset
from detector.data.dataset import ThreadedBatches
from detector.data.repeats import repeat_rare
from detector.data.samplers import StepPlan
from detector.data.stream import Bucketing, training_batches
from detector.datasets import Index
from detector.datasets.images.store import ImageStore
from detector.exp import Exp
from detector.pixels import PixelFormat
from detector.runtime.workers import loader_options
from detector.structures import MAX_STRIDE, Batch, Size


@dataclass
class TrainLoader:
    exp: Exp
    sources: dict[str, Index]
    device: torch.device

    def __post_init__(self) -> None:
        exp = self.exp
        if exp.repeat_threshold:
            before = sum(map(len, self.sources.values()))
            self.sources = {
                name: repeat_rare(index, exp.repeat_threshold, exp.seed)
                for name, index in self.sources.items()
            }
            added = sum(map(len, self.sources.values())) - before
            logger.info(f"Images of rare classes are listed {added:,} more times")
        stores = [ImageStore(index, largest_input(exp), exp.cache) for index in self.sources.values()]
        self.dataset = TrainDataset(stores, self.exp.input_size, self.exp.get_augmentation())

    def batches(self, plan: StepPlan, start: int, pixels: PixelFormat) -> Iterator[Batch]:
        """This rank's share of every batch from step `start` on, ready for the network."""
        exp = self.exp
        batch_sampler = training_batches(
            self.sources,
            dict(zip(self.sources, exp.source_weights, strict=True)) if exp.source_weights else None,
            batch_size=exp.batch_size // distributed.world_size(),
            seed=exp.seed,
            plan=plan,
            bucketing=Bucketing(exp.buckets, exp.input_size, exp.bucket_sizes),
            rank_groups=exp.rank_groups,
        )
        batch_sampler.set_start_iter(start)
        fetcher = Fetcher(
            DataLoader(
                self._loaded(),
                batch_sampler,
                **loader_options(self.device, exp.data_num_workers, exp.worker_start_method),
            ),
            self.device,
            normalize=pixels.mean is not None,
            mean=pixels.mean or (),
            std=pixels.std or (),
            flip_channels=pixels.channels == "rgb",
            re_prob=exp.re_prob,
            re_mode=exp.re_mode,
            re_count=exp.re_count,
        )
        return iter(fetcher)

    def _loaded(self) -> TrainDataset | ThreadedBatches:
        """Images that come from a user's code are never read in threads, which that code may not survive."""
        from_code = any(index.reader for index in self.sources.values())
        if self.exp.data_num_workers or self.exp.num_threads == 1 or from_code:
            return self.dataset
        return ThreadedBatches(self.dataset, self.exp.num_threads)


def largest_input(exp: Exp) -> Size:
    """It follows from the settings alone, because it decides how far large photos are reduced."""
    growth = max(exp.random_size[1] * MAX_STRIDE / exp.input_size[0], 1)
    heights, widths = zip(exp.input_size, *exp.bucket_sizes, strict=True)
    return round(growth * max(heights)), round(growth * max(widths))
