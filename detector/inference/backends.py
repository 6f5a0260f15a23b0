"""What runs a model on a batch of letterboxed images, and PyTorch as one such backend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from detector.devices import Precision, autocast
from detector.inference.postprocess import Thresholds, postprocess
from detector.models import YOLOX, Grid
from detector.structures import Detections


class Backend(Protocol):
    """A model in some runtime."""

    @property
    def device(self) -> torch.device:
        """Where it computes."""

    def detect(self, images: Tensor, thresholds: Thresholds) -> list[Detections]:
        """Detect in (batch, 3, height, width) uint8 BGR images. The boxes are in the pixels of these."""


@dataclass(frozen=True)
class TorchBackend:
    """A PyTorch model in evaluation mode."""

    model: YOLOX
    precision: Precision = "fp32"
    on_output: Callable[[Tensor, Grid], None] | None = None
    """Is shown each batch's raw output and its grid."""
    best_confidence: float | None = None
    """The confidence threshold that validation chose for these weights, which their exports carry on."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @torch.inference_mode()
    def detect(self, images: Tensor, thresholds: Thresholds) -> list[Detections]:
        images = images.to(self.device)
        with autocast(self.device, self.precision):
            raw = self.model(self.model.pixels.convert(images))
        grid = self.model.grid(images)
        if self.on_output is not None:
            self.on_output(raw, grid)
        return [postprocess(self.model.decode(output, grid), thresholds) for output in raw]
