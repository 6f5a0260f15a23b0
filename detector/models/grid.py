"""Where the anchors lie, and what a raw output at each of them means."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    """The anchors of one input size: levels from fine to coarse, each row by row."""

    levels: tuple[tuple[int, int, int], ...]
    """Each level's stride, rows and columns."""
    anchors: Tensor
    """(anchors, 3): column, row, stride."""

    @classmethod
    def of(cls, size: Sequence[int], strides: Sequence[int], device: torch.device) -> Self:
        levels = tuple((stride, size[0] // stride, size[1] // stride) for stride in strides)
        anchors = []
        for stride, rows, columns in levels:
            cell = torch.arange(rows * columns, device=device)
            anchors.append(torch.stack([cell % columns, cell // columns, torch.full_like(cell, stride)], -1))
        return cls(levels, torch.cat(anchors).float())


def decode(raw: Tensor, anchors: Tensor) -> Tensor:
    """Raw box outputs as centre x, centre y, width and height in pixels."""
    centre, size = raw[..., :2] + anchors[..., :2], raw[..., 2:4].exp()
    return torch.cat([centre, size], dim=-1) * anchors[..., 2:]


def encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    """The raw outputs that would decode to these boxes."""
    in_strides = boxes / anchors[..., 2:]
    return torch.cat([in_strides[..., :2] - anchors[..., :2], (in_strides[..., 2:] + 1e-8).log()], dim=-1)
