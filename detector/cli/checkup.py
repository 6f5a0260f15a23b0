"""What `detector doctor` finds out about this machine, and prints."""

import platform
import shutil
from importlib import import_module

import cv2
import numpy as np
import torch

from detector import __version__, devices, resources
from detector.datasets.images.cache import SHARED_MEMORY
from detector.errors import DetectorError, RunError
from detector.files import cache_folder
from detector.resources import GIB
from detector.runtime.trial import check_compiler, check_step


def examine(device: str | None, precision: devices.Precision | None, compiled: bool) -> None:
    """Describe the machine and try this device, or each. Raises RunError if there is a problem."""
    _describe_machine()
    problems = _memory_problems()
    if device is None and (unusable := devices.unusable_gpu()):
        problems.append(unusable)
    for name in [device] if device else _device_names():
        try:
            _try_device(name, precision, compiled)
        except DetectorError as error:
            _show(name, "FAILED")
            problems.append(str(error))
    print()
    for problem in problems:
        print(f"Problem: {problem}")
    if problems:
        raise RunError()
    print("No problem found.")


def _show(topic: str, fact: str) -> None:
    """Print at once, so that the last line tells where a driver hung."""
    print(f"{topic:<10}{fact}", flush=True)


def _describe_machine() -> None:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    _show("detector", f"{__version__}, with its cache in {cache_folder()}")
    _show("System", f"{platform.platform()}, Python {platform.python_version()}")
    _show(
        "Libraries", f"torch {torch.__version__} ({build}), NumPy {np.__version__}, OpenCV {cv2.__version__}"
    )
    _show("Cores", f"{resources.usable_cores()} usable")
    _show("Memory", f"{resources.available_memory() / GIB:.1f} GiB available")


def _memory_problems() -> list[str]:
    problems = []
    if resources.available_memory() < 2 * GIB:
        problems.append(
            "Under 2 GiB of memory is available, which even nano needs. End other programs, or raise the "
            "container's limit."
        )
    if SHARED_MEMORY.is_dir() and (shared := shutil.disk_usage(SHARED_MEMORY).free) < GIB // 2:
        problems.append(
            f"{SHARED_MEMORY} has only {shared / 2**20:.0f} MiB for the loader workers' batches. Enlarge it (in "
            "Docker: --shm-size=8g or --ipc=host), or train with data_num_workers=0."
        )
    return problems


def _device_names() -> list[str]:
    if torch.cuda.is_available():
        return [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    return [devices.default_device().type]


def _try_device(name: str, precision: devices.Precision | None, compiled: bool) -> None:
    device = devices.claim_device(name)
    if device.type == "cuda":
        _show(name, f"{torch.cuda.get_device_name(device)}, {devices.free_memory(device) / GIB:.1f} GiB free")
    precision = precision or devices.default_precision(device)
    check_step(device, precision, channels_last=devices.supports_channels_last(device))
    _show(name, f"a trial step in {precision} agrees with the CPU's reference")
    _show(name, f"NMS works, from torchvision {_try_torchvision(device)}")
    if compiled:
        check_compiler(device)
        _show(name, "the compiler works")


def _try_torchvision(device: torch.device) -> str:
    """Run NMS, which fails if torchvision was built for another torch, and return torchvision's version."""
    try:
        torchvision = import_module("torchvision")
        torchvision.ops.nms(torch.tensor([[0.0, 0, 1, 1]], device=device), torch.ones(1, device=device), 0.5)
    except (RuntimeError, ImportError, OSError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise RunError(
            f"torchvision does not work on {device} with this torch ({cause}). {devices.install_advice()}"
        ) from error
    return torchvision.__version__
