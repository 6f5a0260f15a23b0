"""Stands in for `yolox.models.network_blocks`: our blocks, with the options and state-dict keys of YOLOX's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detector.compat.stock.arguments import stock_arguments
from detector.errors import SettingError
from detector.models import blocks


@stock_arguments
class SiLU(nn.SiLU):
    """What export scripts put in the place of torch's SiLU, which ONNX once lacked."""


def get_activation(name: str = "silu", inplace: bool = True) -> nn.Module:
    """Build the activation of this name."""
    if name == "silu":
        return nn.SiLU(inplace)
    if name == "relu":
        return nn.ReLU(inplace)
    if name == "lrelu":
        return nn.LeakyReLU(0.1, inplace)
    raise SettingError(f"YOLOX's stock blocks have no activation {name!r}, only silu, relu and lrelu.")


class _StandIn(type):
    """The stock networks are built of our own blocks, and a file that looks for YOLOX's must find those."""

    def __instancecheck__(cls, instance: object) -> bool:
        if cls.__module__ == __name__:
            return isinstance(instance, cls.__bases__[0])
        return super().__instancecheck__(instance)


@stock_arguments
class BaseConv(blocks.ConvUnit, metaclass=_StandIn):
    """Convolution, BatchNorm with torch's defaults, activation."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        ksize: int,
        stride: int,
        groups: int = 1,
        bias: bool = False,
        act: str = "silu",
    ) -> None:
        nn.Module.__init__(self)
        padding = (ksize - 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, ksize, stride, padding, groups=groups, bias=bias)
        self.bn = nn.BatchNorm2d(out_channels)
        self.act = get_activation(act, inplace=False)

    def fuse(self) -> None:
        """Fold BatchNorm into the convolution, unless a subclass may have put something between the two."""
        if type(self).forward is blocks.ConvUnit.forward and type(self.conv) is nn.Conv2d:
            super().fuse()


@stock_arguments
class DWConv(blocks.SeparableUnit, metaclass=_StandIn):
    """A depthwise unit, then a pointwise one."""

    def __init__(
        self, in_channels: int, out_channels: int, ksize: int, stride: int = 1, act: str = "silu"
    ) -> None:
        nn.Module.__init__(self)
        self.dconv = BaseConv(in_channels, in_channels, ksize, stride, groups=in_channels, act=act)
        self.pconv = BaseConv(in_channels, out_channels, 1, 1, act=act)


@stock_arguments
class Bottleneck(blocks.Bottleneck, metaclass=_StandIn):
    """A 1×1 unit to `expansion` times the width and a 3×3 unit, with a residual connection if the widths allow."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        shortcut: bool = True,
        expansion: float = 0.5,
        depthwise: bool = False,
        act: str = "silu",
    ) -> None:
        nn.Module.__init__(self)
        inner = int(out_channels * expansion)
        self.conv1 = BaseConv(in_channels, inner, 1, 1, act=act)
        self.conv2 = (DWConv if depthwise else BaseConv)(inner, out_channels, 3, 1, act=act)
        self.residual = self.use_add = shortcut and in_channels == out_channels


@stock_arguments
class CSPLayer(blocks.CSPBlock, metaclass=_StandIn):
    """Two branches of `expansion` times the width, one of which passes through `n` bottlenecks."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        n: int = 1,
        shortcut: bool = True,
        expansion: float = 0.5,
        depthwise: bool = False,
        act: str = "silu",
    ) -> None:
        nn.Module.__init__(self)
        inner = int(out_channels * expansion)
        self.conv1 = BaseConv(in_channels, inner, 1, 1, act=act)
        self.conv2 = BaseConv(in_channels, inner, 1, 1, act=act)
        self.conv3 = BaseConv(2 * inner, out_channels, 1, 1, act=act)
        self.m = nn.Sequential(*(Bottleneck(inner, inner, shortcut, 1, depthwise, act) for _ in range(n)))


@stock_arguments
class ResLayer(blocks.DarknetResidual, metaclass=_StandIn):
    """YOLOv3's residual block."""

    def __init__(self, in_channels: int) -> None:
        nn.Module.__init__(self)
        self.layer1 = BaseConv(in_channels, in_channels // 2, 1, 1, act="lrelu")
        self.layer2 = BaseConv(in_channels // 2, in_channels, 3, 1, act="lrelu")


@stock_arguments
class SPPBottleneck(blocks.SPP, metaclass=_StandIn):
    """Spatial pyramid pooling, with max-pools of any sizes."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_sizes: Sequence[int] = (5, 9, 13),
        activation: str = "silu",
    ) -> None:
        nn.Module.__init__(self)
        half = in_channels // 2
        self.conv1 = BaseConv(in_channels, half, 1, 1, act=activation)
        self.m = nn.ModuleList(nn.MaxPool2d(size, 1, size // 2) for size in kernel_sizes)
        self.conv2 = BaseConv(half * (1 + len(self.m)), out_channels, 1, 1, act=activation)

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.conv1(x)
        return self.conv2(torch.cat([reduced, *(pool(reduced) for pool in self.m)], dim=1))


@stock_arguments
class Focus(blocks.Focus, metaclass=_StandIn):
    """Each 2×2 patch becomes channels, column by column, for any number of channels and any kernel."""

    def __init__(
        self, in_channels: int, out_channels: int, ksize: int = 1, stride: int = 1, act: str = "silu"
    ) -> None:
        nn.Module.__init__(self)
        self.conv = BaseConv(4 * in_channels, out_channels, ksize, stride, act=act)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], dim=1))

    def fuse(self) -> None:
        """Leave the weights as they are, since this stem moves the pixels."""
