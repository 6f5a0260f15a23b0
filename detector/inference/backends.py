"""Whatever turns a batch of letterboxed images into detections, and the PyTorch model as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from detector.devices import Precision, autocast
from detector.inference.postprocess import Thresholds, postprocess
from detector.models import YOLOX
from detector.models.grid import Grid
from detector.structures import Detections


class Network(Protocol):
    @property
    def device(self) -> torch.device:
        """Where it computes."""

    def detect(self, images: Tensor, ratios: Sequence[float], thresholds: Thresholds) -> list[Detections]:
        """`images` are (batch, 3, height, width) uint8 BGR, each scaled by its ratio on the way in."""


@dataclass(frozen=True)
class TorchNetwork:
    model: YOLOX
    """In evaluation mode."""
    precision: Precision = "fp32"

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @torch.inference_mode()
    def detect(
        self,
        images: Tensor,
        ratios: Sequence[float],
        thresholds: Thresholds,
        observe: Callable[[Tensor, Grid], None] | None = None,
    ) -> list[Detections]:
        """`observe` sees the raw output and its grid."""
        images = images.to(self.device)
        with autocast(self.device, self.precision):
            raw = self.model(self.model.pixels.convert(images))
        grid = self.model.grid(images)
        if observe is not None:
            observe(raw, grid)
        return postprocess(raw, grid, ratios, *thresholds)
