"""The units that the backbones, necks and head are made of."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, max_pool2d
from torch.nn.utils.fusion import fuse_conv_bn_eval

from detector.choices import Activation

NORM_EPS = 1e-3

_ACTIVATIONS: dict[str, Callable[..., nn.Module]] = {
    "silu": nn.SiLU,  # Its gradient needs its input, so working in place would only add a copy.
    "relu": partial(nn.ReLU, inplace=True),
    "lrelu": partial(nn.LeakyReLU, 0.1, inplace=True),
}


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, and then each of its parts back in its own: frozen ones stay frozen."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


class ConvUnit(nn.Module):
    """Convolution, BatchNorm, activation."""

    compiled: Callable[..., Tensor] | None = None
    """With `compile=true`, what stands in for the last two in training."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, *, act: Activation, groups: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        self.bn: nn.Module = nn.BatchNorm2d(outputs, eps=NORM_EPS, momentum=0.03)
        self.act = _ACTIVATIONS[act]()

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.conv(x))

    def finish(self, x: Tensor) -> Tensor:
        """Apply BatchNorm and the activation to the convolution's output."""
        if self.compiled and self.training and self.bn.training:
            return self.compiled(x, self.bn)
        return self.act(self.bn(x))

    def fuse(self) -> None:
        """Fold BatchNorm's running statistics into the convolution, for inference."""
        if isinstance(self.bn, nn.BatchNorm2d | nn.SyncBatchNorm):
            self.conv, self.bn = fuse_conv_bn_eval(self.conv, self.bn), nn.Identity()
        if isinstance(self.act, nn.SiLU):
            self.act.inplace = True


class SeparableUnit(nn.Module):
    """A depthwise 3×3 unit, then a pointwise one."""

    def __init__(self, inputs: int, outputs: int, stride: int, *, act: Activation) -> None:
        super().__init__()
        self.dconv = ConvUnit(inputs, inputs, 3, stride, act=act, groups=inputs)
        self.pconv = ConvUnit(inputs, outputs, 1, act=act)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.stride > 1 and torch.is_autocast_enabled("cpu"):
            # oneDNN's gradient of a strided depthwise convolution is ten to thirty times slower in bf16.
            with torch.autocast("cpu", enabled=False):
                x = self.dconv(x.float())
            return self.pconv(x)
        return self.pconv(self.dconv(x))


class Fp32SeparableUnit(SeparableUnit):
    """A separable unit that stays in fp32 under mixed precision."""

    def forward(self, x: Tensor) -> Tensor:
        if not (torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)):
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.pconv.conv.weight.dtype))


def conv3x3(inputs: int, outputs: int, stride: int = 1, *, act: Activation, depthwise: bool) -> nn.Module:
    """Build a 3×3 unit, plain or depthwise-separable."""
    if depthwise:
        return SeparableUnit(inputs, outputs, stride, act=act)
    return ConvUnit(inputs, outputs, 3, stride, act=act)


class Focus(nn.Module):
    """The stem: each 2×2 patch becomes channels, column by column."""

    def __init__(self, outputs: int, *, act: Activation) -> None:
        super().__init__()
        self.conv = ConvUnit(12, outputs, 3, act=act)

    def forward(self, x: Tensor) -> Tensor:
        unit = self.conv
        return unit.finish(conv2d(x, self._kernel(), unit.conv.bias, stride=2, padding=2))

    def fuse(self) -> None:
        """Rearrange the weights for good, so that an exported graph starts with a plain convolution."""
        conv = self.conv.conv
        conv.weight = nn.Parameter(self._kernel(), requires_grad=False)
        conv.in_channels, conv.kernel_size, conv.stride, conv.padding = 3, (6, 6), (2, 2), (2, 2)

    def _kernel(self) -> Tensor:
        """A 3×3 convolution of the patches is a 6×6 one of the image, so the weights move instead of the pixels."""
        conv = self.conv.conv
        if conv.in_channels == 3:
            return conv.weight
        return conv.weight.unflatten(1, (2, 2, 3)).permute(0, 3, 4, 2, 5, 1).reshape(-1, 3, 6, 6)


class Bottleneck(nn.Module):
    """A 1×1 and a 3×3 unit of the same width, with or without a residual connection."""

    def __init__(self, channels: int, *, residual: bool, act: Activation, depthwise: bool) -> None:
        super().__init__()
        self.conv1 = ConvUnit(channels, channels, 1, act=act)
        self.conv2 = conv3x3(channels, channels, act=act, depthwise=depthwise)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x))
        return x + y if self.residual else y


class CSPBlock(nn.Module):
    """Half of the width passes through bottlenecks, and half goes around them."""

    def __init__(
        self, inputs: int, outputs: int, repeats: int, *, residual: bool, act: Activation, depthwise: bool
    ) -> None:
        super().__init__()
        half = outputs // 2
        self.conv1 = ConvUnit(inputs, half, 1, act=act)
        self.conv2 = ConvUnit(inputs, half, 1, act=act)
        self.conv3 = ConvUnit(2 * half, outputs, 1, act=act)
        self.m = nn.Sequential(
            *(Bottleneck(half, residual=residual, act=act, depthwise=depthwise) for _ in range(repeats))
        )

    def forward(self, x: Tensor) -> Tensor:
        halves = [self.m(self.conv1(x)), self.conv2(x)]
        if torch.is_autocast_enabled("cpu"):
            # Each half's gradient is a slice of the channels, on which SiLU's bf16 kernel is up to eight times slower.
            for half in halves:
                if half.requires_grad:
                    half.register_hook(Tensor.clone)
        return self.conv3(torch.cat(halves, dim=1))


class SPP(nn.Module):
    """Max-pools of 5, 9 and 13, computed as a pool of 5 applied three times."""

    def __init__(self, inputs: int, outputs: int, *, act: Activation) -> None:
        super().__init__()
        self.conv1 = ConvUnit(inputs, inputs // 2, 1, act=act)
        self.conv2 = ConvUnit(4 * (inputs // 2), outputs, 1, act=act)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.conv1(x)]
        for _ in range(3):
            maps.append(max_pool2d(maps[-1], 5, stride=1, padding=2))
        return self.conv2(torch.cat(maps, dim=1))


class DarknetResidual(nn.Module):
    """YOLOv3's residual block: 1×1 to half the width, and 3×3 back."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layer1 = ConvUnit(channels, channels // 2, 1, act="lrelu")
        self.layer2 = ConvUnit(channels // 2, channels, 3, act="lrelu")

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layer2(self.layer1(x))
