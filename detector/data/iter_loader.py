"""An endless iterator over a loader that ends."""

import itertools
from collections.abc import Iterator
from typing import Any

from loguru import logger

from detector.errors import DataError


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
