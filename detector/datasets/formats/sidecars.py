"""What VOC and YOLO share: a label file for each image, split by folders or by lists of names."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from detector.datasets.discovery.finder import Finder
from detector.datasets.discovery.folders import LABEL_FOLDERS, Folder, split_of
from detector.datasets.discovery.layout import ImageSearch, Request, SplitReader
from detector.datasets.parsing import class_name, read_lines, read_text
from detector.errors import DataError, some_of

SplitPaths = Mapping[str, Sequence[Folder | Path]]
"""Each split's label folders, or its files that list names."""

_SEARCH_DEPTH = 3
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

    @property
    def place(self) -> Path:
        """The first list or folder."""
        return self.lists[0] if self.lists else self.folders[0].path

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


def label_folders(root: Folder, holds_labels: Callable[[Folder], bool]) -> list[Folder]:
    """Return the folders with label files in them: those under `Annotations` or `labels` if any, else all."""
    for top in (root.child(*LABEL_FOLDERS), root):
        if top and (found := [folder for folder in top.walk(_SEARCH_DEPTH) if holds_labels(folder)]):
            return found
    return []


def by_folder(request: Request, folders: Sequence[Folder]) -> dict[str, list[Folder]]:
    """Group folders by the split that their path names. Those that name none are train, unless another is."""
    groups: dict[str | None, list[Folder]] = {}
    for folder in folders:
        groups.setdefault(request.split_of(folder.path), []).append(folder)
    splitless = groups.pop(None, [])
    named = {split: group for split, group in groups.items() if split}
    # Reading a folder reads those below it, which here belong to splits of their own.
    stray = [f for f in splitless if "train" in named or any(_is_below(g, f) for g in named.values())]
    if rest := [folder for folder in splitless if folder not in stray]:
        named["train"] = rest
    return named


def arrange(
    request: Request,
    everywhere: Sequence[Folder],
    parts: SplitPaths,
    reader: Callable[[ImageSearch, Sidecars], SplitReader],
) -> dict[str, SplitReader]:
    """Return a `reader` for each split, of its images and label files.

    The user's paths replace `parts`. Names in lists are looked for in the label folders `everywhere`.
    """
    parts = {**parts, **{s: [Folder(p) if p.is_dir() else p] for s, p in request.annotations.items()}}
    lists = {split: tuple(item for item in part if isinstance(item, Path)) for split, part in parts.items()}
    arranged = {}
    for split, part in parts.items():
        folders = tuple(item for item in part if isinstance(item, Folder))
        if folders and lists[split]:
            raise DataError(f"{request.root.path}: {split} mixes folders with lists. Use one or the other.")
        if folders:
            search = request.search(split, folders, request.split_of(folders[0].path) or "")
            arranged[split] = replace(search, whole=True), Sidecars(request.root.path, folders)
        else:
            folders = tuple(everywhere) or (request.root,)
            search = request.search(split, folders)
            if search.base_dirs:
                base_dirs = (search.base_dirs[-1], *(file.parent for file in lists[split]))
                search = replace(search, base_dirs=base_dirs)
            others = tuple(file for s, files in lists.items() if s != split for file in files)
            arranged[split] = search, Sidecars(request.root.path, folders, lists[split], others)
    for split, (search, sidecars) in arranged.items():
        theirs = [folder for s, (other, _) in arranged.items() if s != split for folder in other.folders]
        if any(_is_below(theirs, mine) for mine in search.folders):  # An unlabelled image may be theirs.
            arranged[split] = replace(search, whole=False), sidecars
    return {split: reader(*found) for split, found in arranged.items()}


def loose_files(request: Request, files: Sequence[str], split: str | None) -> tuple[ImageSearch, Sidecars]:
    """Return where the images are for some label files of one folder, and those files."""
    folder = request.root.at(Path(files[0]).parent)
    search = request.search(split or "train", [folder], split or "")
    is_own = split is not None and all(request.split_of(each.path) == split for each in search.folders)
    return replace(search, whole=is_own), Sidecars(request.root.path, (folder,), only=tuple(files))


def declared_classes(*folders: Folder) -> tuple[str, ...]:
    """Return the names in the first `classes.txt` of these folders, or none."""
    file = next(filter(None, (folder.file("classes.txt") for folder in folders)), None)
    return read_class_names(file) if file else ()


def read_class_names(file: Path) -> tuple[str, ...]:
    """Read one class name from each line. A name's line number is its label, so a gap is refused."""
    names = [class_name(line) for line in read_text(file).strip().splitlines()]
    if "" in names:
        if any(names[1::2]):
            raise DataError(f"{file} has a blank line among its names. Remove it, or name that class.")
        names = names[::2]  # Every line end was doubled on the way through Windows.
    return tuple(names)


def _is_below(folders: Iterable[Folder], top: Folder) -> bool:
    return any(folder.path.is_relative_to(top.path) for folder in folders)
