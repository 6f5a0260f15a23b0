"""The decoupled head."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from detector.errors import SettingError
from detector.models.architectures import STRIDES
from detector.models.blocks import Activation, ConvUnit, conv3x3


class YOLOXHead(nn.Module):
    """Map feature maps to (batch, anchors, 5 + classes): the undecoded box, then objectness and class logits."""

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int],
        width: float = 1.0,
        *,
        strides: Sequence[int] = STRIDES,
        depthwise: bool = False,
        act: Activation = "silu",
    ) -> None:
        super().__init__()
        if len(strides) != len(in_channels):
            raise SettingError(
                f"The head has {len(in_channels)} maps in in_channels, but its strides are {tuple(strides)}. "
                "Give it a stride for each map."
            )
        self.num_classes = num_classes
        self.strides, self.act = tuple(strides), act
        c = int(256 * width)

        def tower() -> nn.Module:
            return nn.Sequential(*(conv3x3(c, c, act=act, depthwise=depthwise) for _ in range(2)))

        self.cls_convs = nn.ModuleList(tower() for _ in in_channels)
        self.reg_convs = nn.ModuleList(tower() for _ in in_channels)
        self.cls_preds = nn.ModuleList(nn.Conv2d(c, num_classes, 1) for _ in in_channels)
        self.reg_preds = nn.ModuleList(nn.Conv2d(c, 4, 1) for _ in in_channels)
        self.obj_preds = nn.ModuleList(nn.Conv2d(c, 1, 1) for _ in in_channels)
        self.stems = nn.ModuleList(ConvUnit(inputs, c, 1, act=act) for inputs in in_channels)
        self.initialize_biases(0.01)

    def initialize_biases(self, prior_prob: float) -> None:
        """Start every class and objectness score at this probability."""
        for layer in (*self.cls_preds, *self.obj_preds):
            nn.init.constant_(cast(Tensor, layer.bias), math.log(prior_prob / (1 - prior_prob)))

    @torch.no_grad()
    def initialize_boxes(self, side: float) -> None:
        """Start with squares of this side in pixels, each centred on its anchor."""
        for layer, stride in zip(self.reg_preds, self.strides, strict=True):
            log_side = math.log(side / stride)
            cast(Tensor, layer.bias).copy_(torch.tensor([0.5, 0.5, log_side, log_side]))

    @torch.no_grad()
    def initialize_classes(self, prior: float) -> None:
        """Start with this score everywhere. Random weights would send noise back into trained features."""
        for layer in self.cls_preds:
            cast(Tensor, layer.weight).zero_()
            cast(Tensor, layer.bias).fill_(math.log(prior / (1 - prior)))

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        levels = []
        for level, feature in enumerate(features):
            shared = self.stems[level](feature)
            box = self.reg_convs[level](shared)
            classes = self.cls_preds[level](self.cls_convs[level](shared))
            maps = self.reg_preds[level](box), self.obj_preds[level](box), classes
            levels.append(torch.cat([x.permute(0, 2, 3, 1) for x in maps], dim=3).flatten(1, 2))
        return torch.cat(levels, dim=1)
