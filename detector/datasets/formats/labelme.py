"""LabelMe's JSON, which X-AnyLabeling also writes: a file for each image."""

import base64
import hashlib
import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import Struct

from detector.datasets.discovery.draft import Draft
from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.folders import suffix_of
from detector.datasets.formats.output import (
    OutputBox,
    OutputSplit,
    require_plain_names,
    write_class_names,
    write_file,
)
from detector.datasets.formats.records import Collector, RecordReader
from detector.datasets.formats.shapes import Corners, around_ellipse, around_points
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.index import Dataset
from detector.datasets.parsing import read_json, stated_side
from detector.datasets.problems import Kind
from detector.errors import DataError
from detector.files import atomic_write, cache_folder

_UPRIGHT = ("rectangle", "mask")
_OUTLINES = ("polygon", "rotation", "oriented_rectangle", "quadrilateral")


class _Shape(Struct, gc=False):
    label: str | int | None
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | float | str | None = None
    flags: dict[str, Any] | None = None
    difficult: Any = None  # X-AnyLabeling's.

    def __post_init__(self) -> None:
        stated = (self.shape_type or "").strip().lower()
        self.shape_type = stated or "polygon"  # The first versions had no other.


class _Document(Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_height: float | str | None = None
    image_width: float | str | None = None


class _Embedded(Struct, rename="camel"):
    image_path: str | None = None
    image_data: str | None = None


class LabelMeReader(RecordReader):
    """Reads the LabelMe files of one folder."""

    named_by_labels = True

    def read(self) -> Draft:
        """Read every file. The copy of an image that one embeds is used only if the image is not found."""
        return replace(super().read(), extract_image=_extract_image)

    def read_file(self, file: Path, collector: Collector) -> None:
        """Pass the file's image to the collector, with an upright box for each shape that has an inside."""
        document: _Document = read_json(file, _Document, "LabelMe")
        # The file's own name comes first, because `imagePath` goes stale when files are renamed.
        name = str(file).removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/")
        size = stated_side(document.image_height), stated_side(document.image_width)
        collector.image(name, size, document.image_path or "")
        for shape in _with_groups_joined(document.shapes):
            if (corners := _corners(shape)) is None or shape.label == "__ignore__":
                collector.note(Kind.NOT_A_BOX, shape.shape_type or "")
                continue
            if shape.shape_type not in _UPRIGHT:
                collector.note(Kind.BOX_FROM_POLYGON)
            collector.box(shape.label, corners, {"difficult": shape.difficult, **(shape.flags or {})})


def _extract_image(file: str) -> str | None:
    """Save the image that a file embeds to the cache folder, under the file's own name."""
    document: _Embedded = read_json(Path(file), _Embedded, "LabelMe")
    if not document.image_data:
        return None
    suffix = suffix_of(document.image_path or "")
    folder = cache_folder() / "embedded" / hashlib.sha256(os.fsencode(Path(file).parent)).hexdigest()[:16]
    image = folder / (stem(stem(file)) + (suffix if suffix in IMAGE_SUFFIXES else ".png"))
    try:
        data = base64.b64decode(document.image_data.rpartition(",")[2])  # It may be a data URL.
        if not image.is_file() or image.read_bytes() != data:
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(image) as stream:
                stream.write(data)
    except ValueError:
        return None
    except OSError as error:
        raise DataError(
            f"The image in {file} cannot be saved to {folder}: {error.strerror}. Set DETECTOR_CACHE."
        ) from None
    return str(image)


def _with_groups_joined(shapes: Sequence[_Shape]) -> Iterable[_Shape]:
    """Join the polygons that share a label and a group, which are the visible parts of one object."""
    objects: dict[object, _Shape] = {}
    for position, shape in enumerate(shapes):
        is_part = shape.group_id is not None and shape.shape_type == "polygon"
        first = objects.setdefault((shape.label, shape.group_id) if is_part else position, shape)
        if first is not shape:
            first.points += shape.points
    return objects.values()


def _corners(shape: _Shape) -> Corners | None:
    if shape.shape_type == "circle" and len(shape.points) == 2:
        radius = math.dist(*shape.points)
        return around_ellipse(*shape.points[0], radius, radius)
    if shape.shape_type in (*_UPRIGHT, *_OUTLINES):
        return around_points([x for x, _ in shape.points], [y for _, y in shape.points])
    return None


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write a JSON file beside each image, and `classes.txt` for LabelMe's `--labels`."""
    require_plain_names(dataset.classes, "LabelMe")
    write_class_names(out, dataset.classes)
    for split in splits:
        for i, name in enumerate(split.file_names):
            height, width = split.index.sizes[i].tolist()
            document = {
                "version": "5.5.0",
                "flags": {},
                "shapes": [_written_shape(box) for box in split.boxes(i)],
                "imagePath": name,
                "imageData": None,
                "imageHeight": height,
                "imageWidth": width,
            }
            write_file(out / split.image_folder / f"{stem(name)}.json", json.dumps(document, indent=2) + "\n")


def _written_shape(box: OutputBox) -> dict[str, object]:
    shape: dict[str, object] = {
        "label": box.name,
        "points": [box.corners[:2], box.corners[2:]],
        "group_id": None,
        "description": "",
        "shape_type": "rectangle",
        "flags": {"difficult": True} if box.difficult else {},
    }
    if box.score is not None:
        shape["score"] = box.score  # X-AnyLabeling shows it, and LabelMe keeps it.
    return shape
