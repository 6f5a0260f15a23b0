import copy
import math
from itertools import chain

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from detector.models import ARCHITECTURES, build_model
from detector.optim import LRSchedule, ModelEMA, build_optimizer
from detector.optim.muon import _ROUNDS, UPDATE_SIZE, orthogonalize
from detector.optim.updater import Updater, lr_tensor


@pytest.mark.parametrize(
    ("step", "rate"),
    [
        (1000, 1.17000083e-4),
        (9245, 0.01),
        (100_000, 9.29771973e-3),
        (277_350, 4.98366538e-3),
        (526_965, 5e-4),
        (554_700, 5e-4),
    ],
)
def test_the_published_schedule(step, rate):
    schedule = LRSchedule("yoloxwarmcos", 0.01, 300 * 1849, warmup_steps=5 * 1849, final_steps=15 * 1849)
    assert schedule.update_lr(step) == pytest.approx(rate, rel=1e-8)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (LRSchedule("cos", 2, 100), {0: 2, 50: 1, 100: 0}),
        (LRSchedule("warmcos", 2, 110, warmup_steps=10), {5: 1, 10: 2, 60: 1, 110: 0}),
        (LRSchedule("wsd", 2, 110, warmup_steps=10), {5: 1, 10: 2, 11: 2, 60: 2, 85: 1, 110: 0, 120: 0}),
        (LRSchedule("wsd", 2, 10, warmup_steps=10), {5: 1, 10: 2, 11: 0}),
        (LRSchedule("multistep", 2, 100, milestones=(10, 20)), {9: 2, 10: 0.2, 99: 0.02}),
        (LRSchedule("yoloxwarmcos", 2, 10, final_steps=10), {0: 0.1, 1: 0.1}),
        (LRSchedule("yoloxwarmcos", 2, 10, warmup_steps=8, final_steps=5), {4: 0.5, 9: 0.1}),
    ],
)
def test_other_schedules_and_phases_that_overlap(schedule, rates):
    assert {step: schedule.update_lr(step) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize("kind", ["sgd", "adamw", "muon"])
def test_only_convolution_weights_decay(kind):
    model = build_model(ARCHITECTURES["nano"])
    groups = build_optimizer(model, kind, 0.1, 0.9, 5e-4).param_groups
    weights = {module.weight for module in model.modules() if isinstance(module, nn.Conv2d)}
    decays = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    assert decays == {parameter: 5e-4 * (parameter in weights) for parameter in model.parameters()}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3)).to(
        memory_format=torch.channels_last
    )


def test_the_average_ramps_up_and_covers_statistics():
    model = network()
    ema, expected = ModelEMA(model, 0.9998, 2000), 0.0
    for update in range(1, 300):
        model[1].running_mean.fill_(update)
        ema.update()
        decay = 0.9998 * (1 - math.exp(-update / 2000))
        expected = decay * expected + (1 - decay) * update
    assert ema.model[1].running_mean.tolist() == pytest.approx([expected] * 4, rel=1e-6)


def make_updater(kind, device="cpu", **options):
    model = network().to(device)
    optimizer = (
        torch.optim.RMSprop(model.parameters())
        if kind == "other"
        else build_optimizer(model, kind, 0.1, 0.9, 0.01)
    )
    return model, Updater(model, optimizer, ModelEMA(model, 0.9, 2), **options)


def step(model, updater, seed, fault=None):
    images = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(seed)).to(model[0].weight.device)
    updater.begin()
    loss = model(images * {"input": torch.nan, "statistics": 1e30}.get(fault, 1)).square().mean()
    if fault == "gradient":
        loss = loss + (0 * model[0].bias.sum()).sqrt()
    updater.backward(loss)
    return updater.finish(loss.detach() + (torch.inf if fault == "loss" else 0), lr_tensor(0.1, loss.device))


def everything(model, updater):
    moments = [list(updater.optimizer.state[parameter].values()) for parameter in model.parameters()]
    return model.state_dict(), updater.ema.model.state_dict(), moments, updater.ema.updates


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("fault", ["input", "gradient", "loss", "statistics"])
@pytest.mark.parametrize("kind", ["sgd", "adamw", "muon", "other"])
def test_a_non_finite_step_leaves_no_trace_even_as_the_first(kind, fault, device):
    clean, faulty = make_updater(kind, device, max_grad_norm=1), make_updater(kind, device, max_grad_norm=1)
    for seed in range(3):
        assert not step(*faulty, seed, fault)
        assert faulty[1].streak == 1
        assert step(*faulty, seed) and step(*clean, seed)  # noqa: PT018
    tolerance = 0 if device == "cpu" else 1e-5
    torch.testing.assert_close(everything(*faulty), everything(*clean), rtol=tolerance, atol=tolerance)
    assert faulty[1].skipped == 3
    assert faulty[1].streak == 0
    assert not torch.equal(clean[0][0].weight.cpu(), network()[0].weight)


