"""Writing files so that a crash leaves the old content or the new, never a part."""

import errno
import json
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

import platformdirs

from detector.errors import RunError

PARTIAL_SUFFIX = ".partial"

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_RENAME_PAUSES = (0.05, 0.1, 0.2, 0.5, 1, 2, 4)  # Seconds.


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path`, durably, once the block ends without an error."""
    partial = path.parent / f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}"
    try:
        if is_stream(path):
            with path.open("wb") as stream:
                yield stream
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(partial, path)
    except OSError as error:
        # The first is a name that the user never gave, and a failed write has none.
        if error.filename == str(partial) or (error.filename is None and error.errno in _NO_ROOM):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):  # It must not hide the error that is on its way out.
            partial.unlink()
    _sync_folder(path.parent)


def is_stream(path: Path) -> bool:
    """Whether this is a pipe or a device such as /dev/stdout, which is written to and never replaced."""
    return (path.parent == Path("/dev") and not path.is_dir()) or path.is_fifo() or path.is_char_device()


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


def full_disk_error(
    error: BaseException | None, stage: str = "", remedy: str = "run the command again"
) -> RunError | None:
    """Return what to tell the user if a full disk, a quota or a file size limit led to `error`.

    Libraries such as torch raise errors of their own in its place. `stage` completes "found while ...".
    """
    while error is not None:
        if isinstance(error, OSError) and (error.errno in _NO_ROOM or "No usable temporary" in str(error)):
            stage = stage or (f"writing {file_of(error)}" if error.filename else "")
            where = f", found while {stage}" if stage else ""
            return RunError(f"The disk is full ({error.strerror}){where}. Make room, and {remedy}.")
        error = error.__cause__ or error.__context__
    return None


def file_of(error: OSError) -> Path:
    """Return the path that an error is about, without the hidden folder in which a result was being put together."""
    parts = Path(str(error.filename2 or error.filename)).parts
    return Path(*takewhile(lambda part: not part.endswith(PARTIAL_SUFFIX), parts))


def cache_folder() -> Path:
    """Return the folder for what can be rebuilt or fetched again: DETECTOR_CACHE, or the platform's own.

    For a user with no home folder to write in, as in many containers, it is a temporary one.
    """
    if chosen := os.environ.get("DETECTOR_CACHE"):
        return Path(chosen)
    with suppress(RuntimeError, OSError):
        folder = platformdirs.user_cache_path("detector", appauthor=False)
        if folder.is_absolute() and (folder.is_dir() or _can_be_made(folder)):
            return folder
    return temporary_home() / ".cache" / "detector"


@cache
def temporary_home() -> Path:
    """Return a private folder that stands in for the user's home, and is the same for each of their processes."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    folder = Path(tempfile.gettempdir(), f"detector-home-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != user:  # Someone else could have put anything there.
        return Path(tempfile.mkdtemp(prefix="detector-home-"))
    return folder


def _can_be_made(folder: Path) -> bool:
    nearest = next((parent for parent in folder.parents if parent.exists()), folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows and some network file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
