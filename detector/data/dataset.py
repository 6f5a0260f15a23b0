"""Datasets that turn a sampler's items into samples, and `collate`, which stacks samples into a batch."""

from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from detector.data.augment import Augmentation, plan_sample
from detector.data.crops import Crops
from detector.data.render import render
from detector.data.samplers import Item, StreamIndex, Window
from detector.data.seeding import draw_seed, keyed_rng
from detector.data.transform import Transform, TransformRunner
from detector.datasets.images.decode import UnreadableImage
from detector.datasets.images.store import ImageStore
from detector.errors import DataError
from detector.images import Image, Size
from detector.objects import pad_targets
from detector.standalone import letterbox
from detector.structures import Batch, Sample

_MOST_REPLACEMENTS_PER_SAMPLE = 20


class TrainDataset(Dataset[Sample]):
    """A dataset of training `Sample`s: built-in `augmentation` first, then the custom `transform`, if there is one.

    It takes `(dim, index, mosaic)` items, or bare indices. Several stores are indexed end to end, unless an index
    has a `source`. With an index from one of our samplers, the sample depends on its place in the stream alone;
    with a plain int, on torch's random state.
    """

    def __init__(
        self,
        images: ImageStore | Sequence[ImageStore],
        input_size: Size,
        augmentation: Augmentation | None = None,
        transform: Transform | None = None,
        *,
        crops: Crops | None = None,
    ) -> None:
        self.stores = [images] if isinstance(images, ImageStore) else list(images)
        self._starts = [0, *accumulate(len(store.index) for store in self.stores[:-1])]
        self.input_size = input_size
        self.augmentation = augmentation or Augmentation()
        self._crops = crops
        num_classes = max(len(store.index.classes) for store in self.stores)
        self._transform = None if transform is None else TransformRunner(transform, num_classes)
        self._mixup = torch.tensor(True).share_memory_()
        self._decoded: dict[int, tuple[int, dict[int, Image]]] = {}

    @property
    def mixup_enabled(self) -> bool:
        """Whether mixup is on. It is held in shared memory, so that setting it reaches running workers."""
        return bool(self._mixup)

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        self._mixup.fill_(enabled)

    def __len__(self) -> int:
        return sum(len(store.index) for store in self.stores)

    def __getitem__(self, item: Item | int) -> Sample:
        return self._transformed(self._rendered(item))

    def _transformed(self, sample: Sample) -> Sample:
        return sample if self._transform is None else self._transform(sample)

    def _rendered(self, item: Item | int) -> Sample:
        dim, image, mosaic = item if isinstance(item, tuple) else (None, item, True)
        if not isinstance(image, StreamIndex):
            image = StreamIndex.at(image, int(torch.randint(2**62, ())), 0)
        source, first = image.source, 0
        if source is None:  # The index runs through all the stores.
            source = bisect_right(self._starts, image) - 1
            first = self._starts[source]
        store = self.stores[source]
        aug = self.augmentation if self.mixup_enabled else replace(self.augmentation, mixup_prob=0)
        size, window = dim or self.input_size, image.window.images if image.window else ()
        decoded = self._shared_images(source, image.window) if mosaic else {}
        damaged: dict[int, str] = {}

        def read(i: int) -> tuple[Image, Sequence[int]]:
            try:
                if i not in decoded:
                    decoded[i] = store.read(i)
                return decoded[i], store.index.sizes[i].tolist()
            except UnreadableImage as error:
                damaged[i] = str(error)
                raise

        # A damaged image shows only when it is read. The same draws are then made again without it.
        while len(damaged) < min(len(store.index), _MOST_REPLACEMENTS_PER_SAMPLE):
            rng = keyed_rng(image.seed, "sample", image.position)
            seed = draw_seed(rng)
            plan = plan_sample(
                store.index, image - first, size, mosaic, aug, rng, damaged, window, self._crops
            )
            files = tuple(store.index.files[tile.index] for tile in (*plan.tiles, *plan.blended))
            with suppress(UnreadableImage):
                return Sample(
                    render(plan, read),
                    plan.objects.to_targets(),
                    files,
                    unreadable=tuple(damaged.values()),
                    source=source,
                    seed=seed,
                    certainty=plan.objects.certainty,
                    shapes=plan.objects.shapes,
                    task=plan.objects.task,
                )
        raise DataError(f"{len(damaged)} images in a row cannot be read. The last: {damaged.popitem()[1]}")

    def _shared_images(self, source: int, window: Window | None) -> dict[int, Image]:
        """Return the images decoded so far for this stretch of a source's stream, and forget the stretch before."""
        if window is None:
            return {}
        if source not in self._decoded or self._decoded[source][0] != window.start:
            self._decoded[source] = window.start, {}
        return self._decoded[source][1]


class ThreadedBatches(Dataset[Sample]):
    """A dataset that renders a batch's samples in threads, for a process with several cores and no workers."""

    def __init__(self, dataset: TrainDataset, threads: int) -> None:
        self.dataset, self.threads = dataset, threads

    def __getitems__(self, items: Sequence[Item]) -> list[Sample]:
        with ThreadPoolExecutor(self.threads) as pool:
            samples = list(pool.map(self.dataset._rendered, items))
        # One at a time: a custom transform may use the global generators, or state of its own.
        return [self.dataset._transformed(sample) for sample in samples]


class EvalDataset(Dataset[Sample]):
    """A dataset of images letterboxed into `size` and padded to each item's dim. An unreadable one is an error."""

    def __init__(self, store: ImageStore, size: Size) -> None:
        self.store, self.size = store, size

    def __len__(self) -> int:
        return len(self.store.index)

    def __getitem__(self, item: Item) -> Sample:
        dim, image, _ = item
        image_size = self.store.index.sizes[image].tolist()
        pixels = letterbox(self.store.read(image), self.size, dim or self.size, image_size)
        return Sample(pixels, np.empty((0, 5), np.float32))


def collate(samples: Sequence[Any]) -> Any:
    """Stack `Sample`s into a `Batch`, padding their targets with zeros. Anything else is collated as torch does."""
    if not isinstance(samples[0], Sample):
        return default_collate(list(samples))
    return Batch(
        # In a worker, torch stacks straight into shared memory.
        images=default_collate([sample.image for sample in samples]).permute(0, 3, 1, 2),
        files=tuple(file for sample in samples for file in sample.files),
        unreadable=tuple(problem for sample in samples for problem in sample.unreadable),
        source=samples[0].source,
        seeds=tuple(sample.seed for sample in samples),
        **ground_truth(samples),
    )


def ground_truth(samples: Sequence[Sample]) -> dict[str, Any]:
    """Return the fields of a `Batch` that hold the samples' objects. Masks are rasterised here, and only here."""
    columns: dict[str, list[Any]] = {
        "targets": [sample.targets for sample in samples],
        "certainty": [sample.certainty for sample in samples],
        "shapes": [
            each.shapes if each.shapes is None else each.task.targets(each.boxes, each.shapes)
            for each in samples
        ],
    }
    padded = {
        name: torch.from_numpy(pad_targets(rows)) for name, rows in columns.items() if rows[0] is not None
    }
    return {"counts": torch.tensor([len(sample.targets) for sample in samples]), **padded}
