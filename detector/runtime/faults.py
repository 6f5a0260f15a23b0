"""Recognising the failures that have a known remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from detector import distributed
from detector.errors import DetectorError, RunError
from detector.files import full_disk_error
from detector.runtime.watchdog import Watchdog

_SHARED_MEMORY = re.compile(r"shared memory|Bus error|(write to|resize|mmap.*) file </torch_", re.IGNORECASE)
_PAGING_FILE = re.compile(r"error code: <1455>|WinError 1455|paging file is too small")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC(ATION)?_FAILED", re.IGNORECASE
)
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)[^.]*")
_LOST_RANK = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


@contextmanager
def explained_faults(watchdog: Watchdog) -> Iterator[None]:
    """Turn the block's failures into errors that name the stage and the remedy, where one is known."""
    try:
        yield
    except DetectorError as error:
        # torch re-raises a worker's error with the worker's whole traceback as its message.
        _, relayed, message = str(error).rpartition(f"{type(error).__module__}.{type(error).__name__}: ")
        if relayed:
            raise type(error)(message.strip()) from error
        raise
    except (RuntimeError, OSError, MemoryError) as error:
        if remedy := _remedy(error, watchdog.stage):
            raise RunError(remedy) from error
        raise


def is_out_of_memory(message: str) -> bool:
    """Tell whether an error's message is that of an allocator, cuDNN or cuBLAS that got no memory."""
    return _OUT_OF_MEMORY.search(message) is not None


def _remedy(error: Exception, stage: str) -> str | None:
    text = f"{error} {error.__cause__ or ''}"
    if _PAGING_FILE.search(text):
        return (
            f"Windows ran out of virtual memory while {stage} (error 1455). Lower data_num_workers, since each "
            "worker loads torch, or enlarge the paging file."
        )
    if _SHARED_MEMORY.search(text):
        return (
            "The loader's workers ran out of shared memory. Enlarge /dev/shm (in Docker: --shm-size=8g or "
            "--ipc=host), or lower data_num_workers; 0 needs none."
        )
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or is_out_of_memory(text):
        return (
            f"Out of memory while {stage}. Raise accumulate, which keeps the batch, or lower batch_size, input_size or "
            "eval_batch_size."
        )
    if dead := _DEAD_WORKER.search(text):
        return (
            f"{dead[0]}. Usually the system killed it for lack of memory: lower data_num_workers or drop "
            "cache=ram, and continue with `resume=True`. data_num_workers=0 shows any other cause."
        )
    resuming = "go on: the files written so far are whole. To continue training, use `resume=True`"
    if full := full_disk_error(error, stage, f"{resuming}; a lower keep_checkpoints needs less room"):
        return str(full)
    if "Duplicate GPU detected" in text:
        return (
            "Several ranks took the same GPU. Use device=cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if isinstance(error, RuntimeError) and distributed.world_size() > 1 and _LOST_RANK.search(text):
        return (
            f"Rank {distributed.rank()} lost another rank while {stage}. That rank's own error is the cause."
        )
    return None
