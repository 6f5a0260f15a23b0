"""This process's place among the others: its device, its process group and its loader workers."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import cv2
import torch
import torch.distributed as dist

from detector import devices, distributed
from detector.data.loader import use_one_thread
from detector.engine.stopping import STOP_SIGNALS
from detector.errors import SettingError
from detector.exp import Exp

LAUNCHER_PID = "DETECTOR_LAUNCHER_PID"


def is_launched_rank() -> bool:
    """Whether torchrun, or `-d`, started this process."""
    return {"LOCAL_RANK", "RANK", "WORLD_SIZE"} <= os.environ.keys()


@contextmanager
def take_place(exp: Exp) -> Iterator[torch.device]:
    """Claim a device and join the other ranks. On the way out, leave no worker behind."""
    device = devices.claim_device(exp.device)
    joins = is_launched_rank() and not distributed.is_active()
    if joins:
        exit_with_parent(int(os.environ.get(LAUNCHER_PID, os.getppid())))
        _join_group(exp, device)
    others = set(multiprocessing.active_children())
    try:
        yield device
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            _end_worker(worker)
    # Not after an error: the other ranks may be waiting in a collective, and then this would wait too.
    if joins:
        dist.destroy_process_group()


def fit_to_machine(exp: Exp, device: torch.device) -> None:
    """Derive the settings that follow from the machine, and apply them."""
    exp.precision = exp.precision or devices.default_precision(device)
    exp.num_threads = exp.num_threads or devices.default_threads(device)
    exp.eval_batch_size = exp.eval_batch_size or (4 if device.type == "cpu" else 32)
    if exp.data_num_workers is None:
        exp.data_num_workers = devices.default_workers(device)
    torch.set_num_threads(exp.num_threads)
    cv2.setNumThreads(0)
    devices.prefer_fast_kernels(device)
    devices.keep_freed_memory()


def loader_options(exp: Exp, device: torch.device) -> dict[str, Any]:
    options: dict[str, Any] = {"num_workers": exp.data_num_workers, "pin_memory": device.type == "cuda"}
    if exp.data_num_workers:
        options |= {"worker_init_fn": _start_worker, "multiprocessing_context": exp.worker_start_method}
    return options


def exit_with_parent(parent: int) -> None:
    """End this process soon after its parent ends, even by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="exit-with-parent", daemon=True).start()


def _join_group(exp: Exp, device: torch.device) -> None:
    if exp.dist_backend == "nccl" and device.type != "cuda":
        raise SettingError("NCCL needs GPUs. Leave the backend unset, or use gloo.")
    # With NCCL too, gloo carries what lives on the host, so that agreeing on it never waits for a GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and exp.dist_backend != "gloo" else "gloo"
    # Longer than the watchdog's limit, since the watchdog can name the stage.
    dist.init_process_group(backend, timeout=timedelta(minutes=exp.stall_minutes + 2))


def _start_worker(worker: int) -> None:
    use_one_thread(worker)
    devices.keep_freed_memory()
    # Terminals and schedulers signal every process. The trainer needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    exit_with_parent(os.getppid() if parent is None or parent.is_alive() else -1)


def _end_worker(worker: multiprocessing.process.BaseProcess) -> None:
    """torch would take a killed worker for a crash, and raise from its SIGCHLD handler."""
    if not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread():
        worker.kill()
        return
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    worker.kill()
    worker.join()
    signal.signal(signal.SIGCHLD, handler)
