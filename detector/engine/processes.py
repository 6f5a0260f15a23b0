"""This process's place among the others: its device, its process group and its loader workers."""

import gc
import multiprocessing
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple

import cv2
import torch
import torch.distributed as dist

from detector import devices, distributed
from detector.data.loader import use_one_thread
from detector.engine.stopping import STOP_SIGNALS
from detector.engine.watchdog import Watchdog
from detector.errors import SettingError
from detector.exp import Exp

LAUNCHER_PID = "DETECTOR_LAUNCHER_PID"


class Place(NamedTuple):
    device: torch.device
    launch_id: str
    """The same after an elastic restart, and different for any other start."""


def is_launched_rank() -> bool:
    """Whether torchrun, or `-d`, started this process."""
    return {"LOCAL_RANK", "RANK", "WORLD_SIZE"} <= os.environ.keys()


@contextmanager
def take_place(exp: Exp, watchdog: Watchdog) -> Iterator[Place]:
    """Claim a device and join the other ranks. On the way out, leave no worker behind."""
    device = devices.claim_device(exp.device)
    joins = is_launched_rank() and not distributed.is_active()
    others, launch_id = set(multiprocessing.active_children()), uuid.uuid4().hex
    try:
        # A lone process may take as long as it likes to read its data. Ranks would time out waiting for it.
        with watchdog.watching() if joins else nullcontext():
            if joins:
                launcher = int(os.environ.get(LAUNCHER_PID, os.getppid()))
                exit_unless(lambda: os.getppid() == launcher)
                watchdog.enter("waiting for the other ranks to start")
                launch_id = _join_group(exp, device)
            yield Place(device, launch_id)
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            _end_worker(worker)
    # Not after an error: the other ranks may be waiting in a collective, and then this would wait too.
    if joins:
        # A DDP wrapper that outlived the group would free it with the GIL held, while gloo's threads wait for that.
        gc.collect()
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


def _join_group(exp: Exp, device: torch.device) -> str:
    """Returns the launch's id."""
    if exp.dist_backend == "nccl" and device.type != "cuda":
        raise SettingError("NCCL needs GPUs. Leave the backend unset, or use gloo.")
    # With NCCL too, gloo carries what lives on the host, so that agreeing on it never waits for a GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and exp.dist_backend != "gloo" else "gloo"
    # Longer than the watchdog's limit, since the watchdog can name the stage.
    timeout = timedelta(minutes=exp.stall_minutes + 2)
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    launch_id = store.compare_set("detector/launch", "", uuid.uuid4().hex).decode()
    store = dist.PrefixStore(_agree_on_attempt(store, rank, world_size), store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    return launch_id


def _agree_on_attempt(store: dist.Store, rank: int, world_size: int) -> str:
    """A fresh name for this attempt. torchrun keeps its store over restarts, with the dead ranks' addresses in it."""
    token = uuid.uuid4().hex
    if rank:
        store.set(f"detector/token/{rank}", token)
        attempt = store.get(f"detector/attempt/{token}").decode()
        store.add(f"{attempt}/arrived", 1)
        return attempt
    # A rank's token may still be that of its dead predecessor, so keep answering until all have arrived.
    while store.add(f"{token}/arrived", 0) < world_size - 1:
        for other in range(1, world_size):
            store.set(f"detector/attempt/{store.get(f'detector/token/{other}').decode()}", token)
        time.sleep(0.05)
    return token


def _start_worker(worker: int) -> None:
    use_one_thread(worker)
    devices.keep_freed_memory()
    # Terminals and schedulers signal every process. The trainer needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Under a fork server the trainer is not the parent, and after a plain fork siblings keep its pipe open.
    trainer, parent = multiprocessing.parent_process(), os.getppid()
    exit_unless(lambda: os.getppid() == parent and (trainer is None or trainer.is_alive()))


def _end_worker(worker: multiprocessing.process.BaseProcess) -> None:
    """torch would take a killed worker for a crash, and raise from its SIGCHLD handler."""
    if not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread():
        worker.kill()
        return
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    worker.kill()
    worker.join()
    signal.signal(signal.SIGCHLD, handler)
