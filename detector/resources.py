"""How many bytes a cache may still take, leaving enough for the training that it serves."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_GIB = 2**30

# For each version of cgroups: the folder of the memory hierarchy, and the names of its three numbers.
_CGROUP_V2 = ("", "memory.max", "memory.current", "")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def room_on_disk(folder: Path) -> int:
    """Leaves a tenth of the disk, or 5 GiB if that is less, for checkpoints."""
    disk = shutil.disk_usage(folder)
    return disk.free - min(disk.total // 10, 5 * _GIB)


def room_in_shared_memory(folder: Path) -> int:
    """Leaves a quarter, and at least 1 GiB, because a loader's workers pass their batches through it."""
    shared = shutil.disk_usage(folder)
    return shared.free - max(shared.total // 4, _GIB)


def room_in_memory(root: Path = Path("/")) -> int:
    """Leaves a quarter, and at least 2 GiB, of the machine's memory and of every cgroup's limit."""
    machine = psutil.virtual_memory()
    limits = [(machine.total, machine.available), *_cgroup_limits(root)]
    return min(available - max(total // 4, 2 * _GIB) for total, available in limits)


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """(limit, available) for this process's cgroup and each above it: containers and Slurm set them."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and "memory" not in controllers.split(","):
            continue
        hierarchy, limit_name, usage_name, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        innermost = PurePosixPath(group.lstrip("/"))
        for level in (innermost, *innermost.parents):
            folder = root / "sys/fs/cgroup" / hierarchy / level
            with suppress(OSError, ValueError):  # No such level in a container, or a limit of "max".
                limit, usage = (int((folder / name).read_text()) for name in (limit_name, usage_name))
                yield limit, limit - usage + _reclaimable(folder, prefix)


def _reclaimable(folder: Path, prefix: str) -> int:
    """Usage includes files that were merely read, which the kernel drops when it needs the memory."""
    with suppress(OSError, ValueError):
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return 0
