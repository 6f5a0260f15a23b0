"""Setting up the peer, and running either side in a process of its own."""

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

import psutil

HERE = Path(__file__).parent
PEER_ENVIRONMENT = HERE.parents[1] / ".venv-peer"
PEER_PYTHON = PEER_ENVIRONMENT / "bin/python"
PEER_PACKAGES = ("pixeltable-yolox==0.4.3", "tabulate", "tqdm")
_PEER_READY = PEER_ENVIRONMENT / ".ready"


def install_peer() -> None:
    """Into an environment of its own that borrows our libraries, so that both sides run on one torch."""
    if peer_is_installed():
        return
    venv.create(PEER_ENVIRONMENT, with_pip=True, clear=True, symlinks=True)
    subprocess.run([PEER_PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", *PEER_PACKAGES], check=True)
    [packages] = PEER_ENVIRONMENT.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    _PEER_READY.touch()


def peer_is_installed() -> bool:
    return _PEER_READY.exists() and PEER_PYTHON.exists()


def measure(side: str, words: list[object], seconds: float = 900, memory: bool = False) -> dict[str, float]:
    """A workload's figures. `side` is "ours" or "peer". Watching its `memory` slows it down."""
    command = [PEER_PYTHON if side == "peer" else sys.executable, HERE / f"{side}.py", *map(str, words)]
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
