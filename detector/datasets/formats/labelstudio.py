"""Label Studio's own JSON: a list of tasks, with boxes in percent of the image's size."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from detector.datasets.discovery.finder import before_upload, from_url
from detector.datasets.discovery.folders import suffix_of
from detector.datasets.formats.brush import paint, painted_box, painted_outline
from detector.datasets.formats.outlines import (
    Rings,
    as_pixels,
    as_rotated,
    ellipse,
    is_polygon,
    polygon,
    rectangle,
)
from detector.datasets.formats.output import (
    OutputBox,
    OutputSplit,
    require_plain_names,
    write_class_names,
    write_xml,
)
from detector.datasets.formats.points import HIDDEN, VISIBLE, Point
from detector.datasets.formats.records import Collector, RecordReader
from detector.datasets.formats.shapes import Corners, around_ellipse, around_points, cos_sin
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.index import Dataset
from detector.datasets.parsing import class_name, peek, read_json, stated_side
from detector.datasets.problems import Kind
from detector.errors import DataError, some_of
from detector.files import write_json
from detector.images import Size
from detector.polygons import Polygons

_USUAL_KEYS = frozenset(("image", "img"))
_UNKNOWN_TAG = "?"
"""JSON-MIN does not say which image a control draws on, so this and the control's name stand for that tag."""
_TASK_KEY = re.compile(r'"(data|result)"\s*:')
_SYNCED_KEY = re.compile(r'"task"\s*:\s*\{')
_OCCLUDED = "occluded"
"""Label Studio's points have no visibility, so a hidden one has this as its region's note."""
_CONTROLS = {
    "rectanglelabels": ("RectangleLabels", "label"),
    "polygonlabels": ("PolygonLabels", "outline"),
    "brushlabels": ("BrushLabels", "brush"),
    "keypointlabels": ("KeyPointLabels", "keypoint"),
}
"""The tag and the name, in the labelling interface that is written, of each type of region."""


class _Value(Struct, gc=False, rename={"x_radius": "radiusX", "y_radius": "radiusY"}):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    x_radius: float | None = None
    y_radius: float | None = None
    rotation: float | None = None
    points: list[tuple[float, float]] | None = None
    rle: list[int] | None = None
    rectanglelabels: list[str] | None = None
    polygonlabels: list[str] | None = None
    ellipselabels: list[str] | None = None
    brushlabels: list[str] | None = None
    keypointlabels: list[str] | None = None
    labels: list[str] | None = None
    choices: list[str | list[str]] | None = None
    taxonomy: list[list[str]] | None = None
    # JSON-MIN has these here.
    original_width: float | None = None
    original_height: float | None = None

    def names(self) -> list[str]:
        """Return the region's classes."""
        shaped = self.rectanglelabels or self.polygonlabels or self.ellipselabels or self.brushlabels
        return shaped or self.labels or []

    def answers(self) -> list[str]:
        """Return what was chosen for the region from a list or a tree, which is its class if it has no other."""
        paths = ([each] if isinstance(each, str) else each for each in self.choices or self.taxonomy or [])
        return [name for path in paths for name in path[-1:]]

    def is_region(self) -> bool:
        """Tell whether this has a place on an image."""
        return self.x is not None or bool(self.points or self.rle)

    def geometry(self) -> str | None:
        """Return the same text for two values of one region."""
        sizes = self.width, self.height, self.x_radius, self.y_radius
        return str((self.x, self.y, sizes, self.points, self.rle)) if self.is_region() else None


class _Result(Struct, gc=False):
    id: str | int | None = None
    type: str = ""
    value: _Value | None = None
    original_width: float | None = None
    original_height: float | None = None
    to_name: str | None = None
    """The tag of the labelling interface that shows the region's image."""
    item_index: int | None = None
    """Which image of a list it is."""
    parent: str | int | None = msgspec.field(name="parentID", default=None)
    """The region under which it was put in the list of regions."""
    meta: Any = None


class _Annotation(Struct, gc=False):
    result: list[_Result] = []
    was_cancelled: bool | None = None
    ground_truth: bool | None = None
    updated_at: str | float | None = None
    created_at: str | float | None = None
    id: str | float | None = None

    def rank(self) -> tuple[bool, float, float]:
        """Return what is greatest for the annotation that holds: the ground truth, or else the latest."""
        return bool(self.ground_truth), _as_number(self.updated_at or self.created_at), _as_number(self.id)


class _Task(Struct, gc=False):
    data: dict[str, Any]
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # Their name before version 1.
    predictions: list[_Annotation | int] = []  # An export may have only their ids.


class _Synced(_Annotation, kw_only=True):
    """A file in a project's target storage: one annotation, with its task inside it."""

    task: _Task


