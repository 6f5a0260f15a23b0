"""A trial step on the device, compared with the CPU's, to find missing kernels and wrong gradients at once.

The network, the loss and the optimiser are tried apart, from the same inputs on both sides. In one pass, the rounding
of mixed precision would change SimOTA's assignments, and the gradients would differ on a sound device.
"""

from collections.abc import Sequence
from typing import get_args

import torch
from loguru import logger
from torch import Tensor, nn

from detector import devices
from detector.devices import Precision
from detector.errors import RunError, SettingError
from detector.losses import YOLOXLoss
from detector.models import YOLOXHead
from detector.models.blocks import SPP, CSPBlock, Focus, SeparableUnit
from detector.models.grid import Grid
from detector.optim.optimizers import OptimizerType, build_optimizer
from detector.runtime.faults import is_out_of_memory

# The relative error allowed in any one tensor. A wrong kernel is off by about 1 or more. fp32 gets the room
# of fp16, since cuDNN computes it in TF32, which has as few bits. The loss is plain fp32 everywhere.
NETWORK_TOLERANCE = {"fp32": 0.25, "fp16": 0.25, "bf16": 0.5}
LOSS_TOLERANCE = 0.01

_CPU = torch.device("cpu")
_OPTIMIZERS: tuple[OptimizerType, ...] = get_args(OptimizerType)
_BATCH, _SIDE, _CLASSES, _CHANNELS = 4, 64, 3, 16


def check_device(
    device: torch.device,
    precision: Precision,
    *,
    channels_last: bool,
    compiled: bool,
    optimizers: Sequence[OptimizerType] = _OPTIMIZERS,
) -> None:
    """Raise an error with the cause and the remedy unless the device can train with these settings.

    The CPU is the reference, so only its compiler is checked. torch's random state is left as it was.
    """
    if device.type != "cpu":
        check_step(device, precision, channels_last=channels_last, optimizers=optimizers)
    if compiled:
        check_compiler(device)


def check_step(
    device: torch.device,
    precision: Precision,
    *,
    channels_last: bool,
    optimizers: Sequence[OptimizerType] = _OPTIMIZERS,
) -> None:
    """Compare a tiny network, SimOTA, the loss and the optimisers' updates with the CPU's results in fp32."""
    fault = _find_fault(device, precision, channels_last, optimizers)
    if fault is None:
        return
    failure = f"A trial step on {device} in {precision} failed: {fault}."
    if channels_last and _find_fault(device, precision, False, optimizers) is None:
        raise SettingError(f"{failure} It passes with channels_last=false, so use that.")
    if precision != "fp32" and _find_fault(device, "fp32", channels_last, optimizers) is None:
        raise SettingError(f"{failure} It passes with precision=fp32, so use that.")
    for other in ("adamw", "sgd"):
        if _find_fault(device, precision, channels_last, [other]) is None:
            raise SettingError(f"{failure} It passes with optimizer_type={other}, so use that.")
    if is_out_of_memory(fault):
        raise RunError(f"{failure} Another program holds its memory: end that, or name another device.")
    if device.type == "cuda":
        raise RunError(f"{failure} Update the driver, or use device=cpu. {devices.install_advice()}")
    raise RunError(f"{failure} Update torch and the operating system, or use device=cpu.")


def _find_fault(
    device: torch.device, precision: Precision, channels_last: bool, optimizers: Sequence[OptimizerType]
) -> str | None:
    """Describe the first thing that goes wrong, or return None."""

    def passes(device: torch.device, precision: Precision, channels_last: bool) -> list[dict[str, Tensor]]:
        updates = (_optimizer_pass(device, precision, channels_last, kind) for kind in optimizers)
        return [_network_pass(device, precision, channels_last), _loss_pass(device), *updates]

    expected = passes(_CPU, "fp32", False)
    try:
        found = passes(device, precision, channels_last)
    except (RuntimeError, TypeError) as error:  # MPS raises TypeError for a dtype that it lacks.
        return _first_line(error)
    tolerances = (
        NETWORK_TOLERANCE[precision],
        LOSS_TOLERANCE,
        *[NETWORK_TOLERANCE[precision]] * len(optimizers),
    )
    for ours, theirs, tolerance in zip(found, expected, tolerances, strict=True):
        for name in theirs:
            value, reference = ours[name].detach().float().cpu(), theirs[name].detach()
            difference = float((value - reference).norm() / reference.norm())
            if not difference <= tolerance:  # Also if it is NaN.
                return f"{name} differs from the CPU's by {difference:.0%}"
    return None


