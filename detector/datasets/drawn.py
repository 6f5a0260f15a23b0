"""Keeping pictures that have detections drawn on them out of datasets.

With their YOLO labels beside them they make a valid dataset, from which a model learns to find the drawings.
"""

import colorsys
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detector.datasets.images.decode import UnreadableImage, read_image
from detector.datasets.index import Index
from detector.errors import DataError
from detector.images import Image

DRAWN_LIST = ".drawn-on"
"""A file that names the pictures in its folder which have detections drawn on them."""

_IMAGES_SAMPLED = 3
_BOXES_SAMPLED = 5
_LUMA = np.array([0.114, 0.587, 0.299])
_REMEDY = (
    "so a model would learn to find the drawings. Name the folder of the untouched photos with `images`, "
    "or have `detector predict --dataset` write them with their labels"
)


def mark_drawn_on(picture: Path) -> None:
    """Record that `picture` has detections drawn on it, so that no dataset takes it for a photo.

    The picture is marked and not its folder, which may hold the user's own data too.
    """
    picture.parent.mkdir(parents=True, exist_ok=True)
    with (picture.parent / DRAWN_LIST).open("ab") as file:
        file.write(os.fsencode(picture.name) + b"\n")


def refuse_marked(index: Index) -> list[str]:
    """Raise `DataError` if `mark_drawn_on` has marked one of the images. Returns the lists that were read."""
    files = set(index.files)
    lists = [Path(folder, DRAWN_LIST) for folder in {file.rpartition(os.sep)[0] for file in files}]
    lists = sorted(filter(Path.is_file, lists))
    for path in lists:
        for name in path.read_bytes().splitlines():
            if (picture := str(path.parent / os.fsdecode(name))) in files:
                raise DataError(
                    f"{picture} has detections drawn on it, {_REMEDY}. "
                    f"If you have put the photos back, delete {path}."
                )
    return [str(path) for path in lists]


def refuse_outlined(index: Index) -> None:
    """Raise `DataError` if a few sampled images show their own boxes as `predict` draws them.

    This finds the pictures that have no mark: those that earlier versions wrote, and copies.
    """
    labelled = np.flatnonzero(np.diff(index.offsets))
    for i in labelled[:: len(labelled) // _IMAGES_SAMPLED + 1].tolist():
        with suppress(UnreadableImage):
            image = read_image(index.path(i), apply_exif=index.apply_exif[i])
            boxes, labels = index.targets(i)
            for box, label in zip(boxes[:_BOXES_SAMPLED], labels.tolist(), strict=False):
                if _is_outlined(image, box, label):
                    raise DataError(f"{index.path(i)} has detections drawn on it, {_REMEDY}.")


def _is_outlined(image: Image, box: NDArray[np.float32], label: int) -> bool:
    """Tell whether most of a box's edge is a thin line in its class's colour."""
    # The colours and widths are those of the pictures that exist, whatever is drawn in future.
    hue = (0.55 + label * (5**0.5 - 1) / 2) % 1
    colour = 255 * np.array(colorsys.hsv_to_rgb(hue, 0.75, 1.0)[::-1])
    height, width = image.shape[:2]
    inset = max(round(max(height, width) / 400), 1) + 2
    x1, y1, x2, y2 = box.clip(0, [width - 1, height - 1] * 2).round().astype(int)
    if min(x2 - x1, y2 - y1) < 3 * inset:
        return False

    def ring(depth: int) -> NDArray[np.float64]:
        across, down = slice(x1 + inset, x2 - inset), slice(y1 + inset, y2 - inset)
        sides = [image[y1 + depth, across], image[y2 - depth, across]]
        sides += [image[down, x1 + depth], image[down, x2 - depth]]
        return np.concatenate(sides) - colour

    # JPEG keeps a thin line's brightness, but only a part of its hue.
    edge, inside = ring(0), ring(inset)
    as_bright = np.abs(edge @ _LUMA) < 10
    closer = np.linalg.norm(edge, axis=1) < 0.8 * np.linalg.norm(inside, axis=1)
    return bool((as_bright & closer).mean() > 0.6)
