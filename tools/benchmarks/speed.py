"""The manual's table of speed and memory. Each row measures its own baseline, so the ratios hold on other machines.

    python tools/benchmarks/speed.py DATA [--topics ...]

DATA holds the folders `aquarium`, `car-parts`, `coco`, `football`, `glue-tubes` and `rotated-cars`, and nano's released
weights and ONNX file in `weights`. It needs Linux and two idle cores. The peers are installed into `.venv-peer`.
"""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

import harness

TOPICS = ("peers", "tasks", "compile", "commands", "export", "frames", "training")
"""Each is a module `speed_TOPIC`, whose `rows(data, folder)` yields the work, the baseline, ours and the ratio."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--topics", nargs="+", choices=TOPICS, default=TOPICS)
    args = parser.parse_args()
    print(f"{harness.machine()}\n\n| Work | Baseline | detector | Ratio |\n|---|---|---|---|", flush=True)
    for topic in args.topics:
        with tempfile.TemporaryDirectory() as folder:
            for row in import_module(f"speed_{topic}").rows(args.data.resolve(), Path(folder)):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
