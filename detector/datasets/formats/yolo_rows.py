"""YOLO's label files: a row for each object, with its class and then shares of the image's size."""

import math
import re
from pathlib import Path

from detector.datasets.discovery.folders import Folder
from detector.datasets.index import base_name
from detector.datasets.parsing import number, peek, read_lines
from detector.errors import DataError, some_of

MAX_UNNAMED_CLASSES = 10_000

_ROW = re.compile(r"\d+(\.\d+(e\+0+)?)?([\s,;]+[-+]?[\d.][\d.e+-]*){4}", re.IGNORECASE)
_NOT_LABELS = re.compile(r"(classes|labels|readme.*|licen[sc]e|train|trainval|val|valid|test)\.txt", re.I)


def holds_rows(folder: Folder) -> bool:
    return any(_ROW.match(peek(file, 256)) for file in folder.files(".txt"))


def is_label_file(file: str) -> bool:
    """Lists and notes may sit among the labels, and an image may be called test.jpg."""
    return not _NOT_LABELS.fullmatch(base_name(file)) or bool(_ROW.match(peek(Path(file), 256)))


def read_rows(
    file: Path, classes: tuple[str, ...] | None, keypoints: bool
) -> tuple[list[list[float]], list[int]]:
    """Corners as shares of the image's size, and labels."""
    if file.parts[-2:] in (("gt", "gt.txt"), ("det", "det.txt")):
        raise DataError(f"{file} is in MOTChallenge's text format, which is not read. Export it as COCO.")
    boxes, labels = [], []
    for line_number, line in read_lines(file):
        where = f"{file}, line {line_number}"
        label, *values = _numbers(line, where)
        boxes.append(_corners(values[:4] if keypoints or _is_pose(values) else values, where))
        labels.append(_label(label, classes, where))
    return boxes, labels


def _numbers(line: str, where: str) -> list[float]:
    try:
        return [float(word) for word in line.split()]
    except ValueError:
        words = line.partition("#")[0].replace(";", " ").split()
        if len(words) < 5 or words[0].endswith(","):  # Commas between the numbers, not in them.
            words = " ".join(words).replace(",", " ").split()
        return [number(word, where) for word in words or [line]]


def _is_pose(values: list[float]) -> bool:
    """A box and then x, y and visibility for each point. No polygon has a coordinate of 2."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and 2 in flags and flags <= {0, 1, 2}


def _corners(values: list[float], where: str) -> list[float]:
    if len(values) == 4:
        x, y, width, height = values
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        xs, ys = values[::2], values[1::2]
        corners = [min(xs), min(ys), max(xs), max(ys)] if math.isfinite(sum(values)) else [math.nan] * 4
        width, height = corners[2] - corners[0], corners[3] - corners[1]
    else:
        hint = " The extra one may be a confidence or a track id; remove it." if len(values) == 5 else ""
        raise DataError(
            f"{where} has {len(values) + 1} numbers. A row is a class and then centre x, centre y, width "
            f"and height, or a polygon's points.{hint}"
        )
    if math.isfinite(width + height) and (min(width, height) > 1.5 or max(width, height) > 4):
        raise DataError(
            f"{where} looks like pixels: its box measures {width:g} × {height:g}, where YOLO expects shares "
            "of the image, 0 to 1. Divide by the image's width and height."
        )
    return corners


def _label(value: float, classes: tuple[str, ...] | None, where: str) -> int:
    limit = MAX_UNNAMED_CLASSES if classes is None else len(classes)
    if value.is_integer() and 0 <= value < limit:
        return int(value)
    named = f" ({some_of(map(repr, classes))})" if classes else ""
    raise DataError(
        f"{where} has class {value:g}, but classes are whole numbers from 0 to {limit - 1}{named}. "
        "Correct the row, or add the class to the names."
    )
