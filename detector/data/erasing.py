"""Random erasing of a whole batch on its device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detector.boxes import area, to_corners
from detector.choices import EraseMode
from detector.data.prefetcher import to_device
from detector.data.seeding import keyed_rng
from detector.errors import SettingError
from detector.objects import split_targets
from detector.standalone import PADDING

_AREA_RANGE = (0.02, 1 / 3)
_MAX_ASPECT_RATIO = 1 / 0.3
_MAX_BOX_COVERAGE = 0.5
_TRIES = 8
_RAW_PIXEL_STD = 58.0


@dataclass(frozen=True)
class RandomErasing:
    """Random erasing: covers `count` rectangles of an image with grey, a colour each or noise, as `mode` says.

    Together they never cover more than half of a ground-truth box. The first of `splits` equal parts of a batch
    stays clean.
    """

    probability: float
    mode: EraseMode = "const"
    count: int = 1
    splits: int = 0

    def __post_init__(self) -> None:
        if self.mode not in get_args(EraseMode):
            raise SettingError(f"re_mode must be const, rand or pixel, but is {self.mode!r}.")
        if not 0 <= self.probability <= 1 or self.count < 1:
            raise SettingError("re_prob must lie between 0 and 1, and re_count must be at least 1.")

    def __call__(
        self, images: Tensor, targets: Tensor | None, seeds: Sequence[int], normalized: bool
    ) -> Tensor:
        """Return erased copies of (batch, channels, height, width) images, without making the host wait.

        `targets` are as in `Batch`, and each image's rectangles follow from its own seed. `normalized` says whether the
        images are standard scores or 0–255. A (batch, channels, frames, height, width) clip loses the same
        rectangles in every frame.
        """
        height, width = images.shape[-2:]
        drawn = [self._draw(seed, height, width, images.shape[1]) for seed in seeds]
        tries, colours = (np.stack(part) for part in zip(*drawn, strict=True))
        if self.splits > 1:
            tries[: len(images) // self.splits] = 0
        rectangles = _first_harmless(_send(tries, images.device), targets)

        if self.mode == "const":
            colours *= 0  # They are standard scores, so this is grey.
        everywhere = (None,) * (images.ndim - 2)
        fills = _send(colours, images.device)[..., *everywhere].unbind(1)
        if self.mode == "pixel":
            fills = (_noise(images, seeds[0]),) * self.count
        x, y = torch.arange(width, device=images.device), torch.arange(height, device=images.device)[:, None]
        for rectangle, fill in zip(rectangles, fills, strict=True):
            x1, y1, x2, y2 = rectangle.T[..., None, *everywhere]
            if not normalized:
                fill = (PADDING + _RAW_PIXEL_STD * fill).clamp(0, 255)
            kept = ((x < x1) | (x >= x2)) | ((y < y1) | (y >= y2))
            # Copied into a like tensor, because `where` may change the memory layout.
            images = torch.empty_like(images).copy_(images.where(kept, fill.to(images.dtype)))
        return images

    def _draw(self, seed: int, height: int, width: int, channels: int) -> tuple[NDArray[np.floating], ...]:
        """Draw (count, tries, 4) rectangles, all empty if this image is spared, and (count, channels) colours."""
        rng = keyed_rng(seed, "erasing")
        shape, size = (self.count, _TRIES, 1), np.array([width, height])
        areas = rng.uniform(*_AREA_RANGE, shape) * height * width / self.count
        aspect = _MAX_ASPECT_RATIO ** rng.uniform(-1, 1, shape)
        sides = np.sqrt(areas * aspect ** np.array([1, -1])).round().clip(1, size)
        corner = np.floor(rng.random(sides.shape) * (size - sides + 1))
        rectangles = np.concatenate([corner, corner + sides], axis=-1)
        if rng.random() >= self.probability:
            rectangles[:] = 0
        return rectangles, rng.standard_normal((self.count, channels))


def _first_harmless(tries: Tensor, targets: Tensor | None) -> Sequence[Tensor]:
    """Choose among (batch, count, tries, 4) rectangles, and return `count` tensors of (batch, 4).

    Each is the first try that leaves enough of every box, or is empty if none does.
    """
    if targets is None:
        return tries[:, :, 0].unbind(1)
    boxes = to_corners(split_targets(targets[:, None])[1].float())
    allowance = _MAX_BOX_COVERAGE * area(boxes)
    chosen = []
    for options in tries[..., None, :].unbind(1):
        covered = area(options.maximum(boxes[..., :2].tile(2)).minimum(boxes[..., 2:].tile(2)))
        harmless = (covered <= allowance).all(-1, keepdim=True)
        first = harmless & (harmless.cumsum(1) == 1)
        chosen.append((options[:, :, 0] * first).sum(1))
        allowance = allowance - (covered * first).sum(1, keepdim=True)
    return chosen


def _send(values: NDArray[np.floating], device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(values.astype(np.float32)), device)


def _noise(images: Tensor, seed: int) -> Tensor:
    # Only CUDA's generator is worth using: others are missing or no faster than the host's.
    device = images.device if images.is_cuda else torch.device("cpu")
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(images.shape, generator=generator, device=device).to(images.device)
