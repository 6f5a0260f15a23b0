"""What the user pointed at, and the layout that is found there: which files make up each split."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from detector.datasets.discovery.draft import ImageSearch, SplitReader
from detector.datasets.discovery.folders import IMAGE_FOLDERS, LABEL_FOLDERS, Folder, split_of
from detector.datasets.discovery.inventory import Inventory
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.problems import Problem
from detector.errors import DataError, some_of

_EDITION = re.compile(r"(?:train|val|test)((?:19|20)\d\d)")


class Supplement(NamedTuple):
    """Labels that may belong to a split, besides those of its own reader."""

    reader: SplitReader
    may_add: bool
    """Whether it may bring images of its own, or only give boxes to the split's."""
    is_peer: bool = False
    """Whether it has as good a claim to the split as that reader, so that an overlap has to be refused."""
    is_edited: bool = False
    """Whether it is in a labelling tool's working format, in which that reader's labels may have been corrected."""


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
    optional: Collection[str] = ()
    """The splits that only files in another format make up. One that cannot be read is no split."""


@dataclass(frozen=True)
class Request:
    """What the user pointed at."""

    inventory: Inventory
    file: Path | None
    """The file that was given in place of a folder."""
    images: Folder | None
    annotations: Mapping[str, Path]
    """The annotation file, list or label folder that was given for a split."""
    image_dirs: Mapping[str, tuple[Folder, ...]]
    needs_test: bool
    for_keypoints: bool = False
    """Whether keypoints are the task, for which COCO has files of their own."""

    @property
    def root(self) -> Folder:
        """The dataset's folder."""
        return self.inventory.root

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
                rivals.setdefault(split, []).append(Supplement(reader, may_add=True, is_peer=True))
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
        bases: list[Folder | None] = [self.images]
        if not self.images:
            bases = [near.twin(LABEL_FOLDERS, IMAGE_FOLDERS, self.root), near, self.root]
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
