import os

import pytest
import torch

from detector import devices, resources
from detector.errors import RunError, SettingError
from detector.resources import GIB
from detector.runtime.workers import loader_options, validation_options
from tests.runtime import pretend

CPU, GPU = torch.device("cpu"), torch.device("cuda")
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nSearch for it."


@pytest.mark.parametrize(("built_for", "cause"), [(None, "without CUDA"), ("13.0", "470.82.01")])
def test_a_gpu_that_torch_cannot_start_gets_one_rank_and_the_install_line(
    monkeypatch, logs, built_for, cause
):
    pretend.unstarted_cuda(monkeypatch, built_for)
    assert devices.default_ranks(None) == 1
    assert devices.claim_device(None) == CPU
    with pytest.raises(SettingError) as refusal:
        devices.claim_device("cuda")
    [warning] = logs
    for message in (warning, str(refusal.value)):
        assert all(words in message for words in ("Tesla T4", cause, "pip install --reinstall torch"))


def test_nobody_is_warned_who_chose_the_cpu(monkeypatch, logs):
    pretend.unstarted_cuda(monkeypatch, "13.0")
    assert devices.claim_device("cpu") == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.claim_device(None) == CPU
    assert logs == []


def test_a_card_that_the_build_dropped_is_named_with_a_build_that_has_it(monkeypatch, logs):
    pretend.cards(monkeypatch, (6, 1), (6, 1), failure=NO_KERNEL)
    assert devices.claim_device(None) == CPU
    assert "Pretended Card" in logs[0]
    with pytest.raises(SettingError, match="torch-backend=cu126"):
        devices.claim_device("cuda")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")  # A rank must not slip to the CPU beside ranks on GPUs.
    with pytest.raises(SettingError, match="no kernels"):
        devices.claim_device(None)


def test_a_busy_card_is_an_error_and_no_reason_to_use_the_cpu(monkeypatch):
    pretend.cards(monkeypatch, (8, 0), failure="CUDA error: all CUDA-capable devices are busy or unavailable")
    with pytest.raises(RunError, match=r"busy.*another program"):
        devices.claim_device(None)


@pytest.mark.parametrize(
    ("capabilities", "name", "ranks"),
    [
        ([(7, 5), (8, 6), (9, 0), (12, 0)], None, 4),
        ([(8, 6), (8, 6), (6, 1)], "cuda", 2),
        ([(7, 0), (7, 0)], None, 1),
        *(([(8, 6), (8, 6)], name, 1) for name in ("cuda:1", "cpu", "mps")),
    ],
)
def test_there_is_a_rank_for_each_usable_gpu(monkeypatch, capabilities, name, ranks):
    pretend.cards(monkeypatch, *capabilities)
    assert devices.default_ranks(name) == ranks
    pretend.windows(monkeypatch)
    assert devices.default_ranks(name) == 1


@pytest.mark.parametrize(("name", "number"), [(None, 1), ("cuda", 1), ("cuda:0", 0), ("cuda:2", 2)])
def test_only_an_unnumbered_gpu_follows_the_local_rank(monkeypatch, name, number):
    pretend.cards(monkeypatch, *[(8, 0)] * 4)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert devices.claim_device(name) == torch.device("cuda", number)


def test_a_mac_gets_mps_without_channels_last(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    device = devices.claim_device(None)
    assert device.type == "mps"
    assert not devices.supports_channels_last(device)
    assert devices.supports_channels_last(GPU)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/job/step", {"job/cpu.max": "400000 100000\n", "job/step/cpu.max": "max 100000\n"}, 4),
        ("3:cpu,cpuacct:/pod", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_workers_respect_a_cpu_quota(tmp_path, monkeypatch, membership, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert resources.usable_cores(tmp_path) == cores
    monkeypatch.setattr(resources, "usable_cores", lambda: cores)
    assert 1 <= resources.default_workers("cuda") <= cores


def test_a_loader_gives_up_depth_then_pinning_then_workers_as_memory_shrinks(monkeypatch, logs):
    def options(gibibytes):
        monkeypatch.setattr(resources, "available_memory", lambda: gibibytes * GIB)
        chosen = loader_options(GPU, 16, "fork", batch_bytes=GIB // 4)
        return chosen["num_workers"], chosen["prefetch_factor"], chosen["pin_memory"]

    assert [options(size) for size in (256, 32, 24)] == [(16, 2, True), (16, 1, True), (16, 1, False)]
    assert not logs
    assert [options(size) for size in (8, 0)] == [(6, 1, False), (1, 1, False)]
    assert "6 of the 16" in logs[0]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert options(256) == (16, 1, True)


@pytest.mark.parametrize("gibibytes", [2, 8, 16, 64])
@pytest.mark.parametrize("batches", [[1], [500], [500, 40, 2]])
def test_spawned_workers_of_all_loaders_share_one_budget(monkeypatch, gibibytes, batches):
    monkeypatch.setattr(resources, "available_memory", lambda: gibibytes * GIB)
    monkeypatch.setattr("detector.runtime.workers.is_command", lambda: True)
    training = loader_options(GPU, 16, "spawn")["num_workers"]
    validation = [each["num_workers"] for each in validation_options(GPU, 16, "spawn", 0, batches)]
    assert (training + sum(validation)) * GIB / 2 <= gibibytes * GIB / 2
    assert all(4 * workers <= count for workers, count in zip(validation, batches, strict=True))
    assert any(validation) == (gibibytes >= 8 and batches != [1])


@pytest.mark.parametrize("system", ["Windows", "Darwin"])
def test_only_linux_is_asked_for_its_libc(monkeypatch, system):
    asked = []
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.libc_ver", lambda: asked.append(system) or ("", ""))
    resources.keep_freed_memory()
    assert asked == []


@pytest.mark.parametrize(("has_bf16", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_cpu_trains_in_bf16_only_if_it_has_the_instructions(monkeypatch, has_bf16, precision):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: has_bf16)
    assert devices.default_precision(CPU) == precision
    assert devices.default_precision(torch.device("mps")) == "fp32"
