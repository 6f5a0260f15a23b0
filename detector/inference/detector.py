"""A trained model that is called on images."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, overload

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from torch import Tensor

from detector.boxes import area, letterbox_ratio
from detector.data.render import letterbox
from detector.datasets.images.decode import from_pillow, read_image
from detector.errors import DataError, SettingError
from detector.inference.backends import Backend
from detector.inference.postprocess import Thresholds
from detector.inference.tiling import merge, windows
from detector.structures import MAX_STRIDE, Detections, Image, Size

T = TypeVar("T")
Picture: TypeAlias = str | os.PathLike[str] | PIL.Image.Image | Image
Channels = Literal["rgb", "bgr"]

CONFIDENCE = 0.25
"""The confidence threshold for looking at detections. Evaluation's `test_conf` is far lower."""
OVERLAP = 0.2


@dataclass(frozen=True)
class Detector:
    """A trained model, as `detector.load` returns it. Call it on one image, or on many."""

    backend: Backend = field(repr=False)
    path: Path
    """The file that it was loaded from."""
    classes: tuple[str, ...]
    """The name of each label."""
    size: Size
    """The network's input, as (height, width)."""
    thresholds: Thresholds
    batch_size: int
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """Those that it was loaded with, which tell `evaluate` where its data is."""

    # An array or a string is one image, though it is also iterable.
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
        """Detect objects in paths, PIL images or (height, width, 3) uint8 arrays: best first, clipped to the image.

        Arrays need `channels`: "rgb", or "bgr" as OpenCV gives them. With `tile`, squares of that side that share
        `overlap` of it are searched too, which finds small objects in large images.
        """
        check_slicing(tile, overlap)
        if isinstance(pictures, str | np.ndarray) or not isinstance(pictures, Iterable):
            return self([pictures], channels=channels, tile=tile, overlap=overlap)[0]
        images = (to_bgr(picture, channels) for picture in pictures)
        if tile is None:
            return self._detect(images)
        return [self._detect_in_tiles(image, tile, overlap) for image in images]

    def detect_batch(self, letterboxed: Tensor, image_sizes: Sequence[Sequence[int]]) -> list[Detections]:
        """Detect in a (batch, 3, height, width) uint8 BGR batch, and scale the boxes back to each image's size.

        Evaluation and prediction both come through here.
        """
        pairs = zip(self.backend.detect(letterboxed, self.thresholds), image_sizes, strict=True)
        with np.errstate(over="ignore"):  # An untrained model's boxes can be of any size.
            return [
                replace(found, boxes=found.boxes / letterbox_ratio(size, self.size)) for found, size in pairs
            ]

    def _detect_in_tiles(self, image: Image, tile: int, overlap: float) -> Detections:
        seen = windows((image.shape[0], image.shape[1]), tile, overlap)
        return merge(self._detect(image[y1:y2, x1:x2] for x1, y1, x2, y2 in seen), seen)

    def _detect(self, images: Iterable[Image]) -> list[Detections]:
        # Each is letterboxed as it arrives: only one is held at full size, and a video may reuse its buffer.
        fitted = ((letterbox(image, self.size, self.size), image.shape[:2]) for image in images)
        detections: list[Detections] = []
        for batch in batched(fitted, self.batch_size):
            inputs, sizes = zip(*batch, strict=True)
            pixels = torch.from_numpy(np.stack(inputs)).permute(0, 3, 1, 2)
            detections += map(_clipped, self.detect_batch(pixels, sizes), sizes)
        return detections


def to_bgr(picture: Picture, channels: Channels | None) -> Image:
    """Return an image's BGR pixels. Files and PIL images are turned upright and converted as for training."""
    if isinstance(picture, str | os.PathLike):
        return read_image(Path(picture))
    if isinstance(picture, PIL.Image.Image):
        return from_pillow(PIL.ImageOps.exif_transpose(picture) or picture)
    if not isinstance(picture, np.ndarray):
        raise DataError(f"Expected a path, a PIL image or a NumPy array, but got a {type(picture).__name__}.")
    if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 3 or not picture.size:
        raise DataError(
            f"An array must be one uint8 image of shape (height, width, 3), but is {picture.dtype} of shape "
            f"{picture.shape}. Give several as a list."
        )
    if channels not in ("rgb", "bgr"):
        raise SettingError(
            'An array does not tell its channel order. Add channels="rgb", or "bgr" if from OpenCV.'
        )
    return np.ascontiguousarray(picture if channels == "bgr" else picture[..., ::-1])


def check_slicing(tile: int | None, overlap: float) -> None:
    """Refuse a tile's side or an overlap that cannot be meant."""
    if tile is not None and tile < MAX_STRIDE:
        raise SettingError(f"tile is a side in pixels of at least {MAX_STRIDE}, but is {tile}.")
    if not 0 < overlap <= 0.9:
        raise SettingError(f"overlap is a share of the tile above 0 and up to 0.9, but is {overlap}.")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items, as `itertools.batched` does from Python 3.12 on."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def _clipped(found: Detections, size: Size) -> Detections:
    """Clip boxes to the image, and drop those that lie wholly in the padding."""
    boxes = found.boxes.clip(0, np.array(size[::-1] * 2, found.boxes.dtype))
    return replace(found, boxes=boxes)[area(boxes) > 0]
