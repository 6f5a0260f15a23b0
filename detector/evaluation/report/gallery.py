"""Photos for a page, with labels and detections on them.

The browser draws the boxes over each photo, so captions are sharp and in any script. A task draws its own shapes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from detector.boxes import iou
from detector.data.geometry import scaling, translation
from detector.datasets.images.decode import UnreadableImage
from detector.datasets.images.store import ImageStore
from detector.datasets.index import Index, Record, base_name
from detector.evaluation.analysis.analyze import Analysis
from detector.evaluation.analysis.errors import Kind
from detector.evaluation.analysis.mistakes import Finding
from detector.evaluation.results import DetectionTable, Floats
from detector.images import Image
from detector.tasks import BOXES

_WORST_IMAGES = 6
_MOST_MARKS = 300
_PHOTO_SIDE, _CLOSE_UP_SIDE = 900, 256
_CONTEXT = 1.8
"""A close-up is this many times as wide as its box."""
_LETTER = 0.014, 0.045
"""About the width and height of a caption's letter, as fractions of the photo."""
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


class Verdict(NamedTuple):
    """How a box is drawn, and what pointing at it says."""

    style: _Style
    note: str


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
    index, results, counts = analysis.index, analysis.results, analysis.by_image()

    def of_label(row: int) -> Verdict:
        if not analysis.ground_truth[row]:
            why = "crowd" if index.crowd[row] else "difficult" if index.difficult[row] else "only a box"
            return Verdict("ignored", why)
        return Verdict("missed", "missed") if analysis.missed[row] else Verdict("right", "found")

    def of_detection(row: int) -> Verdict:
        if analysis.false_positives[row]:
            return Verdict("false", _VERDICTS[analysis.kinds[row]])
        return (
            Verdict("right", "true positive")
            if analysis.true_positives[row]
            else Verdict("ignored", "ignored")
        )

    for image in analysis.worst_images()[:_WORST_IMAGES].tolist():
        window = np.array([0, 0, *index.sizes[image, ::-1].clip(min=1)])
        rows = np.flatnonzero((results.images == image) & analysis.kept)[:_MOST_MARKS].tolist()
        # The largest first: they get the captions, and the small ones on top can still be pointed at.
        own = index.rows(image)
        labels = (own.start + np.argsort(-index.areas[own], kind="stable")[:_MOST_MARKS]).tolist()
        marked = _Marked(
            index, image, {i: of_label(i) for i in labels}, results, {i: of_detection(i) for i in rows}
        )
        yield marked.photo(window, _PHOTO_SIDE), counts[image].tolist()


def close_up(index: Index, results: DetectionTable, finding: Finding) -> Photo:
    """Return the place of a likely mistake, with the labels around it and what the model would have instead."""
    doubted = {row: Verdict("false", finding.kind) for row in (finding.box, finding.twin) if row is not None}
    detected = {} if finding.detection is None else {finding.detection: Verdict("right", "the model's")}
    size = index.sizes[finding.image, ::-1].clip(min=1)
    corners = np.vstack([index.boxes[[*doubted]], results.boxes[[*detected]]]).reshape(-1, 2).clip(0, size)
    first, last = corners.min(axis=0), corners.max(axis=0)
    extent = np.minimum(max(_CONTEXT * (last - first).max(), size.max() / 8), size)
    corner = ((first + last - extent) / 2).clip(0, size - extent)
    window, own = np.hstack([corner, corner + extent]), index.rows(finding.image)
    around = own.start + np.flatnonzero(iou(index.boxes[own], window))[:_MOST_MARKS]
    labels = dict.fromkeys(around.tolist(), Verdict("ignored", "another label")) | doubted
    return _Marked(index, finding.image, labels, results, detected).photo(window, _CLOSE_UP_SIDE)


@dataclass(frozen=True)
class _Marked:
    """An image, with the verdicts on those of its labels and detections that are shown, by their rows."""

    index: Index
    image: int
    labels: Mapping[int, Verdict]
    results: DetectionTable
    detections: Mapping[int, Verdict]

    def photo(self, window: Floats, side: int) -> Photo:
        index, results, extent = self.index, self.results, window[2:] - window[:2]

        def mark(
            table: Index | DetectionTable, row: int, verdict: Verdict, score: float | None = None
        ) -> Mark:
            box = ((table.boxes[row].reshape(2, 2) - window[:2]) / extent).clip(0, 1).ravel().tolist()
            return Mark(box, verdict.style, index.classes[table.labels[row]], verdict.note, score)

        path = index.files[self.image]
        try:
            pixels, problem = _cut_out(index, self.image, window, side), ""
        except UnreadableImage as error:
            pixels, problem = None, str(error).removeprefix(f"{index.path(self.image)}: ")
            problem = problem.replace(path, base_name(path))
        truth = [mark(index, *each) for each in self.labels.items()]
        detected = [
            mark(results, row, verdict, results.scores[row]) for row, verdict in self.detections.items()
        ]
        visible = [each for each in truth if each.box[0] < each.box[2] and each.box[1] < each.box[3]]
        jpeg = b"" if pixels is None else _jpeg(pixels)
        aspect = extent[0] / extent[1]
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

        own, rows = index.rows(self.image), np.array([*self.labels], int)
        found = results[np.array([*self.detections], int)]
        # As labels, masks are outlines, which can be moved into the window.
        as_labels: Any = Record(path, (0, 0), **task.as_labels(found.shapes)) if len(found) else None
        return replace(
            photo,
            with_ground_truth=drawn(index.boxes[rows], task.shapes(index, own)[rows - own.start], truth),
            with_detected=drawn(found.boxes, as_labels and task.shapes(as_labels, slice(None)), detected),
        )


def _captioned(marks: Iterable[Mark]) -> list[Mark]:
    """Captions would bury a crowded photo, so only errors get one, and only where there is room."""
    result: list[Mark] = []
    taken = np.empty((0, 4))
    for mark in marks:
        (x1, y1, x2, _), width = mark.box, _LETTER[0] * len(f"{mark.name} 0.00")
        left, lines = x1 if x1 <= 0.5 else x2 - width, np.ceil(width / (1 - x1 if x1 <= 0.5 else x2))
        room = np.array(
            [left, y1 - _LETTER[1] * (lines - 0.5), left + width, y1 + _LETTER[1] * (lines - 0.5)]
        )
        if captioned := mark.style in ("false", "missed") and not iou(taken, room).any():
            taken = np.vstack([taken, room])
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
