"""What ranks do together. In a single process, each function is the obvious no-op."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from detector.errors import DetectorError

T = TypeVar("T")


def is_active() -> bool:
    """Tell whether this process has joined a process group."""
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """Return this process's rank among all machines, or 0 without a process group."""
    return dist.get_rank() if is_active() else 0


def world_size() -> int:
    """Return the number of ranks on all machines, or 1 without a process group."""
    return dist.get_world_size() if is_active() else 1


def is_main() -> bool:
    """Tell whether this is rank 0, which alone writes files."""
    return rank() == 0


def broadcast(value: T) -> T:
    """Return rank 0's value, on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, src=0)
    return box[0]


def gather(value: T) -> list[T]:
    """Return every rank's value, in rank order, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def average(tensor: Tensor) -> Tensor:
    """Average a tensor over the ranks in place, and return it. On a GPU it is queued like any other kernel."""
    if world_size() > 1:
        dist.all_reduce(tensor)
        tensor /= world_size()
    return tensor


def on_main(work: Callable[[], T]) -> T:
    """Do the work on rank 0 alone, and share its result or its failure.

    The other ranks raise the same kind of error without a message, so that it is printed once.
    """
    result: Any = None
    if is_main():
        try:
            result = work()
        except DetectorError as error:
            broadcast((type(error), None))
            raise
    failure: type[DetectorError] | None
    failure, result = broadcast((None, result))
    if failure is not None:
        raise failure()
    return result


def main_first(work: Callable[[], T]) -> T:
    """Do the work on every rank, after rank 0 has filled the caches and met any error."""
    results: list[T] = []
    on_main(lambda: results.append(work()))
    return results[0] if results else work()
