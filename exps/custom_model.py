"""A custom backbone under YOLOX's neck and head, trained with a custom loss."""

from itertools import pairwise

from torch import Tensor, nn

from detector.exp import Nano
from detector.losses import YOLOXLoss
from detector.models import YOLOPAFPN, YOLOX, YOLOXHead


class PlainBackbone(nn.Module):
    """A backbone gives feature maps at strides 8, 16 and 32, and states their widths."""

    out_channels = (64, 128, 256)

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())
            for inputs, outputs in pairwise((3, 16, 32, *self.out_channels))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[-3:]


class HeavierObjectness(YOLOXLoss):
    """A loss gives named terms. Each is logged, and their sum is minimised."""

    def forward(self, *inputs: object) -> dict[str, Tensor]:
        terms = super().forward(*inputs)
        return terms | {"obj": 2 * terms["obj"]}


class Exp(Nano):
    data_dir = "datasets/bccd"
    max_epoch = 30

    def get_model(self) -> YOLOX:
        neck = YOLOPAFPN(self.depth, self.width, backbone=PlainBackbone())
        return YOLOX(neck, YOLOXHead(self.num_classes, neck.out_channels, self.width))

    def get_loss(self) -> nn.Module:
        return HeavierObjectness()
