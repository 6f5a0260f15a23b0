"""The guard on every place that results are written to, and how a file is known to be ours.

Checkpoints, exports and JSON results show by their content who wrote them. For all others, a hidden ledger in their
folder has a checksum, so a result that its user has since corrected, or put another file in the place of, is theirs.
"""

import json
import mmap
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from detector.errors import SettingError
from detector.files import is_stream

LEDGER = ".detector-files"
NOT_OURS = "detector did not write, or which has been changed since"

Obstacle = Callable[[Path], str | None]
"""Completes the sentence "..., which " for a file that must not be replaced."""

_UNFINISHED = None
"""In place of the checksum of a file whose writer is still at work, or was killed."""


def foreign(recognised: Callable[[Path], bool] = lambda path: False) -> Obstacle:
    """Return the obstacle of any file that is not as we wrote it. `recognised` judges one that no ledger lists."""
    ledger_of = cache(_read_ledger)

    def obstacle(path: Path) -> str | None:
        ledger = ledger_of(path.parent)
        if path.is_symlink() or not path.is_file():
            return NOT_OURS
        if path.name not in ledger:
            return None if recognised(path) else NOT_OURS
        return None if ledger[path.name] in (_UNFINISHED, _checksum(path)) else NOT_OURS

    return obstacle


def check_outputs(
    writer: str,
    paths: Iterable[Path],
    obstacle: Obstacle | None = None,
    *,
    inputs: Iterable[str | Path | None] = (),
    outside: Iterable[Path] = (),
    remedy: str = "Choose another place, or move it away.",
) -> None:
    """Refuse, before anything is written, outputs that would spoil something. `writer` starts the message.

    None may be one of the `inputs`, or lie within a folder that it must stay `outside`. One that exists must have
    no `obstacle`, which by default is `foreign()`.
    """
    paths, obstacle = list(paths), obstacle or foreign()
    for folder in outside:
        for path in paths:
            if path.resolve().is_relative_to(folder.resolve()):
                raise SettingError(
                    f"{writer} would write {path} within {folder}, among a dataset's images. Choose another place."
                )
    existing = [path for path in paths if os.path.lexists(path) and not is_stream(path)]
    protected = {_identity(each) for each in inputs if each} - {None} if existing else set()
    for path in existing:
        if _identity(path) in protected:
            raise SettingError(f"{writer} would overwrite {path}, which is an input. Choose another place.")
    for path in existing:
        if reason := obstacle(path):
            raise SettingError(f"{writer} would overwrite {path}, which {reason}. {remedy}")


@contextmanager
def recorded(path: Path) -> Iterator[None]:
    """Enter the file that the block writes in its folder's ledger. It must have passed `check_outputs`."""
    if is_stream(path):
        yield
        return
    _enter(path, _UNFINISHED)
    try:
        yield
    finally:
        _enter(path, _checksum(path))


def is_empty(path: Path) -> bool:
    """Whether this is a file without content, such as `mktemp` makes for a result."""
    return path.is_file() and not path.stat().st_size


def is_our_model(path: Path) -> bool:
    """Whether a checkpoint, an export or its metadata states our version, as all have. An empty file passes too."""
    if is_empty(path) or not path.is_file():
        return path.is_file()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b"detector_version") >= 0


def _enter(path: Path, checksum: str | None) -> None:
    """Only ever append, since other processes may be doing so too. A file's last line counts."""
    with suppress(OSError):  # Writing the file itself will say what is wrong.
        path.parent.mkdir(parents=True, exist_ok=True)
        with (path.parent / LEDGER).open("ab") as ledger:
            ledger.write(f"\n{json.dumps([path.name, checksum])}".encode())


def _read_ledger(folder: Path) -> dict[str, str | None]:
    checksums = {}
    for line in (folder / LEDGER).read_bytes().splitlines() if (folder / LEDGER).is_file() else ():
        with suppress(ValueError, TypeError):  # A full disk may have cut it off.
            name, checksums[name] = json.loads(line)
    return checksums


def _checksum(path: Path) -> str:
    """It is empty for a file that is not there."""
    crc = 0
    with suppress(OSError), path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"
    return ""


def _identity(path: str | Path) -> tuple[int, int] | None:
    """What all names of one file have in common."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
