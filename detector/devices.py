"""Choosing the device and the precision, and sharing out the CPU's cores."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import psutil
import torch

from detector.errors import SettingError

Precision = Literal["fp32", "bf16", "fp16"]


def default_device() -> torch.device:
    """CUDA, else Apple's MPS, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def claim_device(name: str | None) -> torch.device:
    """This process's device. Each rank of a machine takes the GPU of its local rank."""
    try:
        device = torch.device(name or default_device().type)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise SettingError(f"device must be cpu, cuda, cuda:N or mps, but is {name!r}.")
    if device.type == "mps" and local_world_size() > 1 and name is None:
        return torch.device("cpu")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise SettingError("device is mps, but this machine or this build of torch has none. Use device=cpu.")
    if device.type == "cuda":
        number = (device.index or 0) + int(os.environ.get("LOCAL_RANK", 0))
        if number >= torch.cuda.device_count():
            raise SettingError(
                f"GPU {number} is needed, but torch sees {torch.cuda.device_count()}. Lower -d, or use device=cpu."
            )
        device = torch.device("cuda", number)
        torch.cuda.set_device(device)
    return device


def default_precision(device: torch.device) -> Precision:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def kind(device: torch.device) -> str:
    """Devices of one kind run well with the same precision and threads."""
    return f"{device.type} {default_precision(device)}"


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[object]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // local_world_size(), 1)


def default_workers(device: torch.device) -> int:
    """An accelerator needs every spare core to feed it. A CPU needs its cores for the network."""
    cores = cores_per_rank()
    return cores // 8 if device.type == "cpu" else min(max(cores - 1, 1), 16)


def default_threads(device: torch.device) -> int:
    """It does not follow the worker count, because on a CPU it decides the last bits of every result."""
    spare = cores_per_rank() - default_workers(device)
    return min(spare, torch.get_num_threads()) if device.type == "cpu" else 1


def free_memory(device: torch.device) -> int:
    """The bytes that this rank can still use."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available // local_world_size()


def prefer_fast_kernels(device: torch.device) -> None:
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, which convolutions use by default.
        torch.backends.cudnn.benchmark = True  # Multiscale has few sizes, and each is tuned once.


def keep_freed_memory() -> None:
    """Have glibc reuse freed blocks. By default it returns large ones, and every step pages them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
