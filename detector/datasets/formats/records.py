"""What the formats share that name their classes in each record, and have no layout of their own."""

import re
from abc import abstractmethod
from array import array
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from detector.datasets.discovery.draft import Draft, SplitReader
from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.layout import Request
from detector.datasets.formats.outlines import Rings
from detector.datasets.formats.points import Point, Pose, match_points, pack_poses, skeleton_of
from detector.datasets.index import Index, order_classes
from detector.datasets.parsing import class_name, is_set
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError
from detector.images import Size
from detector.polygons import Polygons

ONLY_CLASS = "object"
"""The class of boxes in a file that names none."""
_WHOLE_NUMBER = re.compile(r"(0|[1-9][0-9]{0,8})(\.0)?")


class Collector:
    """Gathers images and their objects into flat columns, a file after another."""

    def __init__(self, *, wants_outlines: bool = False, wants_keypoints: bool = False) -> None:
        self.wants_outlines, self.wants_keypoints = wants_outlines, wants_keypoints
        """Which shapes a reader is to work out and pass on."""
        self.file = ""
        """The file that is being read."""
        self.normalized = False
        """Whether boxes are fractions of the image's size."""
        self.may_be_corners = False
        """Whether nothing said that some boxes end with a width and a height."""
        self._images: dict[str, int] = {}
        self._image = -1
        self._origins: list[str] = []
        self._sizes: list[Size] = []
        self._aliases: dict[int, str] = {}
        self._classes: dict[str, int] = {}
        self._corners, self._owners, self._labels = array("d"), array("q"), array("i")
        self._crowd, self._difficult = array("b"), array("b")
        self._outlines: dict[int, Rings] = {}
        self._poses: dict[int, Pose] = {}
        self._first = 0
        """The first box since the current image was begun."""
        self._groups: dict[Hashable, int | None] = {}
        """The first box of each group, counted from that one, or None if it was dropped."""
        self._problems = Counter[tuple[Kind, str, str]]()

    def __len__(self) -> int:
        return len(self._owners)

    def image(self, name: str, size: Size = (0, 0), alias: str = "") -> None:
        """Begin an image, or go back to one. `alias` is another name by which its file may be found."""
        self._image = self._images.setdefault(name, len(self._images))
        self._first, self._groups = len(self), {}
        if self._image == len(self._origins):
            self._origins.append(self.file)
            self._sizes.append(size)
            if alias:
                self._aliases[self._image] = alias
        elif self._origins[self._image] != self.file:
            raise DataError(
                f"{self._origins[self._image]} and {self.file} both label {name!r}. Keep only one."
            )
        elif size != self._sizes[self._image] and all(size) and all(self._sizes[self._image]):
            raise DataError(
                f"{self.file} states two sizes for {name!r}, so two images may share that name. "
                "Give each its own, or correct the size."
            )

    def box(
        self,
        label: object,
        corners: Sequence[float],
        flags: Mapping[str, object] | None = None,
        *,
        outline: Rings | None = None,
        group: Hashable = None,
    ) -> None:
        """Add a box to the current image. Its `flags` may mark it as crowd, ignore or difficult.

        The `points` of its `group` are its keypoints.
        """
        if not (name := class_name(None if label is None else str(label))):
            self.note(Kind.UNNAMED_BOX)
            if group is not None:
                self._groups.setdefault(group, None)
            return
        crowd, difficult = marks(flags) if flags else (False, False)
        if outline:
            self._outlines[len(self)] = outline
        if group is not None:
            self._groups.setdefault(group, len(self) - self._first)
        self._corners.extend(corners)
        self._owners.append(self._image)
        self._labels.append(self._classes.setdefault(name, len(self._classes)))
        self._crowd.append(crowd)
        self._difficult.append(difficult)

    def points(self, points: Sequence[Point], image: str = "") -> None:
        """Share out the current image's points, once it has all its boxes. `image` names it, if the file does not."""
        if not points:
            return
        boxes = np.array(self._corners[4 * self._first :]).reshape(-1, 4)
        poses, reasons = match_points(points, boxes, self._groups)
        self._poses |= {self._first + box: pose for box, pose in poses.items()}
        for reason in reasons:
            self.note(Kind.STRAY_POINT, f"in {image}, {reason}" if image else reason)

    def note(self, kind: Kind, detail: str = "", times: int = 1) -> None:
        """Count a problem against the current file."""
        self._problems[kind, self.file, detail] += times

    def draft(self, declared: Sequence[str], watched: Sequence[str]) -> Draft:
        """Return all that was gathered. The `declared` classes come first, then the rest alphabetically."""
        names = self._class_names(declared)
        classes = order_classes(declared, names)
        position = {name: label for label, name in enumerate(classes)}
        labels = np.array([position[name] for name in names], np.int32)
        index = Index.from_columns(
            classes,
            range(len(classes)),
            names=list(self._images),
            ids=[stem(name) for name in self._images],
            sizes=self._sizes,
            owners=np.array(self._owners, np.int64),
            boxes=np.array(self._corners, np.float64).reshape(-1, 4),
            labels=labels[np.array(self._labels, np.int64)],
            areas=np.full(len(self), np.nan),
            crowd=np.array(self._crowd, np.bool_),
            difficult=np.array(self._difficult, np.bool_),
            **self._shapes(),
        )
        problems = [Problem(*key, times) for key, times in self._problems.items() if times]
        draft = Draft(index, self._origins, list(watched), problems, self._aliases, self.normalized)
        return replace(draft, may_be_corners=self.may_be_corners)

    def _shapes(self) -> dict[str, Any]:
        """Return the columns of the shapes that any object has."""
        columns: dict[str, Any] = {}
        if self._outlines:
            columns["outlines"] = Polygons.pack(self._outlines.get(row, []) for row in range(len(self)))
        if self._poses:
            poses = [self._poses.get(row, {}) for row in range(len(self))]
            columns["skeleton"] = skeleton = skeleton_of(poses)
            columns["keypoints"] = pack_poses(poses, skeleton)
        return columns

    def _class_names(self, declared: Sequence[str]) -> list[str]:
        """Return a name for each class as written. Where all are numbers, they count the `declared` from 0."""
        matches = [_WHOLE_NUMBER.fullmatch(name) for name in self._classes]
        if not all(matches):
            return list(self._classes)
        numbers = [match[1] for match in matches if match]  # pandas writes 1 as 1.0 in a column with gaps.
        if not declared or any(name.isdecimal() for name in declared):
            return numbers
        if unknown := [number for number in numbers if int(number) >= len(declared)]:
            raise DataError(
                f"{self.file} has the class {unknown[0]}, but classes.txt names only 0 to {len(declared) - 1}. "
                "Number the classes from 0, or write their names."
            )
        return [declared[int(number)] for number in numbers]


