"""Box geometry on tensors whose last axis is a box. Leading axes broadcast."""

import torch
from torch import Tensor


def to_corners(boxes: Tensor) -> Tensor:
    """(centre x, centre y, width, height) to (x1, y1, x2, y2)."""
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centre - half, centre + half], dim=-1)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union of corner boxes; 0 where both are empty."""
    # One coordinate at a time: a trailing axis of two would defeat vectorisation on large broadcasts.
    ax1, ay1, ax2, ay2 = first.movedim(-1, 0).contiguous()
    bx1, by1, bx2, by2 = second.movedim(-1, 0).contiguous()
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    overlap = width * height
    return overlap / ((ax2 - ax1) * (ay2 - ay1) + 1e-16 + (bx2 - bx1) * (by2 - by1) - overlap)
