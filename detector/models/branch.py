"""What a task adds to the network and to the loss."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from detector.models.grid import Grid
from detector.models.head import YOLOXHead

Outputs = tuple[Tensor, ...]
"""A network's outputs: that of the head, then a branch's (batch, anchors, ...) and any maps that it has."""


class Overlap(NamedTuple):
    """What takes the place of the boxes' IoU, in assigning anchors and in the loss."""

    predicted: Tensor
    """(batch, anchors, columns)."""
    true: Tensor
    """(batch, objects, columns)."""
    of: Callable[[Tensor, Tensor], Tensor]
    """Gives the overlap of such rows, which broadcast, from 0 to 1. With a row of zeros it is 0."""


class Positives(NamedTuple):
    """The anchors that learn an object, as (batch, slots, ...). An image's real ones come first."""

    anchors: Tensor
    objects: Tensor
    """The row of each one's object in the batch."""
    boxes: Tensor
    """That object's centre and sides."""
    weights: Tensor
    """Each one's share of a term, which is 0 in the padding."""
    counts: Tensor
    """(batch,): how many are real."""


class ShapeLoss(ABC):
    """A task's part in the loss of one batch."""

    overlap: Overlap | None = None

    def box_targets(self, targets: Tensor) -> Tensor:
        """Return the classes, centres and sides that the head is to give."""
        return targets

    @abstractmethod
    def terms(self, positives: Positives) -> dict[str, Tensor]:
        """Return the task's own terms, as scalars."""


class Branch(nn.Module, ABC):
    """A tower beside each of the head's, which gives `columns` numbers at every anchor.

    It reads the neck and changes nothing in the head, so a box checkpoint fits whole, and finds what it did.
    """

    def __init__(self, head: YOLOXHead, columns: int) -> None:
        super().__init__()
        self.width = cast(nn.Conv2d, head.reg_preds[0]).in_channels
        self.towers = copy.deepcopy(_box_towers(head))
        self.preds = nn.ModuleList(nn.Conv2d(self.width, columns, 1) for _ in self.towers)
        for parameter in self.preds.parameters():
            nn.init.zeros_(parameter)

    def start_from(self, head: YOLOXHead) -> None:
        """Give the towers the weights of a trained head's box towers, which already know where an object ends."""
        self.towers.load_state_dict(_box_towers(head).state_dict())

    def forward(self, maps: Sequence[Tensor]) -> Outputs:
        return (self.predict([tower(each) for tower, each in zip(self.towers, maps, strict=True)]),)

    def predict(self, features: Sequence[Tensor]) -> Tensor:
        """Map the towers' features to (batch, anchors, columns)."""
        levels = (layer(each) for layer, each in zip(self.preds, features, strict=True))
        return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)

    @abstractmethod
    def decode(self, raw: Outputs, boxes: Tensor, grid: Grid) -> Outputs:
        """Return the objects' upright boxes and then the runner's further inputs, given the head's decoded boxes."""

    @abstractmethod
    def signature(self, shapes: Outputs, boxes: Tensor, grid: Grid) -> Tensor:
        """Return (batch, objects, n) numbers that change smoothly with decoded shapes, whose objects have these boxes.

        Two lie about as far apart as the shapes do, in shares of the object's size. Exports are checked by that.
        """

    @abstractmethod
    def loss(self, raw: Outputs, truth: Tensor, grid: Grid) -> ShapeLoss:
        """Set the network's fp32 outputs against a batch's `shapes`."""


def _box_towers(head: YOLOXHead) -> nn.ModuleList:
    return nn.ModuleList(map(nn.Sequential, head.stems, head.reg_convs))
