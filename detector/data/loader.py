"""Loaders: one whose switches land on the very next batch, and an endless iterator over any loader."""

import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cv2
import torch.utils.data
from loguru import logger

from detector.data.dataset import collate
from detector.data.samplers import Item, YoloBatchSampler
from detector.errors import DataError
from detector.structures import Size


class DataLoader:
    """torch's DataLoader over any batch sampler. `options` are torch's, such as `num_workers`."""

    def __init__(self, dataset: Any, batch_sampler: Iterable[Sequence[Any]], **options: Any) -> None:
        if not isinstance(batch_sampler, YoloBatchSampler):
            batch_sampler = YoloBatchSampler(batch_sampler, None, drop_last=False)
        self.dataset, self.batch_sampler = dataset, batch_sampler
        self.switches = 0
        self._feed = _Feed(batch_sampler)
        self._torch_loader = torch_loader(dataset, self._feed, **options)

    @property
    def sampler(self) -> Any:
        return self.batch_sampler.sampler

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> "Batches":
        self._feed.begin()
        return Batches(self, self._feed, self._torch_loader)

    def change_input_dim(
        self, multiple: int | Size = 32, random_range: tuple[int, int] | None = (10, 19)
    ) -> Size:
        """Set the size to `multiple` times a number from `random_range` (inclusive; None means 1)."""
        factor = 1 if random_range is None else random.randint(*random_range)
        height, width = (multiple, multiple) if isinstance(multiple, int) else multiple
        size = factor * height, factor * width
        if size != self.batch_sampler.input_dimension:
            self.batch_sampler.input_dimension = size
            self.discard_prefetched()
        return size

    def close_mosaic(self) -> None:
        if self.batch_sampler.mosaic:
            self.batch_sampler.mosaic = False
            self.discard_prefetched()

    def discard_prefetched(self) -> None:
        """Render again, from the same images, whatever has been prepared but not handed out."""
        self.switches += 1


class Batches(Iterator[Any]):
    """One pass over a `DataLoader`."""

    def __init__(self, loader: DataLoader, feed: "_Feed", source: torch.utils.data.DataLoader[Any]) -> None:
        self._loader, self._feed, self._source = loader, feed, source
        self._restart()

    @property
    def stale(self) -> bool:
        return self._switches != self._loader.switches

    def __next__(self) -> Any:
        if self.stale:
            self._restart()
        batch = next(self._batches)
        self._last = self._feed.in_flight.popleft()
        return batch

    def take_back(self) -> None:
        """Count the last batch as not handed out: a prefetcher was still holding it at a switch."""
        self._feed.in_flight.appendleft(self._last)

    def _restart(self) -> None:
        self._feed.recall()
        self._switches = self._loader.switches
        self._batches = iter(self._source)


class _Feed:
    """The batch sampler that torch sees. It remembers what is in flight, to be able to issue it again."""

    def __init__(self, batch_sampler: YoloBatchSampler) -> None:
        self._batch_sampler = batch_sampler
        self.begin()

    def begin(self) -> None:
        self._steps = self._batch_sampler.steps()
        self._recalled: deque[tuple[int, Sequence[int]]] = deque()
        self.in_flight: deque[tuple[int, Sequence[int]]] = deque()

    def recall(self) -> None:
        self._recalled.extendleft(reversed(self.in_flight))
        self.in_flight.clear()

    def __iter__(self) -> Iterator[list[Item]]:
        while step := self._recalled.popleft() if self._recalled else next(self._steps, None):
            self.in_flight.append(step)
            yield self._batch_sampler.items(*step)


class IterLoader(Iterator[Any]):
    """Starts the loader again whenever it runs out, after calling `set_epoch` on its sampler.

    `epoch` is that of the last batch. With `use_distributed`, a sampler that cannot reshuffle is warned about.
    """

    def __init__(self, loader: Any, use_distributed: bool = False, epoch: int = 0) -> None:
        self.loader = loader
        self.epoch = self._first_epoch = epoch
        self._endless = find_part(loader, "endless") is not None
        self._batches: Iterator[Any] | None = None
        self._handed_out = 0
        if use_distributed and not self._endless and find_part(loader, "set_epoch") is None:
            logger.warning("The loader's sampler has no set_epoch, so ranks cannot agree on new shuffles.")

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        self._batches = self._batches or self._stream(start=None)
        batch = next(self._batches)
        self._handed_out += 1
        return batch

    def set_start_iter(self, batches: int) -> None:
        """Go on as if exactly this many batches had been handed out since the first epoch began."""
        if batches != self._handed_out:
            self._batches, self._handed_out = self._stream(start=batches), batches

    def _stream(self, start: int | None) -> Iterator[Any]:
        """With no `start`, from wherever the loader itself has been told to begin."""
        length = max(len(self), 1) if self._endless or start else 1
        if self._endless:
            for count, batch in enumerate(self._pass(start), start or 0):
                self.epoch = self._first_epoch + count // length
                yield batch
        laps, skip = (0, None) if start is None else divmod(start, length)
        for lap in itertools.count(laps):
            self.epoch, before = self._first_epoch + lap, self._handed_out
            if (shuffler := find_part(self.loader, "set_epoch")) is not None:
                shuffler.set_epoch(self.epoch)
            yield from self._pass(skip if lap == laps else None)
            if self._handed_out == before and lap > laps:  # The first pass may have been skipped whole.
                raise DataError(
                    "The loader gave no batch. Is it empty, or smaller than a batch with drop_last?"
                )

    def _pass(self, skip: int | None) -> Iterator[Any]:
        if skip is not None and (seeker := find_part(self.loader, "set_start_iter")) is not None:
            seeker.set_start_iter(skip)
            return iter(self.loader)
        return itertools.islice(self.loader, skip, None)


def find_part(loader: Any, attribute: str) -> Any:
    """The outermost of a loader, the loaders it wraps and their samplers that has this attribute, or None."""
    if loader is None or hasattr(loader, attribute):
        return loader
    inner = (getattr(loader, name, None) for name in ("loader", "batch_sampler", "sampler"))
    return find_part(next((part for part in inner if part is not None), None), attribute)


def torch_loader(dataset: Any, batch_sampler: Any, **options: Any) -> torch.utils.data.DataLoader[Any]:
    """torch's DataLoader with the defaults that suit this data layer."""
    defaults = {
        "collate_fn": collate,
        "persistent_workers": options.get("num_workers", 0) > 0,
        "worker_init_fn": use_one_thread,
    }
    return torch.utils.data.DataLoader(dataset, batch_sampler=batch_sampler, **(defaults | options))


def use_one_thread(worker: int) -> None:
    """Workers are the parallelism: a thread pool in each would only fight the others for cores."""
    cv2.setNumThreads(0)
