"""What training and evaluation both run within."""

from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import torch

from detector import devices, resources
from detector.runtime.faults import explained_faults
from detector.runtime.process_group import Place, init_distributed
from detector.runtime.watchdog import Watchdog


@contextmanager
def session(device: str | None, backend: str | None, watchdog: Watchdog) -> Iterator[Place]:
    """Join the other ranks, tune this process, and explain its faults. torch's threads are given back afterwards."""
    threads = torch.get_num_threads()
    with explained_faults(watchdog), init_distributed(device, backend, watchdog) as place:
        cv2.setNumThreads(0)
        devices.prefer_fast_kernels(place.device)
        resources.keep_freed_memory()
        try:
            yield place
        finally:
            torch.set_num_threads(threads)
