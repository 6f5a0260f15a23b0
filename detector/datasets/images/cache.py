"""Decoded images in one file, which every process of a machine maps.

A cache is a folder that holds `pixels`, only ever appended to, and `table.npy`, which says where each image
is. Every process that uses it holds a lock on a lease file inside. The system frees a dead process's locks,
so a folder with no lease held can be removed, however its users ended.
"""

import hashlib
import mmap
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from io import FileIO
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, Literal

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from loguru import logger
from numpy.typing import NDArray

from detector.files import atomic_write, cache_folder
from detector.images import Image
from detector.progress import progress
from detector.resources import room_in_memory, room_in_shared_memory, room_on_disk

CacheKind = Literal["ram", "disk"]

SHARED_MEMORY = Path("/dev/shm")

_Decoder = Callable[[Sequence[int]], Iterable[Image | None]]
"""Gives the images at these positions one by one, and None for each that cannot be read."""

_Table = NDArray[np.int64]
"""(images, 3): offset, height, width. A height of 0 means that the image is not cached."""


class ImageCache:
    """Decodes as many of `paths` as there is room for.

    `stamps` change when the images do, and `recipe` is all else that `decode` depends on.
    """

    def __init__(
        self, kind: CacheKind, paths: Sequence[Path], stamps: Sequence[bytes], recipe: bytes, decode: _Decoder
    ) -> None:
        root = _root(kind)
        name = _prefix(kind) + _digest([recipe, *(bytes(path.absolute()) for path in paths)])
        self._kind = kind
        self._folder = root / f"{name}-{_digest(stamps)}"
        self._pixels: mmap.mmap | None = None

        root.mkdir(parents=True, exist_ok=True)
        with _guard(kind):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            # An attribute, because a forked worker that dropped the lock would free it for this process too.
            self._lease = FileLock(self._folder / f"{uuid.uuid4().hex}.lease", thread_local=False)
            self._lease.acquire()
            _remove_unused(root.glob(f"{name}-*"))  # Built before the files changed.
        # Unlike `weakref.finalize`, this also runs when a spawned rank ends, and never in a forked worker.
        Finalize(self, _release, (kind, self._lease), exitpriority=0)

        with FileLock(self._folder / "build.lock"):
            self._table = self._load_table(len(paths))
            out_of_room = not self._fill(decode)
        self._report(out_of_room)

    def get(self, i: int) -> Image | None:
        """Return a read-only (height, width, 3) view of the shared pixels, or None if they are not cached."""
        offset, height, width = self._table[i].tolist()
        if not height:
            return None
        if self._pixels is None:
            try:
                with (self._folder / "pixels").open("rb") as file:
                    self._pixels = mmap.mmap(file.fileno(), _end(self._table), access=mmap.ACCESS_READ)
            except (OSError, ValueError) as error:
                logger.warning(f"The image cache {self._folder} is gone, so images are decoded: {error}")
                self._table = np.zeros_like(self._table)
                return None
        return np.frombuffer(self._pixels, np.uint8, height * width * 3, offset).reshape(height, width, 3)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the file for itself, under its parent's lease."""
        return self.__dict__ | {"_pixels": None, "_lease": None}

    def _load_table(self, images: int) -> _Table:
        with suppress(OSError, ValueError, EOFError):
            table = np.load(self._folder / "table.npy")
            if table.shape == (images, 3) and _end(table) <= (self._folder / "pixels").stat().st_size:
                return table
        for name in ("table.npy", "pixels"):  # Unlinked, because emptying a mapped file kills its readers.
            (self._folder / name).unlink(missing_ok=True)
        return np.zeros((images, 3), np.int64)

    def _fill(self, decode: _Decoder) -> bool:
        """Append the images that are missing, and say whether there was room for all that can be read."""
        # Written, not mapped: a full file system is then an error rather than a SIGBUS.
        with (self._folder / "pixels").open("ab", buffering=0) as file:
            self._trim(file)
            table, end = self._table.copy(), _end(self._table)
            room = room_on_disk(self._folder) if self._kind == "disk" else room_in_ram()
            try:
                for i, image in _decoded(np.flatnonzero(table[:, 1] == 0).tolist(), decode):
                    room -= image.nbytes
                    if room < 0 or file.write(image.data) != image.nbytes:
                        return False
                    table[i] = end, *image.shape[:2]
                    end += image.nbytes
            except OSError:
                return False
            finally:  # After Ctrl-C too, so that the next run carries on from here.
                with suppress(OSError):
                    self._publish(table, file)
                self._trim(file)
        return True

    def _publish(self, table: _Table, pixels: FileIO) -> None:
        if not np.array_equal(table, self._table):
            os.fsync(pixels.fileno())  # After a power cut, no table may point at pixels that never arrived.
            with atomic_write(self._folder / "table.npy") as file:
                np.save(file, table)
            self._table = table

    def _trim(self, pixels: FileIO) -> None:
        """Drop what a killed or failed build wrote beyond the table's end."""
        if pixels.seek(0, os.SEEK_END) > (end := _end(self._table)):
            pixels.truncate(end)

    def _report(self, out_of_room: bool) -> None:
        cached, images = np.count_nonzero(self._table[:, 1]), len(self._table)
        place = "in RAM" if self._kind == "ram" else f"in {self._folder}"
        summary = f"Cached {cached:,} of {images:,} images {place} ({_end(self._table) / 2**30:.2f} GiB)."
        if out_of_room:
            remedy = {
                "ram": f"free some memory, enlarge {SHARED_MEMORY} (Docker's --shm-size) or set cache=disk",
                "disk": "free some space or point DETECTOR_CACHE at a larger disk",
            }[self._kind]
            logger.warning(f"{summary} There is no room for the rest, which are read as usual: {remedy}.")
        else:
            logger.info(summary + (" The rest cannot be read." if cached < images else ""))


