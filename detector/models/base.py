"""What the rest of the package knows of a network."""

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from detector.models.architectures import STRIDES
from detector.models.blocks import ConvUnit, Focus
from detector.models.branch import Branch, Outputs
from detector.models.foundation import Foundation
from detector.models.grid import Grid
from detector.pixels import PixelFormat


class Roles(NamedTuple):
    """Which of a network's modules, by name, are treated apart in training."""

    backbone: tuple[str, ...] = ()
    """They learn at `backbone_lr_scale`."""
    classes: tuple[str, ...] = ()
    """Output layers with a row for each class. They learn at `class_lr_scale`, and rows carry over by class name."""
    outputs: tuple[str, ...] = ()
    """All output layers. Muon leaves them to AdamW."""
    adapter: tuple[str, ...] = ()
    """They read a foundation, and fit no other. They learn at `adapter_lr_scale`, whatever else they are."""
    branch: tuple[str, ...] = ()
    """They predict a task's shapes, and fit no other task. They learn at `branch_lr_scale`."""


class DetectionModel(nn.Module, ABC):
    """A network and the way to read its output. Only `decode` and the loss know the head's layout."""

    num_classes: int
    strides: tuple[int, ...] = STRIDES
    pixels = PixelFormat()
    """What it expects of its input."""
    roles = Roles()
    foundation: Foundation | None = None
    """The pretrained transformer that it runs frozen, whose weights are not in its state dict."""

    @property
    def branch(self) -> Branch | None:
        """What predicts the shapes of a task other than boxes. With one, a raw output is a tuple of `Outputs`."""
        return cast(Branch | None, self._modules.get("shapes"))

    @property
    def size_step(self) -> int:
        """What the sides of an input are multiples of."""
        return max(self.strides)

    @abstractmethod
    def forward(self, images: Tensor) -> Any:
        """Map (batch, 3, height, width) images in the `pixels` format to a raw output, in training and evaluation."""

    @abstractmethod
    def decode(self, raw: Tensor, grid: Grid) -> Tensor:
        """Decode a raw output to fp32 (batch, anchors, 5 + classes), as `pack_decoded` lays it out."""

    def outputs(self, raw: Any, grid: Grid) -> Outputs:
        """Decode all of a raw output: what `decode` gives, and then what the branch adds."""
        if self.branch is None:
            return (self.decode(raw, grid),)
        raw = tuple(output.float() for output in raw)
        decoded = self.decode(raw[0], grid)
        boxes, *shapes = self.branch.decode(raw, decoded[..., :4], grid)
        return torch.cat([boxes, decoded[..., 4:]], dim=-1), *shapes

    def initialize(self, box_side: float, class_prior: float) -> None:
        """Start a new head at the settings `box_prior` and `class_prior`, of which 0 leaves it as it was built."""

    def grid(self, images: Tensor) -> Grid:
        """Return the anchors that the output for these images refers to."""
        return Grid.of(images.shape[-2:], self.strides, images.device)

    def fused(self) -> Self:
        """Return a copy for inference alone, with BatchNorm folded into the convolutions."""
        model = copy.deepcopy(self).eval().requires_grad_(False)
        for unit in [module for module in model.modules() if isinstance(module, ConvUnit | Focus)]:
            unit.fuse()
        return model


def is_within(key: str, modules: tuple[str, ...]) -> bool:
    """Whether a weight of this name belongs to one of these modules."""
    return key.startswith(tuple(f"{module}." for module in modules))
