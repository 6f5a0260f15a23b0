"""Letting the stages of a stream work at the same time. The decoders, runtimes and encoders all release the GIL.

The stage in the middle stays in the caller's thread. That is the network's, since much of torch's state is a thread's.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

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
            if may_overlap(item):
                with suppress(RuntimeError):  # Python takes no more work once its main thread has ended.
                    take = thread.submit(make).result
            yield item


@contextmanager
def one_behind(work: Callable[[T], None], may_overlap: Callable[[T], bool]) -> Iterator[Callable[[T], None]]:
    """Give a function that hands an item to `work`. For one that `may_overlap`, it returns while a thread does that.

    The next call waits for the thread and raises its error, and so does the end of the block, however it ends.
    """
    unfinished: list[Future[None]] = []

    def wait() -> None:
        if unfinished:
            unfinished.pop().result()

    def hand_over(item: T) -> None:
        wait()
        if may_overlap(item):
            unfinished.append(thread.submit(work, item))
        else:
            work(item)

    with ThreadPoolExecutor(1, "one-behind") as thread:
        try:
            yield hand_over
        finally:
            wait()
