"""The one walk over a dataset's folder, which tells every file in it that looks like labels."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from detector.datasets.discovery.draft import SplitReader
from detector.datasets.discovery.finder import fold, stem
from detector.datasets.discovery.folders import LABEL_FOLDERS, Folder, suffix_of
from detector.datasets.discovery.signatures import LABEL_SUFFIXES, UNKNOWN, has_numbers, identify
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.index_cache import cached_strings

_SUFFIXES = LABEL_SUFFIXES | {".rtf", ".dat", ".ann", ".pts", ".yml"}

_METADATA = re.compile(r"\.aux\.xml$|metadata\.json$")
"""What GDAL and Google Photos leave beside an image."""

_SEARCH_DEPTH = 3


class LabelFile(NamedTuple):
    """A file that looks like labels."""

    path: str
    format: str
    remedy: str
    """What to do with it, if its format is not read."""


class Inventory:
    """The files under `root`. Each is opened at most once, and only when its format is asked for.

    A folder may hold a hundred thousand label files, which their reader is about to open anyway.
    """

    def __init__(self, root: Folder) -> None:
        self.root, self.identify = root, cache(identify)

    @cached_property
    def folders(self) -> list[Folder]:
        """Every folder that can be listed."""
        return list(self.root.walk(skip_closed=True))

    @cached_property
    def image_stems(self) -> set[str]:
        """The names of all images, folded and without their suffixes."""
        return {fold(stem(name)) for folder in self.folders for name in folder.file_names(IMAGE_SUFFIXES)}

    def format_of(self, file: Path) -> str:
        """Return the name of a label file's format, or nothing for any other file."""
        return signature.name if (signature := self.identify(file)) else ""

    def label_folders(self, top: Folder, format: str, suffix: str) -> list[Folder]:
        """Return the folders with such files: those under `Annotations` or `labels` if any, else all below `top`."""

        def holds(folder: Folder) -> bool:
            if format != "VOC":
                return any(self.format_of(file) == format for file in folder.files(suffix))
            # In a folder for labels, broken files count too: reading them says how.
            accepted = (format, "") if folder.name.lower() in LABEL_FOLDERS else (format,)
            return any(self.format_of(file) in accepted for file in islice(folder.files(suffix), 10))

        found = (
            [each for each in start.walk(_SEARCH_DEPTH) if holds(each)]
            for start in (top.child(*LABEL_FOLDERS), top)
            if start
        )
        return next(filter(None, found), [])

    def besides(self, readers: Sequence[SplitReader]) -> list[LabelFile]:
        """Return the label files that these readers leave. The result is cached on disk."""

        def build() -> tuple[list[str], list[str]]:
            read = {file for reader in readers for file in reader.label_files()}
            found = (each for folder in self.folders for each in self._label_files(folder, read))
            unread = (file for folder in self.folders for file in _candidates(folder) if file not in read)
            return list(chain(*found)), [*(str(folder.path) for folder in self.folders), *unread]

        texts = cached_strings(f"{self.root!r} {readers!r} inventory", build)
        return list(map(LabelFile, texts[::3], texts[1::3], texts[2::3]))

    def at(self, path: Path) -> list[LabelFile]:
        """Return the label files at a path that the user gave: that file, or all in and below that folder."""
        if not path.is_file():
            inner = Inventory(Folder(path))
            return [each for folder in inner.root.walk() for each in inner._label_files(folder, set())]
        return [LabelFile(str(path), found.name, found.remedy)] if (found := self.identify(path)) else []

    def _label_files(self, folder: Folder, read: set[str]) -> Iterator[LabelFile]:
        signatures = {file: self.identify(Path(file)) for file in _candidates(folder) if file not in read}
        # A file beside an image of its name, among label files, is one too, however damaged it is.
        usual = {suffix_of(file) for file, signature in signatures.items() if signature} - {".txt"}
        images = {stem(name) for name in folder.file_names(IMAGE_SUFFIXES)} if usual else set()
        in_own_folder = not images and sum(map(bool, signatures.values())) > len(signatures) / 2
        for file, signature in signatures.items():
            is_among_labels = suffix_of(file) in usual and (in_own_folder or stem(file) in images)
            if signature or is_among_labels or self._is_about_an_image(file):
                yield LabelFile(file, (signature or UNKNOWN).name, (signature or UNKNOWN).remedy)

    def _is_about_an_image(self, file: str) -> bool:
        """Tell whether a file in no known format has an image's name, and numbers that may be its boxes."""
        name = Path(file).stem
        has_its_name = not self.image_stems.isdisjoint((fold(name), fold(stem(name))))
        return has_its_name and not _METADATA.search(file) and has_numbers(Path(file))


def _candidates(folder: Folder) -> list[str]:
    names = (name for name in folder.all_file_names if suffix_of(name) in _SUFFIXES or "." not in name)
    return [f"{folder.path}{os.sep}{name}" for name in names]
