"""Letting the stages of a stream work at the same time. The decoders, runtimes and encoders all release the GIL."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import TypeVar

from detector.runtime.signals import stop_requested

T = TypeVar("T")


def one_ahead(items: Generator[T, None, None], may_overlap: Callable[[T], bool]) -> Generator[T, None, None]:
    """Yield the items. While the caller has one that `may_overlap`, a thread makes the next.

    An error is raised in its turn. However this ends, it waits for the thread, and then closes `items`.
    """
    make = partial(next, items, None)
    with closing(items), ThreadPoolExecutor(1, "one-ahead") as thread:
        take: Callable[[], T | None] = make
        while (item := take()) is not None:
            take = make
            if may_overlap(item) and not stop_requested():
                with suppress(RuntimeError):  # Python takes no more work once its main thread has ended.
                    take = thread.submit(make).result
            yield item
