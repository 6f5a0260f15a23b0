"""What every format's writer is given, and the means that they share."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from detector.datasets.formats.points import Point
from detector.datasets.index import Index
from detector.datasets.parsing import NOT_TEXT
from detector.errors import DataError
from detector.polygons import Points
from detector.tasks import Masks, Skeleton


class OutputBox(NamedTuple):
    """One box to be written."""

    name: str
    corners: list[float]
    difficult: bool
    score: float | None
    rings: list[Points]
    """Its outline, as `Polygons` has it, if it has one."""
    keypoints: NDArray[np.float64] | None
    """(points, 3), if the split has a skeleton."""

    def labelled_points(self, skeleton: Skeleton | None) -> list[Point]:
        """Return those of its keypoints that are labelled, under the names of the split's skeleton."""
        if self.keypoints is None or skeleton is None:
            return []
        rows = zip(skeleton.names, self.keypoints.round(6).tolist(), strict=True)
        return [Point(name, x, y, round(visibility)) for name, (x, y, visibility) in rows if visibility > 0]


@dataclass(frozen=True)
class OutputSplit:
    """One split to be written. Its boxes and sizes are those of images turned as their EXIF data says."""

    name: str
    """Empty for a dataset that has no splits."""
    index: Index
    image_folder: str
    """Where its images go, relative to the dataset's folder."""
    file_names: list[str]
    """What each image is called there."""
    scores: NDArray[np.float64] | None
    """(boxes,) confidences, if the boxes are detections."""

    @cached_property
    def has_masks(self) -> bool:
        """Whether an outline that is an upright rectangle is a mask among others, and not just a box."""
        return bool(Masks().labelled(self.index).any())

    def boxes(self, i: int) -> Iterator[OutputBox]:
        """Yield the boxes of image `i`."""
        index = self.index
        for row in range(index.offsets[i], index.offsets[i + 1]):
            yield OutputBox(
                index.classes[index.labels[row]],
                index.boxes[row].round(6).tolist(),
                bool(index.difficult[row]),
                None if self.scores is None else round(float(self.scores[row]), 5),
                rings=[] if index.outlines is None else index.outlines.rings(row),
                keypoints=None if index.keypoints is None else index.keypoints[row],
            )


def format_number(value: float, places: int = 6) -> str:
    """Format a number with up to `places` decimals, and no trailing zeros or exponent."""
    return f"{value:.{places}f}".rstrip("0").rstrip(".")


def write_file(path: Path, text: str) -> None:
    """Write UTF-8 text, making its folder. It is not synced, since a dataset may have a million files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def require_plain_names(classes: Sequence[str], format_name: str) -> None:
    """Raise `DataError` for a class name that XML or a list of names cannot hold."""
    for name in classes:
        if not name or re.search(f"[{NOT_TEXT}]", name):
            raise DataError(
                f"{format_name} cannot hold the class name {name!r}. Rename it, or convert to COCO."
            )


def write_class_names(out: Path, classes: Sequence[str]) -> None:
    """Write `classes.txt`, which keeps the classes' order and those that have no boxes."""
    write_file(out / "classes.txt", "".join(f"{name}\n" for name in classes))


def add_element(parent: ElementTree.Element, tag: str, /, **children: object) -> ElementTree.Element:
    """Append an XML element that holds one element of text for each of `children`."""
    element = ElementTree.SubElement(parent, tag)
    for name, value in children.items():
        ElementTree.SubElement(element, name).text = str(value)
    return element


def write_xml(path: Path, root: ElementTree.Element) -> None:
    """Write an indented XML file."""
    ElementTree.indent(root)
    write_file(path, ElementTree.tostring(root, "unicode") + "\n")
