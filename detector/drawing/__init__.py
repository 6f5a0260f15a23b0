"""Boxes, captions, keypoints and masks on an image, and images side by side on a sheet."""

import colorsys
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image as Pillow
from PIL import ImageDraw

from detector.drawing.fonts import font_runs, line_metrics
from detector.files import atomic_write
from detector.images import Image

Colour = tuple[int, int, int]
"""Blue, green and red, like the pixels."""

_LONGEST_CAPTION, _LONGEST_TITLE = 32, 48
_TITLE_SIZE, _GAP = 16, 4
_MASK_OPACITY = 110
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def class_colour(label: int) -> Colour:
    """Return a class's colour. Neighbouring labels get hues that lie far apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.55 + label * _GOLDEN_RATIO) % 1, 0.75, 1.0)
    return round(255 * blue), round(255 * green), round(255 * red)


def draw_boxes(
    image: Image, boxes: ArrayLike, colours: Sequence[Colour], captions: Sequence[str] = ()
) -> Image:
    """Return a copy of `image` with boxes, earlier ones on top. Lines and text grow with the image.

    They are (n, 4) corner boxes, or the (n, 4, 2) corners of rotated ones.
    """
    height, width = image.shape[:2]
    corners = np.asarray(boxes, dtype=float)
    is_rotated, limits = corners.ndim == 3, np.array([width - 1, height - 1])
    corners = corners.clip(-limits, 2 * limits) if is_rotated else corners.reshape(-1, 2, 2).clip(0, limits)
    line, text_size = _line_width(image), max(round(max(height, width) / 55), 10)
    canvas = Pillow.fromarray(np.ascontiguousarray(image))
    pen = ImageDraw.Draw(canvas)
    marks = list(zip(corners.round(), colours, captions or [""] * len(corners), strict=True))[::-1]
    for points, colour, _ in marks:
        if is_rotated:
            pen.line(points[[0, 1, 2, 3, 0, 1]].ravel().tolist(), colour, line, joint="curve")
        else:
            pen.rectangle([*points[0], *points.max(axis=0)], outline=colour, width=line)
    for points, colour, caption in marks:
        x1, y1 = points[points[:, 1].argmin()].clip(0, limits).tolist()
        if text := _one_short_line(caption, _LONGEST_CAPTION):
            length = sum(font.getlength(run) for run, font in font_runs(text, text_size)) + 2 * line
            tall = sum(line_metrics(text_size))
            left, top = max(min(x1, width - length), 0), y1 - tall if y1 >= tall else y1
            pen.rectangle((left, top, left + length, top + tall), fill=colour)
            _write(pen, text, left + line, top, text_size, _ink_on(colour))
    return np.array(canvas)


def draw_skeletons(
    image: Image, points: NDArray[np.floating], edges: Sequence[tuple[int, int]], colours: Sequence[Colour]
) -> Image:
    """Return a copy of `image` with (n, points, 2) keypoints, each in a colour of its own. NaN leaves one out."""
    canvas, line = Pillow.fromarray(np.ascontiguousarray(image)), _line_width(image)
    pen, radius, far = ImageDraw.Draw(canvas), line + 1.5, 2 * max(image.shape)
    for own, colour in zip(points.clip(-far, far)[::-1] - 0.5, colours[::-1], strict=True):
        seen = np.isfinite(own).all(axis=1)
        for start, end in edges:
            if seen[start] and seen[end]:
                pen.line([*own[start], *own[end]], colour, line)
        for point in np.flatnonzero(seen).tolist():
            pen.ellipse([*own[point] - radius, *own[point] + radius], class_colour(point + 1), (0, 0, 0))
    return np.array(canvas)


def draw_masks(
    image: Image, crops: Iterable[tuple[int, int, NDArray[np.bool_]]], colours: Sequence[Colour]
) -> Image:
    """Return a copy of `image` tinted by masks, each given as its first column and row, and its pixels from there."""
    canvas = Pillow.fromarray(np.ascontiguousarray(image))
    for (left, top, pixels), colour in zip(crops, colours, strict=True):
        if pixels.size:
            canvas.paste(colour, (left, top), Pillow.fromarray(pixels * np.uint8(_MASK_OPACITY)))
    return np.array(canvas)


def draw_labelled(
    image: Image, boxes: ArrayLike, labels: ArrayLike, classes: Sequence[str], scores: ArrayLike | None = None
) -> Image:
    """Return a copy of `image` with each of (n, 4) corner boxes in its class's colour, under its name and score."""
    return draw_boxes(image, boxes, *class_marks(labels, classes, scores))


def class_marks(
    labels: ArrayLike, classes: Sequence[str], scores: ArrayLike | None = None
) -> tuple[list[Colour], list[str]]:
    """Return the colour and the caption of each object."""
    numbers = np.asarray(labels).astype(int).tolist()
    endings = [""] * len(numbers) if scores is None else [f" {score:.2f}" for score in np.asarray(scores)]
    captions = [classes[label] + ending for label, ending in zip(numbers, endings, strict=True)]
    return [class_colour(label) for label in numbers], captions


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


def _line_width(image: Image) -> int:
    return max(round(max(image.shape[:2]) / 400), 1)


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
