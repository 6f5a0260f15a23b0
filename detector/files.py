"""Writing files so that a crash leaves the old content or the new, never a part."""

import json
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

PARTIAL_SUFFIX = ".partial"

_RENAME_PAUSES = (0.05, 0.1, 0.2, 0.5, 1, 2, 4)  # Seconds.


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path`, durably, once the block ends without an error."""
    if path.parent == Path("/dev") or path.is_fifo():  # Such as /dev/stdout, which must not be replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(partial, path)
    except OSError as error:
        if error.filename == str(partial):  # A name that the user never gave.
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):  # It must not hide the error that is on its way out.
            partial.unlink()
    _sync_folder(path.parent)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, which may exist.

    Windows refuses while a virus scanner or an indexer has either file open, so there it is tried for some seconds.
    """
    if platform.system() == "Windows":
        for pause in _RENAME_PAUSES:
            with suppress(PermissionError):
                source.replace(target)
                return
            time.sleep(pause)
    source.replace(target)


def write_text(path: Path, text: str) -> None:
    """Write text atomically, as UTF-8."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    """Write strict JSON atomically: NaN and infinity raise ValueError."""
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def cache_folder() -> Path:
    """Return the folder for what can be rebuilt or fetched again: DETECTOR_CACHE, or the platform's own."""
    if folder := os.environ.get("DETECTOR_CACHE"):
        return Path(folder)
    return platformdirs.user_cache_path("detector", appauthor=False)


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows and some network file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
