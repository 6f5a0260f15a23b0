"""Predicting masks as prototypes with coefficients (Bolya et al., 2019), and their loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pixel_shuffle

from detector.models import Grid, YOLOXHead
from detector.models.architectures import STRIDES
from detector.models.blocks import ConvUnit
from detector.models.branch import Branch, Outputs, Positives, ShapeLoss
from detector.models.grid import take
from detector.tasks.masks import TARGET_SIDE, TARGET_SPAN

_PROTOTYPES = 32
_MOST_ANCHORS = 96
"""So many of an image's positive anchors learn their mask in a step, which bounds the memory."""
_MASK_WEIGHT = 6.0


class MaskBranch(Branch):
    """Each anchor gives the coefficients of its mask, and the image has prototypes.

    Those come from the published levels, at half of their finest stride. Finer ones would take four times the memory.
    """

    def __init__(self, head: YOLOXHead) -> None:
        super().__init__(head, _PROTOTYPES)
        merged = [stride for stride in head.strides if stride in STRIDES] or head.strides
        self._merged, self._stride = [head.strides.index(stride) for stride in merged], merged[0] / 2
        width = self.width
        self.prototypes = nn.Sequential(
            ConvUnit(width, width, 3, act=head.act),
            ConvUnit(width, width, 3, act=head.act),
            ConvUnit(width, 4 * _PROTOTYPES, 1, act=head.act),
        )

    def forward(self, maps: Sequence[Tensor]) -> Outputs:
        features = [tower(each) for tower, each in zip(self.towers, maps, strict=True)]
        merged, *others = (features[level] for level in reversed(self._merged))
        for finer in others:
            merged = finer + interpolate(merged, scale_factor=2.0)
        packed = self.prototypes(merged)
        if packed.requires_grad and torch.is_autocast_enabled("cpu") and not packed.is_contiguous():
            # The shuffle's gradient has another layout, in which the bf16 kernels before it take twice as long.
            packed.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
        return self.predict(features), pixel_shuffle(packed, 2)

    def decode(self, raw: Outputs, boxes: Tensor, grid: Grid) -> Outputs:
        """Return the boxes as they are, the coefficients, and the (batch, prototypes, height, width) prototypes."""
        return boxes, *raw[1:]

    def signature(self, shapes: Outputs, boxes: Tensor, grid: Grid) -> Tensor:
        coefficients, prototypes = shapes
        return _logits(coefficients, prototypes, boxes / self._stride).sigmoid().flatten(2) / (
            1.5 * TARGET_SIDE
        )

    def loss(self, raw: Outputs, truth: Tensor, grid: Grid) -> ShapeLoss:
        return MaskLoss(raw, truth, self._stride)


class MaskLoss(ShapeLoss):
    """Cross-entropy at a grid of points on each object. A small one thus learns edges finer than the prototypes."""

    def __init__(self, raw: Outputs, truth: Tensor, stride: float) -> None:
        _, self.coefficients, self.prototypes = raw
        self.truth, self.stride = truth, stride

    def terms(self, positives: Positives) -> dict[str, Tensor]:
        anchors, objects, boxes, weights, _ = _spread(positives, _MOST_ANCHORS)
        at_points = _logits(take(self.coefficients, anchors), self.prototypes, boxes / self.stride)
        signs = take(self.truth, objects)
        # On a CPU, `logsigmoid` takes five times as long.
        errors = -((signs * at_points).sigmoid() + 1e-30).log().mean((2, 3))
        has_mask = signs[..., 0, 0].abs()
        return {"mask": _MASK_WEIGHT * (errors * has_mask * weights).sum()}


def _spread(positives: Positives, most: int) -> Positives:
    """Return at most so many of each image's positives, evenly spaced, with the weight of all."""
    slots = torch.arange(min(positives.anchors.shape[1], most), device=positives.anchors.device)
    count = positives.counts[:, None].clamp(min=most)
    anchors, objects, boxes, weights = (take(column, slots * count // most) for column in positives[:4])
    return Positives(anchors, objects, boxes, weights * count / most, positives.counts.clamp(max=most))


def _logits(coefficients: Tensor, prototypes: Tensor, boxes: Tensor) -> Tensor:
    """Return (batch, n, side, side) logits at the points of each box's grid. Boxes are in the prototypes' cells."""
    height, width = prototypes.shape[2:]
    logits = (coefficients @ prototypes.flatten(2)).unflatten(2, (height, width))
    x, y, across, down = boxes.unbind(2)
    return _sampler(y, down, height) @ logits @ _sampler(x, across, width).mT


def _sampler(centres: Tensor, sides: Tensor, cells: int) -> Tensor:
    """Return (..., points, cells) weights that interpolate along one axis, at the points of each box's grid.

    As a product of matrices, sampling has a gradient that is deterministic, and exists on every device.
    """
    steps = (torch.arange(TARGET_SIDE, device=centres.device) + 0.5) / TARGET_SIDE - 0.5
    places = (centres[..., None] + TARGET_SPAN * sides[..., None] * steps - 0.5).clamp(0, cells - 1)
    return (1 - (places[..., None] - torch.arange(cells, device=centres.device)).abs()).clamp(min=0)