class _TinyNetwork(nn.Module):
    """Each kind of layer that YOLOX has, but shallow: an untrained deep network magnifies rounding errors."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = Focus(_CHANNELS, act="silu")
        self.down = SeparableUnit(_CHANNELS, _CHANNELS, 2, act="silu")
        self.spp = SPP(_CHANNELS, _CHANNELS, act="silu")
        self.up = nn.Upsample(scale_factor=2)
        self.merge = CSPBlock(2 * _CHANNELS, _CHANNELS, 1, residual=True, act="silu", depthwise=False)
        self.head = YOLOXHead(_CLASSES, [_CHANNELS], _CHANNELS / 256, strides=[2])

    def forward(self, images: Tensor) -> Tensor:
        fine = self.stem(images)
        coarse = self.spp(self.down(fine))
        return self.head([self.merge(torch.cat([fine, self.up(coarse)], dim=1))])


@torch.enable_grad()
def _network_pass(device: torch.device, precision: Precision, channels_last: bool) -> dict[str, Tensor]:
    """Return the tiny network's output and its gradients, from the last layer to the first."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # torch.manual_seed would reseed the GPUs too.
        network, images = _TinyNetwork(), torch.randn(_BATCH, 3, _SIDE // 2, _SIDE // 2)
        upstream = torch.randn(_BATCH, (_SIDE // 4) ** 2, 5 + _CLASSES)
    network.head.initialize_biases(0.5)  # Large biases would hide an error in the output.
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network.to(device).to(memory_format=layout)
    with devices.autocast(device, precision):
        raw = network(images.to(device, memory_format=layout))
    names, weights = zip(*reversed([*network.named_parameters()]), strict=True)
    gradients = torch.autograd.grad(raw.float(), weights, upstream.to(device))
    named = {f"the gradient of {name}": gradient for name, gradient in zip(names, gradients, strict=True)}
    return {"the network's output": raw} | named


@torch.enable_grad()
def _loss_pass(device: torch.device) -> dict[str, Tensor]:
    """Return the loss terms and their gradient, for boxes that compete for anchors."""
    generator = torch.Generator().manual_seed(0)
    grid = Grid.of((_SIDE, _SIDE), (8, 16, 32), device)
    raw = torch.randn(_BATCH, len(grid.anchors), 5 + _CLASSES, generator=generator) / 2
    labels = torch.randint(_CLASSES, (_BATCH, 4, 1), generator=generator)
    boxes = _SIDE / 4 + _SIDE / 2 * torch.rand(_BATCH, 4, 4, generator=generator)
    raw, targets = raw.to(device).requires_grad_(), torch.cat([labels, boxes], dim=2).to(device)
    terms = YOLOXLoss()(raw, targets, torch.tensor([4, 0, 2, 4]).to(device), grid, use_l1=True)
    [gradient] = torch.autograd.grad(torch.stack([*terms.values()]).sum(), raw)
    return {f"the {name} loss": term for name, term in terms.items()} | {"the loss's gradient": gradient}


def _optimizer_pass(
    device: torch.device, precision: Precision, channels_last: bool, kind: OptimizerType
) -> dict[str, Tensor]:
    """Return how two steps along given gradients change each weight. The second one uses the momentum."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = _TinyNetwork()
        before = {name: weight.detach().clone() for name, weight in network.named_parameters()}
        network.to(device).to(memory_format=layout)
        muon_dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        optimizer = build_optimizer(network, kind, 0.01, 0.9, 0.01, muon_dtype=muon_dtype)
        for _ in range(2):
            for weight in network.parameters():
                weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.shape))
            optimizer.step()
    after = dict(network.named_parameters())
    return {f"{kind}'s update of {name}": after[name].detach().cpu() - before[name] for name in before}


def check_compiler(device: torch.device) -> None:
    """Compile one line, which needs every tool that the network will need."""
    logger.info("Trying torch's compiler. The first time takes up to a minute.")
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except (RuntimeError, ImportError) as error:
        tools = "a C++ compiler (g++, clang++ or, on Windows, cl)"
        if device.type == "cuda":
            package = "triton-windows" if devices.is_windows() else "triton"
            tools = f"a card from Volta on, Triton (pip install {package}), a C compiler"
        raise SettingError(
            f"compile=true does not work on {device} here: {_first_line(error)}. It needs {tools} and "
            "Python's headers. Install what is missing, or use compile=false."
        ) from error


def _first_line(error: Exception) -> str:
    return str(getattr(error, "inner_exception", error)).strip().partition("\n")[0].rstrip(".")
