"""Running a network on a batch of letterboxed images in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from detector.devices import Precision, autocast
from detector.inference.postprocess import postprocess, postprocess_shapes
from detector.models import DetectionModel, Grid
from detector.standalone import Found, Geometry, InferenceOptions

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TorchBackend:
    """A PyTorch model in evaluation mode."""

    model: DetectionModel
    precision: Precision = "fp32"
    on_output: Callable[[Any, Grid], None] | None = None
    """Is shown each batch's raw output and its grid."""
    built_in: InferenceOptions | None = None
    """The options of an export with NMS in it, if this is to be scored within the same limits."""
    geometry: Geometry = Geometry()  # noqa: RUF009  It has no state.
    """That of the model's task."""

    resizable = True

    @property
    def device(self) -> torch.device:
        """Where it computes, and where it would have its images."""
        return next(self.model.parameters()).device

    @torch.inference_mode()
    def detect(self, images: Any, options: InferenceOptions) -> list[Found]:
        """Detect in a (batch, 3, height, width) uint8 BGR array or tensor. The boxes are in the pixels of these."""
        images = torch.as_tensor(images).to(self.device)
        with autocast(self.device, self.precision):
            raw = self.model(self.model.pixels.convert(images))
        grid = self.model.grid(images)
        if self.on_output is not None:
            self.on_output(raw, grid)
        if self.model.branch is not None:
            size = images.shape[-2:]
            each = zip(*self.model.outputs(raw, grid), strict=True)
            return [postprocess_shapes(outputs, options, self.geometry, size) for outputs in each]
        # MPS keeps a graph for every shape, and the number of candidates differs from image to image.
        place = _CPU if self.device.type == "mps" else self.device
        return [postprocess(self.model.decode(output, grid)[0].to(place), options) for output in raw.split(1)]

    def check(self, options: InferenceOptions) -> None:
        """Refuse a size that the network's strides do not divide."""
        if any(side % self.model.size_step for side in options.size):
            raise ValueError(f"size must be in multiples of {self.model.size_step}, but is {options.size}.")
