"""The data loader's worker processes: how they start, and that they end with the trainer."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import torch

from detector import devices
from detector.runtime.signals import STOP_SIGNALS


def loader_options(device: torch.device, workers: int, start_method: str | None) -> dict[str, Any]:
    options: dict[str, Any] = {"num_workers": workers, "pin_memory": device.type == "cuda"}
    if workers:
        options |= {"worker_init_fn": _start_worker, "multiprocessing_context": start_method}
    return options


@contextmanager
def shared_heap() -> Iterator[None]:
    """Hide the objects made so far from the garbage collector, whose marks would copy them into each forked worker."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def exit_unless(parent_lives: Callable[[], bool]) -> None:
    """End this process soon after its parent ends, even by SIGKILL."""

    def watch() -> None:
        while parent_lives():
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="exit-with-parent", daemon=True).start()


def _start_worker(worker: int) -> None:
    cv2.setNumThreads(0)
    devices.keep_freed_memory()
    # Terminals and schedulers signal every process. The trainer needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Under a fork server the trainer is not the parent, and after a plain fork siblings keep its pipe open.
    trainer, parent = multiprocessing.parent_process(), os.getppid()
    exit_unless(lambda: os.getppid() == parent and (trainer is None or trainer.is_alive()))


def end_worker(worker: multiprocessing.process.BaseProcess) -> None:
    """torch would take a killed worker for a crash, and raise from its SIGCHLD handler."""
    if not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread():
        worker.kill()
        return
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    worker.kill()
    worker.join()
    signal.signal(signal.SIGCHLD, handler)