def room_in_ram() -> int:
    """Return the bytes that RAM caches may still take."""
    root = _root("ram")
    in_folder = room_in_shared_memory if root == SHARED_MEMORY else room_on_disk
    return min(room_in_memory(), in_folder(root))


def reclaim_memory() -> None:
    """Remove the RAM caches of runs that were killed."""
    with suppress(OSError):
        if folders := list(_root("ram").glob(f"{_prefix('ram')}*")):
            with _guard("ram"):
                _remove_unused(folders)


def _decoded(missing: list[int], decode: _Decoder) -> Iterator[tuple[int, Image]]:
    with progress("Caching images", len(missing)) as advance:
        for i, image in zip(missing, decode(missing), strict=True):
            if image is not None:
                yield i, image
            advance(1)


def _end(table: _Table) -> int:
    return int((table[:, 0] + table[:, 1] * table[:, 2] * 3).max(initial=0))


def _root(kind: CacheKind) -> Path:
    """Without /dev/shm, the page cache keeps a temporary file in memory and shares it just as well."""
    if kind == "disk":
        return cache_folder().absolute() / "images"
    return SHARED_MEMORY if SHARED_MEMORY.is_dir() else Path(tempfile.gettempdir())


def _prefix(kind: CacheKind) -> str:
    """Memory is shared with a machine's other users, whose caches are their own."""
    return f"detector-images-{_user()}-" if kind == "ram" else ""


def _user() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0  # Windows gives each user a temporary folder.


def _guard(kind: CacheKind) -> BaseFileLock:
    """Held while taking a lease or removing a folder, so that the two never cross."""
    if kind == "disk":
        return FileLock(_root(kind) / "leases.lock")
    return FileLock(Path(tempfile.gettempdir(), f"detector-leases-{_user()}.lock"))


def _release(kind: CacheKind, lease: BaseFileLock) -> None:
    lease.release()
    with suppress(OSError):
        Path(lease.lock_file).unlink()
    if kind == "ram":
        reclaim_memory()


def _remove_unused(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(Timeout, OSError):
            for lease in folder.glob("*.lease"):
                with FileLock(lease, timeout=0):
                    pass
            shutil.rmtree(folder)


def file_stamp(path: Path) -> bytes:
    """Changes when the file does. `cp -p` and `unzip` set the modification time, but cannot set the other."""
    try:
        status = path.stat()
    except OSError:
        return b"missing"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
