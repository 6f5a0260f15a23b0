"""Looking around a dataset's folders, and what their names mean."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from detector.errors import DataError

SPLITS = ("train", "val", "test")
IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")
LABEL_FOLDERS = ("annotations", "labels", "annotation", "label", "labeltxt", "annfiles")
MAX_DEPTH = 8
MAX_SET_FILES = 20
"""A folder with more label files of one kind than this has one for each image, not for each split."""
RESULTS_FOLDER = "vis_res"
"""Where predictions go by default, as in YOLOX."""
OUTPUT_MARK = ".not-data"
"""A file in the folders of runs, reports and previews, whose pictures would pass for unlabelled images."""

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LITTER = frozenset(("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "mlruns", RESULTS_FOLDER))


def split_of(*names: str) -> str | None:
    """Return the split that the first name with one stands for: `instances_val2017`, `obj_train_data`."""
    words = (word for name in names for word in re.findall(r"[^\W\d_]+", name.lower()))
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def has_meaning(name: str) -> bool:
    """Whether a folder's name says what it holds, as `images`, `val2017` and `VOC2007` do."""
    return name.lower().rstrip("0123456789_-") in (*_SPLIT_WORDS, *IMAGE_FOLDERS, *LABEL_FOLDERS, "voc")


def suffix_of(name: str) -> str:
    """Return a file name's suffix in lower case, with its dot."""
    _, dot, suffix = name.rpartition(".")
    return dot + suffix.lower()


def is_left_out(folder: Path) -> bool:
    """Tell whether a search from above passes over a folder, as hidden, litter or our own output."""
    return _is_litter(folder.name) or os.path.lexists(folder / OUTPUT_MARK)


def make_output_folder(folder: Path) -> None:
    """Make a folder that searches for images pass over. One that exists may hold data, and gets no mark."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        (folder / OUTPUT_MARK).touch()


def _is_litter(name: str) -> bool:
    return name[:1] == "." or name in _LITTER


@dataclass(frozen=True)
class Folder:
    """A folder that is listed at most once, skips litter, and matches names in any letter case."""

    path: Path

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.path.name

    @property
    def folders(self) -> list[Folder]:
        """The subfolders, sorted, without litter and our own output."""
        return self._listing[1]

    @property
    def all_file_names(self) -> list[str]:
        """The sorted names of the files here, without litter."""
        return self._listing[0]

    def file_names(self, suffixes: Collection[str]) -> list[str]:
        """Return the sorted names of the files here that have one of these lower-case suffixes."""
        return [name for name in self._listing[0] if suffix_of(name) in suffixes]

    def files(self, *suffixes: str) -> Iterator[Path]:
        """Yield the paths of the files here that have one of these lower-case suffixes."""
        return (self.path / name for name in self.file_names(suffixes))

    def file(self, *names: str) -> Path | None:
        """Return the file with the first of these lower-case names that is here."""
        here = {name.lower(): name for name in self._listing[0]}
        return next((self.path / here[name] for name in names if name in here), None)

    def child(self, *names: str) -> Folder | None:
        """Return the subfolder with the first of these names that is here."""
        here = self._children
        return next((here[key] for name in names for key in (name, name.lower()) if key in here), None)

    def descend(self, parts: Iterable[str]) -> Folder | None:
        """Return the folder at a relative path, in which `val` may be spelled `valid` and the like."""
        folder: Folder | None = self
        for part in parts:
            split = _SPLIT_WORDS.get(part.lower())
            synonyms = (word for word, meaning in _SPLIT_WORDS.items() if meaning == split)
            folder = folder.child(part, *synonyms) if folder else None
        return folder

    def at(self, path: Path) -> Folder:
        """Return the folder at a path, with the listing that was made if it is under this one."""
        if not path.is_relative_to(self.path):
            return Folder(path)
        return self.descend(path.relative_to(self.path).parts) or Folder(path)

    def walk(self, depth: int = MAX_DEPTH, *, skip_closed: bool = False) -> Iterator[Folder]:
        """Yield this folder and those below it. Links are followed, but never in a circle."""
        stack: list[tuple[Folder, tuple[Path, ...]]] = [(self, ())]
        while stack:
            folder, ancestors = stack.pop()
            real = folder.path.resolve()
            if real not in ancestors and not (skip_closed and ancestors and folder.is_closed()):
                yield folder
                if len(ancestors) < depth:
                    stack += [(child, (*ancestors, real)) for child in reversed(folder.folders)]

    def holds(self, suffixes: Collection[str]) -> bool:
        """Tell whether a file with one of these suffixes is here or below."""
        folders = self.walk(skip_closed=True)
        return any(suffix_of(name) in suffixes for folder in folders for name in folder._listing[0])

    def is_empty(self) -> bool:
        """Tell whether the folder is known to have no file at any depth."""
        return not any(folder.is_closed() or folder._listing[0] for folder in self.walk())

    def is_closed(self) -> bool:
        """Tell whether the folder cannot be listed, like another user's."""
        try:
            return not self._listing
        except DataError:
            return True

    def twin(self, swap: Collection[str], for_one_of: Collection[str], root: Folder) -> Folder | None:
        """Return the folder at the same place in a parallel tree, as `images/train` is for `labels/train`."""
        parts = self.path.parts
        for at in reversed(range(1, len(parts))):
            if parts[at].lower() in swap:
                tree = root.at(Path(*parts[:at])).child(*for_one_of)
                return tree.descend(parts[at + 1 :]) if tree else None
        return None

    @cached_property
    def _children(self) -> dict[str, Folder]:
        return {each.name.lower(): each for each in self.folders} | {each.name: each for each in self.folders}

    @cached_property
    def _listing(self) -> tuple[list[str], list[Folder]]:
        files: list[str] = []
        folders: list[str] = []
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    if not _is_litter(entry.name):
                        (folders if entry.is_dir() else files).append(entry.name)
        except OSError as error:
            if self.name != "lost+found":
                raise DataError(f"{self.path} cannot be listed: {error.strerror}.") from None
        paths = (self.path / name for name in sorted(folders))
        return sorted(files), [Folder(path) for path in paths if not is_left_out(path)]
