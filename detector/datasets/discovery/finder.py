"""Matching the names in annotations, written on another machine, to the files that are here."""

# Paths are plain strings here: a hundred thousand `Path` objects would take longer than all the rest.
# ruff: noqa: PTH113, PTH118

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from detector.datasets.discovery.folders import IMAGE_FOLDERS, LABEL_FOLDERS, Folder, split_of, suffix_of
from detector.datasets.images.decode import IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES
from detector.datasets.index import base_name

_KNOWN_SUFFIXES = IMAGE_SUFFIXES | {".txt", ".xml", ".json", ".csv"}
_ROLES = frozenset(("", ".", "..", *IMAGE_FOLDERS, *LABEL_FOLDERS))
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
_ANY_FOLDERS = "/"  # No folder has this name.


def stem(name: str) -> str:
    """Return the base name without an image's or a label's suffix. Other dots are part of the name."""
    name = base_name(name)
    return name.rpartition(".")[0] if suffix_of(name) in _KNOWN_SUFFIXES else name


def fold(name: str) -> str:
    """Return the same text for names that differ only in letter case, or in how macOS spells accents."""
    return unicodedata.normalize("NFC", name).casefold()


class Match(NamedTuple):
    """The files that a name could mean, and whether the name was their exact path."""

    fits: Sequence[str]
    """The files that fit best. The name is found when there is exactly one."""
    exact: bool = False

    @property
    def file(self) -> str | None:
        """The one file that fits, or None if there are none or several."""
        return self.fits[0] if len(self.fits) == 1 else None


class Finder:
    """Files with certain suffixes, at any depth below some folders."""

    def __init__(self, folders: Sequence[Folder], suffixes: Collection[str]) -> None:
        self._of_images = suffixes == IMAGE_SUFFIXES
        self._relative: dict[str, list[str]] = defaultdict(list)
        self.listed: list[str] = []
        self.files: dict[str, str] = {}
        """Every file, and its path below the folder that was searched."""
        for top in folders:
            # An image that is out of reach is reported as missing, but labels would be lost unseen.
            for folder in top.walk(skip_closed=self._of_images):
                self.listed.append(str(folder.path))
                prefix = os.path.join(folder.path, "")
                below = "".join(f"{part}/" for part in folder.path.relative_to(top.path).parts)
                for name in folder.file_names(suffixes):
                    if prefix + name not in self.files:
                        self.files[prefix + name] = below + name
                        self._relative[below + name].append(prefix + name)

    def find_all(self, names: Sequence[str], base_dirs: Sequence[Path] = ()) -> list[Match]:
        """Return a match for each name. A missing `b/1.jpg` never takes the file of `a/1.jpg`.

        Names may also be exact paths relative to one of `base_dirs`, or absolute if there is any.
        """
        matches = [self._find(name, base_dirs) for name in names]
        for i, match in enumerate(matches):
            if not match.fits and (plain := _as_converted(from_url(names[i]))) != names[i]:
                matches[i] = Match(self._find(plain, base_dirs).fits)
        matches = self._within_their_clips(names, matches)
        claims = defaultdict(list)
        for i, match in enumerate(matches):
            claims[match.file].append(i)
        for file, rivals in claims.items():
            if file is not None and len(rivals) > 1:
                home = set(places(file))
                merit = {i: (matches[i].exact, len(home.intersection(places(names[i])))) for i in rivals}
                best = max(merit.values())
                tied = len({places(names[i]) for i in rivals if merit[i] == best}) > 1
                for i in rivals:
                    if not matches[i].exact and (tied or merit[i] < best):
                        matches[i] = Match(())
        return matches

    def take(self, folders: Iterable[str] | None) -> list[str]:
        """Return, in order, the files directly in these folders, or in any, that no earlier call returned."""
        groups = [
            self._untaken.pop(folder, []) for folder in list(self._untaken if folders is None else folders)
        ]
        return [file for _, file in sorted(chain(*groups))]

    def _within_their_clips(self, names: Sequence[str], matches: list[Match]) -> list[Match]:
        """A file must share as many folders with its name as the others do, or it is another clip's.

        Where no stem repeats, an image in the wrong folder has merely been moved.
        """
        if all(match.exact for match in matches) or not self._has_subfolders:
            return matches
        if self._of_images and not _stems_repeat(names) and not self._has_clips:
            return matches
        pairs = list(zip(names, matches, strict=True))
        usual = max((_shared(name, self.files.get(match.file or "", ""))[0] for name, match in pairs))

        def fits(name: str, file: str) -> bool:
            shared, possible = _shared(name, self.files.get(file, ""))
            return shared >= min(usual, possible)

        return [m if m.exact else Match([file for file in m.fits if fits(name, file)]) for name, m in pairs]

    def _find(self, name: str, base_dirs: Sequence[Path]) -> Match:
        name = name.replace("\\", "/")
        if len(files := self._relative.get(name, ())) == 1:
            return Match(files, exact=True)
        if suffix_of(name) in IMAGE_SUFFIXES:
            for base_dir in base_dirs:
                if os.path.isfile(file := os.path.join(base_dir, name)):
                    return Match([os.path.normpath(file)], exact=True)
        # The longest end of the path that some file has, so that frame 1 of a clip meets no other frame 1.
        folders, key = places(name), fold(stem(name))
        ends = [*(folders[at:] for at in range(len(folders))), (_ANY_FOLDERS, *folders[-1:]), ()]
        files = next(filter(None, (self._by_end.get((*end, key)) for end in ends)), [])
        files = [file for file in files if not _in_other_splits(name, self.files[file])]
        return Match(_closest(name, files) if len(files) > 1 else files)

    @cached_property
    def _untaken(self) -> dict[str, list[tuple[int, str]]]:
        """Each folder's files, with their positions among all."""
        groups = defaultdict(list)
        for position, file in enumerate(self.files):
            groups[file.rpartition(os.sep)[0]].append((position, file))
        return groups

    @cached_property
    def _has_subfolders(self) -> bool:
        return any("/" in below for below in self.files.values())

    @cached_property
    def _has_clips(self) -> bool:
        return _stems_repeat(self.files.values())

    @cached_property
    def _by_end(self) -> dict[tuple[str, ...], list[str]]:
        """The files by their stem alone, and by their stem with all their folders or the innermost."""
        table = defaultdict(list)
        for file, below in self.files.items():
            # Some tools call the labels of a.jpg a.jpg.txt, so either side may carry one suffix more.
            keys = {fold(key) for key in (base_name(below), stem(below), stem(stem(below)))}
            folders = places(below)
            ends = {(), folders, (_ANY_FOLDERS, folders[-1])} if len(folders) > 1 else {(), folders}
            for end, key in product(ends, keys):
                table[*end, key].append(file)
        return table


