"""Boxes and their captions on an image, and images side by side on a sheet."""

import colorsys
import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image as Pillow
from PIL import ImageDraw

from detector.drawing.fonts import font_runs, line_metrics
from detector.files import atomic_write
from detector.images import Image

Colour = tuple[int, int, int]
"""Blue, green and red, like the pixels."""

_LONGEST_CAPTION, _LONGEST_TITLE = 32, 48
_TITLE_SIZE, _GAP = 16, 4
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
    line, text_size = max(round(max(height, width) / 400), 1), max(round(max(height, width) / 55), 10)
    canvas = Pillow.fromarray(np.ascontiguousarray(image))
    pen = ImageDraw.Draw(canvas)
    marks = list(zip(corners.tolist(), colours, captions or [""] * len(corners), strict=True))[::-1]
    for (x1, y1, x2, y2), colour, _ in marks:
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line)
    for (x1, y1, _, _), colour, caption in marks:
        if text := _one_short_line(caption, _LONGEST_CAPTION):
            length = sum(font.getlength(run) for run, font in font_runs(text, text_size)) + 2 * line
            tall = sum(line_metrics(text_size))
            left, top = max(min(x1, width - length), 0), y1 - tall if y1 >= tall else y1
            pen.rectangle((left, top, left + length, top + tall), fill=colour)
            _write(pen, text, left + line, top, text_size, _ink_on(colour))
    return np.array(canvas)


def draw_labelled(
    image: Image, boxes: ArrayLike, labels: ArrayLike, classes: Sequence[str], scores: ArrayLike | None = None
) -> Image:
    """Return a copy of `image` with each of (n, 4) corner boxes in its class's colour, under its name and score."""
    numbers = np.asarray(labels).astype(int).tolist()
    endings = [""] * len(numbers) if scores is None else [f" {score:.2f}" for score in np.asarray(scores)]
    captions = [classes[label] + ending for label, ending in zip(numbers, endings, strict=True)]
    return draw_boxes(image, boxes, [class_colour(label) for label in numbers], captions)


def with_title(image: Image, title: str) -> Image:
    """Return `image` under a white band that holds one line of text."""
    band = Pillow.new("RGB", (image.shape[1], sum(line_metrics(_TITLE_SIZE)) + _GAP), "white")
    _write(ImageDraw.Draw(band), _one_short_line(title, _LONGEST_TITLE), 2, _GAP / 2, _TITLE_SIZE, (0, 0, 0))
    return np.vstack([np.asarray(band), image])


def contact_sheet(tiles: Sequence[Image], columns: int) -> Image:
    """Lay out images of any sizes in rows, on white."""
    rows, columns = math.ceil(len(tiles) / columns), min(len(tiles), columns)
    height, width = (max(tile.shape[axis] for tile in tiles) + _GAP for axis in (0, 1))
    sheet = np.full((rows * height - _GAP, columns * width - _GAP, 3), 255, np.uint8)
    for number, tile in enumerate(tiles):
        top, left = number // columns * height, number % columns * width
        sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return sheet


def save_sheet(sheet: Image, path: Path) -> None:
    """Write a sheet in the image format that the suffix of `path` names."""
    with atomic_write(path) as file:
        file.write(cv2.imencode(path.suffix, sheet)[1].tobytes())


def _write(pen: ImageDraw.ImageDraw, text: str, left: float, top: float, size: int, ink: Colour) -> None:
    """Draw one line, in as many fonts as its scripts need."""
    baseline = top + line_metrics(size)[0]
    for run, font in font_runs(text, size):
        pen.text((left, baseline), run, fill=ink, font=font, anchor="ls")
        left += font.getlength(run)


def _one_short_line(text: str, longest: int) -> str:
    """The middle gives way, since a score may stand at the end."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= longest else f"{text[: longest - 9]}…{text[-8:]}"


def _ink_on(colour: Colour) -> Colour:
    blue, green, red = colour
    return (0, 0, 0) if 0.114 * blue + 0.587 * green + 0.299 * red > 130 else (255, 255, 255)
