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

import psutil
import torch
import torch.distributed as dist

from detector import devices, distributed
from detector.errors import SettingError
from detector.runtime.ownership import is_launched_rank
from detector.runtime.watchdog import Watchdog
from detector.runtime.workers import end_worker, exit_if_guard_probe, exit_unless

LAUNCHER_PID = "DETECTOR_LAUNCHER_PID"


class Place(NamedTuple):
    """Where this process computes, and which launch it belongs to."""

    device: torch.device
    launch_id: str
    """The same after an elastic restart, and different for any other start."""


def check_ranks(world_size: int) -> None:
    """Refuse several ranks on Windows."""
    if world_size > 1 and devices.is_windows():
        raise SettingError(
            f"{world_size} ranks were asked for, but on Windows only one can run: torch has neither NCCL nor "
            "libuv there. Choose one GPU with device=cuda:N, or use WSL 2 for several."
        )


@contextmanager
def init_distributed(device_name: str | None, backend: str | None, watchdog: Watchdog) -> Iterator[Place]:
    """Claim a device and join the other ranks. On the way out, leave no worker behind."""
    exit_if_guard_probe()
    joins = is_launched_rank() and not distributed.is_active()
    if joins:
        check_ranks(int(os.environ["WORLD_SIZE"]))
        joins = not devices.is_windows()  # A lone rank needs no group.
    device = devices.claim_device(device_name)
    others, launch_id = set(multiprocessing.active_children()), uuid.uuid4().hex
    try:
        # A lone process may take as long as it likes to read its data. Ranks would time out waiting for it.
        with watchdog.watching() if joins else nullcontext():
            if joins:
                _exit_with_launcher()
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


def _exit_with_launcher() -> None:
    """End this rank when its launcher ends. A wrapper, such as a venv's redirector, may stand between them."""
    parent, launcher = os.getppid(), os.environ.get(LAUNCHER_PID)

    def launcher_lives() -> bool:
        if launcher is None:
            return os.getppid() == parent
        try:
            return psutil.Process(int(launcher)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    exit_unless(launcher_lives, f"Rank {os.environ['RANK']} ends, because its launcher has ended.\n")


def _join_group(device: torch.device, backend: str | None, stall_minutes: float) -> str:
    """Join the process group, and return the launch's id."""
    if backend == "nccl" and device.type != "cuda":
        raise SettingError("NCCL needs GPUs. Leave the backend unset, or use gloo.")
    # With NCCL too, gloo carries what lives on the host, so that agreeing on it never waits for a GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and backend != "gloo" else "gloo"
    # The watchdog must come first, since it can name the stage, and a resumed run may yet raise its limit.
    timeout = timedelta(days=1, minutes=stall_minutes)
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    launch_id = store.compare_set("detector/launch", "", uuid.uuid4().hex).decode()
    store = dist.PrefixStore(_agree_on_attempt(store, rank, world_size), store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    return launch_id


def _agree_on_attempt(store: dist.Store, rank: int, world_size: int) -> str:
    """Agree on a fresh key prefix. torchrun keeps its store over restarts, with dead ranks' addresses in it."""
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
