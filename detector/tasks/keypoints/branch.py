"""Predicting keypoints, and their loss."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from detector.models import Grid, YOLOXHead
from detector.models.branch import Branch, Outputs, Positives, ShapeLoss
from detector.models.grid import decode, take
from detector.tasks.keypoints import SHARE_OF_BOX

_POINT_WEIGHT = 2.0


class KeypointBranch(Branch):
    """A point is placed from the predicted box's centre, in that box's sides, so one pose is one output at any size.

    The outputs are every point's x, then every y, then every logit.
    """

    sigmas: Tensor

    def __init__(self, head: YOLOXHead, sigmas: Sequence[float]) -> None:
        super().__init__(head, 3 * len(sigmas))
        self.register_buffer("sigmas", torch.tensor(sigmas), persistent=False)

    def decode(self, raw: Outputs, boxes: Tensor, grid: Grid) -> Outputs:
        """Return the boxes as they are, and (batch, anchors, points, 3) keypoints."""
        x, y, logits = _placed(raw[1], boxes)
        return boxes, torch.stack([x, y, logits.sigmoid()], dim=3)

    def signature(self, shapes: Outputs, boxes: Tensor, grid: Grid) -> Tensor:
        [points] = shapes
        places = points[..., :2] / boxes[:, :, None, 2:]
        return torch.cat([places, points[..., 2:] / 2], dim=3).flatten(2) / points.shape[2] ** 0.5

    def loss(self, raw: Outputs, truth: Tensor, grid: Grid) -> ShapeLoss:
        return KeypointLoss(raw, truth, grid, self.sigmas)


class KeypointLoss(ShapeLoss):
    """The distance in OKS's own units, under a logarithm: 1 - OKS would not pull at a point that is still far off."""

    def __init__(self, raw: Outputs, truth: Tensor, grid: Grid, sigmas: Tensor) -> None:
        self.raw, self.truth, self.grid, self.sigmas = raw, truth, grid, sigmas

    def terms(self, positives: Positives) -> dict[str, Tensor]:
        anchors, weights = positives.anchors, positives.weights
        own = take(self.raw[0].detach(), anchors).where(weights[..., None] > 0, 0)
        x, y, logits = _placed(take(self.raw[1], anchors), decode(own, self.grid.anchors[anchors]))
        true_x, true_y, visibility = take(self.truth, positives.objects).unbind(3)
        labelled = (visibility > 0).float()
        count = labelled.sum(2)

        area = (SHARE_OF_BOX * positives.boxes[..., 2:3] * positives.boxes[..., 3:4]).clamp(min=1)
        errors = ((x - true_x) ** 2 + (y - true_y) ** 2) / (2 * area * (2 * self.sigmas) ** 2)
        distances = ((errors + 1e-4).sqrt().log1p() * labelled).sum(2) / count.clamp(min=1)
        # An object without any point was labelled as a box, and says nothing of which can be seen.
        seen = binary_cross_entropy_with_logits(logits, labelled, reduction="none").mean(2) * (count > 0)
        return {"points": _POINT_WEIGHT * (distances * weights).sum(), "visible": (seen * weights).sum()}


def _placed(raw: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (..., points) x and y in pixels, and the logits."""
    x, y, logits = raw.chunk(3, dim=2)
    return boxes[..., 0:1] + x * boxes[..., 2:3], boxes[..., 1:2] + y * boxes[..., 3:4], logits
