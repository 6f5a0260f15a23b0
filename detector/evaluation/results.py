"""The detections of a whole split: as flat arrays for the scorers, and as COCO results files."""

import json
import math
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from detector.datasets.index import Index, to_xywh
from detector.errors import DataError, some_of
from detector.files import atomic_write
from detector.objects import PerObject
from detector.outputs import check_outputs, is_empty, recorded
from detector.structures import Detections
from detector.tasks import BOXES, Task, TaskName, task_named

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

MAX_FILE_BYTES = 2**31
"""The largest results file that is read."""

_CAPS_PER_IMAGE, _LEAST_PER_IMAGE = 20, 2_000
"""An image keeps this many times the cap of one class, so up to 20 classes never lose a scored detection."""
_EXAMPLE = '{"image_id": 42, "category_id": 1, "bbox": [x, y, width, height], "score": 0.9}'
_HEAD_BYTES = 2**20
_BOX_DECIMALS, _SCORE_DECIMALS = 4, 6
"""About all the digits that fp32 holds. Fewer would tip more IoUs over a threshold."""


@dataclass(frozen=True)
class DetectionTable(PerObject):
    """The detections of all images, a row for each."""

    images: Ints
    """(n,): the position of each detection's image in the index."""
    boxes: Floats
    """(n, 4): x1, y1, x2, y2."""
    scores: Floats
    labels: Ints
    not_finite: int
    """How many detections were left out because a coordinate or the score is NaN or infinite."""
    shapes: Any = None
    """What the index's task has of each beside its box, as `Detections` hold it."""


@dataclass(frozen=True, kw_only=True)
class ScoredDetections(Detections):
    """An image's detections with the second-best classes of its objects, which raise AP but are not deployed."""

    deployed: Mask
    """(n,): those that prediction gives too."""


def as_deployed(found: Detections) -> Detections:
    """Return those of an image's detections that prediction gives."""
    return found[found.deployed] if isinstance(found, ScoredDetections) else found


def most_per_image(max_detections: int) -> int:
    """Return how many of an image's detections are kept for scoring, of all classes together."""
    return max(_CAPS_PER_IMAGE * max_detections, _LEAST_PER_IMAGE)


def flatten(index: Index, detections: Sequence[Detections]) -> DetectionTable:
    """Join one `Detections` for each image of `index`. Raises ValueError if they do not fit it."""
    if len(detections) != len(index):
        raise ValueError(f"Expected detections for each of {len(index):,} images, found {len(detections):,}.")
    images = np.repeat(np.arange(len(index)), [len(each) for each in detections])
    boxes: Floats = np.concatenate([np.empty((0, 4)), *(each.boxes for each in detections if len(each))])
    scores: Floats = np.concatenate([np.empty(0), *(each.scores for each in detections)])
    labels = np.concatenate([np.empty(0), *(each.labels for each in detections)]).astype(np.int64)
    if len(unknown := labels[(labels < 0) | (labels >= len(index.classes))]):
        raise ValueError(f"Expected labels from 0 to {len(index.classes) - 1}, found {unknown[0]}.")
    finite = np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
    shapes = _joined_shapes(index.task, detections)
    if shapes is not None and shapes.dtype != object:
        shapes = shapes.astype(np.float64)
        finite &= np.isfinite(shapes).all(axis=tuple(range(1, shapes.ndim)))
    return DetectionTable(images, boxes, scores, labels, int((~finite).sum()), shapes)[finite]


def _joined_shapes(task: Task, detections: Sequence[Detections]) -> NDArray[Any] | None:
    parts = [getattr(each, task.name) for each in detections if len(each)]
    if task == BOXES or not parts:
        return None
    if any(part is None for part in parts):
        raise ValueError(f"The index is for task={task.name}, but some detections have no `{task.name}`.")
    return np.concatenate(parts)


