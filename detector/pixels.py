"""What a network expects of its input, and the conversion from the loader's uint8 BGR."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

__all__ = ["PixelFormat"]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class PixelFormat:
    """Channel order, with mean and deviation on a 0–1 scale in that order. The default is YOLOX's."""

    channels: Literal["bgr", "rgb"] = "bgr"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    """Without a mean and a deviation, pixels stay 0–255."""

    def convert(self, images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """(batch, 3, height, width) BGR 0–255, as the network wants it. `images` is left as it was."""
        if self.channels == "rgb":
            images = images.flip(-3)
        if self.mean is None or self.std is None:
            return images.to(dtype)
        return standardize(images, self.mean, self.std).to(dtype)

    def restore(self, inputs: Tensor) -> Tensor:
        """The uint8 BGR images that `convert` turns into these."""
        if self.mean is not None and self.std is not None:
            centre, spread = _statistics(self.mean, self.std, inputs.device)
            inputs = inputs * spread.view(-1, 1, 1) + centre.view(-1, 1, 1)
        images = inputs.float().round().clamp(0, 255).to(torch.uint8)
        return images.flip(-3) if self.channels == "rgb" else images


LEGACY_PIXELS = PixelFormat("rgb", IMAGENET_MEAN, IMAGENET_STD)
"""YOLOX's weights from before August 2021, and ByteTrack's."""


def standardize(
    images: Tensor, mean: tuple[float, ...], std: tuple[float, ...], shape: tuple[int, ...] = (-1, 1, 1)
) -> Tensor:
    """0–255 pixels as fp32 standard scores. `shape` says how `mean` and `std` broadcast."""
    centre, spread = _statistics(mean, std, images.device)
    return images.to(torch.float32, copy=True).sub_(centre.view(shape)).div_(spread.view(shape))


@lru_cache(maxsize=16)
def _statistics(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> tuple[Tensor, ...]:
    """Cached, because a copy from the host would make every step wait for the device."""
    return tuple(torch.tensor([255 * value for value in values], device=device) for values in (mean, std))
