"""This process's place among the others: its device, its process group and its loader workers."""

import gc
import multiprocessing
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from detector import devices, distributed
from detector.errors import SettingError
from detector.runtime.watchdog import Watchdog
from detector.runtime.workers import end_worker, exit_unless

LAUNCHER_PID = "DETECTOR_LAUNCHER_PID"


class Place(NamedTuple):
    device: torch.device
    launch_id: str
    """The same after an elastic restart, and different for any other start."""


def is_launched_rank() -> bool:
    """Whether torchrun, or `-d`, started this process."""
    return {"LOCAL_RANK", "RANK", "WORLD_SIZE"} <= os.environ.keys()


@contextmanager
def init_distributed(device_name: str | None, backend: str | None, watchdog: Watchdog) -> Iterator[Place]:
    """Claim a device and join the other ranks. On the way out, leave no worker behind."""
    device = devices.claim_device(device_name)
    joins = is_launched_rank() and not distributed.is_active()
    others, launch_id = set(multiprocessing.active_children()), uuid.uuid4().hex
    try:
        # A lone process may take as long as it likes to read its data. Ranks would time out waiting for it.
        with watchdog.watching() if joins else nullcontext():
            if joins:
                launcher = int(os.environ.get(LAUNCHER_PID, os.getppid()))
                exit_unless(lambda: os.getppid() == launcher)
                watchdog.enter("waiting for the other ranks to start")
                launch_id = _join_group(device, backend, watchdog.minutes)
            yield Place(device, launch_id)
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            end_worker(worker)
    # Not after an error: the other ranks may be waiting in a collective, and then this would wait too.
    if joins:
        # A DDP wrapper that outlived the group would free it with the GIL held, while gloo's threads wait for that.
        gc.collect()
        dist.destroy_process_group()


def _join_group(device: torch.device, backend: str | None, stall_minutes: float) -> str:
    """Returns the launch's id."""
    if backend == "nccl" and device.type != "cuda":
        raise SettingError("NCCL needs GPUs. Leave the backend unset, or use gloo.")
    # With NCCL too, gloo carries what lives on the host, so that agreeing on it never waits for a GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and backend != "gloo" else "gloo"
    # Longer than the watchdog's limit, since the watchdog can name the stage.
    timeout = timedelta(minutes=stall_minutes + 2)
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
