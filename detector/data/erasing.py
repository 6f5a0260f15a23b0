"""Random erasing of a whole batch on its device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detector.boxes import to_corners
from detector.data.prefetcher import to_device
from detector.data.render import PADDING
from detector.data.seeding import keyed_rng
from detector.errors import SettingError

EraseMode = Literal["const", "rand", "pixel"]

AREA_SHARE = (0.02, 1 / 3)
MOST_ELONGATED = 1 / 0.3
MOST_OF_AN_OBJECT = 0.5
_TRIES = 8
_RAW_PIXEL_SPREAD = 58.0


@dataclass(frozen=True)
class RandomErasing:
    """Covers `count` rectangles of an image with grey (`const`), a colour each (`rand`) or noise (`pixel`).

    Together they never cover more than half of a labelled box. The first of `splits` equal parts of a batch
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
        """`targets` are as in `Batch`. Each image's rectangles follow from its own seed."""
        height, width = images.shape[-2:]
        drawn = [self._draw(seed, height, width, images.shape[1]) for seed in seeds]
        tries, colours = (np.stack(part) for part in zip(*drawn, strict=True))
        if self.splits > 1:
            tries[: len(images) // self.splits] = 0
        rectangles = _first_harmless(_send(tries, images.device), targets)

        fills = _send(colours * (self.mode == "rand"), images.device)[..., None, None].unbind(1)
        if self.mode == "pixel":
            fills = (_noise(images, seeds[0]),) * self.count
        x, y = torch.arange(width, device=images.device), torch.arange(height, device=images.device)[:, None]
        for rectangle, fill in zip(rectangles, fills, strict=True):
            x1, y1, x2, y2 = rectangle.T[..., None, None, None]
            if not normalized:
                fill = (PADDING + _RAW_PIXEL_SPREAD * fill).clamp(0, 255)
            kept = ((x < x1) | (x >= x2)) | ((y < y1) | (y >= y2))
            images = torch.empty_like(images).copy_(images.where(kept, fill.to(images.dtype)))
        return images

    def _draw(self, seed: int, height: int, width: int, channels: int) -> tuple[NDArray[np.floating], ...]:
        """(count, tries, 4) rectangles, all empty if this image is spared, and (count, channels) colours."""
        rng = keyed_rng(seed, "erasing")
        shape, size = (self.count, _TRIES, 1), np.array([width, height])
        area = rng.uniform(*AREA_SHARE, shape) * height * width / self.count
        aspect = MOST_ELONGATED ** rng.uniform(-1, 1, shape)
        sides = np.sqrt(area * aspect ** np.array([1, -1])).round().clip(1, size)
        corner = np.floor(rng.random(sides.shape) * (size - sides + 1))
        rectangles = np.concatenate([corner, corner + sides], axis=-1) * (rng.random() < self.probability)
        return rectangles, rng.standard_normal((self.count, channels))


def _first_harmless(tries: Tensor, targets: Tensor | None) -> Sequence[Tensor]:
    """For each of the rectangles, the first try that leaves enough of every box; an empty one if none does."""
    if targets is None:
        return tries[:, :, 0].unbind(1)
    boxes = to_corners(targets[:, None, :, 1:].float())
    allowance = MOST_OF_AN_OBJECT * (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    chosen = []
    for options in tries[..., None, :].unbind(1):
        sides = torch.minimum(options[..., 2:], boxes[..., 2:]) - torch.maximum(
            options[..., :2], boxes[..., :2]
        )
        covered = sides.clamp(min=0).prod(-1)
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
