"""Checked indexes kept on disk, each for as long as the files that it came from stay the same."""

import hashlib
import json
import os
import stat
import time
import zipfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from filelock import FileLock
from loguru import logger

from detector.datasets.discovery.draft import Draft
from detector.datasets.index import Index, Strings
from detector.datasets.problems import Kind, Problem
from detector.files import atomic_write, cache_folder
from detector.polygons import Polygons
from detector.tasks import Skeleton

WORTH_KEEPING_SECONDS = 0.1

Checked = tuple[Index, list[Problem]]
"""A split's index, and what was found wrong on the way to it."""

_COLUMNS = [field.name for field in fields(Index) if field.name not in ("reader", "pixel_range", "task")]
_DAMAGE = (OSError, ValueError, LookupError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile)
_OF_CODE: WeakKeyDictionary[Index, dict[str, list[str]]] = WeakKeyDictionary()


def cached(key: str, build: Callable[[], Draft]) -> Checked:
    """Return the index and problems that `build` gives, from the cache if no file that it read has changed."""
    path = cache_folder() / "index" / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.npz"
    if entry := _load(path):
        return entry
    with ExitStack() as stack:
        with suppress(OSError):  # Of a machine's ranks, one reads the files and the others wait for it.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_name(f"{path.stem[:2]}.lock")))
        if entry := _load(path):
            return entry
        started = time.time_ns()
        draft = build()
        if time.time_ns() - started >= WORTH_KEEPING_SECONDS * 1e9:
            _save(path, draft, started)
        return draft.index, draft.problems


def cached_strings(key: str, build: Callable[[], tuple[list[str], list[str]]]) -> list[str]:
    """Return the strings that `build` gives, from the cache if none of the paths that it names has changed.

    `build` runs under a lock that many keys share, so it must not use the cache itself.
    """

    def as_draft() -> Draft:
        strings, watched = build()
        return Draft(replace(Index.from_records([], []), names=Strings.pack(strings)), [], watched)

    return list(cached(key, as_draft)[0].names)


def cached_for_images(index: Index, kind: str, build: Callable[[], list[str]]) -> list[str]:
    """Return the strings that `build` makes from an index's images, from the cache if these have not changed.

    Where nothing would tell, they last only as long as the index.
    """
    if index.is_cacheable:
        files, digests = (
            [file for i, file in enumerate(index.files) if index.is_file(i)],
            list(index.digests or ()),
        )
        return cached_strings(f"{files} {digests} {kind}", lambda: (build(), files))
    known = _OF_CODE.setdefault(index, {})
    if kind not in known:
        known[kind] = build()
    return known[kind]


def _stamp(paths: Iterable[str]) -> tuple[str, int]:
    """Return a digest of the state of these files and folders, and when the last file was written."""
    states: list[object] = []
    latest, now = 0, time.time_ns()
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 - one for each image, where `Path` would triple the time
            if stat.S_ISDIR(status.st_mode):  # Not by its time, which some file systems leave alone.
                states.append(sorted(os.listdir(path)))  # noqa: PTH208
            else:
                states.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
                if status.st_mtime_ns <= now:
                    latest = max(latest, status.st_mtime_ns)
        except (OSError, ValueError):
            states.append(None)
    return hashlib.sha256(json.dumps(states).encode()).hexdigest(), latest


def _save(path: Path, draft: Draft, started: int) -> None:
    # Another version of the readers may read the same files differently.
    watched = [*map(str, sorted(Path(__file__).parent.rglob("*.py"))), *dict.fromkeys(draft.watched)]
    stamp, latest = _stamp(watched)
    if latest > started:  # A file changed while it was being read.
        return
    header: dict[str, Any] = {"stamp": stamp, "problems": [(p.kind.name, *p[1:]) for p in draft.problems]}
    arrays: dict[str, Any] = {}
    values = {name: getattr(draft.index, name) for name in _COLUMNS}
    for name, value in (values | {"watched": Strings.pack(watched)}).items():
        if isinstance(value, Strings | Polygons):
            arrays |= {f"{name}.{part}": array for part, array in vars(value).items()}
        elif isinstance(value, tuple | Skeleton | None):
            header[name] = vars(value) if isinstance(value, Skeleton) else value
        else:
            arrays[name] = value
    try:
        with atomic_write(path) as file:
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    except OSError as error:
        logger.warning(f"The index cannot be cached in {path.parent}: {error.strerror}. Set DETECTOR_CACHE.")


def _load(path: Path) -> Checked | None:
    with suppress(*_DAMAGE), path.open("rb") as file, np.load(file) as arrays:
        header = json.loads(arrays["header"].tobytes())

        def value(name: str) -> Any:
            if name in header:
                stored = header[name]
                return (
                    None
                    if stored is None
                    else (Skeleton.from_stored if name == "skeleton" else tuple)(stored)
                )
            if name in arrays:
                return arrays[name]
            packed: Any = Polygons if name == "outlines" else Strings
            return packed(*(arrays[f"{name}.{part.name}"] for part in fields(packed)))

        if _stamp(value("watched"))[0] == header["stamp"]:
            columns: dict[str, Any] = {name: value(name) for name in _COLUMNS}
            return Index(**columns), [Problem(Kind[kind], *rest) for kind, *rest in header["problems"]]
    return None