class LabelStudioReader(RecordReader):
    """Reads Label Studio's JSON and JSON-MIN exports."""

    lists_every_image = True

    def read_file(self, file: Path, collector: Collector) -> None:
        """Pass on one annotation of each image: that marked as ground truth, or else the latest.

        An image without one is not known to be empty, so it is left out. Predictions count only in a file
        that has no annotations at all.
        """
        collector.normalized = True
        tasks = _tasks(file)
        is_reviewed = any(task.annotations or task.completions for task in tasks)
        annotated = [
            [each for each in found if isinstance(each, _Annotation) and not each.was_cancelled]
            for found in (
                [*task.annotations, *task.completions] if is_reviewed else task.predictions for task in tasks
            )
        ]
        results = (result for some in annotated for annotation in some for result in annotation.result)
        tags = {result.to_name or "" for result in results if result.value and result.value.is_region()}
        images: dict[str, list[_Annotation]] = {}
        for position, (task, usable) in enumerate(zip(tasks, annotated, strict=True)):
            for name, annotations in _by_image(task, usable, tags, f"{file}, task {position}").items():
                images.setdefault(name, []).extend(annotations)
        before = len(collector)
        for name, annotations in images.items():
            if not annotations:
                collector.note(Kind.UNREVIEWED_IMAGE, name)
                continue
            collector.note(Kind.OTHER_ANNOTATION, name, len(annotations) - 1)
            chosen = max(reversed(annotations), key=_Annotation.rank) if annotations[1:] else annotations[0]
            _collect(name, chosen.result, collector)
        if not is_reviewed:
            collector.note(Kind.PREDICTED_BOX, times=len(collector) - before)


def _tasks(file: Path) -> list[_Task]:
    start = peek(file, 2**20)
    if start.startswith("{") and _SYNCED_KEY.search(start):
        synced: _Synced = read_json(file, _Synced, "Label Studio")
        return [_Task(synced.task.data, [synced])]
    if _TASK_KEY.search(start):
        document = read_json(file, list[_Task] | _Task, "Label Studio")
        return document if isinstance(document, list) else [document]
    tasks = []
    for position, row in enumerate(read_json(file, list[dict[str, Any]], "Label Studio")):
        # JSON-MIN has a task's data and each control's regions side by side.
        results = []
        for control, cell in row.items():
            regions = [each for each in cell if isinstance(each, dict)] if isinstance(cell, list) else []
            try:
                values = msgspec.convert(regions, list[_Value], strict=False)
            except msgspec.ValidationError as error:
                raise DataError(f"{file}, task {position}: {error}. Correct that region.") from None
            for value in values:  # It has no ids, so only its place ties a region's class to its shape.
                result = _Result(value.geometry(), value=value, to_name=_UNKNOWN_TAG + control)
                result.original_width, result.original_height = value.original_width, value.original_height
                results.append(result)
        times = {key: row.get(key) for key in ("updated_at", "created_at")}
        is_done = bool(results or row.get("annotation_id"))
        tasks.append(
            _Task(row, [_Annotation(results, **times, id=row.get("annotation_id"))] if is_done else [])
        )
    return tasks


def _as_number(value: object) -> float:
    """Return a time or an id as a number that orders it, or 0."""
    with suppress(ValueError):
        return float(str(value))
    with suppress(ValueError):
        time = datetime.fromisoformat(str(value))
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return 0


def _by_image(
    task: _Task, annotations: Sequence[_Annotation], tags: set[str], where: str
) -> dict[str, list[_Annotation]]:
    """Return a task's annotations for each of its images, with only the regions that were drawn on that one.

    `tags` are those on which any task has regions. Each is tied to the key of the same name in a task's data.
    """
    shown = _images(task)
    if len(distinct := {name for names in shown.values() for name in names}) == 1:
        return {distinct.pop(): list(annotations)}
    usual = shown.keys() & _USUAL_KEYS
    if len(shown) == 1:
        key_of = dict.fromkeys(tags or [""], next(iter(shown)))
    elif tags and tags <= shown.keys():
        key_of = {tag: tag for tag in tags}
    elif len(tags) <= 1 and usual and all(tag in _USUAL_KEYS or tag[:1] in _UNKNOWN_TAG for tag in tags):
        key_of = dict.fromkeys(tags or [""], min(usual))
    else:
        remedy = (
            "Give each the name of its Image tag, and export as JSON." if shown else "Only images are read."
        )
        raise DataError(
            f"{where} does not name one image in {some_of(map(repr, shown or task.data))}. {remedy}"
        )

    def image_of(result: _Result) -> str:
        names = shown[key_of.get(result.to_name or "") or min(key_of.values())]
        if len(names) == 1 or not (result.value and result.value.is_region()):
            return names[0]
        if result.item_index is None or not 0 <= result.item_index < len(names):
            raise DataError(
                f"{where} has a list of {len(names)} images, and no item_index says which of them a region is on. "
                "Export it as JSON, or keep one image in each task."
            )
        return names[result.item_index]

    return {
        name: [replace(each, result=[r for r in each.result if image_of(r) == name]) for each in annotations]
        for key in sorted(set(key_of.values()))
        for name in shown[key]
    }


