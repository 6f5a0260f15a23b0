"""The data loader's worker processes: how they start, and that they end with the trainer."""

import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cv2
import torch
from loguru import logger

from detector import devices
from detector.errors import UsageError
from detector.resources import GIB
from detector.runtime.ownership import is_command
from detector.runtime.signals import STOP_SIGNALS

# What a worker is allowed apart from its batches. One that is not forked imports torch for itself.
_FORKED_WORKER_BYTES, _SPAWNED_WORKER_BYTES = GIB // 8, GIB // 2
_PROBE_NAME, _UNGUARDED_STATUS = "detector-guard-probe", 86


def loader_options(
    device: torch.device, workers: int, start_method: str | None, batch_bytes: int = 0
) -> dict[str, Any]:
    """Return the arguments for torch's DataLoader, fitted into half of this rank's free host memory.

    `batch_bytes` is the size of the largest batch. Where memory is short, the prefetch depth goes first, then
    pinning, then workers. None of them changes the batches.
    """
    pin = device.type == "cuda"
    if not workers:
        return {"num_workers": 0, "pin_memory": pin}
    default_method = (
        multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    )
    forked = (start_method or default_method) == "fork"
    if not forked and not is_command():
        _check_main_guard()
    room = devices.free_memory(torch.device("cpu")) // 2

    def workers_that_fit(depth: int, pinned: bool) -> int:
        # One more batch is being built. torch rounds pinned blocks up to a power of two.
        batches = 1 + depth * (2 if pinned else 1)
        return room // (batches * batch_bytes + (_FORKED_WORKER_BYTES if forked else _SPAWNED_WORKER_BYTES))

    depth = 2 if workers_that_fit(2, pin) >= workers else 1
    pin = pin and workers_that_fit(depth, True) >= workers
    fitting = max(workers_that_fit(depth, pin), 1)
    if fitting < workers:
        logger.warning(
            f"The free memory holds {fitting} of the {workers} loader workers, so only those start."
        )
    return {
        "num_workers": min(workers, fitting),
        "prefetch_factor": depth,
        "pin_memory": pin,
        "worker_init_fn": _start_worker,
        "multiprocessing_context": start_method,
    }


@functools.cache
def _check_main_guard() -> None:
    """Raise if a new process, which imports the user's script, would start the run all over again.

    An idle process is started to see. A real worker that died of it could leave the loader waiting for ever.
    """
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None:  # A notebook or a prompt, which is not imported.
        return
    probe = multiprocessing.get_context("spawn").Process(name=_PROBE_NAME)
    probe.start()
    probe.join()
    if probe.exitcode == _UNGUARDED_STATUS:
        raise UsageError(
            f"Each loader worker imports {script}, and would start this run again. Put the script's work under "
            "'if __name__ == \"__main__\":', or use data_num_workers=0."
        )


def exit_if_guard_probe() -> None:
    """End the process that `_check_main_guard` started. A run calls this before it touches anything."""
    if multiprocessing.current_process().name == _PROBE_NAME:
        os._exit(_UNGUARDED_STATUS)


@contextmanager
def shared_heap() -> Iterator[None]:
    """Hide the objects made so far from the garbage collector, whose marks would copy them into each forked worker."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def exit_unless(parent_lives: Callable[[], bool], last_words: str = "") -> None:
    """End this process soon after its parent ends, even by SIGKILL, with `last_words` on standard error."""

    def watch() -> None:
        while parent_lives():
            time.sleep(0.2)
        with suppress(OSError):  # The stream may have gone with the parent.
            os.write(2, last_words.encode())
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
    """Kill a worker, unseen by torch's SIGCHLD handler, which would take it for a crash and raise."""
    if not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread():
        worker.kill()
        return
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    worker.kill()
    worker.join()
    signal.signal(signal.SIGCHLD, handler)