def marks(flags: Mapping[str, object]) -> tuple[bool, bool]:
    """Return whether a box's flags make it a crowd, and difficult. One to be ignored is both."""
    on = {name.lower().replace("_", "") for name, value in flags.items() if is_set(value)}
    return not on.isdisjoint(("crowd", "iscrowd", "ignore")), not on.isdisjoint(("difficult", "ignore"))


@dataclass(frozen=True)
class RecordReader(SplitReader):
    """Reads one split from one or more files of one folder."""

    root: Path
    files: tuple[str, ...]
    declared: tuple[str, ...]
    """Classes that come first, in this order."""

    lists_every_image: ClassVar[bool] = False
    """Whether an image without boxes has a record too. If not, other files may label the images among its own."""
    named_by_labels: ClassVar[bool] = False

    @classmethod
    def splits_in(
        cls, request: Request, files: Sequence[str], split: str | None
    ) -> dict[str | None, dict[str, Any]]:
        """Return the splits in some files whose path names `split` or none, each with its reader's further fields."""
        return {split: {}}

    @property
    def place(self) -> Path:
        """The file, or the folder of files for single images."""
        return Path(self.files[0]).parent if self.named_by_labels or self.files[1:] else Path(self.files[0])

    def label_files(self) -> Sequence[str]:
        return self.files

    def read(self) -> Draft:
        collector = Collector(wants_outlines=self.wants_outlines, wants_keypoints=self.wants_keypoints)
        for file in self.files:
            collector.file = file
            self.read_file(Path(file), collector)
        return replace(collector.draft(self.declared, self.files), named_by_labels=self.named_by_labels)

    @abstractmethod
    def read_file(self, file: Path, collector: Collector) -> None:
        """Pass one file's images and boxes to the collector."""
