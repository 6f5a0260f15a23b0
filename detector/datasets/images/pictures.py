"""The images that a program hands over: paths, PIL images and arrays."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import PIL.Image
import PIL.ImageOps
from loguru import logger
from numpy.typing import NDArray

from detector.datasets.images.decode import EncodedImage, from_pillow
from detector.datasets.images.depth import is_lost
from detector.errors import DataError, SettingError
from detector.images import Channels, Image
from detector.standalone import PixelRange, as_bgr
from detector.text import as_typed

Picture: TypeAlias = str | os.PathLike[str] | PIL.Image.Image | NDArray[Any]


def to_bgr(picture: Picture, channels: Channels | None, pixel_range: PixelRange = "each") -> Image:
    """Return an image's BGR pixels. Files and PIL images are turned upright and converted as for training.

    An array of another type than uint8 needs a `pixel_range`, since it may as well be a photo that was normalised.
    """
    if isinstance(picture, str | os.PathLike):
        return read_picture(Path(picture), pixel_range)
    if isinstance(picture, PIL.Image.Image):
        return from_pillow(PIL.ImageOps.exif_transpose(picture) or picture, pixel_range)
    if not isinstance(picture, np.ndarray):
        raise DataError(f"Expected a path, a PIL image or a NumPy array, but got a {type(picture).__name__}.")
    is_deep = picture.dtype != np.uint8 and picture.dtype.kind in "iuf" and pixel_range != "each"
    if is_deep and picture.ndim == 2 and picture.size:
        return as_bgr(picture, pixel_range)
    if not (is_deep or picture.dtype == np.uint8) or picture.shape[2:] != (3,) or not picture.size:
        raise DataError(
            f"An array must be one uint8 image of shape (height, width, 3), but is {picture.dtype} of shape "
            f"{picture.shape}. Give several as a list, and a deeper one with a pixel_range."
        )
    if channels not in ("rgb", "bgr"):
        raise SettingError(
            'An array does not tell its channel order. Add channels="rgb", or "bgr" if from OpenCV.'
        )
    return np.ascontiguousarray(as_bgr(picture if channels == "bgr" else picture[..., ::-1], pixel_range))


def read_picture(path: Path, pixel_range: PixelRange) -> Image:
    """Decode a file for a model. Only the user can tell a frame that is black or burnt out from another sensor's."""
    file = EncodedImage(path)
    image = file.decode(apply_exif=True, reduction=1, pixel_range=pixel_range)
    if file.is_deep and pixel_range != "each" and is_lost(image):
        logger.warning(
            f"{path} shows little or nothing at the model's pixel_range={as_typed(pixel_range)}. If it is of "
            "another depth than the training images, give its own."
        )
    return image