def test_steps_are_plain_nesterov_sgd_with_clipping_and_any_loss_scale():
    model, updater = make_updater("sgd", max_grad_norm=0.05, scale_loss=True)
    plain = network()
    groups = [{"params": [p], "weight_decay": 0.01 * (p.ndim > 1)} for p in plain.parameters()]
    optimizer = torch.optim.SGD(groups, 0.1, 0.9, nesterov=True)
    for seed in range(3):
        step(model, updater, seed)
        optimizer.zero_grad()
        plain(
            torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
        ).square().mean().backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.05) > 0.05
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    step(model, updater, 0, "gradient")
    assert updater.scaler.get_scale() == 2**15


def test_saved_state_continues_in_another_memory_layout():
    model, updater = make_updater("adamw")
    step(model, updater, 0)
    twin = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    resumed = Updater(twin, build_optimizer(twin, "adamw", 0.1, 0.9, 0.01))
    resumed.load_state_dict(copy.deepcopy(updater.state_dict()))
    step(model, updater, 1), step(twin, resumed, 1)
    torch.testing.assert_close(twin[0].weight, model[0].weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "reads"), [("sgd", False), ("adamw", False), ("muon", False), ("other", True)]
)
def test_an_update_with_our_optimisers_never_reads_a_value_on_the_host(kind, reads):
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    seen, training = set(), make_updater(kind, max_grad_norm=1)
    with Operations():
        step(*training, seed=0)
    assert (torch.ops.aten._local_scalar_dense.default in seen) == reads


@pytest.mark.parametrize("shape", [(96, 32), (32, 96)])
def test_muon_moves_matrices_as_far_as_torchs_and_is_as_orthogonal(shape):
    torch.manual_seed(0)
    layer = nn.Linear(*shape, bias=False)
    twin, start = copy.deepcopy(layer), layer.weight.clone()
    ours = build_optimizer(layer, "muon", 0.01, 0.9, 0)
    # torch's updates have a root mean square of 0.2 times the rate.
    theirs = torch.optim.Muon(
        twin.parameters(), 0.01 * UPDATE_SIZE / 0.2, 0, 0.9, adjust_lr_fn="match_rms_adamw"
    )
    left, _, right = torch.linalg.svd(start.detach(), full_matrices=False)
    twin.weight.grad = left * torch.logspace(0, -2, 32) @ right  # A spectrum like a real gradient's.
    layer.weight.grad = twin.weight.grad.clone()
    ours.step(), theirs.step()
    mine, other, exact = (
        (start - layer.weight).flatten(),
        (start - twin.weight).flatten(),
        (left @ right).flatten(),
    )
    assert 0.95 < mine.norm() / other.norm() < 1.1
    assert torch.cosine_similarity(mine, exact, 0) >= torch.cosine_similarity(other, exact, 0) > 0.97


def newton_schulz(matrices):
    """What the iterations do, by definition: a polynomial of each singular value."""
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(4, dim=-1, keepdim=True)
    for a, b, c in chain(*_ROUNDS):
        values = a * values + b * values**3 + c * values**5
    return (left * values[..., None, :] @ right).float()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_gives_each_layer_its_own_update_whatever_shares_its_batch(dtype, tolerance, layout):
    torch.manual_seed(0)
    shapes = [(8, 8, 3), (8, 16, 1), (16, 8, 1), (8, 8, 1), (8, 8, 3), (4, 16, 3), (8, 16, 1)]
    layers = nn.ModuleList(nn.Conv2d(*shape, bias=False) for shape in shapes).to(memory_format=layout)
    optimizer = build_optimizer(layers, "muon", 0.1, 0.9, 0.5, {"1": 0.5, "4": 0.5}, dtype)
    for group in optimizer.param_groups:
        group["lr"] *= group["lr_scale"]
    momenta = [0] * len(layers)
    for _ in range(2):
        expected = []
        for n, weight in enumerate(layers.parameters()):
            weight.grad = torch.randn_like(weight) * 10.0 ** (n - 3)
            momenta[n] = 0.9 * momenta[n] + 0.1 * weight.grad
            update = newton_schulz((0.9 * momenta[n] + 0.1 * weight.grad).flatten(1))
            update = UPDATE_SIZE * max(update.shape) ** 0.5 * update.view(weight.shape)
            move = (0.05 if n in (1, 4) else 0.1) * (update + 0.5 * weight)
            expected.append((weight - move, move.norm()))
        optimizer.step()
        for weight, momentum, (moved, distance) in zip(layers.parameters(), momenta, expected, strict=True):
            assert (weight - moved).norm() < tolerance * distance
            assert (optimizer.state[weight]["momentum"] - momentum).norm() < 1e-6 * momentum.norm()


@pytest.mark.parametrize("height", [2, 16])
@pytest.mark.parametrize("scale", [0, 1e-30, 1e-6, 1, 1e6, 1e12])
def test_in_bf16_no_spectrum_makes_newton_schulz_overshoot(scale, height):
    torch.manual_seed(0)
    spectra = torch.rand(1000, 1, 1) ** torch.arange(height)  # From rank 1 to full rank.
    matrices = scale * (torch.randn(1000, height, height) * spectra) @ torch.randn(1000, height, 32)
    [result] = orthogonalize([matrices.bfloat16()])
    assert torch.linalg.matrix_norm(result.float(), 2).max() < 1.25
