"""A head of another layout, in the manner of FCOS: no objectness, and a box as the distances to its four sides.

Only its `decode` and its loss know that layout. Training, resuming, evaluation and export need nothing more.
"""

import math

import torch
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from detector.exp import Nano
from detector.models import YOLOPAFPN, DetectionModel, Grid, Roles, pack_decoded


def points_of(grid: Grid) -> tuple[Tensor, Tensor]:
    """Return the (anchors, 2) centres of the cells in pixels, and their (anchors, 1) strides."""
    cells, strides = grid.anchors.split(2, dim=1)
    return (cells + 0.5) * strides, strides


def read(raw: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Turn a raw output into (batch, anchors, classes) logits and (batch, anchors, 4) corner boxes."""
    output, (points, strides) = raw.float().transpose(1, 2), points_of(grid)
    distances = output[..., -4:].clamp(max=8).exp() * strides
    return output[..., :-4], torch.cat([points - distances[..., :2], points + distances[..., 2:]], dim=2)


class DistanceModel(DetectionModel):
    """Gives (batch, classes + 4, anchors): class logits, then the logarithms of the distances in strides."""

    roles = Roles(backbone=("backbone.backbone",), classes=("classes",), outputs=("classes", "distances"))

    def __init__(self, neck: YOLOPAFPN, num_classes: int, width: int = 64) -> None:
        super().__init__()
        self.backbone, self.num_classes = neck, num_classes
        self.towers = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.SiLU()
            )
            for inputs in neck.out_channels
        )
        self.classes, self.distances = nn.Conv2d(width, num_classes, 1), nn.Conv2d(width, 4, 1)
        nn.init.constant_(self.classes.bias, math.log(0.01))

    def forward(self, images: Tensor) -> Tensor:
        maps = [tower(features) for tower, features in zip(self.towers, self.backbone(images), strict=True)]
        return torch.cat(
            [torch.cat([self.classes(x), self.distances(x)], dim=1).flatten(2) for x in maps], dim=2
        )

    def decode(self, raw: Tensor, grid: Grid) -> Tensor:
        logits, corners = read(raw, grid)
        start, end = corners[..., :2], corners[..., 2:]
        return pack_decoded(torch.cat([(start + end) / 2, end - start], dim=2), logits.sigmoid())


class DistanceLoss(nn.Module):
    """Each anchor learns the smallest box that it lies in, near whose centre it is, and that suits its level."""

    def forward(
        self, raw: Tensor, targets: Tensor, counts: Tensor, grid: Grid, use_l1: bool
    ) -> dict[str, Tensor]:
        (logits, predicted), (points, strides) = read(raw, grid), points_of(grid)
        centres, sides = targets[:, :, None, 1:3], targets[:, :, None, 3:]
        # Each table is (batch, boxes, anchors). Padding has no size, so no anchor lies in it.
        near = ((points - centres).abs() < (sides / 2).minimum(1.5 * strides)).all(dim=3)
        level = (sides.amax(dim=3) / 4).clamp(strides.min(), strides.max())
        suits = (level / strides[:, 0]).log2().abs() <= 0.5
        area, row = sides.prod(dim=3).where(near & suits, torch.inf).min(dim=1)

        positive = area.isfinite()
        truth = targets.gather(1, row[..., None].expand(-1, -1, 5))
        wanted = torch.zeros_like(logits).scatter(2, truth[..., :1].long(), positive[..., None].float())
        corners = torch.cat(
            [truth[..., 1:3] - truth[..., 3:] / 2, truth[..., 1:3] + truth[..., 3:] / 2], dim=2
        )
        positives = positive.sum().clamp(min=1)
        return {
            "cls": sigmoid_focal_loss(logits, wanted, reduction="sum") / positives,
            "giou": 2 * (generalized_box_iou_loss(predicted, corners) * positive).sum() / positives,
        }


class Exp(Nano):
    data_dir = "datasets/bccd"
    max_epoch = 30

    def get_model(self) -> DetectionModel:
        return DistanceModel(YOLOPAFPN(self.depth, self.width, depthwise=self.depthwise), self.num_classes)

    def get_loss(self) -> nn.Module:
        return DistanceLoss()
