"""The cores, memory and disk that this process may use, within the limits of its container or Slurm job."""

import ctypes
import math
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

GIB = 2**30

# For each version of cgroups: the files of the limit and the usage, and the prefix of the statistics.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
# Together they hold the CPU time allowed in a period, and then the period.
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores that this process may run on, or those that its CPU quota pays for if they are fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for version, folder in _cgroups(root, "cpu"):
        with suppress(OSError, ValueError):  # No such level in a container, or a quota of "max".
            words = " ".join((folder / name).read_text() for name in _QUOTA_FILES[version]).split()
            quota, period = map(int, words)
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def local_world_size() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def cores_per_rank() -> int:
    """Return this rank's share of the cores, within a container's CPU quota."""
    return max(usable_cores() // local_world_size(), 1)


def default_workers(device_type: str) -> int:
    """Return the number of loader workers. An accelerator needs every spare core; a CPU needs its own."""
    cores = cores_per_rank()
    return cores // 8 if device_type == "cpu" else min(max(cores - 1, 1), 16)


def default_threads(device_type: str) -> int:
    """Return the number of threads to compute with.

    It does not follow data_num_workers, because on a CPU it decides the last bits of every result.
    """
    spare = cores_per_rank() - default_workers(device_type)
    return min(spare, thread_limit()) if device_type == "cpu" else 1


def thread_limit() -> int:
    """Return torch's number of threads or, in a process without torch, the number that it would start with."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    with suppress(KeyError, ValueError):
        return max(int(os.environ["OMP_NUM_THREADS"]), 1)
    return min(psutil.cpu_count(logical=False) or usable_cores(), usable_cores())


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that can still be taken before the machine or a cgroup runs out."""
    return min(available for _, available in _memory_limits(root))


def room_in_memory(root: Path = Path("/")) -> int:
    """Return the bytes that a cache may take. A quarter of each limit, at least 2 GiB, stays for training."""
    return min(available - max(total // 4, 2 * GIB) for total, available in _memory_limits(root))


def room_on_disk(folder: Path) -> int:
    """Return the bytes that a cache may take. A tenth of the disk, at most 5 GiB, stays for checkpoints."""
    disk = shutil.disk_usage(folder)
    return disk.free - min(disk.total // 10, 5 * GIB)


def room_in_shared_memory(folder: Path) -> int:
    """Return the bytes that a cache may take. A quarter, at least 1 GiB, stays for the workers' batches."""
    shared = shutil.disk_usage(folder)
    return shared.free - max(shared.total // 4, GIB)


def keep_freed_memory() -> None:
    """Have glibc reuse freed blocks. By default it returns large ones, and each step or frame pages them in again."""
    if _has_glibc():
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def release_freed_memory() -> None:
    """Hand the freed blocks that glibc keeps for reuse back to the system."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    # Elsewhere, libc_ver searches Python's own file, which may not be readable.
    return platform.system() == "Linux" and platform.libc_ver()[0] == "glibc"


def _cgroups(root: Path, controller: str) -> Iterator[tuple[int, Path]]:
    """Yield the version and folder of this process's cgroup, and of each one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and controller not in controllers.split(","):
            continue
        version, hierarchy = (1, controller) if controllers else (2, "")
        innermost = PurePosixPath(group.lstrip("/"))
        for level in (innermost, *innermost.parents):
            yield version, root / "sys/fs/cgroup" / hierarchy / level


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield the total and the available bytes of the machine, and of each cgroup that has a limit."""
    machine = psutil.virtual_memory()
    yield machine.total, machine.available
    for version, folder in _cgroups(root, "memory"):
        limit_name, usage_name, prefix = _MEMORY_FILES[version]
        with suppress(OSError, ValueError):  # No such level in a container, or a limit of "max".
            limit, usage = (int((folder / name).read_text()) for name in (limit_name, usage_name))
            yield limit, limit - usage + _reclaimable(folder, prefix)


def _reclaimable(folder: Path, prefix: str) -> int:
    """Return the part of the usage that is merely cached files, which the kernel drops when it must."""
    with suppress(OSError, ValueError):
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return 0
