"""Choosing the device and the precision."""

import os
import platform
import subprocess
from contextlib import AbstractContextManager, nullcontext

import torch
from loguru import logger

from detector import resources
from detector.choices import Precision
from detector.errors import RunError, SettingError


def default_device() -> torch.device:
    """Return the current CUDA device, else Apple's MPS, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def default_ranks(device_name: str | None) -> int:
    """Return how many ranks a command starts unless told: one for each GPU that torch can use.

    Rank n takes GPU n, so counting stops at the first GPU that this build of torch has no kernels for.
    """
    if device_name not in (None, "cuda") or is_windows() or not torch.cuda.is_available():
        return 1
    gpus = torch.cuda.device_count()
    if gpus == 1:
        return 1
    return max(next((number for number in range(gpus) if not _has_kernels(number)), gpus), 1)


def claim_device(name: str | None) -> torch.device:
    """Return this process's device, ready for use. Plain "cuda" is the GPU of the process's local rank.

    Without a name it is the best device that works, and a GPU that torch cannot use gets a warning.
    A device that was named and does not work raises an error with the remedy.
    """
    if name is None:
        return _claim_best_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise SettingError(f"device must be cpu, cuda, cuda:N or mps, but is {name!r}.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise SettingError("device is mps, but this machine or this build of torch has none. Use device=cpu.")
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise SettingError(f"device is {name}. {unusable_gpu() or 'torch sees no GPU.'} Or use device=cpu.")
    return _claim_gpu(device.index)


def unusable_gpu() -> str | None:
    """Say why torch sees no GPU although NVIDIA's driver lists one, and what to install. Otherwise None."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        cards = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    card, _, driver = cards.partition("\n")[0].rpartition(", ")
    if not card:
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA, so it cannot use the {card}. {install_advice()}"
    return (
        f"torch {torch.__version__} cannot start CUDA {torch.version.cuda} on the {card}, usually because its "
        f"driver ({driver}) is too old. Update the driver, or replace torch. {install_advice()}"
    )


def install_advice(backend: str = "auto") -> str:
    """Return a sentence with the commands that install another build of torch. "auto" follows the driver."""
    return (
        "To install a build that fits, run 'pip install uv' and then "
        f"'python -m uv pip install --reinstall torch torchvision --torch-backend={backend}'."
    )


class _NoKernels(SettingError):
    """This build of torch was not compiled for the GPU."""


def _claim_best_device() -> torch.device:
    alone = resources.local_world_size() == 1
    if torch.cuda.is_available():
        try:
            return _claim_gpu(None)
        except _NoKernels as error:
            if not alone:  # The other ranks may have GPUs that work.
                raise
            logger.warning(f"Running on the CPU. {error}")
    elif torch.backends.mps.is_available() and alone:
        return torch.device("mps")
    elif problem := unusable_gpu():
        logger.warning(f"Running on the CPU. {problem}")
    return torch.device("cpu")


def _claim_gpu(number: int | None) -> torch.device:
    if number is None:
        number = int(os.environ.get("LOCAL_RANK", 0))
    if number >= torch.cuda.device_count():
        raise SettingError(
            f"GPU {number} is needed, but torch sees {torch.cuda.device_count()}, counted from 0. "
            "Start fewer ranks, or name another device."
        )
    device = torch.device("cuda", number)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).cpu()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if "no kernel image" not in cause:
            raise RunError(
                f"GPU {number} cannot be used ({cause}). See with nvidia-smi whether another program holds it, "
                "or name another device."
            ) from error
        # The builds for CUDA 12.6 are the last that have the cards before Turing.
        backend = "cu126" if torch.cuda.get_device_capability(number) < (7, 5) else "auto"
        raise _NoKernels(
            f"torch {torch.__version__} has no kernels for GPU {number}, a {torch.cuda.get_device_name(number)}. "
            f"{install_advice(backend)} CUDA_VISIBLE_DEVICES chooses among several GPUs."
        ) from error
    return device


def _has_kernels(number: int) -> bool:
    """Tell from the build's list of architectures. Trying a kernel would make the launcher occupy the GPU."""
    if torch.version.hip:
        return True
    major, minor = torch.cuda.get_device_capability(number)
    for architecture in torch.cuda.get_arch_list():  # Machine code such as sm_86, or PTX such as compute_90.
        form, _, version = architecture.partition("_")
        built_for = divmod(int(version.rstrip("af")), 10)
        if built_for <= (major, minor) and (form == "compute" or built_for[0] == major):
            return True
    return False


def is_windows() -> bool:
    """Tell whether this is Windows, where torch has neither NCCL nor the libuv that its rendezvous needs."""
    return platform.system() == "Windows"


def supports_channels_last(device: torch.device) -> bool:
    """Tell whether a network may train in channels-last layout. On MPS, BatchNorm's gradient is then wrong."""
    return device.type != "mps"


def default_precision(device: torch.device) -> Precision:
    """Return bf16 for a GPU or CPU that has instructions for it, fp16 for other GPUs, and fp32 elsewhere."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def kind(device: torch.device) -> str:
    """Name the kind of device, such as "cuda bf16". One kind runs well with one precision and thread count."""
    return f"{device.type} {default_precision(device)}"


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[object]:
    """Return the context in which a forward pass runs in this precision."""
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)


def free_memory(device: torch.device) -> int:
    """Return the bytes that this rank can still use on the device."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return resources.available_memory() // resources.local_world_size()


def prefer_fast_kernels(device: torch.device) -> None:
    """On CUDA, allow TF32 and let cuDNN tune its kernels."""
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, which convolutions use by default.
        torch.backends.cudnn.benchmark = True  # Multiscale has few sizes, and each is tuned once.
