"""Pascal VOC: an XML file for each image."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast
from xml.etree import ElementTree

import numpy as np

from detector.boxes import to_centres
from detector.datasets.discovery.draft import Draft, index_by_class_name
from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.signatures import refuse_unread_format
from detector.datasets.formats.output import (
    OutputSplit,
    add_element,
    format_number,
    require_plain_names,
    write_class_names,
    write_file,
    write_xml,
)
from detector.datasets.formats.records import marks
from detector.datasets.formats.shapes import Corners, around_centre, around_points
from detector.datasets.formats.sidecars import SidecarReader
from detector.datasets.index import Dataset, Record
from detector.datasets.parsing import class_name, number, read_xml, stated_side
from detector.datasets.problems import Kind, Problem
from detector.datasets.spelling import common_spellings, respellings
from detector.errors import DataError, some_of
from detector.files import write_json
from detector.polygons import Polygons
from detector.standalone import rotated_corners
from detector.tasks.rotated import are_rectangles, rectangles_around

_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_TAGS = ("cx", "cy", "w", "h", "angle")
_FLAG_TAGS = frozenset(("difficult", "Difficult", "ignore", "iscrowd", "crowd"))
_POINT_TAG = re.compile(r"[xy]\d*")

_Ring = list[tuple[float, float]]


@dataclass(frozen=True)
class VocReader(SidecarReader):
    """Reads the XML files of one split."""

    declared: tuple[str, ...]
    """Classes that come first, in this order. The rest follow alphabetically."""

    def label_files(self) -> Sequence[str]:
        return self.sidecars.gather(".xml").origins

    def read(self) -> Draft:
        """Read every file's objects. An object's parts are not objects."""
        files, origins, watched = self.sidecars.gather(".xml")
        problems: list[Problem] = []
        parsed = [_read_file(name, file, self.wants_outlines, problems) for name, file in files]
        records = [record for record, _ in parsed]
        by_folder = defaultdict[str, set[str]](set)
        for record, origin in zip(records, origins, strict=True):
            by_folder[origin.rpartition(os.sep)[0]].update(cast(list[str], record.labels))
        spelling = common_spellings(lists := [self.declared, *by_folder.values()])
        if merged := respellings(lists):
            problems += [Problem(Kind.MERGED_CLASS, self.location, each) for each in sorted(merged)]
            records = [
                replace(each, labels=[spelling[name] for name in cast(list[str], each.labels)])
                for each in records
            ]
        index = index_by_class_name(records, self.declared)
        # The XML file's own name comes first, because `filename` goes stale when files are renamed.
        aliases = {i: filename for i, (_, filename) in enumerate(parsed) if filename}
        unlabelled = [i for i, (_, file) in enumerate(files) if not file]
        return Draft(index, origins, watched, problems, aliases, named_by_labels=True, unlabelled=unlabelled)


def _read_file(
    image: str, file: str | None, wants_outlines: bool, problems: list[Problem]
) -> tuple[Record, str]:
    """Return an image's record, with class names as its labels, and the `filename` that the XML states."""
    if file is None:
        return Record(image, (0, 0), image_id=stem(image)), ""
    root = read_xml(Path(file))
    if root.tag != "annotation":
        refuse_unread_format(Path(file))
        raise DataError(f"{file} starts with <{root.tag}>, not VOC's <annotation>. Move it elsewhere.")
    objects = root.findall("object") + root.findall("objects/object")
    for other in root:
        is_expected = other.tag in ("object", "objects" if objects else "")
        if not is_expected and next(other.iter("xmin"), None) is not None:
            raise DataError(
                f"{file} has a box in <{other.tag}>, where <object> is expected. Rename or wrap it."
            )
    names, boxes, crowd, difficult, outlines = [], [], [], [], []
    for position, element in enumerate(objects, 1):
        name, flags = class_name(element.findtext("name")), _flags(element)
        shapes = _shapes(element, flags, wants_outlines, f"{file}, object {position}")
        if not shapes or not name:
            tags = ", ".join(f"<{child.tag}>" for child in element)
            kind = Kind.UNNAMED_BOX if shapes else Kind.NOT_A_BOX
            problems.append(Problem(kind, file, f"object {position}, with {tags or 'nothing'}"))
            continue
        is_crowd, is_difficult = marks(flags)
        for corners, ring in shapes:
            names.append(name)
            boxes.append(corners)
            crowd.append(is_crowd)
            difficult.append(is_difficult)
            outlines.append([ring] if len(ring) > 2 else [])
            if ring:
                problems.append(Problem(Kind.BOX_FROM_POLYGON, file, f"object {position}"))
    size = stated_side(root.findtext("size/height")), stated_side(root.findtext("size/width"))
    record = Record(image, size, boxes, names, stem(image), crowd, difficult)
    if wants_outlines and any(outlines):
        record = replace(record, outlines=outlines)
    return record, root.findtext("filename", "").strip()


