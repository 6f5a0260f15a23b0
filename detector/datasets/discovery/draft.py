"""What a format's reader is given, and what it gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, cast

import numpy as np

from detector.datasets.discovery.folders import Folder
from detector.datasets.discovery.parts import Part
from detector.datasets.index import Index, Record, order_classes
from detector.datasets.problems import Kind, Problem
from detector.errors import some_of
from detector.tasks import Skeleton, TaskName


@dataclass
class Draft:
    """One split as its files state it. A size of 0 is unknown."""

    index: Index
    origins: list[str]
    """The annotation file of each image."""
    watched: list[str]
    """Every file and folder that was read."""
    problems: list[Problem] = field(default_factory=list)
    aliases: dict[int, str] = field(default_factory=dict)
    """Another name to try for an image that is not found."""
    normalized: bool = False
    """Whether boxes and shapes are fractions of the image's size."""
    named_by_labels: bool = False
    """Whether the names are those of label files, so that images are expected to differ from them."""
    written_with_sides: bool = False
    """Whether boxes are written with a width and height, so that a negative one is no swap of corners."""
    may_be_corners: bool = False
    """Whether nothing said that the last two numbers of a box are the width and height as which they were read."""
    unlabelled: list[int] = field(default_factory=list)
    """The images that have no label file or entry."""
    omitted: list[str] = field(default_factory=list)
    """The files of further images in the split's folders, which the index does not hold."""
    implies_background: bool = False
    """Whether the format has the convention that an image without a label file is background."""
    extract_image: Callable[[str], str | None] | None = None
    """Saves the image that a label file embeds, if any, and returns its path."""
    hint: str = ""
    """A sentence on why the images may not be found, for the message if they are not."""

    def note(self, kind: Kind, i: int, detail: str) -> None:
        """Count a problem against the annotation file of image `i`."""
        self.problems.append(Problem(kind, self.origins[i], detail))

    def without(self, images: Collection[int]) -> "Draft":
        """Return the draft without the images at these positions. Their files have been found, so aliases are spent."""
        if not images:
            return self
        kept = np.delete(np.arange(len(self.index)), list(images))
        return replace(
            self,
            index=self.index.select(kept),
            origins=[self.origins[i] for i in kept.tolist()],
            aliases={},
            unlabelled=np.flatnonzero(np.isin(kept, self.unlabelled)).tolist(),
        )


@dataclass(frozen=True)
class ImageSearch:
    """Where a split's images may be."""

    folders: tuple[Folder, ...]
    base_dirs: tuple[Path, ...] = ()
    """Other folders to which a name may be an exact relative path."""
    whole: bool = False
    """Whether all images in `folders` belong to the split, those without labels too."""
    exclusive: bool = False
    """Whether no other split has images in `folders`."""
    part: Part | None = None
    """Which of the labelled images belong to the split, if not all."""


@dataclass(frozen=True)
class SplitReader(ABC):
    """Reads one split's annotations. Its `repr` is its key in the cache, so its fields must say it all."""

    images: ImageSearch
    task: TaskName | Literal["all"] = field(default="boxes", kw_only=True)
    """The task whose shapes are wanted. A reader spends nothing on the others."""

    @property
    def wants_outlines(self) -> bool:
        """Whether polygons, masks and rotated boxes are to be kept."""
        return self.task in ("rotated", "masks", "all")

    @property
    def wants_keypoints(self) -> bool:
        """Whether keypoints are to be kept."""
        return self.task in ("keypoints", "all")

    def unused(self, outlines: bool, keypoints: bool) -> list[Problem]:
        """Return a problem for each of these kinds of label that the files hold and that is not wanted."""
        kinds = {
            "polygons or masks, which task=masks and task=rotated learn": outlines
            and not self.wants_outlines,
            "keypoints, which task=keypoints learns": keypoints and not self.wants_keypoints,
        }
        return [
            Problem(Kind.UNUSED_FIELD, self.location, kind) for kind, is_unused in kinds.items() if is_unused
        ]

    @property
    def location(self) -> str:
        """Where the annotations are, for messages."""
        return some_of(self.label_files(), 3)

    @property
    def place(self) -> Path:
        """The annotation file, list or folder whose path may name the split."""
        return Path(self.label_files()[0])

    @abstractmethod
    def label_files(self) -> Sequence[str]:
        """Return the files that `read` takes labels from, without reading them."""

    @abstractmethod
    def read(self) -> Draft:
        """Read the annotations as they are written, without opening an image."""

    def read_classes(self) -> Draft:
        """Return a draft of which only the classes count. Formats that declare theirs have a shorter way."""
        return self.read()


@dataclass(frozen=True)
class FileReader(SplitReader):
    """A reader for formats that keep a whole split in one file."""

    file: Path

    @property
    def location(self) -> str:
        return str(self.file)

    def label_files(self) -> Sequence[str]:
        return [self.location]

    def draft(self, index: Index, problems: list[Problem]) -> Draft:
        """Return a draft whose images all come from this file."""
        return Draft(index, [self.location] * len(index), [self.location], problems)


def index_by_class_name(
    records: Sequence[Record], declared: Sequence[str], skeleton: Skeleton | None = None
) -> Index:
    """Pack records whose `labels` are class names, under the classes of `order_classes`."""
    names = [cast(list[str], record.labels) for record in records]
    classes = order_classes(declared, set().union(*names))
    label_of = {name: label for label, name in enumerate(classes)}
    labels = ([label_of[name] for name in own] for own in names)
    numbered = (replace(record, labels=own) for record, own in zip(records, labels, strict=True))
    return Index.from_records(classes, numbered, skeleton=skeleton)
