"""COCO results files: a JSON list of detections, under the data set's own image and category ids."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detector.datasets.index import Index, to_xywh
from detector.errors import DataError, some_of
from detector.files import atomic_write
from detector.structures import Detections

Floats = NDArray[np.float64]
Rows = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Found:
    """Every detection, with the position of its image in the index."""

    images: Rows
    boxes: Floats
    scores: Floats
    labels: Rows
    not_finite: int
    """How many were left out because a coordinate or the score is NaN or infinite."""

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, rows: Rows) -> Found:
        return Found(
            self.images[rows], self.boxes[rows], self.scores[rows], self.labels[rows], self.not_finite
        )


def flatten(index: Index, detections: Sequence[Detections]) -> Found:
    if len(detections) != len(index):
        raise ValueError(f"Expected detections for each of {len(index):,} images, found {len(detections):,}.")
    images = np.repeat(np.arange(len(index)), [len(each) for each in detections])
    boxes = np.concatenate([np.empty((0, 4)), *(each.boxes for each in detections if len(each))])
    scores = np.concatenate([np.empty(0), *(each.scores for each in detections)])
    labels = np.concatenate([np.empty(0), *(each.labels for each in detections)]).astype(np.int64)
    if len(strays := labels[(labels < 0) | (labels >= len(index.classes))]):
        raise ValueError(f"Expected labels from 0 to {len(index.classes) - 1}, found {strays[0]}.")
    finite = np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
    return Found(images[finite], boxes[finite], scores[finite], labels[finite], int((~finite).sum()))


def counted(index: Index) -> Mask:
    """The true boxes that a model is expected to find."""
    return ~(index.crowd | index.difficult)


def groups(keys: Rows) -> Iterator[tuple[int, Rows]]:
    """Each distinct key with the rows that hold it, in their order."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts)[1:], strict=True)


def pairwise_iou(first: Floats, second: Floats) -> Floats:
    """(len(first), len(second)) for corner boxes."""
    ax1, ay1, ax2, ay2 = first.T[:, :, None]
    bx1, by1, bx2, by2 = second.T
    width = (np.minimum(ax2, bx2) - np.maximum(ax1, bx1)).clip(min=0)
    height = (np.minimum(ay2, by2) - np.maximum(ay1, by1)).clip(min=0)
    overlap = width * height
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - overlap
    return np.divide(overlap, union, out=np.zeros_like(overlap), where=overlap > 0)


MAX_FILE_BYTES = 2**31

_EXAMPLE = '{"image_id": 42, "category_id": 1, "bbox": [x, y, width, height], "score": 0.9}'


def write_results(path: Path, index: Index, detections: Sequence[Detections]) -> None:
    """Numbers keep every digit, so that the file scores what `detections` do."""
    found = flatten(index, detections)
    boxes = to_xywh(found.boxes)
    category_ids = np.asarray(index.category_ids, object)[found.labels]
    with atomic_write(path) as file:
        file.write(b"[")
        for number, (image, rows) in enumerate(groups(found.images)):
            image_id = index.image_id(image)
            columns = (column[rows].tolist() for column in (category_ids, boxes, found.scores))
            records = [
                {"image_id": image_id, "category_id": category_id, "bbox": box, "score": score}
                for category_id, box, score in zip(*columns, strict=True)
            ]
            file.write((b",\n" if number else b"") + json.dumps(records)[1:-1].encode())
        file.write(b"]\n")


def read_results(path: Path, index: Index) -> list[Detections]:
    """One `Detections` for each image of `index`."""
    records = _load_records(path)
    images = _Ids("image_id", (index.image_id(i) for i in range(len(index))))
    categories = _Ids("category_id", index.category_ids)
    table = np.empty((len(records), 7))
    for row, record in enumerate(records):
        try:
            numbers = _box_and_score(record)
            table[row] = images.position(record), categories.position(record), *numbers
        except ValueError as error:
            raise DataError(f"{path}: detection {row + 1:,} of {len(records):,} {error}") from None

    table = table[np.argsort(table[:, 0], kind="stable")]
    table[:, 4:6] += table[:, 2:4]
    by_image = np.split(table, np.searchsorted(table[:, 0], np.arange(len(index))))[1:]
    return [Detections(rows[:, 2:6], rows[:, 6], rows[:, 1].astype(np.int64)) for rows in by_image]


def _load_records(path: Path) -> list[Any]:
    if not path.is_file():
        raise DataError(f"{path}: there is no such results file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path}: the file is over {MAX_FILE_BYTES >> 30} GiB. Keep fewer detections.")
    data = path.read_bytes()
    try:
        # Only ids and numbers are read, so text in some other encoding does no harm.
        document = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise DataError(f"{path}: not valid JSON ({cause}). Expected one list of {_EXAMPLE}.") from None
    records = document.get("annotations") if isinstance(document, dict) else document
    if not isinstance(records, list):
        raise DataError(f"{path}: not a COCO results file. Expected one list of {_EXAMPLE}.")
    return records


def _box_and_score(record: Any) -> list[float]:
    if not isinstance(record, dict):
        raise ValueError(f"is {reprlib.repr(record)}. Expected {_EXAMPLE}.")
    for key in ("image_id", "category_id", "bbox", "score"):
        if key not in record:
            raise ValueError(f'has no "{key}". Expected {_EXAMPLE}.')
    box, score = record["bbox"], record["score"]
    try:
        numbers = [*map(float, box), float(score)] if isinstance(box, list) else []
    except (TypeError, ValueError, OverflowError):
        numbers = []
    if len(numbers) != 5 or not math.isfinite(sum(numbers)):
        raise ValueError(
            f"has the bbox {reprlib.repr(box)} and the score {reprlib.repr(score)}. "
            "Expected finite numbers: [x, y, width, height] and one score."
        )
    return numbers


class _Ids:
    """Finds an id however it is spelled: 42, 42.0, "42" or "000042". An exact match comes first."""

    def __init__(self, key: str, ids: Iterable[int | str]) -> None:
        self._key = key
        self._ids = list(ids)
        self._exact: dict[object, list[int]] = {}
        self._loose: dict[object, list[int]] = {}
        for position, id_ in enumerate(self._ids):
            self._exact.setdefault(id_, []).append(position)
            self._loose.setdefault(_as_number(id_), []).append(position)

    def position(self, record: dict[str, Any]) -> int:
        id_ = record[self._key]
        positions = None
        if type(id_) in (int, float, str):
            positions = self._exact.get(id_) or self._loose.get(_as_number(id_))
        if not positions:
            raise ValueError(
                f"has the {self._key} {reprlib.repr(id_)}, but this split has "
                f"{some_of(map(repr, self._ids))}. "
                "Score against the split that the detections were made on, using its own ids."
            )
        if len(positions) > 1:
            raise ValueError(
                f"has the {self._key} {id_!r}, which {len(positions)} entries of the data set share. "
                "Give each its own id."
            )
        return positions[0]


def _as_number(id_: int | float | str) -> int | float | str:
    return int(id_) if isinstance(id_, str) and id_.isdecimal() and len(id_) < 100 else id_