def _flags(element: ElementTree.Element) -> dict[str, str]:
    """Return the flags that an object has, and the attributes that CVAT adds."""
    flags = {
        child.tag: child.text or "" for child in element if child.tag in _FLAG_TAGS and child.text != "0"
    }
    if (attributes := element.find("attributes")) is not None:
        flags |= {each.findtext("name", ""): each.findtext("value", "") for each in attributes}
    return flags


def _shapes(
    element: ElementTree.Element, flags: dict[str, str], wants_outlines: bool, where: str
) -> list[tuple[Corners, _Ring]]:
    """Return the upright box of each of an object's shapes, and its outline if it is more than that box."""
    boxes = [box for box in element.findall("bndbox") if any(child.tag in _CORNER_TAGS for child in box)]
    stated = [_numbers(box, _CORNER_TAGS, where) for box in boxes]
    if stated and flags.get("rotation") and (degrees := number(flags["rotation"], f"{where}, rotation")):
        rings = [_rotated(box, math.radians(degrees)) for box in stated]  # CVAT's, clockwise.
    elif len(stated) == 1 and wants_outlines:
        return [(stated[0], _outline(element, where))]
    elif stated:
        return [(box, []) for box in stated]
    else:
        rings = [ring] if (ring := _outline(element, where)) else []
    if not rings and (box := element.find("bndbox")) is not None and len(box):
        tags = some_of(f"<{child.tag}>" for child in box)
        raise DataError(
            f"{where} has {tags}, where <xmin>, <ymin>, <xmax> and <ymax> are expected. Correct it."
        )
    return [(around_points([x for x, _ in ring], [y for _, y in ring]), ring) for ring in rings]


def _numbers(shape: ElementTree.Element, tags: Sequence[str], where: str) -> list[float]:
    return [number(shape.findtext(tag), f"{where}, <{tag}>") for tag in tags]


def _rotated(box: Corners, angle: float) -> _Ring:
    with np.errstate(invalid="ignore", over="ignore"):  # It is not checked yet.
        [corners] = rotated_corners(np.append(to_centres(np.array([box])), [[angle]], axis=1)).tolist()
    return [(x, y) for x, y in corners]


def _outline(element: ElementTree.Element, where: str) -> _Ring:
    """Return the points of an object's rotated box or polygon, if it has one."""
    if (rotated := element.find("robndbox")) is not None:  # roLabelImg's, in radians and clockwise.
        *centre_and_size, angle = _numbers(rotated, _ROTATED_TAGS, where)
        return _rotated(around_centre(*centre_and_size), angle)
    for shape in element:
        if shape.tag not in ("polygon", "bndbox", "points", "segm", "quad"):
            continue
        # Points are <x1>, <y1> and so on, or <pt><x>, or <point>x,y</point>.
        texts = [(each.tag[0], each.text) for each in shape.iter() if _POINT_TAG.fullmatch(each.tag)]
        for point in shape.iterfind("point"):
            if "," in (point.text or ""):
                texts += zip("xy", (point.text or "").split(",", 1), strict=True)
        xs, ys = (
            [number(text, f"{where}, <{shape.tag}>") for tag, text in texts if tag == axis] for axis in "xy"
        )
        if len(xs) > 1 and len(ys) > 1:
            return [*zip(xs, ys, strict=False)]
    return []


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write an XML file for each image, a list for each split, and the classes' names."""
    require_plain_names(dataset.classes, "VOC")
    write_class_names(out, dataset.classes)
    # Without this, Datumaro accepts only the 20 classes of the VOC challenge.
    write_json(out / "dataset_meta.json", {"labels": dataset.classes})
    for split in splits:
        listed = "".join(f"{stem(name)}\n" for name in split.file_names)
        write_file(out / "ImageSets" / "Main" / f"{split.name or 'default'}.txt", listed)
        for i, name in enumerate(split.file_names):
            height, width = split.index.sizes[i]
            root = ElementTree.Element("annotation")
            add_element(root, "filename").text = name
            add_element(root, "size", width=width, height=height, depth=3)
            for box in split.boxes(i):
                element = add_element(root, "object", name=box.name, difficult=int(box.difficult))
                xmin, ymin, xmax, ymax = map(format_number, box.corners)
                add_element(element, "bndbox", xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
                if box.rings and are_rectangles(outline := Polygons.pack([box.rings]))[0]:
                    [[*centre_and_size, angle]] = rectangles_around(outline).tolist()
                    values = map(format_number, (*centre_and_size, angle % math.pi))
                    add_element(element, "type").text = "robndbox"  # Which of the two roLabelImg shows.
                    add_element(element, "robndbox", **dict(zip(_ROTATED_TAGS, values, strict=True)))
                if box.score is not None:
                    add_element(element, "score").text = format_number(box.score)
            write_xml(out / "Annotations" / f"{stem(name)}.xml", root)
