"""The kinds of picture that a detector takes, each as BGR pixels."""

import os
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import PIL.Image
import PIL.ImageOps

from detector.datasets.images.decode import from_pillow, read_image
from detector.errors import DataError, SettingError
from detector.structures import Image

Picture: TypeAlias = str | os.PathLike[str] | PIL.Image.Image | Image
Channels = Literal["rgb", "bgr"]


def to_bgr(picture: Picture, channels: Channels | None) -> Image:
    """Files and PIL images are turned upright and converted just as for training."""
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
