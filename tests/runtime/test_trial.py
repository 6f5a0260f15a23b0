"""The trial step. The CPU stands in for an accelerator, with faults put into its kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from detector.errors import RunError, SettingError
from detector.runtime import trial

CPU = torch.device("cpu")
UNDER_TRIAL = torch.device("cpu", 0)


@pytest.fixture
def tamper(monkeypatch):
    """Pass what the operators of this name return on the device under trial through `change(result, args)`."""

    def install(operator, change):
        class Tampering(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **(kwargs or {}))
                name = func.overloadpacket.__name__.rstrip("_")
                return change(result, args) if name in (operator, f"{operator}_backward") else result

        def tampered(work):
            def run(device, *arguments):
                if device != UNDER_TRIAL:
                    return work(device, *arguments)
                with Tampering():
                    return work(CPU, *arguments)

            return run

        for name in ("_network_pass", "_loss_pass", "_optimizer_pass"):
            monkeypatch.setattr(trial, name, tampered(getattr(trial, name)))

    return install


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_sound_device_passes_with_room_to_spare_and_draws_no_random_number(monkeypatch, device, precision):
    if (device, precision) == ("cuda", "bf16") and not torch.cuda.is_bf16_supported(
        including_emulation=False
    ):
        pytest.skip("this card has no bf16")
    monkeypatch.setitem(trial.NETWORK_TOLERANCE, precision, trial.NETWORK_TOLERANCE[precision] / 2)
    before = torch.get_rng_state()
    with torch.no_grad():
        trial.check_step(torch.device(device), precision, channels_last=True)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("operator", "precision", "noise"),
    [
        ("convolution", "fp32", 2**-10),
        ("convolution", "bf16", 2**-8),
        ("exp", "fp32", 1e-4),
        ("log", "fp32", 1e-4),
    ],
)
def test_rounding_coarser_than_a_gpus_raises_no_alarm(tamper, operator, precision, noise, seed):
    generator, changed = torch.Generator().manual_seed(seed), []

    def rounded(result, args):
        if isinstance(result, tuple):
            return tuple(each if each is None else rounded(each, args) for each in result)
        if not result.is_floating_point():
            return result
        changed.append(operator)
        return result.mul_(1 + noise * torch.randn(result.shape, generator=generator))

    tamper(operator, rounded)
    trial.check_step(UNDER_TRIAL, precision, channels_last=True, optimizers=[])
    assert changed


def test_a_wrong_channels_last_gradient_names_the_layer_and_the_setting(tamper):
    def wrong(gradients, args):
        inputs, weight, bias = gradients
        return inputs, weight if args[1].is_contiguous() else weight.flip(0), bias

    tamper("native_batch_norm_backward", wrong)
    with pytest.raises(SettingError, match=r"gradient of \S+bn\.weight.*channels_last=false"):
        trial.check_step(UNDER_TRIAL, "bf16", channels_last=True)


def test_nan_in_half_precision_names_the_precision(tamper):
    tamper(
        "silu_backward", lambda result, args: result if result.dtype == torch.float32 else result * torch.nan
    )
    with pytest.raises(SettingError, match="precision=fp32"):
        trial.check_step(UNDER_TRIAL, "bf16", channels_last=True)


def test_a_missing_kernel_is_named(tamper):
    def missing(result, args):
        raise NotImplementedError("The operator 'aten::scatter_reduce' is not implemented for this device.")

    tamper("scatter_reduce", missing)
    with pytest.raises(RunError, match=r"aten::scatter_reduce.*device=cpu"):
        trial.check_step(UNDER_TRIAL, "fp32", channels_last=False)


def test_a_wrong_assignment_is_noticed(tamper):
    tamper("topk", lambda result, args: (result[0], result[1].flip(-1)))
    with pytest.raises(RunError, match="loss differs"):
        trial.check_step(UNDER_TRIAL, "fp32", channels_last=False)


def test_a_wrong_update_fails_the_runs_that_use_that_optimizer(tamper):
    tamper("baddbmm", lambda result, args: result.zero_())
    trial.check_step(UNDER_TRIAL, "fp32", channels_last=False, optimizers=["sgd"])
    with pytest.raises(SettingError, match=r"muon's update.*optimizer_type=adamw"):
        trial.check_step(UNDER_TRIAL, "fp32", channels_last=False, optimizers=["muon"])


def test_muon_survives_a_bmm_that_does_not_write_into_slices(tamper):
    tamper("bmm", lambda result, args: result.fill_(torch.nan) if result.storage_offset() else result)
    trial.check_step(UNDER_TRIAL, "fp32", channels_last=False, optimizers=["muon"])


def test_compiling_without_its_tools_has_a_remedy():
    def backend(graph, inputs):
        raise RuntimeError("Cannot find a working triton installation.")

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        trial.check_device(CPU, "fp32", channels_last=True, compiled=False)
        with pytest.raises(SettingError, match=r"working triton.*compiler.*compile=false"):
            trial.check_device(CPU, "fp32", channels_last=True, compiled=True)
    torch.compiler.reset()