def scorable(found: Detections, max_detections: int, per_class: bool = True) -> Detections:
    """Drop those of one image's detections that scoring has no use for, and keep the order of the rest.

    COCO's metrics count the best `max_detections` of each class, while VOC's have no cap `per_class`. An unsure
    model with a thousand classes stays under that with tens of thousands, so the image as a whole has a cap too.
    """
    if len(found) <= max_detections:
        return found
    best_first = np.argsort(-found.scores, kind="stable")
    if per_class:
        best_first = within_cap(best_first, found.labels[best_first].astype(np.int64), max_detections)
    return found[np.sort(best_first[: most_per_image(max_detections)])]


def within_cap(rows: Ints, keys: Ints, cap: int) -> Ints:
    """Return the first `cap` of the rows that have each key, in their order."""
    by_key = np.argsort(keys, kind="stable")
    return np.delete(rows, by_key[cap:][keys[by_key[cap:]] == keys[by_key[:-cap]]])


def groups(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct key with the rows that hold it, in their order."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts)[1:], strict=True)


def check_results_destination(path: Path) -> None:
    """Raise a `SettingError` unless `path` is new, or holds results that we wrote. Other tools' look the same."""
    check_outputs("`results_file`", [] if is_empty(path) else [path])


def write_results(
    path: Path, index: Index, detections: Sequence[Detections], max_per_image: int | None = None
) -> None:
    """Write one `Detections` for each image of `index` as a COCO results file, under the dataset's own ids.

    Each has its box, and its shape if the index's task has one. By default nothing is lost, so the file scores
    exactly what `detections` do. `max_per_image` makes a file small enough for an evaluation server: it keeps that
    many of each image's most confident detections, and rounds boxes to 4 decimals, scores to 6 and points to 2.
    A file that this function did not write is never replaced.
    """
    if max_per_image is not None and max_per_image < 1:
        raise ValueError(f"max_per_image must be at least 1, not {max_per_image}.")
    task, results = index.task, flatten(index, detections)
    boxes, scores = to_xywh(results.boxes), results.scores
    if max_per_image is not None:
        boxes, scores = boxes.round(_BOX_DECIMALS), scores.round(_SCORE_DECIMALS)
    category_ids = np.asarray(index.category_ids, object)[results.labels]
    check_results_destination(path)
    with recorded(path), atomic_write(path) as file:
        file.write(b"[")
        for number, (image, rows) in enumerate(groups(results.images)):
            if max_per_image is not None:
                rows = rows[np.argsort(-results.scores[rows], kind="stable")[:max_per_image]]
            image_id = index.image_id(image)
            columns = (column[rows].tolist() for column in (category_ids, boxes, scores))
            records = [
                {"image_id": image_id, "category_id": category_id, "bbox": box, "score": score}
                for category_id, box, score in zip(*columns, strict=True)
            ]
            if results.shapes is not None:
                for record, shape in zip(records, results.shapes[rows], strict=True):
                    record |= (
                        task.describe(shape) if max_per_image else {task.result_key: task.to_result(shape)}
                    )
            file.write((b",\n" if number else b"") + json.dumps(records)[1:-1].encode())
        file.write(b"]\n")


class _Record(msgspec.Struct):
    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float, float, float, float]
    score: float

    def __post_init__(self) -> None:
        if not math.isfinite(sum(self.bbox) + self.score):
            raise ValueError(f"Expected finite numbers, got the bbox {self.bbox} and the score {self.score}")


def task_of_results(path: Path) -> TaskName:
    """Return the task that a results file is for, going by the shape that its first detection has."""
    first = None
    # The whole may take gigabytes.
    with suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        if (head := file.read(_HEAD_BYTES).decode(errors="replace").lstrip()).startswith("["):
            first, _ = json.JSONDecoder().raw_decode(head[1:].lstrip())
    first = first or next(iter(_load_records(path)), None)
    keys = {key for key, value in first.items() if value} if isinstance(first, dict) else set()
    return next((name for name in get_args(TaskName)[1:] if task_named(name).result_key in keys), "boxes")


