"""CVAT's XML for images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from detector.datasets.discovery.draft import Draft, FileReader, index_by_class_name
from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.folders import split_of
from detector.datasets.formats.output import (
    OutputBox,
    OutputSplit,
    add_element,
    format_number,
    require_plain_names,
    write_xml,
)
from detector.datasets.formats.records import marks
from detector.datasets.formats.shapes import Corners, around_ellipse, around_points, around_rotated
from detector.datasets.index import Dataset, Record
from detector.datasets.parsing import class_name, number, read_xml, stated_side
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of

_AREAS = ("box", "ellipse", "mask", "polygon")
_OTHER_TYPES = ("tag", "points", "polyline", "skeleton", "cuboid")


@dataclass(frozen=True)
class CvatReader(FileReader):
    """Reads one split from a CVAT file."""

    split: str | None
    """Which of a project's subsets to read; None for every image."""
    default: str
    """The split of images whose subset names none."""

    @property
    def place(self) -> Path:
        """The file, or in a project the subset as if it were a folder in that file."""
        return self.file / self.split if self.split and self.split != self.default else self.file

    def read(self) -> Draft:
        """Read the split's images, and an upright box for each shape that has an inside."""
        root, problems = read_xml(self.file), list[Problem]()
        if root.find("track") is not None:
            raise DataError(f'{self.file} is "CVAT for video". Export it as "CVAT for images".')
        declared = [class_name(name.text) for name in root.iterfind("meta/*/labels/label/name")]
        used = {class_name(shape.get("label")) for shape in root.iterfind("image/*")}
        classes = [name for name in dict.fromkeys(declared or sorted(used)) if name]
        if undeclared := used - {"", *classes}:
            raise DataError(
                f"{self.file} uses labels that it does not declare ({some_of(map(repr, sorted(undeclared)))})"
                f". It declares {some_of(map(repr, classes))}. Add them to <labels>, or correct the shapes."
            )
        if others := _not_classes(root):
            classes = [name for name in classes if name not in others]
            problems.append(Problem(Kind.NOT_A_CLASS, self.location, some_of(sorted(others)), len(others)))
        records = [
            self._record(image, problems)
            for image in root.iterfind("image")
            if self.split in (None, split_of(image.get("subset", "")) or self.default)
        ]
        return self.draft(index_by_class_name(records, classes), problems)

    def _record(self, image: Element, problems: list[Problem]) -> Record:
        name, boxes, labels, flags = image.get("name", ""), [], [], []
        for shape in image:
            box = _corners(shape, f"{self.file}, image {name!r}, <{shape.tag}>")
            label = class_name(shape.get("label"))
            if box is None or not label:
                kind = Kind.NOT_A_BOX if box is None else Kind.UNNAMED_BOX
                problems.append(Problem(kind, self.location, f"<{shape.tag}> in {name}"))
            else:
                if shape.tag != "box" or shape.get("rotation", "0").strip("0.-"):
                    problems.append(Problem(Kind.BOX_FROM_POLYGON, self.location, f"<{shape.tag}> in {name}"))
                boxes.append(box)
                labels.append(label)
                flags.append(marks({each.get("name", ""): each.text for each in shape.iterfind("attribute")}))
        return Record(
            name,
            (stated_side(image.get("height")), stated_side(image.get("width"))),
            boxes,
            labels,
            stem(name),
            crowd=[crowd for crowd, _ in flags],
            difficult=[difficult for _, difficult in flags],
        )


def _not_classes(root: Element) -> set[str]:
    """Return the labels that are declared or used for shapes without an inside, and never for another."""
    labels = root.iterfind("meta/*/labels/label")
    names = [
        label.findtext("name")
        for label in labels
        if label.findtext("type") in _OTHER_TYPES or label.findtext("parent")
    ]
    names += [shape.get("label") for shape in root.iterfind("image/*") if shape.tag not in _AREAS]
    boxed = {shape.get("label") for shape in root.iterfind("image/*") if shape.tag in _AREAS}
    return set(map(class_name, names)) - {"", *map(class_name, boxed)}


def _corners(shape: Element, where: str) -> Corners | None:
    """Return the upright box around a shape, or None for one that has no inside."""

    def numbers(*names: str) -> list[float]:
        return [number(shape.get(name), f"{where} {name}") for name in names]

    angle = math.radians(numbers("rotation")[0]) if shape.get("rotation") else 0.0
    match shape.tag:
        case "box":
            return around_rotated(numbers("xtl", "ytl", "xbr", "ybr"), angle)
        case "ellipse":
            x, y, x_radius, y_radius = numbers("cx", "cy", "rx", "ry")
            return around_ellipse(x, y, x_radius, y_radius, angle)
        case "mask":
            x, y, width, height = numbers("left", "top", "width", "height")
            return [x, y, x + width, y + height]
        case "polygon":
            pairs = [point.partition(",") for point in shape.get("points", "").strip("; ").split(";")]
            xs, ys = ([number(pair[at], f"{where} points") for pair in pairs] for at in (0, 2))
            return around_points(xs, ys)
    return None


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write `annotations.xml`: a task's, or a project's with a subset for each split."""
    require_plain_names(dataset.classes, "CVAT")
    root = Element("annotations")
    add_element(root, "version").text = "1.1"
    subsets = "\n".join(split.name for split in splits)
    meta = add_element(root, "meta")
    if subsets:
        owner = add_element(meta, "project", name="dataset", subsets=subsets)
        tasks = add_element(owner, "tasks")  # CVAT reads the project's subsets, and Datumaro its tasks'.
        for split in splits:
            add_element(tasks, "task", name=split.name, size=len(split.index), subset=split.name)
    else:
        owner = add_element(meta, "task", name="dataset", size=len(splits[0].index), mode="annotation")
    labels = add_element(owner, "labels")
    for name in dataset.classes:
        attributes = add_element(add_element(labels, "label", name=name, type="any"), "attributes")
        if any(split.scores is not None for split in splits):
            score = {"input_type": "number", "default_value": 1, "values": "0\n1\n0.00001"}
            add_element(attributes, "attribute", mutable=False, name="confidence", **score)
    for split in splits:
        for i, name in enumerate(split.file_names):
            height, width = map(str, split.index.sizes[i])
            image = SubElement(root, "image", id=str(i), name=name, width=width, height=height)
            if split.name:
                image.set("subset", split.name)
            image.extend([_written_box(box) for box in split.boxes(i)])
    write_xml(out / "annotations.xml", root)


def _written_box(box: OutputBox) -> Element:
    corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(format_number, box.corners), strict=True))
    source = "manual" if box.score is None else "auto"
    element = Element(
        "box", {"label": box.name, "source": source, "occluded": "0", **corners, "z_order": "0"}
    )
    if box.score is not None:
        SubElement(element, "attribute", name="confidence").text = format_number(box.score)
    return element
