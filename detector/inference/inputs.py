"""From the words on a command line to images, videos and cameras, each with a name of its own."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from typing import Literal, TypeAlias, cast

from loguru import logger

from detector.datasets.discovery.folders import Folder, is_left_out
from detector.errors import DataError, some_of
from detector.inference.file_kinds import kind_of
from detector.privacy import public_url

_MAX_DEPTH = 64


@dataclass(frozen=True, slots=True)
class Input:
    """An image, a video file, or a live camera or stream to predict on."""

    kind: Literal["image", "video", "live"]
    location: str = field(repr=False)
    """A path as it was given, a camera's number, or a stream's URL."""
    name: str
    """A relative path without a suffix, for what is written about it. No other input has it."""
    sequence: str
    """The name of what objects are tracked through: a video's own, or that of an image's folder."""
    position: int = 0
    """An image's place in its sequence, from 0."""
    frames: frozenset[int] | None = None
    """The numbers of a video's frames to read, if not all."""

    @property
    def title(self) -> str:
        """The location for messages and results, which must not show the secrets in a stream's URL."""
        is_url = self.kind == "live" and not self.location.isdecimal()
        return public_url(self.location) if is_url else self.location


Location: TypeAlias = str | os.PathLike[str] | int
"""A file, a folder, a pattern, a stream's URL or a camera's number."""


def as_inputs(sources: Location | Iterable[Location] | Iterable[Input]) -> list[Input]:
    """Return the inputs at one location or several. Inputs that have been found already stay as they are."""
    given = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    if all(isinstance(each, Input) for each in given):
        return cast(list[Input], given)
    if not all(isinstance(each, str | os.PathLike | int) for each in given):
        raise DataError(
            "A source is a path, a pattern, a URL or a camera's number. On images, call the model."
        )
    return find_inputs([os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in given])


def find_inputs(words: Sequence[str], output: Path | None = None) -> list[Input]:
    """Expand paths, folders and patterns to each file once, in the order given, and then add the live inputs.

    Searches do not enter `output`, and log what they pass over.
    Raises DataError for a word that leads to no image or video.
    """
    live = list(dict.fromkeys(word for word in words if _is_live(word)))
    skipped = output and output.resolve()
    files = {
        os.path.abspath(file): (file, kind)  # noqa: PTH100  A link keeps its own name.
        for word in words
        if word not in live
        for file, kind in _files(word, skipped).items()
    }
    try:
        root = os.path.commonpath([Path(path).parent for path in files])
    except ValueError:  # There are none, or they are on several drives.
        root = None

    taken = {"classes"}  # The list of names that lies among YOLO labels.
    taken_by_sequences: set[str] = set()
    sequences: dict[Path, str] = {}
    lengths = Counter[str]()
    inputs = []
    for path, (file, kind) in files.items():
        relative = Path(path).relative_to(root or Path(path).anchor)
        name = _unused(relative.with_suffix("").as_posix(), taken)
        if kind == "video":
            inputs.append(Input("video", str(file), name, _unused(name, taken_by_sequences)))
            continue
        if (folder := relative.parent) not in sequences:
            title = folder.as_posix() if folder.name else Path(path).parent.name or "images"
            sequences[folder] = _unused(title, taken_by_sequences)
        inputs.append(Input("image", str(file), name, sequences[folder], lengths[sequences[folder]]))
        lengths[sequences[folder]] += 1
    for word in live:
        name = _unused(f"camera{word}" if word.isdecimal() else "stream", taken)
        inputs.append(Input("live", word, name, _unused(name, taken_by_sequences)))
    return inputs


def _is_live(word: str) -> bool:
    return (word.isdecimal() or "://" in word) and not os.path.lexists(word)


def _files(word: str, output: Path | None) -> dict[Path, str]:
    """Return the files with their kinds. What exists is never a pattern, so brackets need no escaping."""
    if not os.path.lexists(word):
        base, matches = _matches(word)
    elif Path(word).is_dir():
        base, matches = Path(word), [Path(word)]
    else:
        return {Path(word): kind_of(Path(word)) or "image"}

    @cache
    def is_searched(folder: Path) -> bool:
        """Only folders below the one that was named are passed over."""
        return folder == base or (
            not is_left_out(folder) and folder.resolve() != output and is_searched(folder.parent)
        )

    found = (file for path in matches for file in (_walk(path) if path.is_dir() else [path]))
    searched = [file for file in found if is_searched(file.parent)]
    files: dict[Path, str] = {file: kind for file in searched if (kind := kind_of(file))}
    if others := Counter(file.suffix.lower() for file in searched if file not in files):
        tally = some_of(f"{number:,} {suffix or 'without one'}" for suffix, number in others.most_common())
        logger.info(
            f"Skipped {others.total():,} of the {len(searched):,} files in {word}, as no image or video: {tally}."
        )
    if not files:
        raise DataError(f"{word} holds no images or videos, apart from any earlier results.")
    return files


def _matches(pattern: str) -> tuple[Path, list[Path]]:
    """The folder that the pattern starts with, which is taken literally, and what matches below it."""
    path = Path(pattern).expanduser()
    base = next((parent for parent in path.parents if parent.is_dir()), Path())
    names = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207  Skips hidden files.
    if not names:
        raise DataError(f"There is no file or folder {pattern}, and no file matches it as a pattern.")
    return base, [base / name for name in sorted(names, key=_natural)]


def _walk(top: Path) -> Iterator[Path]:
    for folder in Folder(top).walk(_MAX_DEPTH, skip_closed=True):
        with os.scandir(folder.path) as entries:
            names = [entry.name for entry in entries if not (entry.name.startswith(".") or entry.is_dir())]
        yield from (folder.path / name for name in sorted(names, key=_natural))


def _natural(name: str) -> tuple[str, str]:
    """A sort key that puts frame2 before frame10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def _unused(name: str, taken: set[str]) -> str:
    """Many file systems ignore case."""
    candidates = (name if number == 1 else f"{name}-{number}" for number in count(1))
    name = next(candidate for candidate in candidates if candidate.casefold() not in taken)
    taken.add(name.casefold())
    return name
