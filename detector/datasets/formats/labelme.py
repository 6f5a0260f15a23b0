"""LabelMe's JSON, which X-AnyLabeling also writes: a file for each image."""

import base64
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from msgspec import Struct

from detector.datasets.discovery.draft import Draft
from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.folders import suffix_of
from detector.datasets.formats.outlines import Rings, ellipse, polygon, without_holes
from detector.datasets.formats.output import (
    OutputBox,
    OutputSplit,
    require_plain_names,
    write_class_names,
    write_file,
)
from detector.datasets.formats.points import HIDDEN, VISIBLE, Point
from detector.datasets.formats.records import Collector, RecordReader
from detector.datasets.formats.shapes import Corners, around_ellipse, around_points
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.index import Dataset
from detector.datasets.parsing import class_name, is_set, read_json, stated_side
from detector.datasets.problems import Kind
from detector.errors import DataError
from detector.files import atomic_write, cache_folder
from detector.polygons import trace
from detector.tasks import Skeleton

_UPRIGHT = ("rectangle", "mask")
_OUTLINES = ("polygon", "rotation", "oriented_rectangle", "quadrilateral")
_HIDING_FLAGS = ("difficult", "hidden", "occluded")
"""X-AnyLabeling marks a hidden point as difficult. In LabelMe, people name their own flags."""


class _Shape(Struct, gc=False):
    label: str | int | None
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | float | str | None = None
    flags: dict[str, Any] | None = None
    difficult: Any = None  # X-AnyLabeling's.
    mask: Any = None

    def __post_init__(self) -> None:
        stated = (self.shape_type or "").strip().lower()
        self.shape_type = stated or "polygon"  # The first versions had no other.

    def all_flags(self) -> dict[str, Any]:
        """Return LabelMe's flags together with X-AnyLabeling's."""
        return {"difficult": self.difficult, **(self.flags or {})}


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
        """Pass the file's image to the collector, with an object for each shape that has an inside."""
        document: _Document = read_json(file, _Document, "LabelMe")
        # The file's own name comes first, because `imagePath` goes stale when files are renamed.
        name = str(file).removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/")
        size = stated_side(document.image_height), stated_side(document.image_width)
        collector.image(name, size, document.image_path or "")
        points = []
        for parts in _objects(document.shapes):
            shape = parts[0]
            if collector.wants_keypoints and shape.shape_type == "point" and len(shape.points) == 1:
                points.append(_point(shape))
            elif (corners := _corners(parts)) is None or shape.label == "__ignore__":
                collector.note(Kind.NOT_A_BOX, shape.shape_type or "")
            else:
                drawn = parts if collector.wants_outlines else []
                outline = [ring for part in drawn for ring in _outline(part, file)]
                if shape.shape_type not in _UPRIGHT and not outline:
                    collector.note(Kind.BOX_FROM_POLYGON)
                collector.box(shape.label, corners, shape.all_flags(), outline=outline, group=shape.group_id)
        collector.points(points)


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


def _objects(shapes: Sequence[_Shape]) -> Iterable[list[_Shape]]:
    """Gather the polygons that share a label and a group, which are the visible parts of one object."""
    objects: dict[object, list[_Shape]] = {}
    for position, shape in enumerate(shapes):
        is_part = shape.group_id is not None and shape.shape_type == "polygon"
        objects.setdefault((shape.label, shape.group_id) if is_part else position, []).append(shape)
    return objects.values()


def _corners(parts: Sequence[_Shape]) -> Corners | None:
    shape_type, points = parts[0].shape_type, [point for part in parts for point in part.points]
    if shape_type == "circle" and len(points) == 2:
        radius = math.dist(*points)
        return around_ellipse(*points[0], radius, radius)
    if shape_type in (*_UPRIGHT, *_OUTLINES):
        return around_points([x for x, _ in points], [y for _, y in points])
    return None


def _outline(shape: _Shape, file: Path) -> Rings:
    """Return a shape's rings. A rotated box lists its four corners as they lie, so its `direction` adds nothing."""
    if shape.shape_type == "circle":
        radius = math.dist(*shape.points)
        return ellipse(*shape.points[0], radius, radius)
    if shape.shape_type == "mask" and shape.points:
        return _painted(shape, file)
    return polygon(shape.points) if shape.shape_type in _OUTLINES else []


def _painted(shape: _Shape, file: Path) -> Rings:
    """Trace the PNG of a mask, whose first pixel is that of the shape's first corner."""
    try:
        pixels = cv2.imdecode(np.frombuffer(base64.b64decode(shape.mask), np.uint8), cv2.IMREAD_GRAYSCALE)
    except (ValueError, TypeError, cv2.error):
        pixels = None
    if pixels is None:
        raise DataError(
            f"{file}: the mask of a {shape.label!r} is no PNG in base64. Draw it again, or remove it."
        )
    return trace(pixels, *np.trunc(np.min(shape.points, axis=0)))


def _point(shape: _Shape) -> Point:
    is_hidden = any(is_set(on) for flag, on in shape.all_flags().items() if flag.lower() in _HIDING_FLAGS)
    name = class_name(None if shape.label is None else str(shape.label))
    return Point(name, *shape.points[0], HIDDEN if is_hidden else VISIBLE, shape.group_id)


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write a JSON file beside each image, and `classes.txt` for LabelMe's `--labels`."""
    require_plain_names(dataset.classes, "LabelMe")
    write_class_names(out, dataset.classes)
    for split in splits:
        for i, name in enumerate(split.file_names):
            height, width = split.index.sizes[i].tolist()
            objects = (
                _written_shapes(box, n, split.index.skeleton) for n, box in enumerate(split.boxes(i), 1)
            )
            document = {
                "version": "5.5.0",
                "flags": {},
                "shapes": [shape for shapes in objects for shape in shapes],
                "imagePath": name,
                "imageData": None,
                "imageHeight": height,
                "imageWidth": width,
            }
            write_file(out / split.image_folder / f"{stem(name)}.json", json.dumps(document, indent=2) + "\n")


def _written_shapes(box: OutputBox, group: int, skeleton: Skeleton | None) -> Iterator[dict[str, object]]:
    """Yield an object's polygons or else its rectangle, and its points, which are a group if they are several.

    Masks and rotated boxes are polygons too: LabelMe opens no `rotation`, and X-AnyLabeling no `mask`.
    """
    parts = [("polygon", ring.round(6).tolist()) for ring in without_holes(box.rings)]
    points = box.labelled_points(skeleton)
    group_id = group if points or parts[1:] else None

    def shape(label: str, shape_type: str, places: object, difficult: bool) -> dict[str, object]:
        return {
            "label": label,
            "points": places,
            "group_id": group_id,
            "description": "",
            "shape_type": shape_type,
            "flags": {"difficult": True} if difficult else {},
        }

    score = {} if box.score is None else {"score": box.score}  # X-AnyLabeling shows it, and LabelMe keeps it.
    for shape_type, places in parts or [("rectangle", [box.corners[:2], box.corners[2:]])]:
        yield shape(box.name, shape_type, places, box.difficult) | score
    for point in points:
        yield shape(point.name, "point", [[point.x, point.y]], point.visibility == HIDDEN)
