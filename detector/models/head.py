"""The decoupled head."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from detector.models.blocks import Activation, ConvUnit, conv3x3


class YOLOXHead(nn.Module):
    """Feature maps to (batch, anchors, 5 + classes): box, objectness and classes, undecoded logits."""

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int],
        width: float = 1.0,
        *,
        strides: Sequence[int] = (8, 16, 32),
        depthwise: bool = False,
        act: Activation = "silu",
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.strides = tuple(strides)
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
    def initialize_priors(self, box_side: float, class_prob: float) -> None:
        """Start nearer the answer: boxes of this side around each anchor's centre, and classes this likely."""
        for classes, box, stride in zip(self.cls_preds, self.reg_preds, self.strides, strict=True):
            cast(Tensor, classes.bias).fill_(math.log(class_prob / (1 - class_prob)))
            if box_side:
                cast(Tensor, box.bias).copy_(torch.tensor([0.5, 0.5, *[math.log(box_side / stride)] * 2]))

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        levels = []
        for level, feature in enumerate(features):
            shared = self.stems[level](feature)
            box = self.reg_convs[level](shared)
            classes = self.cls_preds[level](self.cls_convs[level](shared))
            maps = self.reg_preds[level](box), self.obj_preds[level](box), classes
            levels.append(torch.cat([x.permute(0, 2, 3, 1) for x in maps], dim=3).flatten(1, 2))
        return torch.cat(levels, dim=1)
