"""Rotated detections as DOTA's server takes them for its Task 1: a folder with a text file for each class.

A line holds an image's name without its suffix, a score, and the x and y of four corners.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from detector.datasets.index import Index, base_name
from detector.errors import DataError, SettingError, some_of
from detector.evaluation.results import by_image, flatten
from detector.files import atomic_write
from detector.outputs import check_outputs, recorded
from detector.polygons import Polygons
from detector.standalone import rotated_corners, rotated_hulls
from detector.structures import Detections
from detector.tasks.base import numbers
from detector.tasks.rotated import Rotated, rectangles_around

_NOT_IN_FILE_NAMES = re.compile(r'[\\/:*?"<>|\x00-\x1f]')


def check_dota_destination(folder: Path, index: Index) -> None:
    """Raise a `UsageError` unless this split's files can be written there, in place of none but our own."""
    if index.task != Rotated():
        raise SettingError(
            f"DOTA's files hold rotated boxes, but task={index.task.name} is scored. Give `results_file` instead."
        )
    if folder.exists() and not folder.is_dir():
        raise SettingError(f"`dota_dir` needs a folder, but {folder} is a file.")
    _image_names(index)
    check_outputs("`dota_dir`", [folder / name for name in _file_names(index)])


def write_dota(folder: Path, index: Index, detections: Sequence[Detections]) -> None:
    """Write one `Detections` for each image of `index`. A class without any gets an empty file."""
    check_dota_destination(folder, index)
    results, images = flatten(index, detections), _image_names(index)
    for label, name in enumerate(_file_names(index)):
        own = results[results.labels == label]
        corners = rotated_corners(own.shapes).reshape(-1, 8).tolist() if len(own) else []
        with recorded(folder / name), atomic_write(folder / name) as file:
            for image, score, points in zip(own.images, own.scores.tolist(), corners, strict=True):
                line = " ".join([images[image], repr(score), *(f"{value:.4f}" for value in points)])
                file.write(f"{line}\n".encode(errors="surrogateescape"))


def read_dota(folder: Path, index: Index) -> list[Detections]:
    """Read a folder as one `Detections` for each image of `index`, each the least rectangle around its corners.

    Raises DataError, naming the line, if one is malformed or is of a class or an image that the split lacks.
    """
    labels = {name: label for label, name in enumerate(_file_names(index))}
    images = {name: image for image, name in enumerate(_image_names(index))}
    if not (files := sorted(folder.glob("Task1_*.txt"))):
        raise DataError(f"{folder} has no Task1_CLASS.txt. Give a COCO results file, or a folder of DOTA's.")
    rows = []
    for file in files:
        for number, line in enumerate(file.read_text("utf-8-sig", "surrogateescape").splitlines(), 1):
            if not line.strip():
                continue
            if file.name not in labels:
                raise DataError(f"{file} is of no class of the data, whose files are {some_of(labels)}.")
            name, *values = line.strip().rsplit(maxsplit=9)
            if name not in images:
                raise DataError(
                    f"{file}, line {number:,}: it is of the image {name!r}, but this split has {some_of(images)}. "
                    "Score against the split that the detections were made on."
                )
            try:
                rows.append([images[name], labels[file.name], *numbers(values, 9)])
            except ValueError as error:
                raise DataError(
                    f"{file}, line {number:,}: {error}. Each must be: image score x1 y1 x2 y2 x3 y3 x4 y4."
                ) from None
    table = np.array(rows).reshape(-1, 11)
    rotated = rectangles_around(Polygons.of_corners(table[:, 3:].reshape(-1, 4, 2)))
    found = Detections(rotated_hulls(rotated), table[:, 2], table[:, 1].astype(np.int64), rotated=rotated)
    return by_image(found, table[:, 0].astype(np.int64), len(index))


def _file_names(index: Index) -> list[str]:
    return _distinct((f"Task1_{_NOT_IN_FILE_NAMES.sub('_', name)}.txt" for name in index.classes), "classes")


def _image_names(index: Index) -> list[str]:
    return _distinct((PurePosixPath(base_name(name)).stem for name in index.names), "images")


def _distinct(names: Iterable[str], kind: str) -> list[str]:
    counts = Counter(names)
    if shared := [name for name, count in counts.items() if count > 1]:
        raise DataError(
            f"DOTA's files go by names, but several {kind} share {some_of(shared)}. "
            "Rename them, or use a COCO results file."
        )
    return [*counts]
