"""Working through many images in threads, within a budget of memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from detector.datasets.index import Index
from detector.resources import release_freed_memory

T = TypeVar("T")
R = TypeVar("R")

BUDGET = 320 * 2**20
"""The bytes that the images under way may take together. One that takes over half is worked on alone."""

THREADS = 8
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_AHEAD = 4
"""Jobs for each thread, so that one slow image does not leave the others idle."""


def map_within_budget(
    work: Callable[[T], R], items: Iterable[T], cost: Callable[[T], int], threads: int = THREADS
) -> Iterator[R]:
    """Yield each item's result in order. An item takes its `cost` in bytes until its result has been used."""
    jobs, held, met_huge = deque[tuple[Future[R], int]](), 0, False
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            needed = cost(item)
            is_huge = needed > BUDGET // 2
            while jobs and (is_huge or held + needed > BUDGET or len(jobs) >= _AHEAD * threads):
                held -= jobs[0][1]
                yield jobs.popleft()[0].result()
            # It fits into none of the blocks that a step has freed, nor they into its.
            if is_huge and not met_huge:
                release_freed_memory()
                met_huge = True
            if is_huge or threads == 1:
                yield work(item)
            else:
                jobs.append((pool.submit(work, item), needed))
                held += needed
        while jobs:
            yield jobs.popleft()[0].result()
    if met_huge:
        release_freed_memory()


def threads_for(*indexes: Index, most: int = THREADS) -> int:
    """Return how many threads may read these images. A user's code is never called from several."""
    return 1 if any(index.reader for index in indexes) else most


def decoding_bytes(index: Index, i: int, reduction: int = 1) -> int:
    """Estimate the memory that decoding an image takes. Only a JPEG can be reduced without being decoded whole."""
    height, width = index.sizes[i].tolist()
    if index.files[i].lower().endswith(_JPEG_SUFFIXES):
        # Beside the pixels, room for a few such files, which each thread's allocator keeps.
        return height * width * 3 // min(reduction, 8) ** 2 + height * width * 2
    return height * width * 9  # The file, Pillow's four bytes a pixel, and ours.
