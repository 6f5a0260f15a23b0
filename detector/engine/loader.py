"""The loader of a run's training batches."""

from collections.abc import Callable, Iterable, Iterator
from types import NoneType

import torch
from loguru import logger

from detector import distributed
from detector.data import Augmentation, Crops, Fetcher, RankGroups, TrainDataset
from detector.data.dataset import WholeBatches
from detector.data.loader import torch_loader
from detector.data.repeats import repeat_rare
from detector.data.samplers import StepPlan
from detector.data.stream import Bucketing, training_batches
from detector.datasets import ImageStore, Index
from detector.datasets.images.threads import threads_for
from detector.exp import Exp
from detector.exp.experiment import call_hook
from detector.exp.network import uses_channels_last
from detector.exp.recipes import (
    largest_fit,
    largest_input,
)
from detector.pixels import PixelFormat
from detector.runtime.workers import loader_options
from detector.structures import Batch


class TrainLoader:
    """The batches of a run, from any step on, augmented as `Exp.get_augmentation` and `Exp.get_transform` say."""

    def __init__(self, exp: Exp, sources: dict[str, Index], device: torch.device) -> None:
        if exp.rank_groups:
            RankGroups(dict.fromkeys(sources, 1))  # It refuses too few ranks.
        if exp.repeat_threshold:
            before = sum(map(len, sources.values()))
            sources = {
                name: repeat_rare(index, exp.repeat_threshold, exp.seed) for name, index in sources.items()
            }
            logger.info(
                f"Images of rare classes are listed {sum(map(len, sources.values())) - before:,} more times"
            )
        self.exp, self.sources, self.device = exp, sources, device
        stores = [ImageStore(index, largest_fit(exp, index), exp.cache) for index in sources.values()]
        augmentation = call_hook(exp.get_augmentation, (Augmentation, NoneType))
        transform = call_hook(exp.get_transform, (Callable, NoneType))
        crops = Crops(exp.input_size, exp.test_size, exp.test_tile) if exp.train_on_crops else None
        self.dataset = TrainDataset(stores, exp.input_size, augmentation, transform, crops=crops)

    def batches(self, plan: StepPlan, start: int, pixels: PixelFormat) -> Iterator[Batch]:
        """Iterate over this rank's share of every batch from step `start` on, ready for the network."""
        exp = self.exp
        fetcher = Fetcher(
            self.host_batches(plan, start),
            self.device,
            normalize=pixels.mean is not None,
            mean=pixels.mean or (),
            std=pixels.std or (),
            flip_channels=pixels.channels == "rgb",
            re_prob=exp.re_prob,
            re_mode=exp.re_mode,
            re_count=exp.re_count,
            channels_last=uses_channels_last(exp, self.device),
        )
        return iter(fetcher)

    def host_batches(self, plan: StepPlan, start: int) -> Iterable[Batch]:
        """Return the loader of the same batches as they are before the device gets them: uint8, in host memory."""
        exp, (height, width) = self.exp, largest_input(self.exp)
        batch_size = exp.batch_size // distributed.world_size()
        batch_sampler = training_batches(
            self.sources,
            dict(zip(self.sources, exp.source_weights, strict=True)) if exp.source_weights else None,
            batch_size=batch_size,
            seed=exp.seed,
            plan=plan,
            bucketing=Bucketing(exp.buckets, exp.input_size, exp.bucket_sizes),
            rank_groups=exp.rank_groups,
            window=exp.mosaic_window,
        )
        batch_sampler.set_start_iter(start)
        batch_bytes = batch_size * 3 * height * width
        options = loader_options(self.device, exp.data_num_workers, exp.worker_start_method, batch_bytes)
        threads = 1 if exp.data_num_workers else threads_for(*self.sources.values(), most=exp.num_threads)
        return torch_loader(WholeBatches(self.dataset, threads), batch_sampler, **options)
