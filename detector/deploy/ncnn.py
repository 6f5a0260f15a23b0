"""Writing a folder for ncnn, through its converter pnnx."""

import copy
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from detector.deploy.graph import Job
from detector.extras import import_extra

_FP16_TAG = (0x01306B47).to_bytes(4, "little")
"""What a layer's fp16 weights start with in model.bin."""


def write_ncnn(job: Job, path: Path) -> None:
    """Write model.param at `path`, and model.bin beside it. In ncnn, fp16 is a way to store weights."""
    if job.precision == "fp16":
        _write_fp16(job.module, job.example, path)
    else:
        _convert(job.module, job.example, path, fp16=False)


def _write_fp16(module: nn.Module, example: Tensor, path: Path) -> None:
    """Store properly rounded weights, which pnnx would not, at a cost in AP.

    It cuts off the bits that do not fit, and turns subnormal numbers into zero, though ncnn reads them. A stem that
    takes pixels up to 255 has many. So pnnx gets weights that it cannot harm, and the small ones are put back after.
    """
    module, repairs = copy.deepcopy(module), []
    for weight in module.parameters():
        if weight.ndim > 1:
            rounded = weight.half()
            normal = rounded.where(rounded.abs() >= torch.finfo(torch.float16).smallest_normal, 0)
            weight.copy_(normal)
            repairs.append([_FP16_TAG + each.numpy().tobytes() for each in (normal, rounded)])
    _convert(module, example, path, fp16=True)
    content = bytearray(path.with_suffix(".bin").read_bytes())
    for written, wanted in repairs:
        if (start := content.find(written)) >= 0:  # Not so where pnnx has folded a BatchNorm in.
            content[start : start + len(written)] = wanted
    path.with_suffix(".bin").write_bytes(content)


def _convert(module: nn.Module, example: Tensor, path: Path, fp16: bool) -> None:
    # pnnx's Python function would print the whole graph, ignore failures, and run a script that it generates.
    pnnx, shape = import_extra("pnnx", "ncnn", "ncnn").EXEC_PATH, ",".join(map(str, example.shape))
    command = [pnnx, "model.pt", f"inputshape=[{shape}]", f"fp16={fp16:d}"]
    with TemporaryDirectory() as scratch:
        # Through memory, since torch's own writer aborts the process on a full disk.
        traced = torch.jit.trace(module, example, check_trace=False)
        Path(scratch, "model.pt").write_bytes(traced.save_to_buffer())
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
        if done.returncode:
            last_words = " ".join(done.stderr.split())[-300:]
            raise ValueError(f"pnnx ended with status {done.returncode}: {last_words}")
        for suffix in (".param", ".bin"):
            shutil.move(Path(scratch, f"model.ncnn{suffix}"), path.with_suffix(suffix))
