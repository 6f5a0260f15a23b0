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
        if self._batches is None:
            self._batches = self._stream()
        batch = next(self._batches)
        self._handed_out += 1
        return batch

    def set_start_iter(self, batches: int) -> None:
        """Go on as if exactly this many batches had been handed out since the first epoch began."""
        if batches != self._handed_out:
            self._batches, self._handed_out = None, batches

    def _stream(self) -> Iterator[Any]:
        if self._endless:
            for count, batch in enumerate(self._pass(skip=self._handed_out), self._handed_out):
                self.epoch = self._first_epoch + count // max(len(self), 1)
                yield batch
        laps, skip = divmod(self._handed_out, max(len(self), 1)) if self._handed_out else (0, 0)
        for self.epoch in itertools.count(self._first_epoch + laps):  # noqa: B020
            if (shuffler := find_part(self.loader, "set_epoch")) is not None:
                shuffler.set_epoch(self.epoch)
            before = self._handed_out
            yield from self._pass(skip)
            if self._handed_out == before:
                raise DataError(
                    "The loader gave no batch. Is it empty, or smaller than a batch with drop_last?"
                )
            skip = 0

    def _pass(self, skip: int) -> Iterator[Any]:
        if (seeker := find_part(self.loader, "set_start_iter")) is None:
            return itertools.islice(self.loader, skip, None)
        seeker.set_start_iter(skip)
        return iter(self.loader)


def find_part(loader: Any, attribute: str) -> Any:
    """The outermost of a loader, the loaders it wraps and their samplers that has this attribute, or None."""
    if loader is None or hasattr(loader, attribute):
        return loader
    inner = (getattr(loader, name, None) for name in ("loader", "batch_sampler", "sampler"))
    return find_part(next((part for part in inner if part is not None), None), attribute)
