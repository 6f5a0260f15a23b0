import shutil

import pytest
import torch
import torchvision

from detector import resources
from detector.resources import GIB
from tests.runtime import pretend


@pytest.fixture(autouse=True)
def roomy_machine(monkeypatch):
    disk = shutil.disk_usage(".")._replace(free=8 * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: disk)
    monkeypatch.setattr(resources, "available_memory", lambda: 16 * GIB)


def test_a_sound_machine_is_described(cli):
    result = cli("doctor", "--device", "cpu")
    assert result.returncode == 0
    for fact in (
        torch.__version__,
        torchvision.__version__,
        "16.0 GiB",
        "trial step in",
        "No problem found",
    ):
        assert fact in result.stdout


def test_every_problem_gets_its_remedy(cli, monkeypatch):
    def mismatched(*arguments):
        raise RuntimeError("operator torchvision::nms does not exist")

    pretend.unstarted_cuda(monkeypatch, built_for=None)
    monkeypatch.setattr(resources, "available_memory", lambda: GIB)
    monkeypatch.setattr(torchvision.ops, "nms", mismatched)
    result = cli("doctor")
    memory, gpu, vision = (line for line in result.stdout.splitlines() if line.startswith("Problem"))
    assert result.returncode == 1
    assert "container's limit" in memory
    assert all(words in gpu for words in ("Tesla T4", "pip install"))
    assert all(words in vision for words in ("torchvision::nms", "pip install"))


def test_dockers_default_shared_memory_is_a_problem(cli, monkeypatch, tmp_path):
    disk = shutil.disk_usage(".")._replace(free=64 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: disk)
    monkeypatch.setattr("detector.cli.checkup.SHARED_MEMORY", tmp_path)
    result = cli("doctor", "--device", "cpu")
    assert result.returncode == 1
    assert "64 MiB" in result.stdout
    assert "--shm-size" in result.stdout


def test_each_gpu_is_tried_though_the_first_fails(cli, monkeypatch):
    pretend.cards(monkeypatch, (6, 1), (6, 1), failure="CUDA error: no kernel image is available")
    result = cli("doctor")
    assert result.returncode == 1
    assert all(f"no kernels for GPU {number}" in result.stdout for number in (0, 1))