def _images(task: _Task) -> dict[str, list[str]]:
    """Return the paths of a task's images by their keys in its data, which are the user's choice."""
    found = {}
    for key, value in task.data.items():
        names = [
            from_url(each)
            for each in (value if isinstance(value, list) else [value])
            if isinstance(each, str)
        ]
        if any(names) and (key in _USUAL_KEYS or all(suffix_of(name) in IMAGE_SUFFIXES for name in names)):
            found[key] = names
    return found


def _collect(name: str, results: Sequence[_Result], collector: Collector) -> None:
    sizes = ((stated_side(each.original_height), stated_side(each.original_width)) for each in results)
    height, width = size = next(filter(all, sizes), (0, 0))
    collector.image(name, size, before_upload(name))
    where = f"{collector.file}, image {name!r}"
    # A shape and its class may be two results of one id.
    regions: dict[object, list[_Result]] = {}
    for position, result in enumerate(results):
        regions.setdefault(result.id or (position,), []).append(result)
    points: list[Point] = []
    for region, parts in regions.items():
        if collector.wants_keypoints and (own := [*_points(parts)]):
            points += own
            continue
        values = [part.value for part in parts if part.value]
        shapes = ((value, _corners(value, height, width, where)) for value in values)
        value, corners = next((shape for shape in shapes if shape[1]), (None, None))
        if value is None or corners is None:
            collector.note(Kind.NOT_A_BOX, parts[0].type)
            continue
        outline = _outline(value, height, width) if collector.wants_outlines else []
        if (value.rotation or value.width is None) and not outline:
            collector.note(Kind.BOX_FROM_POLYGON)
        names = [name for each in values for name in each.names()]
        answers = [] if names else [name for each in values for name in each.answers()]
        for label in dict.fromkeys(names or (answers if len(answers) == 1 else [""])):
            collector.box(label, corners, outline=outline, group=region)
    collector.points(points, name)


def _points(parts: Sequence[_Result]) -> Iterator[Point]:
    """Yield the keypoint that a region is, in fractions of its image's size, under each of its names."""
    is_point = any(part.type == "keypoint" for part in parts)
    for part in parts:
        if (value := part.value) and value.x is not None and value.y is not None:
            is_hidden = isinstance(part.meta, dict) and _OCCLUDED in str(part.meta.get("text")).lower()
            visibility = HIDDEN if is_hidden else VISIBLE
            for name in value.keypointlabels or (value.names() if is_point else ()):
                yield Point(class_name(name), value.x / 100, value.y / 100, visibility, part.parent)


def _outline(value: _Value, height: int, width: int) -> Rings:
    """Return the rings of a region that has `_corners`, in the same fractions. Shapes are rotated in pixels."""
    if value.rle:
        return [ring / (width, height) for ring in painted_outline(value.rle, height, width)]
    if value.points:
        return [ring / 100 for ring in polygon(value.points)]
    angle, aspect = math.radians(value.rotation or 0), width / height if height else 1
    x, y = (value.x or 0) * aspect, value.y or 0
    if value.x_radius is not None and value.y_radius is not None:
        rings = ellipse(x, y, value.x_radius * aspect, value.y_radius, angle)
    else:
        rings = (
            rectangle(x, y, (value.width or 0) * aspect, value.height or 0, angle, pivot=0) if angle else []
        )
    return [ring / (100 * aspect, 100) for ring in rings]


