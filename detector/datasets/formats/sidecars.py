"""What VOC and YOLO share: a label file for each image, split by folders or by lists of names."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from detector.datasets.discovery.draft import SplitReader
from detector.datasets.discovery.finder import Finder
from detector.datasets.discovery.folders import Folder, split_of
from detector.datasets.parsing import class_name, read_lines, read_text
from detector.errors import DataError, some_of

_FLAG = re.compile(r"\s+(-1|0|1)$")


class LabelFiles(NamedTuple):
    """The label files that were found, with the fields of the same names in their `Draft`."""

    files: list[tuple[str, str | None]]
    """The name to find each image by, and its label file. A listed image may have none."""
    origins: list[str]
    watched: list[str]


@dataclass(frozen=True)
class Sidecars:
    """The label files of one split: all those below `folders`, or the ones that `lists` name."""

    root: Path
    folders: tuple[Folder, ...]
    lists: tuple[Path, ...] = ()
    other_lists: tuple[Path, ...] = ()
    """The other splits' lists."""
    only: tuple[str, ...] = ()
    """The files to take, if not all in the folders."""

    @property
    def location(self) -> str:
        """The lists or folders, for messages."""
        return some_of(self.lists or (folder.path for folder in self.folders), 3)

    def gather(self, suffix: str, is_labels: Callable[[str], bool] = lambda _: True) -> LabelFiles:
        """Find the files with this suffix that belong to the split, passing over any that `is_labels` rejects."""
        if self.only:
            return LabelFiles(
                [(self._relative(file), file) for file in self.only], [*self.only], [*self.only]
            )
        # A list may name files of any split's folder, so those are told apart from the top.
        inside = all(folder.path.is_relative_to(self.root) for folder in self.folders)
        tops = self.folders
        if self.lists and inside:
            tops = (Folder(Path(os.path.commonpath(folder.path for folder in tops))),)
        finder = Finder(tops, [suffix])
        lists = [str(file) for file in self.lists + self.other_lists]
        files = [file for file in finder.files if file not in lists and is_labels(file)]
        watched = [*finder.listed, *lists]
        if not self.lists:
            return LabelFiles([(self._relative(file), file) for file in files], files, watched + files)

        listed = self._listed()
        entries = []
        for (name, source), match in zip(listed.items(), finder.find_all(list(listed)), strict=True):
            if len(match.fits) > 1:
                raise DataError(f"{source}: {name!r} could mean any of {some_of(match.fits)}. Keep only one.")
            entries.append((name, match.file))
        origins = [file or str(listed[name]) for name, file in entries]
        return LabelFiles(entries, origins, watched + origins)

    def _relative(self, file: str) -> str:
        return file.removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/")

    def _listed(self) -> dict[str, Path]:
        """Map each name to its list. Where VOC has `trainval` but no `train`, `val` is taken out of it."""
        val_lists = [file for file in self.other_lists if split_of(file.stem) == "val"]
        val = {name for file in val_lists for name in self._names(file)}
        listed = ((name, file) for file in self.lists for name in self._names(file))
        return {name: file for name, file in listed if file.stem.lower() != "trainval" or name not in val}

    def _names(self, file: Path) -> list[str]:
        # Two years of a VOCdevkit may use the same names.
        year, in_image_sets, _ = self._relative(str(file)).lower().partition("imagesets/")
        lines = [line for _, line in read_lines(file)]
        # VOC's lists for one class follow each name with a flag, in a column two wide.
        if all(map(_FLAG.search, lines)) and any(line.endswith((" -1", "  1")) for line in lines):
            lines = [_FLAG.sub("", line) for line in lines]
        return [(year if in_image_sets else "") + line.strip('"') for line in lines]


@dataclass(frozen=True)
class SidecarReader(SplitReader):
    """A reader for formats that keep each image's labels in a file of its own."""

    sidecars: Sidecars

    @property
    def location(self) -> str:
        return self.sidecars.location

    @property
    def place(self) -> Path:
        """The split's first list or folder."""
        return (self.sidecars.lists or [folder.path for folder in self.sidecars.folders])[0]


def read_class_names(file: Path) -> tuple[str, ...]:
    """Read one class name from each line. A name's line number is its label, so a gap is refused."""
    names = [class_name(line) for line in read_text(file).strip().splitlines()]
    if "" in names:
        if any(names[1::2]):
            raise DataError(f"{file} has a blank line among its names. Remove it, or name that class.")
        names = names[::2]  # Every line end was doubled on the way through Windows.
    return tuple(names)
