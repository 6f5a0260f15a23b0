"""What a network expects of its input, and the conversion from the loader's uint8 BGR."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # An export has a pixel format too, and runs without torch.
    import torch
    from torch import Tensor

__all__ = ["PixelFormat"]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class PixelFormat:
    """A model's input format: the channel order, and the mean and standard deviation on a 0–1 scale in that order.

    The default is YOLOX's: BGR, 0–255, not normalised.
    """

    channels: Literal["bgr", "rgb"] = "bgr"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    """Without `mean` and `std`, pixels stay 0–255."""

    def convert(self, images: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Convert (batch, 3, height, width) BGR 0–255 images to the model's input, in fp32 unless told."""
        if self.channels == "rgb":
            images = images.flip(-3)
        if self.mean is not None and self.std is not None:
            images = standardize(images, self.mean, self.std)
        return images.float() if dtype is None else images.to(dtype)

    def restore(self, inputs: Tensor) -> Tensor:
        """Convert a model's (batch, 3, height, width) inputs back to uint8 BGR images."""
        if self.mean is not None and self.std is not None:
            mean_255, std_255 = _statistics(self.mean, self.std, inputs.device)
            inputs = inputs * std_255.view(-1, 1, 1) + mean_255.view(-1, 1, 1)
        images = inputs.float().round().clamp(0, 255).byte()
        return images.flip(-3) if self.channels == "rgb" else images


LEGACY_PIXELS = PixelFormat("rgb", IMAGENET_MEAN, IMAGENET_STD)
"""YOLOX's weights from before August 2021, and ByteTrack's."""


def standardize(
    images: Tensor, mean: tuple[float, ...], std: tuple[float, ...], shape: tuple[int, ...] = (-1, 1, 1)
) -> Tensor:
    """Normalise 0–255 pixels to fp32 standard scores. `shape` says how `mean` and `std` broadcast."""
    mean_255, std_255 = _statistics(mean, std, images.device)
    return images.to(mean_255.dtype, copy=True).sub_(mean_255.view(shape)).div_(std_255.view(shape))


@lru_cache(maxsize=16)
def _statistics(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> tuple[Tensor, ...]:
    """Put mean and std on the device, on a 0–255 scale. Cached, as a copy would make every step wait."""
    import torch  # noqa: PLC0415

    return tuple(
        torch.tensor([255 * value for value in values], device=device).float() for values in (mean, std)
    )
