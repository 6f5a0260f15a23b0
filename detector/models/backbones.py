"""Backbones: images to feature maps at `strides`, whose widths are `out_channels`."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from detector.models.architectures import STRIDES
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


def backbone_strides(strides: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of the maps that a neck needs to give these."""
    return (4, *STRIDES) if 4 in strides else STRIDES


class _Darknet(nn.Module):
    stem: nn.Module
    dark2: nn.Module
    dark3: nn.Module
    dark4: nn.Module
    dark5: nn.Module

    def __init__(self, widths: Sequence[int], strides: Sequence[int]) -> None:
        super().__init__()
        self._stages = [(4, 8, 16, 32).index(stride) for stride in strides]
        self.out_channels = tuple(widths[stage] for stage in self._stages)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = [self.dark2(self.stem(images))]
        for stage in (self.dark3, self.dark4, self.dark5):
            maps.append(stage(maps[-1]))
        return tuple(maps[stage] for stage in self._stages)


class CSPDarknet(_Darknet):
    """YOLOX's backbone. It maps (batch, 3, height, width) images to feature maps at `strides`."""

    def __init__(
        self,
        depth: float = 1.0,
        width: float = 1.0,
        *,
        depthwise: bool = False,
        act: Activation = "silu",
        strides: Sequence[int] = STRIDES,
    ) -> None:
        c, n = int(64 * width), max(round(3 * depth), 1)
        super().__init__((2 * c, 4 * c, 8 * c, 16 * c), strides)
        halve = partial(conv3x3, stride=2, act=act, depthwise=depthwise)
        block = partial(CSPBlock, act=act, depthwise=depthwise)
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
    """YOLOv3's backbone, with SPP at its end. It maps images to feature maps at `strides`."""

    def __init__(self, strides: Sequence[int] = STRIDES) -> None:
        super().__init__((128, 256, 512, 512), strides)
        unit = partial(ConvUnit, act="lrelu")

        def stage(inputs: int, repeats: int) -> list[nn.Module]:
            return [unit(inputs, 2 * inputs, 3, 2), *(DarknetResidual(2 * inputs) for _ in range(repeats))]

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
