"""What passes between finding a dataset's files, reading them and checking the result."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, cast

from detector.datasets.discovery.folders import IMAGE_FOLDERS, LABEL_FOLDERS, Folder, split_of
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.index import Index, Record
from detector.datasets.problems import Problem
from detector.errors import DataError, some_of

_EDITION = re.compile(r"(?:train|val|test)((?:19|20)\d\d)")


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
    """Whether boxes are fractions of the image's size."""
    named_by_labels: bool = False
    """Whether the names are those of label files, so that images are expected to differ from them."""
    written_with_sides: bool = False
    """Whether boxes are written with a width and height, so that a negative one is no swap of corners."""
    hint: str = ""
    """A sentence on why the images may not be found, for the message if they are not."""


@dataclass(frozen=True)
class ImageSearch:
    """Where a split's images may be."""

    folders: tuple[Folder, ...]
    base_dirs: tuple[Path, ...] = ()
    """Other folders to which a name may be an exact relative path."""
    whole: bool = False
    """Whether all images in `folders` belong to the split, those without labels as background."""


@dataclass(frozen=True)
class SplitReader(ABC):
    """Reads one split's annotations. Its `repr` is its key in the cache, so its fields must say it all."""

    images: ImageSearch

    @property
    @abstractmethod
    def location(self) -> str:
        """Where the annotations are, for messages."""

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
        """The annotation file."""
        return str(self.file)

    def label_files(self) -> Sequence[str]:
        """Return the annotation file."""
        return [self.location]

    def draft(self, index: Index, problems: list[Problem]) -> Draft:
        """Return a draft whose images all come from this file."""
        return Draft(index, [self.location] * len(index), [self.location], problems)


def index_by_class_name(records: Sequence[Record], declared: Sequence[str]) -> Index:
    """Pack records whose `labels` are class names: the declared classes first, then the rest alphabetically."""
    names = [cast(list[str], record.labels) for record in records]
    classes = list(dict.fromkeys([*declared, *sorted(set().union(*names))]))
    label_of = {name: label for label, name in enumerate(classes)}
    labels = ([label_of[name] for name in own] for own in names)
    return Index.from_records(
        classes, (replace(r, labels=own) for r, own in zip(records, labels, strict=True))
    )


class Supplement(NamedTuple):
    """Labels that may belong to a split, besides those of its own reader."""

    reader: SplitReader
    may_add: bool
    """Whether it may bring images of its own, or only give boxes to the split's."""
    is_rival: bool = False
    """Whether it has as good a claim to the split as that reader, so that an overlap has to be refused."""


@dataclass(frozen=True)
class Layout:
    """What was found in a folder: the format's name, a reader for each split, and what no split takes."""

    name: str
    root: Path
    readers: Mapping[str, SplitReader]
    problems: Sequence[Problem] = ()
    supplements: Mapping[str, Sequence[Supplement]] = field(default_factory=dict)
    described_by: str = ""
    """What says which images each split has, if anything does: the end of "the splits that …"."""
    tentative: Collection[str] = ()
    """The splits that only files in another format make up. One that cannot be read is no split."""


@dataclass(frozen=True)
class Request:
    """What the user pointed at."""

    root: Folder
    file: Path | None
    """The file that was given in place of a folder."""
    images: Folder | None
    annotations: Mapping[str, Path]
    """The annotation file, list or label folder that was given for a split."""
    image_dirs: Mapping[str, tuple[Folder, ...]]
    needs_test: bool

    def split_of(self, path: Path) -> str | None:
        """Return the split that a file's or folder's name stands for, or that of a folder around it."""
        inside = path.is_relative_to(self.root.path)
        return split_of(*reversed(path.relative_to(self.root.path).parts if inside else path.parts[-2:]))

    def assign(self, files: Collection[Path]) -> dict[str, list[Path]]:
        """Return each split's annotation files. Those that name no split are train, unless another is."""
        found: dict[str | None, list[Path]] = {}
        for file in files:
            if file not in self.annotations.values():
                found.setdefault(self.split_of(file), []).append(file)
        splitless = found.pop(None, [])
        found["train"] = found.get("train") or splitless
        chosen = {split: [file] for split, file in self.annotations.items()}
        for split, rivals in found.items():
            if split is None or split in chosen or not rivals:
                continue
            # COCO's editions hold the same photos under other names, and split them differently.
            if len({year for file in rivals for year in _EDITION.findall(file.name)}) < 2:
                chosen[split] = rivals
            elif split != "test" or self.needs_test:
                raise DataError(
                    f"{self.root.path} has several annotation files for {split}: "
                    f"{some_of(file.name for file in rivals)}. "
                    f"Choose one with {split}_ann=FILE, or give that file in place of the folder."
                )
        return chosen

    def layout(self, name: str, readers: Iterable[tuple[str, SplitReader]]) -> Layout | None:
        """Return a layout in which a split's first reader is its own, and any others are rivals."""
        first: dict[str, SplitReader] = {}
        rivals: dict[str, list[Supplement]] = {}
        for split, reader in readers:
            if first.setdefault(split, reader) is not reader:
                rivals.setdefault(split, []).append(Supplement(reader, may_add=True, is_rival=True))
        return Layout(name, self.root.path, first, supplements=rivals) if first else None

    def search(self, split: str, near: Sequence[Folder], subset: str = "") -> ImageSearch:
        """Where the images are for annotations in the folders `near`.

        `subset` is the name that tied the annotations to their split, such as `instances_val2017`,
        or a name that stands for no split but may be a folder's, such as CVAT's `default`.
        """
        if given := self.image_dirs.get(split):
            return ImageSearch(given, tuple(folder.path for folder in given))
        folders = tuple(dict.fromkeys(found for one in near for found in self._image_folders(one, subset)))
        if self.images:
            return ImageSearch(folders)
        return ImageSearch(folders, tuple(dict.fromkeys([near[0].path, self.root.path])))

    def _image_folders(self, near: Folder, subset: str) -> list[Folder]:
        bases = (
            [self.images]
            if self.images
            else [near.twin(LABEL_FOLDERS, IMAGE_FOLDERS, self.root), near, self.root]
        )
        holders = [each for base in bases if base for each in (base.child(*IMAGE_FOLDERS), base) if each]
        if split := split_of(subset):
            for holder in holders:
                own = [f for f in holder.folders if split_of(f.name) == split and f.holds(IMAGE_SUFFIXES)]
                if own:
                    return [folder for folder in own if subset.lower().endswith(folder.name.lower())] or own
        namesakes = [holder.child(subset) for holder in holders] if subset and not split else []
        for folder in (*namesakes, *holders):
            if folder and folder.holds(IMAGE_SUFFIXES):
                return [folder]
        around = Folder(self.root.path.parent)
        beside = None if self.images or around.is_closed() else around.child(*IMAGE_FOLDERS)
        return [beside or holders[-1]]
