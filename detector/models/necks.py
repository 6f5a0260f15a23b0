"""Necks. As in YOLOX, a neck holds its backbone, so it maps images to the head's three inputs."""

from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from detector.models.backbones import CSPDarknet, Darknet53
from detector.models.blocks import Activation, ConvUnit, CSPBlock, conv3x3


class YOLOPAFPN(nn.Module):
    """YOLOX's neck, a path-aggregation feature pyramid: a top-down pass, then a bottom-up one.

    It maps (batch, 3, height, width) images to feature maps at strides 8, 16 and 32, of `out_channels` widths.

    `backbone` replaces CSPDarknet with any module that gives three feature maps and has `out_channels`.
    """

    def __init__(
        self,
        depth: float = 1.0,
        width: float = 1.0,
        *,
        depthwise: bool = False,
        act: Activation = "silu",
        backbone: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if backbone is None:
            backbone = CSPDarknet(depth, width, depthwise=depthwise, act=act)
        self.backbone = backbone
        in3, in4, in5 = cast(tuple[int, int, int], backbone.out_channels)
        c3, c4, c5 = self.out_channels = (int(256 * width), int(512 * width), int(1024 * width))
        halve = partial(conv3x3, stride=2, act=act, depthwise=depthwise)
        block = partial(CSPBlock, repeats=round(3 * depth), residual=False, act=act, depthwise=depthwise)
        self.lateral_conv0 = ConvUnit(in5, c4, 1, act=act)
        self.C3_p4 = block(c4 + in4, c4)
        self.reduce_conv1 = ConvUnit(c4, c3, 1, act=act)
        self.C3_p3 = block(c3 + in3, c3)
        self.bu_conv2 = halve(c3, c3)
        self.C3_n3 = block(2 * c3, c4)
        self.bu_conv1 = halve(c4, c4)
        self.C3_n4 = block(2 * c4, c5)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.merge(*self.backbone(images))

    def merge(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Mix the backbone's three feature maps into the head's three."""
        coarse = self.lateral_conv0(coarse)
        middle = self.reduce_conv1(self.C3_p4(_upsample_onto(coarse, middle)))
        fine = self.C3_p3(_upsample_onto(middle, fine))
        middle = self.C3_n3(torch.cat([self.bu_conv2(fine), middle], dim=1))
        coarse = self.C3_n4(torch.cat([self.bu_conv1(middle), coarse], dim=1))
        return fine, middle, coarse


class YOLOFPN(nn.Module):
    """YOLOv3's neck on Darknet53: top-down only."""

    def __init__(self) -> None:
        super().__init__()
        unit = partial(ConvUnit, act="lrelu")

        def five_units(inputs: int, c: int) -> nn.Module:
            return nn.Sequential(
                unit(inputs, c, 1), unit(c, 2 * c, 3), unit(2 * c, c, 1), unit(c, 2 * c, 3), unit(2 * c, c, 1)
            )

        self.out_channels = (128, 256, 512)
        self.backbone = Darknet53()
        self.out1_cbl = unit(512, 256, 1)
        self.out1 = five_units(256 + 512, 256)
        self.out2_cbl = unit(256, 128, 1)
        self.out2 = five_units(128 + 256, 128)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.merge(*self.backbone(images))

    def merge(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Mix the backbone's three feature maps into the head's three."""
        middle = self.out1(_upsample_onto(self.out1_cbl(coarse), middle))
        fine = self.out2(_upsample_onto(self.out2_cbl(middle), fine))
        return fine, middle, coarse


def _upsample_onto(coarse: Tensor, fine: Tensor) -> Tensor:
    # Autocast would widen the copy to fp32 on CUDA, and the concatenation with it.
    upsampled = interpolate(coarse, scale_factor=2.0, mode="nearest").to(fine.dtype)
    return torch.cat([upsampled, fine], dim=1)
