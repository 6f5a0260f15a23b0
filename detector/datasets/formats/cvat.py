"""CVAT's XML for images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from detector.datasets.discovery.draft import Draft, FileReader, index_by_class_name
from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.folders import split_of
from detector.datasets.formats.cvat_skeletons import (
    declare_skeleton,
    read_pose,
    read_skeleton,
    skeleton_label,
    written_points,
)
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
    add_element,
    format_number,
    require_plain_names,
    write_xml,
)
from detector.datasets.formats.points import Pose, pack_poses
from detector.datasets.formats.records import marks
from detector.datasets.formats.shapes import (
    Corners,
    around_centre,
    around_ellipse,
    around_points,
    around_rotated,
)
from detector.datasets.index import Dataset, Record
from detector.datasets.parsing import class_name, number, read_xml, stated_side
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of
from detector.images import Size
from detector.polygons import Polygons, trace
from detector.tasks import Skeleton

_AREAS = ("box", "ellipse", "mask", "polygon")
_OTHER_TYPES = ("tag", "points", "polyline", "skeleton", "cuboid")
_SIDES = ("xtl", "ytl", "xbr", "ybr")
_MOST_PIXELS = 2**30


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
        """Read the split's images, and an object for each shape that has an inside.

        Skeletons are read if keypoints are wanted, or if nothing else in the file would give a box.
        """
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
        has_areas = any(shape.tag in _AREAS for shape in root.iterfind("image/*"))
        skeleton = read_skeleton(root) if self.wants_keypoints or not has_areas else None
        lone = [own for image in root.iterfind("image") for own in _lone_skeletons(image)] if skeleton else []
        if others := _not_classes(root) - {class_name(shape.get("label")) for shape in lone}:
            classes = [name for name in classes if name not in others]
            if unread := sorted(others - _skeleton_labels(root, skeleton)):
                problems.append(Problem(Kind.NOT_A_CLASS, self.location, some_of(unread), len(unread)))
        records = [
            self._record(image, skeleton, problems)
            for image in root.iterfind("image")
            if self.split in (None, split_of(image.get("subset", "")) or self.default)
        ]
        return self.draft(
            index_by_class_name(records, classes, skeleton if self.wants_keypoints else None), problems
        )

    def _record(self, image: Element, skeleton: Skeleton | None, problems: list[Problem]) -> Record:
        name, boxes, labels, flags, outlines = image.get("name", ""), [], [], [], []
        poses: list[Pose] = []
        skeletons = _skeletons_by_owner(image) if skeleton else {}
        for shape in image:
            if shape not in skeletons and shape in skeletons.values():
                continue
            where, detail = f"{self.file}, image {name!r}, <{shape.tag}>", f"<{shape.tag}> in {name}"
            pose = read_pose(skeletons[shape], where) if shape in skeletons else {}
            box, label = _corners(shape, pose, where), class_name(shape.get("label"))
            if box is None or not label:
                problems.append(
                    Problem(Kind.NOT_A_BOX if box is None else Kind.UNNAMED_BOX, self.location, detail)
                )
                continue
            outline = _outline(shape, where) if self.wants_outlines else []
            if shape.tag == "skeleton":
                problems.append(Problem(Kind.BOX_FROM_POINTS, self.location, detail))
            elif not outline and (shape.tag != "box" or shape.get("rotation", "0").strip("0.-")):
                problems.append(Problem(Kind.BOX_FROM_POLYGON, self.location, detail))
            boxes.append(box)
            labels.append(label)
            flags.append(marks({each.get("name", ""): each.text for each in shape.iterfind("attribute")}))
            outlines.append(outline)
            poses.append(pose)
        return Record(
            name,
            (stated_side(image.get("height")), stated_side(image.get("width"))),
            boxes,
            labels,
            stem(name),
            crowd=[crowd for crowd, _ in flags],
            difficult=[difficult for _, difficult in flags],
            outlines=Polygons.pack(outlines) if any(outlines) else None,
            keypoints=pack_poses(poses, skeleton) if skeleton and self.wants_keypoints else None,
        )


def _skeletons_by_owner(image: Element) -> dict[Element, Element]:
    """Return each skeleton under its object: a shape of its group that has an inside, or else itself."""
    free: dict[str | None, list[Element]] = {}
    for shape in image:
        if shape.tag in _AREAS and shape.get("group_id", "0") != "0":
            free.setdefault(shape.get("group_id"), []).append(shape)
    return {(free.get(each.get("group_id")) or [each]).pop(0): each for each in image.iterfind("skeleton")}


def _lone_skeletons(image: Element) -> list[Element]:
    return [owner for owner in _skeletons_by_owner(image) if owner.tag == "skeleton"]


def _skeleton_labels(root: Element, skeleton: Skeleton | None) -> set[str]:
    """Return the labels of the skeletons and points that are read."""
    used = (class_name(shape.get("label")) for shape in root.iterfind("image/skeleton"))
    return {*used, *skeleton.names} if skeleton else set()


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


def _corners(shape: Element, pose: Pose, where: str) -> Corners | None:
    """Return the upright box around a shape, or None for one that has no inside."""
    match shape.tag:
        case "box":
            return around_rotated(_numbers(shape, where, *_SIDES), _angle(shape, where))
        case "ellipse":
            x, y, x_radius, y_radius = _numbers(shape, where, "cx", "cy", "rx", "ry")
            return around_ellipse(x, y, x_radius, y_radius, _angle(shape, where))
        case "mask":
            x, y, width, height = _numbers(shape, where, "left", "top", "width", "height")
            return [x, y, x + width, y + height]
        case "polygon":
            return around_points(*_vertices(shape, where))
        case "skeleton" if pose:
            return around_points([point.x for point in pose.values()], [point.y for point in pose.values()])
    return None


def _outline(shape: Element, where: str) -> Rings:
    match shape.tag:
        case "box" if angle := _angle(shape, where):
            x1, y1, x2, y2 = _numbers(shape, where, *_SIDES)
            return rectangle((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, angle)
        case "ellipse":
            x, y, x_radius, y_radius = _numbers(shape, where, "cx", "cy", "rx", "ry")
            return ellipse(x, y, x_radius, y_radius, _angle(shape, where))
        case "mask":
            return _painted(shape, where)
        case "polygon":
            return polygon(np.transpose(_vertices(shape, where)))
    return []


def _painted(shape: Element, where: str) -> Rings:
    """Trace a mask, which is coded row by row within its box, as runs of background and object in turn."""
    left, top, width, height = _numbers(shape, where, "left", "top", "width", "height")
    runs = [number(run, f"{where} rle") for run in shape.get("rle", "").split(",")]
    # The first versions with masks stated each side a pixel short.
    if sum(runs) == (width + 1) * (height + 1):
        width, height = width + 1, height + 1
    are_counts = all(each >= 0 and each.is_integer() for each in (*runs, width, height))
    if not (are_counts and 0 < sum(runs) == width * height <= _MOST_PIXELS):
        raise DataError(
            f"{where}: its rle does not add up to its {width:g} × {height:g} pixels. Export it again, or remove it."
        )
    pixels = (np.arange(len(runs)) % 2 == 1).repeat(np.array(runs, np.int64))
    return trace(pixels.reshape(int(height), int(width)), left, top)


def _numbers(shape: Element, where: str, *names: str) -> list[float]:
    return [number(shape.get(name), f"{where} {name}") for name in names]


def _angle(shape: Element, where: str) -> float:
    """Return a shape's rotation about its centre, which CVAT states in degrees, clockwise."""
    return math.radians(*_numbers(shape, where, "rotation")) if shape.get("rotation") else 0.0


