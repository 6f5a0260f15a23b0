"""The answers of machines that the tests do not have."""

import platform
import subprocess

import torch

ARCHITECTURES = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_100"]


def windows(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")


def unstarted_cuda(monkeypatch, built_for):
    """Four cards that the driver lists and torch counts, although it cannot start CUDA."""

    def run(command, run=subprocess.run, **options):
        if command[0] == "nvidia-smi":
            return subprocess.CompletedProcess(command, 0, "Tesla T4, 470.82.01\n" * 4)
        return run(command, **options)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4 if built_for else 0)


def cards(monkeypatch, *capabilities, failure=None):
    """Cards of these compute capabilities, whose first kernel raises `failure` if it is given."""

    def ones(*size, device=None, ones=torch.ones, **options):
        if failure and device is not None and torch.device(device).type == "cuda":
            raise RuntimeError(failure)
        return ones(*size, **options)

    monkeypatch.setattr(torch, "ones", ones)
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: len(capabilities),
        "get_device_capability": lambda number: capabilities[number],
        "get_device_name": lambda number: "Pretended Card",
        "get_arch_list": lambda: ARCHITECTURES,
        "set_device": lambda device: None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
