"""From the words on a command line to images, videos and cameras, each with a name of its own."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

from detector.datasets.images import IMAGE_SUFFIXES
from detector.errors import DataError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".ts", ".wmv", ".flv", ".3gp"}
)
RESULTS_FOLDER = "vis_res"
"""Where annotated copies go by default, as in YOLOX. Searches leave it out."""


@dataclass(frozen=True, slots=True)
class Source:
    kind: Literal["image", "video", "live"]
    location: str
    """A path as it was given, a camera's number, or a stream's URL."""
    name: str
    """A relative path without a suffix, for what is written about it. No other source has it."""

    @property
    def title(self) -> str:
        """For messages and results, which must not show the password in a stream's URL."""
        scheme, slashes, rest = self.location.partition("://")
        return scheme + slashes + rest.rpartition("@")[2] if self.kind == "live" else self.location


def find_sources(words: Sequence[str], output: Path | None = None) -> list[Source]:
    """Each file once, in the order given, and then the live sources. Searches do not enter `output`."""
    live = list(dict.fromkeys(word for word in words if _is_live(word)))
    skipped = output and output.resolve()
    files = {
        os.path.abspath(file): file  # noqa: PTH100  A link keeps its own name.
        for word in words
        if word not in live
        for file in _files(word, skipped)
    }
    try:
        root = os.path.commonpath([Path(path).parent for path in files])
    except ValueError:  # There are none, or they are on several drives.
        root = None

    taken = {"classes"}  # The list of names that lies among YOLO labels.
    sources = []
    for path, file in files.items():
        name = Path(path).relative_to(root or Path(path).anchor).with_suffix("").as_posix()
        is_video = file.suffix.lower() in VIDEO_SUFFIXES
        sources.append(Source("video" if is_video else "image", str(file), _unused(name, taken)))
    names = (f"camera{word}" if word.isdecimal() else "stream" for word in live)
    return sources + [
        Source("live", word, _unused(name, taken)) for word, name in zip(live, names, strict=True)
    ]


def _is_live(word: str) -> bool:
    return (word.isdecimal() or "://" in word) and not os.path.lexists(word)


def _files(word: str, skipped: Path | None) -> list[Path]:
    """What exists is never taken for a pattern, so brackets in a name need no escaping."""
    if os.path.lexists(word):
        if not Path(word).is_dir():
            return [Path(word)]
        matches = [Path(word)]
    else:
        matches = [path for path in _matches(word) if not (skipped and skipped in path.resolve().parents)]
        if not matches:
            raise DataError(f"There is no file or folder {word}, and no file matches it as a pattern.")
    files = [file for path in matches for file in (_walk(path, skipped) if path.is_dir() else [path])]
    if not (files := [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES]):
        raise DataError(f"{word} holds no images or videos.")
    return files


def _matches(pattern: str) -> list[Path]:
    """The folders that the pattern starts with are taken literally too."""
    path = Path(pattern).expanduser()
    base = next((parent for parent in path.parents if parent.is_dir()), Path())
    names = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207  Skips hidden files.
    return [base / name for name in sorted(names)]


def _walk(folder: Path, skipped: Path | None) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".") and name != RESULTS_FOLDER and Path(parent, name).resolve() != skipped
        )
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def _unused(name: str, taken: set[str]) -> str:
    """Many file systems ignore case."""
    candidates = (name if number == 1 else f"{name}-{number}" for number in count(1))
    name = next(candidate for candidate in candidates if candidate.casefold() not in taken)
    taken.add(name.casefold())
    return name
