"""What the rest of the package knows of a network."""

import copy
from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from torch import Tensor, nn

from detector.models.blocks import ConvUnit, Focus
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


class DetectionModel(nn.Module, ABC):
    """A network and the way to read its output. Only `decode` and the loss know the head's layout."""

    num_classes: int
    strides: tuple[int, ...] = (8, 16, 32)
    pixels = PixelFormat()
    """What it expects of its input."""
    roles = Roles()
    foundation: Foundation | None = None
    """The pretrained transformer that it runs frozen, whose weights are not in its state dict."""

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, 3, height, width) images in the `pixels` format to a raw output, in training and evaluation."""

    @abstractmethod
    def decode(self, raw: Tensor, grid: Grid) -> Tensor:
        """Decode a raw output to fp32 (batch, anchors, 5 + classes), as `pack_decoded` lays it out."""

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
