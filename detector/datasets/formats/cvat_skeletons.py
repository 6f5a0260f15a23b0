"""CVAT's skeletons: a label with a further label for each point, whose edges are a drawing in SVG."""

import math
from collections.abc import Collection
from contextlib import suppress
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring, tostring

import numpy as np
from numpy.typing import NDArray

from detector.datasets.formats.output import add_element, format_number
from detector.datasets.formats.points import HIDDEN, VISIBLE, Point, Pose
from detector.datasets.parsing import class_name, is_set, number
from detector.errors import DataError
from detector.tasks import Skeleton


def read_skeleton(root: Element) -> Skeleton | None:
    """Return the points of all the skeletons that a file uses, matched by name, in the order that it declares."""
    used = {class_name(shape.get("label")) for shape in root.iterfind("image/skeleton")}
    labels = root.findall("meta/*/labels/label")
    names = [each.findtext("name") for each in labels if class_name(each.findtext("parent")) in used - {""}]
    names += [point.get("label") for point in root.iterfind("image/skeleton/points")]
    place = {name: i for i, name in enumerate(dict.fromkeys(map(class_name, names)))}
    drawings = (each.findtext("svg", "") for each in labels if class_name(each.findtext("name")) in used)
    edges = [(place[a], place[b]) for svg in drawings for a, b in _edges(svg) if a in place and b in place]
    return Skeleton.of([*place], [*dict.fromkeys(edges)]) if place else None


def _edges(svg: str) -> list[tuple[str, str]]:
    """Return the names at the ends of each line. They are only ever drawn, so a damaged drawing just has none."""
    with suppress(ParseError, KeyError):
        drawing = fromstring(f"<svg>{svg}</svg>")
        names = {
            each.get("data-node-id"): class_name(each.get("data-label-name"))
            for each in drawing.iter("circle")
        }
        return [
            (names[each.get("data-node-from")], names[each.get("data-node-to")])
            for each in drawing.iter("line")
        ]
    return []


def read_pose(shape: Element, where: str) -> Pose:
    """Return a skeleton's points. One that is `outside` is not labelled, and one that is `occluded` is hidden."""
    pose = {}
    for point in shape.iterfind("points"):
        if not is_set(point.get("outside")):
            name, (x, _, y) = class_name(point.get("label")), point.get("points", "").partition(",")
            if name in pose:
                raise DataError(f"{where} has the point {name!r} twice. Remove one.")
            visibility = HIDDEN if is_set(point.get("occluded")) else VISIBLE
            pose[name] = Point(name, number(x, f"{where} {name}"), number(y, f"{where} {name}"), visibility)
    return pose


def skeleton_label(classes: Collection[str]) -> str:
    """Return what to call the skeletons. CVAT lets no box have their label."""
    name = "skeleton"
    while name in classes:
        name += "_"
    return name


def declare_skeleton(labels: Element, label: str, skeleton: Skeleton) -> None:
    """Append the skeleton's labels. Its template, from which people draw new ones, has the points in a circle."""
    turns = [math.tau * i / len(skeleton) for i in range(len(skeleton))]
    places = [(f"{50 + 40 * math.sin(turn):.2f}", f"{50 - 40 * math.cos(turn):.2f}") for turn in turns]
    drawing = []
    for a, b in skeleton.edges:
        ends = dict(zip(("x1", "y1", "x2", "y2"), places[a] + places[b], strict=True))
        nodes = {"data-type": "edge", "data-node-from": str(a + 1), "data-node-to": str(b + 1)}
        drawing.append(Element("line", ends | nodes))
    for i, (name, (x, y)) in enumerate(zip(skeleton.names, places, strict=True), 1):
        node = {"data-type": "element node", "data-element-id": str(i), "data-node-id": str(i)}
        drawing.append(Element("circle", {"r": "0.75", "cx": x, "cy": y, **node, "data-label-name": name}))
    svg = "\n".join(tostring(each, "unicode", short_empty_elements=False) for each in drawing)
    add_element(labels, "label", name=label, type="skeleton", attributes="", svg=svg)
    for name in skeleton.names:
        add_element(labels, "label", name=name, type="points", attributes="", parent=label)


def written_points(parent: Element, keypoints: NDArray[np.float64], skeleton: Skeleton) -> None:
    """Append every point. Those that are not labelled wait amid the others, where they are easily switched on."""
    middle = keypoints[keypoints[:, 2] > 0, :2].mean(axis=0)
    for name, (*place, visibility) in zip(skeleton.names, keypoints.tolist(), strict=True):
        SubElement(
            parent,
            "points",
            label=name,
            source=parent.attrib["source"],
            outside=str(int(not visibility)),
            occluded=str(int(visibility == HIDDEN)),
            points=",".join(map(format_number, place if visibility else middle)),
        )
