"""Datasets that turn a sampler's items into samples, and `collate`, which stacks samples into a batch."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from detector.data.augment import Augmentation, Plan, plan_sample
from detector.data.crops import Crops
from detector.data.render import Patch, compose, resample
from detector.data.samplers import Item, StreamIndex, Window
from detector.data.seeding import draw_seed, keyed_rng
from detector.data.transform import Transform, TransformRunner
from detector.datasets.images.decode import UnreadableImage
from detector.datasets.images.store import ImageStore
from detector.datasets.images.threads import map_within_budget
from detector.errors import DataError
from detector.images import WINDOW_BYTES, Image, Size
from detector.objects import pad_targets
from detector.standalone import letterbox
from detector.structures import Batch, Sample

_MOST_REPLACEMENTS_PER_SAMPLE = 20


class _Planned(NamedTuple):
    """A sample that is yet to be rendered."""

    item: Item
    source: int
    window: Window | None
    seed: int
    plan: Plan
    damaged: Mapping[int, str]
    """The images that the plan does without, and what is wrong with each."""


class _KeptImages:
    """The decoded images of one source's present window, as many as fit into `WINDOW_BYTES`."""

    def __init__(self, store: ImageStore) -> None:
        self._store, self._start = store, -1
        self._images: dict[int, Image] = {}
        self._room = 0

    def read(self, i: int, window: Window | None) -> Image:
        """Return image `i` for a sample of this window, and forget the window before."""
        if window is None:
            return self._store.read(i)
        if window.start != self._start:
            self._start, self._images, self._room = window.start, {}, WINDOW_BYTES
        if (image := self._images.get(i)) is None:
            image = self._store.read(i)
            if image.nbytes <= self._room:
                self._images[i], self._room = image, self._room - image.nbytes
        return image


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
        self._kept = [_KeptImages(store) for store in self.stores]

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
        return self.samples([item])[0]

    def samples(self, items: Sequence[Item | int], threads: int = 1) -> list[Sample]:
        """Return the samples of several items. An image that they share is decoded once."""
        samples = self._render([self._plan(item, {}) for item in items], threads)
        # One at a time: a custom transform may use the global generators, or state of its own.
        return samples if self._transform is None else [*map(self._transform, samples)]

    def _plan(self, item: Item | int, damaged: Mapping[int, str]) -> _Planned:
        dim, image, mosaic = item if isinstance(item, tuple) else (None, item, True)
        if not isinstance(image, StreamIndex):
            image = StreamIndex.at(image, int(torch.randint(2**62, ())), 0)
        source, first = image.source, 0
        if source is None:  # The index runs through all the stores.
            source = bisect_right(self._starts, image) - 1
            first = self._starts[source]
        index = self.stores[source].index
        if len(damaged) >= min(len(index), _MOST_REPLACEMENTS_PER_SAMPLE):
            *_, last = damaged.values()
            raise DataError(f"{len(damaged)} images in a row cannot be read. The last: {last}")
        aug = self.augmentation if self.mixup_enabled else replace(self.augmentation, mixup_prob=0)
        window = image.window if mosaic else None
        rng = keyed_rng(image.seed, "sample", image.position)
        seed, size, partners = draw_seed(rng), dim or self.input_size, window.images if window else ()
        plan = plan_sample(index, image - first, size, mosaic, aug, rng, damaged, partners, self._crops)
        return _Planned((dim, image, mosaic), source, window, seed, plan, damaged)

    def _render(self, batch: Sequence[_Planned], threads: int) -> list[Sample]:
        """Go image by image, so that however large they are, only the patches of the others are in memory."""
        patches: list[dict[int, Patch]] = [{} for _ in batch]
        unreadable: dict[tuple[int, int], str] = {}
        uses = defaultdict[tuple[int, int], list[tuple[int, int]]](list)
        for number, each in enumerate(batch):
            for place, tile in enumerate(each.plan.all_tiles):
                uses[each.source, tile.index].append((number, place))

        def cut_patches(image: tuple[int, int]) -> None:
            (source, i), (first_user, _) = image, uses[image][0]
            try:
                pixels = self._kept[source].read(i, batch[first_user].window)
            except UnreadableImage as error:
                unreadable[image] = str(error)
                return
            labelled_size = self.stores[source].index.sizes[i].tolist()
            for number, place in uses[image]:
                plan = batch[number].plan
                patches[number][place] = resample(plan.all_tiles[place], pixels, labelled_size, plan.size)

        def finish(number: int) -> Sample:
            each, own = batch[number], patches[number]
            for tile in each.plan.all_tiles:
                if problem := unreadable.get((each.source, tile.index)):  # The same draws again, without it.
                    return self._render([self._plan(each.item, {**each.damaged, tile.index: problem})], 1)[0]
            return self._sample(each, compose(each.plan, [own.pop(place) for place in sorted(own)]))

        def cost(image: tuple[int, int]) -> int:
            return self.stores[image[0]].reading_bytes(image[1])

        list(map_within_budget(cut_patches, uses, cost, threads))
        return list(map_within_budget(finish, range(len(batch)), lambda _: 0, threads))

    def _sample(self, planned: _Planned, image: Image) -> Sample:
        files, objects = self.stores[planned.source].index.files, planned.plan.objects
        return Sample(
            image,
            objects.to_targets(),
            tuple(files[tile.index] for tile in planned.plan.all_tiles),
            unreadable=tuple(planned.damaged.values()),
            source=planned.source,
            seed=planned.seed,
            certainty=objects.certainty,
            shapes=objects.shapes,
            task=objects.task,
        )


class WholeBatches(Dataset[Sample]):
    """Has torch's loader ask a `TrainDataset` for a batch at a time. Threads suit a process without workers."""

    def __init__(self, dataset: TrainDataset, threads: int = 1) -> None:
        self.dataset, self.threads = dataset, threads

    def __getitems__(self, items: Sequence[Item]) -> list[Sample]:
        return self.dataset.samples(items, self.threads)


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
