"""Where a network's anchors lie, and the columns of a decoded output, in whose order YOLOX's raw one is too."""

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
        """Build the grid for inputs of this (height, width). The last cell of a row or column may overhang."""
        levels = tuple((s, (size[0] + s - 1) // s, (size[1] + s - 1) // s) for s in strides)
        anchors = []
        for stride, rows, columns in levels:
            cell = torch.arange(rows * columns, device=device)
            anchors.append(torch.stack([cell % columns, cell // columns, torch.full_like(cell, stride)], -1))
        return cls(levels, torch.cat(anchors).float())


def pack_decoded(boxes: Tensor, classes: Tensor, objectness: Tensor | None = None) -> Tensor:
    """Lay out a decoded output: centre x, centre y, width and height in pixels, objectness, class probabilities.

    A detection's score is objectness × class probability, so a head without objectness leaves it out.
    """
    return torch.cat(
        [boxes, torch.ones_like(boxes[..., :1]) if objectness is None else objectness, classes], dim=-1
    )


def split(output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split a (..., 5 + classes) output, raw or decoded, into boxes (..., 4), objectness (..., 1) and classes."""
    return output[..., :4], output[..., 4:5], output[..., 5:]


def activate(raw: Tensor) -> Tensor:
    """Turn the logits of a raw output into probabilities, and leave its boxes as they are."""
    return torch.cat([raw[..., :4], raw[..., 4:].sigmoid()], dim=-1)


def with_decoded_boxes(output: Tensor, anchors: Tensor) -> Tensor:
    """Decode the boxes of an output, and leave its scores as they are."""
    return torch.cat([decode(output, anchors), output[..., 4:]], dim=-1)


def decode(raw: Tensor, anchors: Tensor) -> Tensor:
    """Return the (..., 4) boxes of a raw output as centre x, centre y, width and height in pixels."""
    centre, size = raw[..., :2] + anchors[..., :2], raw[..., 2:4].exp()
    return torch.cat([centre, size], dim=-1) * anchors[..., 2:]


def encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Return the (..., 4) raw outputs that would decode to these boxes."""
    in_strides = boxes / anchors[..., 2:]
    return torch.cat([in_strides[..., :2] - anchors[..., :2], (in_strides[..., 2:] + 1e-8).log()], dim=-1)


def take(table: Tensor, rows: Tensor) -> Tensor:
    """Pick each image's own rows from `table`, (batch, n, ...), by the indices in `rows`, (batch, ...)."""
    first = torch.arange(len(table), device=table.device)[:, None] * table.shape[1]
    picked = table.flatten(0, 1).index_select(0, (rows.flatten(1) + first).flatten())
    return picked.view(*rows.shape, *table.shape[2:])
