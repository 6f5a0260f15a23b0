"""The accuracy of `recipe="auto"` on two small data sets, and how soon it reaches the published recipe's.

    python tools/benchmarks/recipes.py BCCD AQUARIUM yolox_nano.pth [--seeds 0 1] [--jobs 2] [key=value ...]

Each run is `detector train -n yolox-nano -b 8` with only the data, the weights, the size and the epochs given.
--short runs each task for the few epochs in which it should match the published recipe's full run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import harness


class Task(NamedTuple):
    data: str
    pretrained: bool
    size: int
    epochs: int
    short_epochs: int


TASKS = {
    "aquarium": Task("aquarium", pretrained=True, size=416, epochs=10, short_epochs=4),
    "bccd-scratch": Task("bccd", pretrained=False, size=320, epochs=30, short_epochs=5),
    "bccd": Task("bccd", pretrained=True, size=416, epochs=10, short_epochs=4),
}


def train(name: str, seed: int, args: argparse.Namespace) -> tuple[float, float]:
    """The AP at the last epoch, and the seconds from the command's start to its end."""
    task = TASKS[name]
    words = ["-n", "yolox-nano", "-b", 8, *["-c", args.weights] * task.pretrained, f"input_size={task.size}"]
    words += [
        f"data_dir={vars(args)[task.data]}",
        f"max_epoch={task.short_epochs if args.short else task.epochs}",
    ]
    # Only the last epoch is scored, and jobs side by side take a core each.
    words += [f"seed={seed}", "eval_interval=1000", *["num_threads=1"] * (args.jobs > 1), *args.settings]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "detector", "train", *map(str, words), f"output_dir={folder}"]
        started = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - started
        if result.returncode:
            sys.exit(result.stderr)
        ap = json.loads(next(Path(folder).glob("*/metrics.jsonl")).read_text().splitlines()[-1])["ap"]
    print(f"{name}, seed {seed}: AP {ap:.4f} in {seconds:.0f} s", file=sys.stderr, flush=True)
    return ap, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for positional in ("bccd", "aquarium", "weights"):
        parser.add_argument(positional, type=Path)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument(
        "--jobs", type=int, default=1, help="runs at a time; their seconds are then not comparable"
    )
    parser.add_argument("--short", action="store_true")
    arguments = parser.parse_intermixed_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {
            name: [pool.submit(train, name, seed, arguments) for seed in arguments.seeds]
            for name in arguments.tasks
        }
    print(f"{harness.machine()}\n\n| Task | Mean AP | Each seed | Mean seconds |\n|---|---|---|---|")
    for task_name, results in runs.items():
        aps, times = zip(*(result.result() for result in results), strict=True)
        print(
            f"| {task_name} | {fmean(aps):.3f} | {', '.join(f'{ap:.3f}' for ap in aps)} | {fmean(times):.0f} |"
        )
