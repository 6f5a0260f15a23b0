"""A trained model that is called on pictures."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TypeVar, overload

import numpy as np
import torch

from detector.data.render import letterbox
from detector.errors import SettingError
from detector.inference.backends import Network
from detector.inference.pictures import Channels, Picture, to_bgr
from detector.inference.postprocess import Thresholds
from detector.inference.tiling import merge, windows
from detector.structures import MAX_STRIDE, Detections, Image, Size

T = TypeVar("T")

CONFIDENCE = 0.25
"""For looking at detections. Evaluation's `test_conf` is far lower."""
OVERLAP = 0.2


@dataclass(frozen=True)
class Detector:
    """Made by `detector.load`. Call it on one picture, or on many."""

    network: Network = field(repr=False)
    path: Path
    """The file that it was loaded from."""
    classes: tuple[str, ...]
    """The name of each label."""
    size: Size
    """The network's input, as (height, width)."""
    thresholds: Thresholds
    batch_size: int

    # An array or a string is one picture, though it is also iterable.
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        pictures: Picture,
        *,
        channels: Channels | None = ...,
        tile: int | None = ...,
        overlap: float = ...,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        pictures: Iterable[Picture],
        *,
        channels: Channels | None = ...,
        tile: int | None = ...,
        overlap: float = ...,
    ) -> list[Detections]: ...

    def __call__(
        self,
        pictures: Picture | Iterable[Picture],
        *,
        channels: Channels | None = None,
        tile: int | None = None,
        overlap: float = OVERLAP,
    ) -> Detections | list[Detections]:
        """Detections, best first and clipped to the picture, in paths, PIL images or uint8 arrays.

        Arrays need `channels`: "rgb", or "bgr" as OpenCV gives them. With `tile`, squares of that side that share
        `overlap` of it are searched too, which finds small objects in large pictures.
        """
        check_slicing(tile, overlap)
        if isinstance(pictures, str | np.ndarray) or not isinstance(pictures, Iterable):
            return self([pictures], channels=channels, tile=tile, overlap=overlap)[0]
        images = (to_bgr(picture, channels) for picture in pictures)
        if tile is None:
            return self._detect(images)
        return [self._detect_in_tiles(image, tile, overlap) for image in images]

    def _detect_in_tiles(self, image: Image, tile: int, overlap: float) -> Detections:
        seen = windows((image.shape[0], image.shape[1]), tile, overlap)
        return merge(self._detect(image[y1:y2, x1:x2] for x1, y1, x2, y2 in seen), seen)

    def _detect(self, images: Iterable[Image]) -> list[Detections]:
        # Each is fitted as it arrives: only one is held at full size, and a source may reuse its buffer.
        fitted = ((letterbox(image, self.size, self.size), image.shape[:2]) for image in images)
        detections: list[Detections] = []
        for batch in batched(fitted, self.batch_size):
            inputs, sizes = zip(*batch, strict=True)
            ratios = [min(self.size[0] / height, self.size[1] / width) for height, width in sizes]
            pixels = torch.from_numpy(np.stack(inputs)).permute(0, 3, 1, 2)
            detections += map(_clipped, self.network.detect(pixels, ratios, self.thresholds), sizes)
        return detections


def check_slicing(tile: int | None, overlap: float) -> None:
    if tile is not None and tile < MAX_STRIDE:
        raise SettingError(f"tile is a side in pixels of at least {MAX_STRIDE}, but is {tile}.")
    if not 0 < overlap <= 0.9:
        raise SettingError(f"overlap is a share of the tile above 0 and up to 0.9, but is {overlap}.")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def _clipped(found: Detections, size: Size) -> Detections:
    """Without those that lie wholly in the padding."""
    boxes = found.boxes.clip(0, np.array(size[::-1] * 2, found.boxes.dtype))
    return Detections(boxes, found.scores, found.labels)[
        (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    ]