def places(path: str) -> tuple[str, ...]:
    """Return the folder names in a path that say which file is meant, unlike `images` or `labels`."""
    return tuple(part for part in fold(path).replace("\\", "/").split("/")[:-1] if part not in _ROLES)


def _shared(name: str, file: str) -> tuple[int, int]:
    """How many of their innermost folders two paths share, and how many they could."""
    ends = [[split_of(part) or part for part in reversed(places(path))] for path in (name, file)]
    return len(os.path.commonprefix(ends)), min(map(len, ends))  # noqa: RUF071 - compares lists of parts


def _stems_repeat(paths: Collection[str]) -> bool:
    """Whether two folders use one stem, as clips do for their frames."""
    homes: dict[str, tuple[str, ...]] = {}
    return any(homes.setdefault(stem(path), places(path)) != places(path) for path in paths)


def from_url(name: str) -> str:
    """Return the path in an address, such as Label Studio's `/data/local-files/?d=my%20cat.jpg` or a signed link."""
    return unquote(re.sub(r"^.*\?d=", "", name).partition("?")[0])


def _as_converted(name: str) -> str:
    """Return the name of an image that has been converted since it was labelled, as HEIC and DICOM must be."""
    return f"{name.rpartition('.')[0]}.jpg" if suffix_of(name) in UNREAD_IMAGE_SUFFIXES else name


def as_uploaded(file: str) -> str:
    """Return the name that a web tool such as Label Studio gives a file: `my cat (1).jpg` is `my_cat_1.jpg`."""
    return re.sub(r"[^-\w.]", "", base_name(file).replace(" ", "_"))


def before_upload(name: str) -> str:
    """Return a file's name without the prefix that Label Studio gives it: `0a1b2c3d-cat.jpg` is `cat.jpg`."""
    return _UPLOAD_PREFIX.sub("", base_name(name))


def _in_other_splits(name: str, file: str) -> bool:
    if "/" not in name or "/" not in file:
        return False
    return {split_of(*places(path)[-1:]) for path in (name, file)} >= {"train", "val"}


def _closest(name: str, files: list[str]) -> list[str]:
    """Return the files that share the most folder names with `name`, and then the most of its spelling."""
    wanted, base = set(places(name)), base_name(name)
    homes = [places(file) for file in files]
    common = len(os.path.commonprefix(homes))  # noqa: RUF071 - compares tuples of parts, not characters
    is_label = suffix_of(name) not in IMAGE_SUFFIXES
    merits = [
        (
            len(wanted.intersection(place[common:])),
            # Label files mirror the images' tree, so a folder that the name lacks counts against a file.
            -len(place) if is_label or suffix_of(file) not in IMAGE_SUFFIXES else 0,
            fold(base_name(file)) == fold(base),
            stem(file) == stem(base),
        )
        for file, place in zip(files, homes, strict=True)
    ]
    best = max(merits)
    return [file for file, merit in zip(files, merits, strict=True) if merit == best]
