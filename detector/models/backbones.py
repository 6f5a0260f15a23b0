"""Backbones: images to feature maps at strides 8, 16 and 32, whose widths are `out_channels`."""

from functools import partial

from torch import Tensor, nn

from detector.models.blocks import (
    SPP,
    Activation,
    ConvUnit,
    CSPBlock,
    DarknetResidual,
    Focus,
    Fp32SeparableUnit,
    conv3x3,
)


class _Darknet(nn.Module):
    out_channels: tuple[int, int, int]
    stem: nn.Module
    dark2: nn.Module
    dark3: nn.Module
    dark4: nn.Module
    dark5: nn.Module

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.dark3(self.dark2(self.stem(images)))
        middle = self.dark4(fine)
        return fine, middle, self.dark5(middle)


class CSPDarknet(_Darknet):
    """YOLOX's backbone. It maps (batch, 3, height, width) images to feature maps at strides 8, 16 and 32."""

    def __init__(
        self, depth: float = 1.0, width: float = 1.0, *, depthwise: bool = False, act: Activation = "silu"
    ) -> None:
        super().__init__()
        c, n = int(64 * width), max(round(3 * depth), 1)
        halve = partial(conv3x3, stride=2, act=act, depthwise=depthwise)
        block = partial(CSPBlock, act=act, depthwise=depthwise)
        self.out_channels = (4 * c, 8 * c, 16 * c)
        self.stem = Focus(c, act=act)
        # With trained weights, this one separable unit makes half of bf16's error in the outputs.
        first = Fp32SeparableUnit(c, 2 * c, 2, act=act) if depthwise else halve(c, 2 * c)
        self.dark2 = nn.Sequential(first, block(2 * c, 2 * c, n, residual=True))
        self.dark3 = nn.Sequential(halve(2 * c, 4 * c), block(4 * c, 4 * c, 3 * n, residual=True))
        self.dark4 = nn.Sequential(halve(4 * c, 8 * c), block(8 * c, 8 * c, 3 * n, residual=True))
        self.dark5 = nn.Sequential(
            halve(8 * c, 16 * c), SPP(16 * c, 16 * c, act=act), block(16 * c, 16 * c, n, residual=False)
        )


class Darknet53(_Darknet):
    """YOLOv3's backbone, with SPP at its end. It maps images to feature maps at strides 8, 16 and 32."""

    def __init__(self) -> None:
        super().__init__()
        unit = partial(ConvUnit, act="lrelu")

        def stage(inputs: int, repeats: int) -> list[nn.Module]:
            return [unit(inputs, 2 * inputs, 3, 2), *(DarknetResidual(2 * inputs) for _ in range(repeats))]

        self.out_channels = (256, 512, 512)
        self.stem = nn.Sequential(unit(3, 32, 3), *stage(32, 1))
        self.dark2 = nn.Sequential(*stage(64, 2))
        self.dark3 = nn.Sequential(*stage(128, 8))
        self.dark4 = nn.Sequential(*stage(256, 8))
        self.dark5 = nn.Sequential(
            *stage(512, 4),
            unit(1024, 512, 1),
            unit(512, 1024, 3),
            SPP(1024, 512, act="lrelu"),
            unit(512, 1024, 3),
            unit(1024, 512, 1),
        )