def read_results(path: Path, index: Index) -> list[Detections]:
    """Read a COCO results file as one `Detections` for each image of `index`, with the shapes of its task.

    A detection without a `bbox` gets the box around its shape.
    Raises DataError, naming the detection, if one is malformed or has an id that the split lacks.
    """
    records = _load_records(path)
    images = _Ids("image_id", map(index.image_id, range(len(index))))
    categories = _Ids("category_id", index.category_ids)
    task, table, shapes = index.task, np.empty((len(records), 7)), []
    has_shapes = task != BOXES
    example = (
        _EXAMPLE.replace('"score"', f'"{task.result_key}": {task.result_form}, "score"')
        if has_shapes
        else _EXAMPLE
    )
    for row, raw in enumerate(records):
        try:
            if has_shapes and isinstance(raw, dict):
                shapes.append(_take_shape(raw, index, images))
            record = msgspec.convert(raw, _Record, strict=False)
            positions = images.position(record.image_id), categories.position(record.category_id)
        except (msgspec.ValidationError, TypeError, ValueError, OverflowError, DataError) as error:
            remedy = "" if isinstance(error, DataError) else f". Each must be like {example}."
            raise DataError(f"{path}: detection {row + 1:,} of {len(records):,}: {error}{remedy}") from None
        table[row] = *positions, *record.bbox, record.score

    table[:, 4:6] += table[:, 2:4]
    found = Detections(table[:, 2:6], table[:, 6], table[:, 1].astype(np.int64))
    if shapes:
        fields: dict[str, Any] = {task.name: np.array(shapes), "skeleton": task.skeleton}
        found = replace(found, **fields)
    return by_image(found, table[:, 0].astype(np.int64), len(index))


def by_image(found: Detections, images: Ints, count: int) -> list[Detections]:
    """Deal detections out to `count` images, given the position of each one's."""
    order = np.argsort(images, kind="stable")
    return [found[rows] for rows in np.split(order, np.searchsorted(images[order], np.arange(count)))[1:]]


def _take_shape(raw: dict[str, Any], index: Index, images: "_Ids") -> Any:
    """Return the shape of a file's detection, and give it that shape's box if it has none."""
    task = index.task
    if missing := [key for key in ("image_id", task.result_key) if key not in raw]:
        raise ValueError(f"Object missing required field `{missing[0]}`")
    height, width = index.sizes[images.position(raw["image_id"])].tolist()
    box, shape = task.from_result(raw.pop(task.result_key), (height, width))
    raw["bbox"] = raw.get("bbox") or to_xywh(box[None].astype(np.float64))[0].tolist()
    return shape


def _load_records(path: Path) -> list[Any]:
    """Parse with `json`, since msgspec's parser refuses the NaN that Python writes, even in unused fields."""
    if not path.is_file():
        raise DataError(f"{path}: there is no such results file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path}: the file is over {MAX_FILE_BYTES >> 30} GiB. Keep fewer detections.")
    data = path.read_bytes()
    try:
        # Only ids and numbers are read, so text in some other encoding does no harm.
        document = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: not valid JSON ({error}). Expected one list of {_EXAMPLE}.") from None
    records = document.get("annotations") if isinstance(document, dict) else document
    if not isinstance(records, list):
        raise DataError(f"{path}: not a COCO results file. Expected one list of {_EXAMPLE}.")
    return records


class _Ids:
    """Finds an id however it is spelled: 42, 42.0, "42" or "000042". An exact match comes first."""

    def __init__(self, key: str, ids: Iterable[int | str]) -> None:
        self._key, self._ids = key, list(ids)
        self._exact: dict[object, list[int]] = {}
        self._loose: dict[object, list[int]] = {}
        for position, id_ in enumerate(self._ids):
            self._exact.setdefault(id_, []).append(position)
            self._loose.setdefault(_as_number(id_), []).append(position)

    def position(self, id_: int | float | str) -> int:
        positions = self._exact.get(id_) or self._loose.get(_as_number(id_))
        if not positions:
            raise DataError(
                f"it has the {self._key} {reprlib.repr(id_)}, but this split has {some_of(map(repr, self._ids))}. "
                "Score against the split that the detections were made on, using its own ids."
            )
        if len(positions) > 1:
            raise DataError(
                f"{len(positions)} entries of the dataset share its {self._key}, {id_!r}. Give each its own id."
            )
        return positions[0]


def _as_number(id_: int | float | str) -> int | float | str:
    return int(id_) if isinstance(id_, str) and id_.isdecimal() and len(id_) < 100 else id_
