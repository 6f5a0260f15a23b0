"""Unpacking zip and tar archives: plain files only, and only inside the folder given."""

import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from detector.errors import DataError, RunError
from detector.progress import progress


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    is_plain_file: bool
    open: Callable[[], Any]


def unpack(archive: Path, folder: Path, root: str, contents: Sequence[str]) -> None:
    """Copy what lies at `root`/each of `contents` in the archive to `folder`/the same."""
    wanted = [PurePosixPath(root, path) for path in contents]
    try:
        with _members(archive) as members:
            for member in members:
                _refuse_unsafe(archive, member)
            chosen = [each for each in members if any(map(PurePosixPath(each.name).is_relative_to, wanted))]
            _check_room(archive, folder, sum(member.size for member in chosen))
            with progress(f"Unpacking {archive.name}", len(chosen)) as advance:
                for member in chosen:
                    _copy(member, folder / PurePosixPath(member.name).relative_to(root))
                    advance(1)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise DataError(
            f"{archive}: the archive is damaged ({error}). Delete it to download it again."
        ) from None


@contextmanager
def _members(archive: Path) -> Iterator[list[_Member]]:
    """Everything but folders, which are made as their files need them."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield [
                _Member(
                    info.filename,
                    info.file_size,
                    not stat.S_ISLNK(info.external_attr >> 16),
                    partial(zipped.open, info),
                )
                for info in zipped.infolist()
                if not info.is_dir()
            ]
    else:
        with tarfile.open(archive, "r:") as tar:
            yield [
                _Member(info.name, info.size, info.isfile(), partial(tar.extractfile, info))
                for info in tar
                if not info.isdir()
            ]


def _refuse_unsafe(archive: Path, member: _Member) -> None:
    path = PureWindowsPath(member.name)  # The stricter reading: both kinds of slash, and drives.
    if path.anchor or ".." in path.parts or ":" in member.name or not member.is_plain_file:
        raise DataError(
            f"{archive}: {member.name!r} is a link or a device, or leads out of the folder, so the archive "
            "is refused. Delete it, and check where it came from."
        )


def _check_room(archive: Path, folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise RunError(
            f"{archive}: unpacking needs {needed / 2**30:.1f} GiB, but {free / 2**30:.1f} GiB are free. "
            "Make room, then run the command again."
        )


def _copy(member: _Member, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with member.open() as source, path.open("wb") as target:
        shutil.copyfileobj(source, target)