def _corners(value: _Value, height: int, width: int, where: str) -> Corners | None:
    """Return the upright box around a region, in fractions of its image's size, which is 0 if it is not stated."""
    if value.rle:
        try:
            return [
                at / side
                for at, side in zip(painted_box(value.rle, height, width), (width, height) * 2, strict=True)
            ]
        except (ValueError, ZeroDivisionError) as error:
            raise DataError(f"{where}: a brush region is damaged ({error}). Export it again.") from None
    angle, aspect = math.radians(value.rotation or 0), width / height if height else 1
    if value.points:
        box = around_points([x * aspect for x, _ in value.points], [y for _, y in value.points])
    elif value.x is None or value.y is None:
        return None
    elif value.x_radius is not None and value.y_radius is not None:
        box = around_ellipse(value.x * aspect, value.y, value.x_radius * aspect, value.y_radius, angle)
    elif value.width is None or value.height is None:
        return None
    elif not angle:
        left = value.x * aspect
        box = around_points([left, left + value.width * aspect], [value.y, value.y + value.height])
    else:  # It is rotated about its first corner.
        cos, sin = cos_sin(angle)
        offsets = [(across, down) for across in (0, value.width * aspect) for down in (0, value.height)]
        xs = [value.x * aspect + across * cos - down * sin for across, down in offsets]
        box = around_points(xs, [value.y + across * sin + down * cos for across, down in offsets])
    return [percent / scale for percent, scale in zip(box, (100 * aspect, 100) * 2, strict=True)]


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write a list of tasks for each split, the labelling interface that they are for, and `classes.txt`."""
    point_names = next((split.index.skeleton.names for split in splits if split.index.skeleton), ())
    require_plain_names([*dataset.classes, *point_names], "Label Studio")
    write_class_names(out, dataset.classes)
    labels = {"rectanglelabels": dataset.classes}
    for split in splits:
        results = [_written_results(split, i) for i in range(len(split.index))]
        labels |= {result["type"]: dataset.classes for some in results for result in some}
        tasks = [_written_task(split, i, some) for i, some in enumerate(results)]
        write_json(out / f"{split.name or 'tasks'}.json", tasks, indent=None)
    labels["keypointlabels"] = point_names
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image")
    for kind, (tag, control_name) in _CONTROLS.items():
        if labels.get(kind):
            control = ElementTree.SubElement(view, tag, name=control_name, toName="image")
            control.extend([ElementTree.Element("Label", value=name) for name in labels[kind]])
    write_xml(out / "label_config.xml", view)


def _written_task(split: OutputSplit, i: int, results: list[dict[str, Any]]) -> dict[str, object]:
    """Return an image's task, with its regions as an annotation or, if they have scores, as a prediction."""
    data = {"image": "/data/local-files/?d=" + quote(f"{split.image_folder}/{split.file_names[i]}")}
    if split.scores is None:
        return {"data": data, "annotations": [{"result": results}]}
    scores = [result["score"] for result in results if "score" in result]
    score = round(sum(scores) / max(len(scores), 1), 5)
    return {"data": data, "predictions": [{"model_version": "detector", "score": score, "result": results}]}


def _written_results(split: OutputSplit, i: int) -> list[dict[str, Any]]:
    """Return a region for each object of an image, and under it one for each of its keypoints."""
    height, width = split.index.sizes[i].tolist()

    def region(name: str, kind: str, label: str, value: dict[str, Any]) -> dict[str, Any]:
        return {
            "id": name,
            "type": kind,
            "from_name": _CONTROLS[kind][1],
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "value": value | {kind: [label]},
        }

    results = []
    for number, box in enumerate(split.boxes(i)):
        name, (kind, value) = f"box{number}", _written_value(box, (height, width), split.has_masks)
        results.append(
            region(name, kind, box.name, value) | ({} if box.score is None else {"score": box.score})
        )
        for place, point in enumerate(box.labelled_points(split.index.skeleton)):
            value = {"x": 100 * point.x / width, "y": 100 * point.y / height, "width": 0.5}
            note = {"meta": {"text": [_OCCLUDED]}} if point.visibility == HIDDEN else {}
            results.append(
                region(f"{name}_{place}", "keypointlabels", point.name, value) | {"parentID": name} | note
            )
    return results


def _written_value(box: OutputBox, size: Size, among_masks: bool) -> tuple[str, dict[str, Any]]:
    """Return the type and value of the region for an object's outline. Only a rotated box may leave the image."""
    height, width = size
    percent = np.array([100 / width, 100 / height])
    if (rotated := as_rotated(box.rings)) and (rotated[4] or not among_masks):
        x, y = (rectangle(*rotated)[0][0] * percent).tolist()
        across, down = (percent * rotated[2:4]).tolist()
        angle = math.degrees(rotated[4]) % 360
        return "rectanglelabels", {"x": x, "y": y, "width": across, "height": down, "rotation": angle}
    if is_polygon(box.rings):
        for ring in Polygons.pack([box.rings]).clipped(np.array([0, 0, width, height])).rings(0):
            return "polygonlabels", {"points": (ring * percent).clip(0, 100).tolist(), "closed": True}
    elif box.rings and (crop := as_pixels(box.rings, size))[2].any():
        return "brushlabels", {"format": "rle", "rle": paint(*crop, size)}
    shares = zip(box.corners, (width, height) * 2, strict=True)
    x1, y1, x2, y2 = (min(max(100 * value / side, 0), 100) for value, side in shares)
    return "rectanglelabels", {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0}
