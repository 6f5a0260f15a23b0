"""Samples of a model's data as its network sees them: to calibrate INT8 on, and to time an export."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from loguru import logger
from torch import Tensor

from detector.datasets import ImageStore
from detector.datasets.images.decode import UnreadableImage, read_image
from detector.errors import DataError, SettingError
from detector.exp import Exp
from detector.exp.data import load_sources
from detector.images import Image, Size
from detector.inference.inputs import find_inputs
from detector.standalone import InferenceOptions, TooManyTiles, letterbox, windows

CALIBRATION_IMAGES = 64
FEWEST_IMAGES = 8
"""With fewer different inputs, the ranges that they show would clip those of other images."""

_USUAL_PIXELS = 640 * 640
_BLANK_RANGE = 8
"""An image is blank if no channel varies by this many levels, once its noise is smoothed away."""

_Reader = Callable[[], Image]


def count_at(size: Size, usual: int) -> int:
    """Return how many inputs of this size to run, at most `usual`. A large one shows as much as several of 640."""
    return min(usual, math.ceil(usual * _USUAL_PIXELS / math.prod(size)))


def images_of(exp: Exp, split: str, options: InferenceOptions, count: int) -> Tensor:
    """Return up to `count` readable images from all over a split, letterboxed, as (n, 3, height, width) uint8 BGR."""
    readable = islice(_shuffled(_readers(exp, split, options)), count)
    images = [_letterboxed(each, options) for each in readable]
    if not images:
        raise DataError("There is no image that can be read. Give another data_dir.")
    return _batch(images)


def calibration_images(exp: Exp, options: InferenceOptions) -> Tensor:
    """Return different inputs that show something, as `images_of` does. For a model with tiles, they are tiles."""
    readers = _calibration_readers(exp, options)
    wanted = max(count_at(options.size, CALIBRATION_IMAGES), FEWEST_IMAGES)
    inputs: dict[bytes, Image] = {}
    for image in _shuffled(readers):
        shown = (part for part in _parts(image, options, len(inputs)) if not _is_blank(part))
        for part in islice(shown, math.ceil(wanted / len(readers))):
            fitted = _letterboxed(part, options)
            inputs[hashlib.sha256(fitted.data).digest()] = fitted
        if len(inputs) >= wanted:
            break
    if len(inputs) < FEWEST_IMAGES:
        raise DataError(
            f"INT8 needs at least {FEWEST_IMAGES} different {'tiles' if options.tile else 'images'} that are not "
            f"blank to calibrate on, and the data has {len(inputs)}. Give a data_dir with about {wanted} "
            "images like those that the model will see. They need no labels."
        )
    return _batch([*inputs.values()][:wanted])


def _calibration_readers(exp: Exp, options: InferenceOptions) -> list[_Reader]:
    """Calibration needs no labels, so where there is no training split, any images in data_dir will do."""
    try:
        return _readers(exp, "train", options, whole=bool(options.tile))
    except DataError as error:
        if not (exp.data_dir and Path(exp.data_dir).is_dir()):
            raise DataError(f"INT8 needs images to calibrate on, so give data_dir. {error}") from error
    logger.info(
        f"{exp.data_dir} has no training split that can be read, so all its images serve for calibration."
    )
    files = [found.location for found in find_inputs([exp.data_dir]) if found.kind == "image"]
    return [partial(read_image, Path(file), pixel_range=options.pixel_range) for file in files]


def _readers(exp: Exp, split: str, options: InferenceOptions, whole: bool = False) -> list[_Reader]:
    stores = [
        ImageStore(
            replace(data.splits[split], pixel_range=options.pixel_range),
            options.size,
            fitted=True,
            antialias=options.antialias,
        )
        for data in load_sources(exp, [split]).values()
    ]
    return [
        partial(store.read_whole if whole else store.read, i)
        for store in stores
        for i in range(len(store.index))
    ]


def _letterboxed(image: Image, options: InferenceOptions) -> Image:
    return letterbox(image, options.size, options.size, antialias=options.antialias)


def _shuffled(readers: Sequence[_Reader]) -> Iterator[Image]:
    for number in np.random.default_rng(0).permutation(len(readers)):
        try:
            yield readers[number]()
        except UnreadableImage as error:
            logger.warning(f"An image is left out: {error}")


def _parts(image: Image, options: InferenceOptions, seed: int) -> list[Image]:
    """Return what the network is shown of an image, in a random order: the whole, and any tiles."""
    if not options.tile:
        return [image]
    try:
        regions = windows(image.shape[:2], options.tile, options.overlap)
    except TooManyTiles as error:
        raise SettingError(str(error)) from None
    return [image[y1:y2, x1:x2] for x1, y1, x2, y2 in np.random.default_rng(seed).permutation(regions)]


def _is_blank(image: Image) -> bool:
    return all(np.ptp(channel) < _BLANK_RANGE for channel in cv2.split(cv2.blur(image, (5, 5))))


def _batch(images: Sequence[Image]) -> Tensor:
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
