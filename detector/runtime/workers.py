"""The data loader's worker processes: how they start, and that they end with the trainer."""

import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import cv2
import torch
from loguru import logger

from detector import devices, resources
from detector.errors import UsageError
from detector.resources import GIB
from detector.runtime.ownership import is_command
from detector.runtime.signals import STOP_SIGNALS

# What a worker is allowed apart from its batches. One that is not forked imports torch for itself.
_FORKED_WORKER_BYTES, _SPAWNED_WORKER_BYTES = GIB // 8, GIB // 2
# Workers that are not forked take seconds to start. So validation's stay alive beside those of training, on this share
# of the loaders' memory, and each must have a few batches to load.
_VALIDATION_SHARE, _BATCHES_PER_SPAWNED_WORKER = 0.25, 4
_PROBE_NAME, _UNGUARDED_STATUS = "detector-guard-probe", 86


def loader_options(
    device: torch.device, workers: int, start_method: str | None, batch_bytes: int = 0
) -> dict[str, Any]:
    """Return the arguments for training's DataLoader. All loaders together keep to half of this rank's free memory.

    `batch_bytes` is the size of the largest batch. Where memory is short, the prefetch depth goes first, then
    pinning, then workers. None of them changes the batches.
    """
    share = 1 if _forks(start_method) else 1 - _VALIDATION_SHARE
    options = _fitted(device, workers, start_method, batch_bytes, share, fewest=1)
    if (fitting := options["num_workers"]) < workers:
        logger.warning(
            f"The free memory holds {fitting} of the {workers} loader workers, so only those start."
        )
    return options


def validation_options(
    device: torch.device, workers: int, start_method: str | None, batch_bytes: int, batches: Sequence[int]
) -> list[dict[str, Any]]:
    """Return the arguments for validation's DataLoaders, given how many batches each has on this rank."""
    if _forks(start_method):  # They start in an instant, and end with each pass.
        return [
            _fitted(device, min(workers, count), start_method, batch_bytes, 1, fewest=1) for count in batches
        ]
    loaders = []
    for count in batches:
        useful = min(workers, count // _BATCHES_PER_SPAWNED_WORKER)
        share = _VALIDATION_SHARE * count / max(sum(batches), 1)
        options = _fitted(device, useful, start_method, batch_bytes, share, fewest=0)
        loaders.append(options | {"persistent_workers": options["num_workers"] > 0})
    return loaders


def _forks(start_method: str | None) -> bool:
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return (start_method or default) == "fork"


def _fitted(
    device: torch.device, workers: int, start_method: str | None, batch_bytes: int, share: float, fewest: int
) -> dict[str, Any]:
    """Fit one loader into its share of the loaders' memory."""
    pin, forked = device.type == "cuda", _forks(start_method)
    room = int(share * devices.free_memory(torch.device("cpu")) / 2)

    def workers_that_fit(depth: int, pinned: bool) -> int:
        # One more batch is being built. torch rounds pinned blocks up to a power of two.
        batches = 1 + depth * (2 if pinned else 1)
        return room // (batches * batch_bytes + (_FORKED_WORKER_BYTES if forked else _SPAWNED_WORKER_BYTES))

    depth = 2 if workers_that_fit(2, pin) >= workers else 1
    pin = pin and workers_that_fit(depth, True) >= workers
    workers = min(workers, max(workers_that_fit(depth, pin), fewest))
    if not workers:
        return {"num_workers": 0, "pin_memory": device.type == "cuda"}
    if not forked and not is_command():
        _check_main_guard()
    return {
        "num_workers": workers,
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
    resources.keep_freed_memory()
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