def _vertices(shape: Element, where: str) -> list[list[float]]:
    """Return a polygon's xs and its ys."""
    pairs = [point.partition(",") for point in shape.get("points", "").strip("; ").split(";")]
    return [[number(pair[at], f"{where} points") for pair in pairs] for at in (0, 2)]


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write `annotations.xml`: a task's, or a project's with a subset for each split."""
    skeleton, label = splits[0].index.skeleton, skeleton_label(dataset.classes)
    require_plain_names([*dataset.classes, *(skeleton.names if skeleton else ())], "CVAT")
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
    if skeleton:
        declare_skeleton(labels, label, skeleton)
    for split in splits:
        for i, name in enumerate(split.file_names):
            height, width = map(str, split.index.sizes[i])
            image = SubElement(root, "image", id=str(i), name=name, width=width, height=height)
            if split.name:
                image.set("subset", split.name)
            image.extend([*_written_shapes(split, i, label)])
    write_xml(out / "annotations.xml", root)


def _written_shapes(split: OutputSplit, i: int, label: str) -> Iterator[Element]:
    """Yield a shape for each object of an image, and in a group with it a skeleton called `label`."""
    skeleton, (height, width) = split.index.skeleton, split.index.sizes[i].tolist()
    for group, box in enumerate(split.boxes(i), 1):
        tag, geometry = _written_geometry(box, (height, width), split.has_masks)
        source = "manual" if box.score is None else "auto"
        shape = Element(
            tag, {"label": box.name, "source": source, "occluded": "0", **geometry, "z_order": "0"}
        )
        if box.score is not None:
            SubElement(shape, "attribute", name="confidence").text = format_number(box.score)
        yield shape
        if skeleton and box.keypoints is not None and box.keypoints[:, 2].any():
            shape.set("group_id", str(group))
            points = Element("skeleton", label=label, source=source, z_order="0", group_id=str(group))
            written_points(points, box.keypoints, skeleton)
            yield points


def _written_geometry(box: OutputBox, size: Size, among_masks: bool) -> tuple[str, dict[str, str]]:
    """Return the tag of the one shape that holds an object's outline, and the attributes that place it."""
    corners, rotation = box.corners, {}
    if (rotated := as_rotated(box.rings)) and (rotated[4] or not among_masks):
        corners = around_centre(*rotated[:4])
        rotation = {"rotation": format_number(math.degrees(rotated[4]) % 360)} if rotated[4] else {}
    elif is_polygon(box.rings):
        return "polygon", {"points": ";".join(",".join(map(format_number, point)) for point in box.rings[0])}
    elif box.rings:
        left, top, pixels = as_pixels(box.rings, size)
        if pixels.any():
            runs = np.diff(
                np.flatnonzero(np.diff(pixels.ravel(), prepend=False)), prepend=0, append=pixels.size
            )
            place = {"left": left, "top": top, "width": pixels.shape[1], "height": len(pixels)}
            return "mask", {"rle": ", ".join(map(str, runs))} | {key: str(at) for key, at in place.items()}
    return "box", dict(zip(_SIDES, map(format_number, corners), strict=True)) | rotation
