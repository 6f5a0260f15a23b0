"""Loaders: one whose switches land on the very next batch, and an endless iterator over any loader."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import cv2
import torch.utils.data
from loguru import logger

from detector.data.dataset import collate
from detector.data.samplers import Item, YoloBatchSampler
from detector.errors import DataError
from detector.images import Size


class DataLoader:
    """A loader whose changes of size and mosaic land on the very next batch, however far its workers have run ahead.

    It wraps torch's DataLoader over any batch sampler. `options` are torch's, such as `num_workers`.
    """

    def __init__(self, dataset: Any, batch_sampler: Iterable[Sequence[Any]], **options: Any) -> None:
        if not isinstance(batch_sampler, YoloBatchSampler):
            batch_sampler = YoloBatchSampler(batch_sampler, None, drop_last=False)
        self.dataset, self.batch_sampler = dataset, batch_sampler
        self._discards = 0
        self._replaying = _ReplayingSampler(batch_sampler)
        self._options = options
        self._torch_loader = torch_loader(dataset, self._replaying, **options)

    @property
    def sampler(self) -> Any:
        """The sampler of indices inside the batch sampler."""
        return self.batch_sampler.sampler

    @property
    def batch_size(self) -> int | None:
        """The number of samples in a batch, or None if no sampler tells it."""
        return self.batch_sampler.batch_size or getattr(self.sampler, "batch_size", None)

    @property
    def num_workers(self) -> int:
        """The number of worker processes."""
        return self._torch_loader.num_workers

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """What makes a batch of a list of samples. Setting it starts new workers for the next batch."""
        return self._torch_loader.collate_fn

    @collate_fn.setter
    def collate_fn(self, collate_fn: Callable[[Any], Any]) -> None:
        self._options["collate_fn"] = collate_fn
        self._torch_loader = torch_loader(self.dataset, self._replaying, **self._options)
        self.discard_prefetched()

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> "LoaderIterator":
        self._replaying.begin()
        return LoaderIterator(self)

    def change_input_dim(
        self, multiple: int | Size = 32, random_range: tuple[int, int] | None = (10, 19)
    ) -> Size:
        """Set and return the size: `multiple` times a draw from `random_range` (inclusive; None means 1)."""
        factor = 1 if random_range is None else random.randint(*random_range)
        height, width = (multiple, multiple) if isinstance(multiple, int) else multiple
        size = factor * height, factor * width
        self.batch_sampler.input_dim, self.batch_sampler.new_input_dim = size, None
        return size

    def close_mosaic(self) -> None:
        """Switch mosaic and mixup off from the next batch on."""
        self.batch_sampler.mosaic = False

    def discard_prefetched(self) -> None:
        """Render again, from the same images, whatever has been prepared but not handed out."""
        self._discards += 1

    def _switches(self) -> tuple[object, ...]:
        """Return all that a prefetched batch depends on besides its images."""
        return self.batch_sampler.next_dim(), self.batch_sampler.mosaic, self._discards


class LoaderIterator(Iterator[Any]):
    """One pass over a `DataLoader`, which restarts its workers' queue after each switch."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader, self._replaying = loader, loader._replaying
        self._restart()

    @property
    def stale(self) -> bool:
        """Whether the loader has been switched since the waiting batches were ordered."""
        return self._switches != self._loader._switches()

    def __next__(self) -> Any:
        if self.stale:
            self._restart()
        batch = next(self._batches)
        self._last = self._replaying.in_flight.popleft()
        return batch

    def take_back(self) -> None:
        """Count the last batch as not handed out: a prefetcher was still holding it at a switch."""
        self._replaying.in_flight.appendleft(self._last)

    def _restart(self) -> None:
        self._replaying.recall()
        self._switches = self._loader._switches()
        self._batches = iter(self._loader._torch_loader)


class _ReplayingSampler:
    """The batch sampler that torch sees. It remembers what is in flight, to be able to issue it again."""

    def __init__(self, batch_sampler: YoloBatchSampler) -> None:
        self._batch_sampler = batch_sampler
        self.begin()

    def begin(self) -> None:
        """Start a new pass."""
        self._steps = self._batch_sampler.steps()
        self._recalled: deque[tuple[int, Sequence[int]]] = deque()
        self.in_flight: deque[tuple[int, Sequence[int]]] = deque()

    def recall(self) -> None:
        """Queue the steps that are in flight to be issued again, before any new ones."""
        self._recalled.extendleft(reversed(self.in_flight))
        self.in_flight.clear()

    def __iter__(self) -> Iterator[list[Item]]:
        while True:
            step = self._recalled.popleft() if self._recalled else next(self._steps, None)
            if step is None:
                return
            self.in_flight.append(step)
            yield self._batch_sampler.items(*step)


class IterLoader(Iterator[Any]):
    """An endless iterator that starts a loader again when it runs out, after calling its sampler's `set_epoch`.

    `epoch` is that of the last batch. With `use_distributed`, a sampler that cannot reshuffle is warned about.
    """

    def __init__(self, dataloader: Any, use_distributed: bool = False, epoch: int = 0) -> None:
        self.loader = dataloader
        self.epoch = self._first_epoch = epoch
        self._endless = find_part(dataloader, "endless") is not None
        self._batches: Iterator[Any] | None = None
        self._handed_out = 0
        if use_distributed and not self._endless and find_part(dataloader, "set_epoch") is None:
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
        if self._batches is None or batches != self._handed_out:
            seek(self.loader, 0)  # A sampler may count its length from where it starts.
            self._batches, self._handed_out = self._stream(start=batches), batches

    def _stream(self, start: int | None) -> Iterator[Any]:
        """Yield batches for ever from batch `start`, or with None from where the loader was told to begin."""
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
            yield from self._pass(skip if lap == laps else 0)
            if self._handed_out == before and lap > laps:  # The first pass may have been skipped whole.
                raise DataError("The loader gave no batch: it is empty, or drop_last dropped its only one.")

    def _pass(self, skip: int | None) -> Iterator[Any]:
        """Begin a pass after `skip` batches: by seeking if the loader can, or else by loading them."""
        if skip is not None and seek(self.loader, skip):
            return iter(self.loader)
        return itertools.islice(self.loader, skip, None)


def seek(loader: Any, batches: int) -> bool:
    """Have a loader's next pass begin after this many batches. Return whether it can."""
    if (seeker := find_part(loader, "set_start_iter")) is not None:
        seeker.set_start_iter(batches)
    return seeker is not None


def parts_of(loader: Any) -> Iterator[Any]:
    """Yield a loader, the loaders that it wraps and their samplers, from the outside in."""
    while loader is not None:
        yield loader
        inner = (getattr(loader, name, None) for name in ("loader", "batch_sampler", "sampler"))
        loader = next((part for part in inner if part is not None), None)


def find_part(loader: Any, attribute: str) -> Any:
    """Return the outermost part of a loader that has this attribute, or None."""
    return next((part for part in parts_of(loader) if hasattr(part, attribute)), None)


def torch_loader(dataset: Any, batch_sampler: Any, **options: Any) -> torch.utils.data.DataLoader[Any]:
    """Build torch's DataLoader with our `collate` and with persistent, single-threaded workers."""
    options.setdefault("collate_fn", collate)
    options.setdefault("persistent_workers", options.get("num_workers", 0) > 0)
    options.setdefault("worker_init_fn", _use_one_thread)
    return torch.utils.data.DataLoader(dataset, batch_sampler=batch_sampler, **options)


def _use_one_thread(worker: int) -> None:
    """Workers are the parallelism: a thread pool in each would only fight the others for cores."""
    cv2.setNumThreads(0)
