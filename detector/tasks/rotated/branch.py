"""Predicting rotated boxes, and their Gaussian loss.

An angle jumps where it wraps, and where width and height trade places, so none is regressed. A box's `stretch` is
ln(width / height) × (cos 2θ, sin 2θ), which is smooth everywhere. Its first part is ln(width / height) of an upright
box, so the head's own outputs give it, and the branch adds the second. A square has no stretch, and so no Gaussian
shows its angle. Its `grain`, (cos 4θ, sin 4θ), does.
"""

import torch
from torch import Tensor

from detector.models import Grid, YOLOXHead
from detector.models.branch import Branch, Outputs, Overlap, Positives, ShapeLoss
from detector.models.grid import take

_STRETCH_SAYS = 4.0
"""How much the squared stretch counts for the angle, beside the grain: as much at a ratio of 5 to 3."""
_LARGEST_LOG = 10.0
"""Beyond it, an untrained model's covariances would overflow."""
_ANGLE_WEIGHT = 1.0


class RotatedBranch(Branch):
    """It starts at zero, which means the head's upright boxes."""

    def __init__(self, head: YOLOXHead) -> None:
        super().__init__(head, 3)

    def decode(self, raw: Outputs, boxes: Tensor, grid: Grid) -> Outputs:
        """Return the upright boxes around the rotated ones, and those as (batch, anchors, 5)."""
        along = raw[0][..., 2:3] - raw[0][..., 3:4]
        across, grain = raw[1][..., :1], raw[1][..., 1:]
        # Joined and split again, since ncnn's converter crashes on all this as one expression.
        squared = torch.cat([along**2 - across**2, 2 * along * across], dim=-1)
        cos, sin = (grain + _STRETCH_SAYS * squared).chunk(2, dim=-1)
        angle = torch.atan2(sin, cos + 1) / 4
        change = ((along * (2 * angle).cos() + across * (2 * angle).sin() - along) / 2).exp()
        width, height = boxes[..., 2:3] * change, boxes[..., 3:4] / change
        cos, sin = angle.cos(), angle.sin().abs()
        upright = torch.cat([boxes[..., :2], width * cos + height * sin, width * sin + height * cos], dim=-1)
        return upright, torch.cat([boxes[..., :2], width, height, angle], dim=-1)

    def signature(self, shapes: Outputs, boxes: Tensor, grid: Grid) -> Tensor:
        """It is the same for a quarter turn with swapped sides, between which rounding may choose."""
        [rotated] = shapes
        (log_width, log_height), angles = (
            rotated[..., 2:4].clamp(min=1).log().split(1, dim=2),
            rotated[..., 4],
        )
        size, stretch = (log_width + log_height) / 2, (log_width - log_height) * _direction(2 * angles)
        return torch.cat(
            [rotated[..., :2] / boxes[..., 2:], size, stretch / 2, _direction(4 * angles) / 8], dim=2
        )

    def loss(self, raw: Outputs, truth: Tensor, grid: Grid) -> ShapeLoss:
        return RotatedLoss(raw, truth, grid)


class RotatedLoss(ShapeLoss):
    """Boxes are assigned and regressed by the overlap of their Gaussians, and the angle has a term of its own."""

    def __init__(self, raw: Outputs, truth: Tensor, grid: Grid) -> None:
        self.raw, self.centres, angles = raw[1], truth[..., :2], truth[..., 4]
        log_width, log_height = truth[..., 2:4].clamp(min=1e-2).log().unbind(-1)
        self.size = (log_width + log_height) / 2
        self.stretch = (log_width - log_height)[..., None] * _direction(2 * angles)
        self.grain = _direction(4 * angles)

        cells, strides = grid.anchors[:, :2], grid.anchors[:, 2:]
        log_width, log_height = (raw[0][..., 2:4] + strides.log()).unbind(-1)
        stretch = torch.stack([log_width - log_height, self.raw[..., 0]], dim=-1)
        predicted = gaussians((raw[0][..., :2] + cells) * strides, (log_width + log_height) / 2, stretch)
        self.overlap = Overlap(predicted, gaussians(self.centres, self.size, self.stretch), gaussian_overlap)

    def box_targets(self, targets: Tensor) -> Tensor:
        half = self.stretch[..., 0] / 2
        sides = torch.stack([self.size + half, self.size - half], dim=-1).exp()
        return torch.cat([targets[..., :1], self.centres, sides], dim=-1)

    def terms(self, positives: Positives) -> dict[str, Tensor]:
        cos, sin = self.grain.unbind(-1)
        wanted = take(torch.stack([self.stretch[..., 1], cos - 1, sin], dim=-1), positives.objects)
        errors = (take(self.raw, positives.anchors) - wanted).abs().sum(2)
        return {"angle": _ANGLE_WEIGHT * (errors * positives.weights).sum()}


def gaussians(centres: Tensor, size: Tensor, stretch: Tensor) -> Tensor:
    """Return the Gaussians with the boxes' moments, as (..., 6): x, y, xx, yy, xy and the root of the determinant.

    `size` is the log of a box's mean side. The covariance is the matrix exponential of its size and stretch.
    """
    along, across = stretch.clamp(-_LARGEST_LOG / 2, _LARGEST_LOG / 2).unbind(-1)
    length = (along**2 + across**2 + 1e-6).sqrt()
    root = (2 * size.clamp(-_LARGEST_LOG, _LARGEST_LOG)).exp() / 12
    even, odd = root * length.cosh(), root * length.sinh() / length
    return torch.stack(
        [*centres.unbind(-1), even + odd * along, even - odd * along, odd * across, root], dim=-1
    )


def gaussian_overlap(first: Tensor, second: Tensor) -> Tensor:
    """Return ProbIoU (Llerena et al., 2021), squared, which brings it near the IoU of the boxes."""
    (x, y, xx, yy, xy, root), other = first.movedim(-1, 0).contiguous(), second.movedim(-1, 0).contiguous()
    x, y, xx, yy, xy = x - other[0], y - other[1], xx + other[2], yy + other[3], xy + other[4]
    least = 4 * root * other[5] + 1e-12
    determinant = (xx * yy - xy**2).maximum(least)
    distance = (yy * x**2 + xx * y**2 - 2 * xy * x * y).clamp(min=0) / (4 * determinant + 1e-6)
    bhattacharyya = distance + ((determinant + 1e-6).log() - least.log()) / 2
    return (1 - (1 - (-bhattacharyya).exp()).clamp(min=1e-5).sqrt()) ** 2


def _direction(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], dim=-1)
