"""Necks. As in YOLOX, a neck holds its backbone, so it maps images to the head's inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from detector.errors import SettingError
from detector.models.architectures import STRIDES
from detector.models.backbones import CSPDarknet, Darknet53, backbone_strides
from detector.models.blocks import Activation, ConvUnit, CSPBlock, conv3x3

LEVELS = {4: "finest", 8: "fine", 16: "middle", 32: "coarse", 64: "coarsest"}
"""The strides that a neck can give, with the names of their layers."""

_CORRECTION_GAIN = 0.25
"""A new level starts near its neighbour, so that a copy of the neighbour's head can read it."""


class Neck(nn.Module):
    """Map (batch, 3, height, width) images to feature maps at `strides`, of `out_channels` widths.

    The published levels are 8, 16 and 32. One at 4 or 64 is its neighbour, resampled, plus a learnt correction.
    It feeds nothing back, so trained weights compute what they did.
    """

    def __init__(self, backbone: nn.Module, strides: Sequence[int]) -> None:
        super().__init__()
        self.backbone, self.strides = backbone, tuple(strides)
        if 16 not in strides or self.strides != tuple(s for s in LEVELS if min(strides) <= s <= max(strides)):
            raise SettingError(
                f"strides is {','.join(map(str, strides))}, but must be neighbours among 4, 8, 16, 32 and 64 that "
                "include 16, such as 4,8,16,32 or 16,32."
            )
        widths, needed = cast(Sequence[int], backbone.out_channels), backbone_strides(strides)
        if len(widths) != len(needed):
            raise SettingError(
                f"The neck needs maps at strides {needed}, but the backbone's out_channels has {len(widths)}."
            )
        self.in_widths = dict(zip(needed, widths, strict=True))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.merge(*self.backbone(images))

    def merge(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Mix the backbone's feature maps into the head's."""
        maps = self._pyramid(*inputs[-3:])
        if 4 in self.strides:
            upsampled = _upsample(maps[8], inputs[0])
            maps[4] = upsampled + self.finest(torch.cat([upsampled, inputs[0]], dim=1))
        if 64 in self.strides:
            pooled = max_pool2d(maps[32], 3, stride=2, padding=1)
            maps[64] = pooled + self.coarsest(pooled)
        return tuple(maps[stride] for stride in self.strides)

    def _pyramid(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> dict[int, Tensor]:
        """Return the published levels by stride, as far as they are needed."""
        raise NotImplementedError

    def _add_levels(self, widths: Sequence[int], block: Callable[[int, int], CSPBlock]) -> None:
        """Complete a pyramid whose published levels have these widths."""
        fine, middle, coarse = widths
        by_stride = dict(zip(LEVELS, (fine, fine, middle, coarse, coarse), strict=True))
        self.out_channels = tuple(by_stride[stride] for stride in self.strides)
        if 4 in self.strides:
            self.finest = _faint(block(fine + self.in_widths[4], fine))
        if 64 in self.strides:
            self.coarsest = _faint(block(coarse, coarse))


class YOLOPAFPN(Neck):
    """YOLOX's neck, a path-aggregation feature pyramid: a top-down pass, then a bottom-up one.

    `backbone` replaces CSPDarknet with any module that has `out_channels` and gives feature maps at strides 8, 16
    and 32, after one at 4 if `strides` has that.
    """

    def __init__(
        self,
        depth: float = 1.0,
        width: float = 1.0,
        *,
        depthwise: bool = False,
        act: Activation = "silu",
        backbone: nn.Module | None = None,
        strides: Sequence[int] = STRIDES,
    ) -> None:
        if backbone is None:
            backbone = CSPDarknet(
                depth, width, depthwise=depthwise, act=act, strides=backbone_strides(strides)
            )
        super().__init__(backbone, strides)
        in3, in4, in5 = (self.in_widths[stride] for stride in STRIDES)
        c3, c4, c5 = int(256 * width), int(512 * width), int(1024 * width)
        halve = partial(conv3x3, stride=2, act=act, depthwise=depthwise)
        block = partial(CSPBlock, repeats=round(3 * depth), residual=False, act=act, depthwise=depthwise)
        self.lateral_conv0 = ConvUnit(in5, c4, 1, act=act)
        self.C3_p4 = block(c4 + in4, c4)
        self.reduce_conv1 = ConvUnit(c4, c3, 1, act=act)
        self.C3_p3 = block(c3 + in3, c3)
        self.bu_conv2 = halve(c3, c3)
        self.C3_n3 = block(2 * c3, c4)
        if 32 in strides:
            self.bu_conv1 = halve(c4, c4)
            self.C3_n4 = block(2 * c4, c5)
        self._add_levels((c3, c4, c5), block)

    def _pyramid(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> dict[int, Tensor]:
        coarse = self.lateral_conv0(coarse)
        middle = self.reduce_conv1(self.C3_p4(_upsample_onto(coarse, middle)))
        maps = {8: self.C3_p3(_upsample_onto(middle, fine))}
        maps[16] = self.C3_n3(torch.cat([self.bu_conv2(maps[8]), middle], dim=1))
        if 32 in self.strides:
            maps[32] = self.C3_n4(torch.cat([self.bu_conv1(maps[16]), coarse], dim=1))
        return maps


class YOLOFPN(Neck):
    """YOLOv3's neck on Darknet53: top-down only."""

    def __init__(self, strides: Sequence[int] = STRIDES) -> None:
        super().__init__(Darknet53(backbone_strides(strides)), strides)
        unit = partial(ConvUnit, act="lrelu")

        def five_units(inputs: int, c: int) -> nn.Module:
            return nn.Sequential(
                unit(inputs, c, 1), unit(c, 2 * c, 3), unit(2 * c, c, 1), unit(c, 2 * c, 3), unit(2 * c, c, 1)
            )

        self.out1_cbl = unit(512, 256, 1)
        self.out1 = five_units(256 + 512, 256)
        if 8 in strides:
            self.out2_cbl = unit(256, 128, 1)
            self.out2 = five_units(128 + 256, 128)
        block = partial(CSPBlock, repeats=1, residual=False, act="lrelu", depthwise=False)
        self._add_levels((128, 256, 512), block)

    def _pyramid(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> dict[int, Tensor]:
        maps = {32: coarse, 16: self.out1(_upsample_onto(self.out1_cbl(coarse), middle))}
        if 8 in self.strides:
            maps[8] = self.out2(_upsample_onto(self.out2_cbl(maps[16]), fine))
        return maps


def _faint(block: CSPBlock) -> CSPBlock:
    nn.init.constant_(cast(Tensor, block.conv3.bn.weight), _CORRECTION_GAIN)
    return block


def _upsample(coarse: Tensor, fine: Tensor) -> Tensor:
    # Autocast would widen the copy to fp32 on CUDA, and the concatenation with it.
    return interpolate(coarse, scale_factor=2.0, mode="nearest").to(fine.dtype)


def _upsample_onto(coarse: Tensor, fine: Tensor) -> Tensor:
    return torch.cat([_upsample(coarse, fine), fine], dim=1)
