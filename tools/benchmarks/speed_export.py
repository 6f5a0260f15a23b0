"""The time and memory of an INT8 export of nano at 1280, beside those of an fp32 one. It needs Linux.

python tools/benchmarks/speed_export.py DATA
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

EXPORT = "-m detector export -n yolox-nano --tsize 1280 --no-score num_threads=1"


def rows(data: Path, folder: Path) -> Iterator[tuple[str, str, str, str]]:
    """Yield the work, the baseline, ours, and the ratio."""
    words = "-c", data / "weights/yolox_nano.pth", f"data_dir={data / 'football'}"
    plain_seconds, plain_gigabytes = cost(*words, "--output", folder / "fp32.onnx")
    seconds, gigabytes = cost(*words, "--output", folder / "int8.onnx", "--int8")
    yield (
        "INT8 export of nano at 1280, CPU time and peak memory",
        f"in fp32: {plain_seconds:.0f} s, {plain_gigabytes:.2f} GB",
        f"{seconds:.0f} s, {gigabytes:.2f} GB",
        f"{seconds / plain_seconds:.1f}",
    )


def cost(*words: object) -> tuple[float, float]:
    """Return the CPU seconds and the peak resident gigabytes of the whole command, on one thread."""
    command = [sys.executable, *EXPORT.split(), *map(str, words)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"The export failed:\n{log}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for row in rows(Path(sys.argv[1]), Path(scratch)):
            print(*row, sep=" | ")
