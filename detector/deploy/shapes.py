"""The shapes that a task predicts, as numbers that can be subtracted: to check an export, and to plan INT8."""

import torch
from torch import Tensor

from detector.models import Grid
from detector.models.branch import Branch, Outputs
from detector.models.grid import split, take

LEAST_SIDE = 4.0
"""In pixels. A smaller box would make its errors count without bound."""


def best_anchors(decoded: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the (batch, count) best scores in a decoded output, and their anchors."""
    _, objectness, classes = split(decoded.detach())
    scores, anchors = (objectness * classes).amax(dim=2).topk(min(count, decoded.shape[1]))
    return scores, anchors


def signatures(branch: Branch, outputs: Outputs, anchors: Tensor, reference: Tensor, grid: Grid) -> Tensor:
    """Return the `signature` of the shape at each of (batch, n) anchors, by its box in a decoded `reference`."""
    _, shapes, *maps = outputs
    boxes = take(split(reference.detach())[0], anchors)
    boxes = torch.cat([boxes[..., :2], boxes[..., 2:].clamp(min=LEAST_SIDE)], dim=2)
    return branch.signature((take(shapes, anchors), *maps), boxes, grid)
