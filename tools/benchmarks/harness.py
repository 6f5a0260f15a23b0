"""Setting up the peers, and running any side or command in a process of its own."""

import json
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil

HERE = Path(__file__).parent
PEER_ENVIRONMENT = Path(os.environ.get("DETECTOR_PEERS") or HERE.parents[1] / ".venv-peer")
"""The folder that holds an environment for each peer."""

Row = tuple[str, str, str, str]
"""A line of the table of speed: the work, the baseline, ours, and the ratio."""


class Cost(NamedTuple):
    seconds: float
    """Of CPU time, which depends little on what runs beside it."""
    gigabytes: float
    """The peak of resident memory."""


class Peer(NamedTuple):
    name: str
    packages: tuple[str, ...]

    @property
    def folder(self) -> Path:
        return PEER_ENVIRONMENT / f"peer-{self.name}"

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"


# Each side of a comparison is a script of that name, beside this one.
PEERS = {
    "peer": Peer("yolox", ("pixeltable-yolox==0.4.3", "tabulate", "tqdm")),
    "peer_ultralytics": Peer("ultralytics", ("ultralytics==8.4.190",)),
}
PEER_PYTHON = PEERS["peer"].python


def install_peer(side: str = "peer") -> None:
    """Into an environment of its own that borrows our libraries, so that all sides run on one torch and OpenCV."""
    if peer_is_installed(side):
        return
    peer = PEERS[side]
    venv.create(peer.folder, with_pip=True, clear=True, symlinks=True)
    subprocess.run([peer.python, "-m", "pip", "install", "--quiet", "--no-deps", *peer.packages], check=True)
    [packages] = peer.folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (peer.folder / ".ready").touch()


def peer_is_installed(side: str = "peer") -> bool:
    return (PEERS[side].folder / ".ready").exists() and PEERS[side].python.exists()


def measure(side: str, words: list[object], seconds: float = 900, memory: bool = False) -> dict[str, float]:
    """A workload's figures. `side` is "ours" or one of `PEERS`. Watching its `memory` slows it down."""
    command = [PEERS[side].python if side in PEERS else sys.executable, HERE / f"{side}.py", *map(str, words)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.time(), 0
        process = psutil.Popen(command, stdout=output, stderr=errors)
        while process.poll() is None:
            if time.time() - started > seconds:
                process.kill()
                raise TimeoutError(f"not finished after {seconds:.0f} s")
            peak = max(peak, tree_memory(process) if memory else 0)
            time.sleep(0.2)
        output.seek(0), errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{side} failed:\n{errors.read()[-3000:]}")
        figures = json.loads(output.read().splitlines()[-1])
    if "first_step_at" in figures:
        figures["first_step_s"] = figures.pop("first_step_at") - started
    return figures | {"peak_mb": peak / 1e6}


def detector(*words: object, code: Path = HERE.parents[1]) -> Cost:
    """Run a command of the checkout `code` on one thread."""
    command = [sys.executable, "-P", "-m", "detector", *map(str, words)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(code)}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output.decode())
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def tree_memory(process: psutil.Process, kinds: tuple[str, ...] = ("Pss:",)) -> int:
    """Bytes, with pages that processes share counted once. `kinds` are lines of Linux's smaps_rollup."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for each in (process, *process.children(recursive=True)):
            with suppress(OSError):
                lines = Path(f"/proc/{each.pid}/smaps_rollup").read_text().splitlines()
                total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith(kinds))
    return total


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "numpy"))
    return f"{len(os.sched_getaffinity(0))} cores of {name}; Python {platform.python_version()}, {versions}"
