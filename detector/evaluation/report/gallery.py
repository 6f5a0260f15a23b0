"""The page's galleries.

The browser draws the boxes over each photo, so captions are sharp and in any script. A task draws its own shapes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import cv2
import numpy as np

from detector.data.geometry import scaling, translation
from detector.datasets.images.decode import UnreadableImage
from detector.datasets.images.store import ImageStore
from detector.datasets.index import Index, Record, base_name
from detector.evaluation.analysis.analyze import Analysis
from detector.evaluation.analysis.errors import Kind
from detector.evaluation.results import Floats
from detector.images import Image
from detector.tasks import BOXES

_WORST_IMAGES, _CLOSE_UPS = 6, 12
_MOST_MARKS = 300
_PHOTO_SIDE, _CLOSE_UP_SIDE = 900, 360
_CONTEXT = 1.8
"""A close-up is this many times as wide as its box."""
_CAPTION_ROOM = 0.16, 0.045
"""The width and height that a caption keeps to itself, as fractions of the photo."""
_VERDICTS = {
    Kind.CLASS: "wrong class",
    Kind.LOCATION: "badly placed",
    Kind.BOTH: "wrong class and badly placed",
    Kind.DUPLICATE: "duplicate",
    Kind.BACKGROUND: "background",
}

_Style = Literal["right", "false", "missed", "ignored"]
_COLOURS = {
    "right": (160, 230, 46),
    "missed": (26, 194, 255),
    "false": (138, 92, 255),
    "ignored": (214, 202, 195),
}
"""Those of `report.css`, as blue, green and red."""


@dataclass(frozen=True)
class Mark:
    """A box to draw over a photo."""

    box: list[float]
    """Corners, as fractions of the photo."""
    style: _Style
    name: str
    note: str = ""
    score: float | None = None
    captioned: bool = False
    """Whether its caption shows without being pointed at."""


@dataclass(frozen=True)
class Photo:
    """An image or a part of one, with its ground truth and detections."""

    name: str
    path: str
    aspect: float
    jpeg: bytes
    problem: str
    """Why there is no `jpeg`."""
    ground_truth: list[Mark]
    detected: list[Mark]
    with_ground_truth: bytes = b""
    """The `jpeg` with their shapes on it, if the task has any."""
    with_detected: bytes = b""


def worst_images(analysis: Analysis) -> Iterator[tuple[Photo, list[int]]]:
    """Yield the images with the most errors, each with its true positives, false positives and missed boxes."""
    counts = analysis.by_image()
    for image in analysis.worst_images()[:_WORST_IMAGES].tolist():
        height, width = analysis.index.sizes[image].clip(min=1)
        rows = np.flatnonzero((analysis.results.images == image) & analysis.kept).tolist()
        photo = _photo(analysis, image, rows, np.array([0, 0, width, height]), _PHOTO_SIDE)
        yield photo, counts[image].tolist()


def unlabelled(analysis: Analysis) -> Iterator[Photo]:
    """Yield a close-up of each of the most confident detections that have no label."""
    for row in analysis.unlabelled()[:_CLOSE_UPS].tolist():
        image = int(analysis.results.images[row])
        size = analysis.index.sizes[image, ::-1].clip(min=1)
        first, last = analysis.results.boxes[row].reshape(2, 2).clip(0, size)
        extent = np.minimum(max(_CONTEXT * (last - first).max(), size.max() / 8), size)
        corner = ((first + last - extent) / 2).clip(0, size - extent)
        yield _photo(analysis, image, [row], np.hstack([corner, corner + extent]), _CLOSE_UP_SIDE)


def _photo(analysis: Analysis, image: int, detections: list[int], window: Floats, side: int) -> Photo:
    index, results, extent = analysis.index, analysis.results, window[2:] - window[:2]

    def within(box: Floats) -> list[float]:
        return ((box.reshape(2, 2) - window[:2]) / extent).clip(0, 1).ravel().tolist()

    def true_mark(row: int) -> Mark:
        box, name = within(index.boxes[row]), index.classes[index.labels[row]]
        if not analysis.ground_truth[row]:
            return Mark(
                box,
                "ignored",
                name,
                "crowd" if index.crowd[row] else "difficult" if index.difficult[row] else "only a box",
            )
        if analysis.missed[row]:
            return Mark(box, "missed", name, "missed")
        return Mark(box, "right", name, "found")

    def detected_mark(row: int) -> Mark:
        box, name, score = within(results.boxes[row]), index.classes[results.labels[row]], results.scores[row]
        if analysis.false_positives[row]:
            return Mark(box, "false", name, _VERDICTS[analysis.kinds[row]], score)
        if analysis.true_positives[row]:
            return Mark(box, "right", name, "true positive", score)
        return Mark(box, "ignored", name, "ignored", score)

    try:
        pixels, problem = _cut_out(index, image, window, side), ""
    except UnreadableImage as error:
        pixels, problem = None, str(error).removeprefix(f"{index.path(image)}: ")
        problem = problem.replace(index.files[image], base_name(index.files[image]))
    own = index.rows(image)
    # The largest first: they get the captions, and the small ones on top can still be pointed at.
    order, rows = (
        np.argsort(-index.areas[own], kind="stable")[:_MOST_MARKS],
        np.array(detections[:_MOST_MARKS], int),
    )
    truth, detected = [*map(true_mark, own.start + order)], [*map(detected_mark, rows)]
    visible = [mark for mark in truth if mark.box[0] < mark.box[2] and mark.box[1] < mark.box[3]]
    path, aspect = index.files[image], extent[0] / extent[1]
    jpeg = b"" if pixels is None else _jpeg(pixels)
    photo = Photo(base_name(path), path, aspect, jpeg, problem, _captioned(visible), _captioned(detected))
    if pixels is None or (task := index.task) == BOXES:
        return photo

    def drawn(boxes: Floats, shapes: Any, marks: Sequence[Mark]) -> bytes:
        if not marks:
            return b""
        matrix = scaling(*pixels.shape[1::-1] / extent) @ translation(*-window[:2])
        return _jpeg(
            task.draw(pixels, *task.moved(boxes, shapes, matrix), [_COLOURS[m.style] for m in marks])
        )

    found = results[rows]
    # As labels, masks are outlines, which can be moved into the window.
    as_labels: Any = Record(path, (0, 0), **task.as_labels(found.shapes)) if len(found) else None
    return replace(
        photo,
        with_ground_truth=drawn(index.boxes[own][order], task.shapes(index, own)[order], truth),
        with_detected=drawn(found.boxes, as_labels and task.shapes(as_labels, slice(None)), detected),
    )


def _captioned(marks: Iterable[Mark]) -> list[Mark]:
    """Captions would bury a crowded photo, so only errors get one, and only where there is room."""
    result: list[Mark] = []
    corners = np.empty((0, 2))
    for mark in marks:
        free = (np.abs(corners - mark.box[:2]) >= _CAPTION_ROOM).any(axis=1).all()
        if captioned := bool(free) and mark.style in ("false", "missed"):
            corners = np.vstack([corners, mark.box[:2]])
        result.append(replace(mark, captioned=captioned))
    return result


def _cut_out(index: Index, image: int, window: Floats, side: int) -> Image:
    size = index.sizes[image, ::-1].clip(min=1)
    needed = int(np.ceil(side * size.max() / (window[2:] - window[:2]).max()))
    pixels = ImageStore(index, (needed, needed)).read(image)
    first, last = window.reshape(2, 2) / size * pixels.shape[1::-1]
    (x1, y1), (x2, y2) = first.astype(int), np.ceil(last).astype(int)
    part = pixels[y1:y2, x1:x2]
    scale = min(side / max(part.shape[:2]), 1)
    width, height = (max(round(scale * length), 1) for length in part.shape[1::-1])
    return np.asarray(cv2.resize(part, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def _jpeg(pixels: Image) -> bytes:
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
