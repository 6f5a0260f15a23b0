"""Boxes and their captions on an image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import matplotlib
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from detector.structures import Image

Colour = tuple[int, int, int]
"""Blue, green and red, like the pixels."""

_LONGEST_CAPTION = 32
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def class_colour(label: int) -> Colour:
    """Return a class's colour. Neighbouring labels get hues that lie far apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.55 + label * _GOLDEN_RATIO) % 1, 0.75, 1.0)
    return round(255 * blue), round(255 * green), round(255 * red)


def draw_boxes(
    image: Image, boxes: ArrayLike, colours: Sequence[Colour], captions: Sequence[str] = ()
) -> Image:
    """Return a copy of `image` with (n, 4) corner boxes, earlier ones on top. Lines and text grow with the image."""
    height, width = image.shape[:2]
    corners = np.asarray(boxes, dtype=float).reshape(-1, 4).clip(0, [width - 1, height - 1] * 2).round()
    line, font = max(round(max(height, width) / 400), 1), _font(max(round(max(height, width) / 55), 10))
    canvas = Pillow.fromarray(np.ascontiguousarray(image))
    pen = ImageDraw.Draw(canvas)
    marks = list(zip(corners.tolist(), colours, captions or [""] * len(corners), strict=True))[::-1]
    for (x1, y1, x2, y2), colour, _ in marks:
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line)
    for (x1, y1, _, _), colour, caption in marks:
        if text := _one_short_line(caption):
            length, tall = font.getlength(text) + 2 * line, sum(font.getmetrics())
            left, top = max(min(x1, width - length), 0), y1 - tall if y1 >= tall else y1
            pen.rectangle((left, top, left + length, top + tall), fill=colour)
            pen.text((left + line, top), text, fill=_ink_on(colour), font=font)
    return np.array(canvas)


def draw_labelled(
    image: Image, boxes: ArrayLike, labels: ArrayLike, classes: Sequence[str], scores: ArrayLike | None = None
) -> Image:
    """Return a copy of `image` with each of (n, 4) corner boxes in its class's colour, under its name and score."""
    numbers = np.asarray(labels).astype(int).tolist()
    endings = [""] * len(numbers) if scores is None else [f" {score:.2f}" for score in np.asarray(scores)]
    captions = [classes[label] + ending for label, ending in zip(numbers, endings, strict=True)]
    return draw_boxes(image, boxes, [class_colour(label) for label in numbers], captions)


def _one_short_line(text: str) -> str:
    """The middle gives way, since a score may stand at the end."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= _LONGEST_CAPTION else f"{text[: _LONGEST_CAPTION - 9]}…{text[-8:]}"


def _ink_on(colour: Colour) -> Colour:
    blue, green, red = colour
    return (0, 0, 0) if 0.114 * blue + 0.587 * green + 0.299 * red > 130 else (255, 255, 255)


@lru_cache(maxsize=8)
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's, which is on every machine and has far more alphabets than Pillow's or OpenCV's."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
