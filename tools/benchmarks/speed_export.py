"""The time and memory of an INT8 export of nano at 1280, beside those of an fp32 one."""

from collections.abc import Iterator
from pathlib import Path

import harness

EXPORT = "export -n yolox-nano --tsize 1280 --no-score num_threads=1"


def rows(data: Path, folder: Path) -> Iterator[harness.Row]:
    words = *EXPORT.split(), "-c", data / "weights/yolox_nano.pth", f"data_dir={data / 'football'}"
    plain = harness.detector(*words, "--output", folder / "fp32.onnx")
    int8 = harness.detector(*words, "--output", folder / "int8.onnx", "--int8")
    yield (
        "INT8 export of nano at 1280",
        f"In fp32: {plain.seconds:.0f} s, {plain.gigabytes:.2f} GB",
        f"{int8.seconds:.0f} s, {int8.gigabytes:.2f} GB",
        f"{int8.seconds / plain.seconds:.1f}",
    )
