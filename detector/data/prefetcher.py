"""Moving batches to the device one step ahead of their use."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import nullcontext
from dataclasses import fields, is_dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from detector.data.loader import LoaderIterator
from detector.devices import default_device

_END = object()


class DataPrefetcher:
    """An iterable of a loader's batches on the device. On CUDA, each copy overlaps the step before it.

    Iterating makes a pass over the loader and keeps each batch's structure. `next()` is YOLOX's interface.
    """

    def __init__(self, loader: Iterable[Any], device: torch.device | str | None = None) -> None:
        self.loader = loader
        self.device = default_device() if device is None else torch.device(device)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._pass: Iterator[Any] | None = None
        self._exhausted: tuple[None, None] | None = (None, None)

    def __len__(self) -> int:
        return len(cast(Sized, self.loader))

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        staged = self._stage(batches)
        while staged is not _END:
            current = self._claim(staged)
            staged = self._stage(batches)
            yield current
            if isinstance(batches, LoaderIterator) and batches.stale and staged is not _END:
                batches.take_back()
                staged = self._stage(batches)

    def next(self) -> Any:
        """Return the next `(images, targets)`, or `(None, None)` once the loader is exhausted.

        A batch that is one dict or one tensor is returned whole, and such a loader ends with a single None.
        """
        if self._pass is None:
            self._pass = iter(self)
        batch: Any = next(self._pass, _END)
        if batch is _END:
            return self._exhausted
        if isinstance(batch, Mapping | Tensor):
            self._exhausted = None
            return batch
        images, targets, *_ = batch
        return images, targets

    def _stage(self, batches: Iterator[Any]) -> Any:
        """Start the next batch's copy."""
        batch = next(batches, _END)
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            return map_tensors(lambda tensor: to_device(tensor, self.device), batch)

    def _claim(self, batch: Any) -> Any:
        """Hand a staged batch over to the stream that computes."""
        if self._stream is None:
            return batch
        computing = torch.cuda.current_stream(self.device)
        computing.wait_stream(self._stream)

        def keep_alive(tensor: Tensor) -> Tensor:
            # Otherwise the allocator could give this memory to the next copy while the step still reads it.
            tensor.record_stream(computing)
            return tensor

        return map_tensors(keep_alive, batch)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device, without making the host wait if that is CUDA. It may be freed at once.

    CUDA keeps pinned memory alive until its copy is done. MPS would read a freed tensor, so there the copy blocks.
    """
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to the tensors in nested dataclasses, mappings, tuples and lists, keeping the structure."""
    if isinstance(value, Tensor):
        return function(value)
    if is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in fields(value)]
        return replace(value, **{name: map_tensors(function, getattr(value, name)) for name in names})
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value
