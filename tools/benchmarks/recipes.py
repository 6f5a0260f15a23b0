"""The accuracy of `recipe="auto"` on two small datasets, and how soon it reaches the published recipe's.

    python tools/benchmarks/recipes.py BCCD AQUARIUM yolox_nano.pth [--seeds 0 1] [--jobs 2] [key=value ...]

Each run is `detector train -n yolox-nano -b 8` with only the data, the weights, the size and the epochs given.
--race instead trains for a few epochs, which should match the published recipe's full run, and sets the whole
command's time against that run's at the speed that the reference reaches on the same data here.
"""

import argparse
import json
import math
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
    race_epochs: int
    published_ap: float
    """The reference's, with the published recipe and all the epochs."""


TASKS = {
    "aquarium": Task("aquarium", pretrained=True, size=416, epochs=10, race_epochs=3, published_ap=0.235),
    "bccd-scratch": Task("bccd", pretrained=False, size=320, epochs=30, race_epochs=4, published_ap=0.092),
    "bccd": Task("bccd", pretrained=True, size=416, epochs=10, race_epochs=3, published_ap=0.561),
}


def train(name: str, seed: int, args: argparse.Namespace) -> tuple[float, float]:
    """The AP at the last epoch, and the seconds from the command's start to its end."""
    task = TASKS[name]
    words = ["-n", "yolox-nano", "-b", 8, *["-c", args.weights] * task.pretrained, f"input_size={task.size}"]
    words += [
        f"data_dir={vars(args)[task.data]}",
        f"max_epoch={task.race_epochs if args.race else task.epochs}",
    ]
    # Only the last epoch is scored, and jobs side by side take a core each.
    words += [
        f"seed={seed}",
        "eval_interval=1000",
        "report=false",
        *["num_threads=1"] * (args.jobs > 1),
        *args.settings,
    ]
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


def reference_seconds(task: Task, data: Path) -> float:
    """For its training steps alone: no start, no evaluation, no checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "coco")
        subprocess.run(
            [sys.executable, "-m", "detector", "convert", data, converted, "--to", "coco"],
            check=True,
            capture_output=True,
        )
        images = len(json.loads((converted / "annotations/instances_train.json").read_text())["images"])
        words = (
            f"training --model nano --size {task.size} --batch 8 --warmup 3 --steps 15 --workers 1".split()
        )
        speed = harness.measure("peer", [*words, "--data", converted])["images_per_second"]
    return task.epochs * 8 * math.ceil(images / 8) / speed


def race(args: argparse.Namespace) -> None:
    harness.install_peer()
    print(
        "| Task | Published AP | Reference, s | Our epochs | Our AP | Our s | Share of the time |\n"
        + "|---" * 7
        + "|"
    )
    for name in args.tasks:
        task = TASKS[name]
        theirs = reference_seconds(task, vars(args)[task.data])
        ap, ours = map(fmean, zip(*(train(name, seed, args) for seed in args.seeds), strict=True))
        reference = f"{task.published_ap} | {theirs:.0f}"
        print(f"| {name} | {reference} | {task.race_epochs} | {ap:.3f} | {ours:.0f} | {ours / theirs:.2f} |")


def accuracy(args: argparse.Namespace) -> None:
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {name: [pool.submit(train, name, seed, args) for seed in args.seeds] for name in args.tasks}
    print("| Task | Mean AP | Each seed |\n|---|---|---|")
    for name, results in runs.items():
        aps = [result.result()[0] for result in results]
        print(f"| {name} | {fmean(aps):.3f} | {', '.join(f'{ap:.3f}' for ap in aps)} |")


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
        "--jobs", type=int, default=1, help="runs at a time, on a thread each; not for --race"
    )
    parser.add_argument("--race", action="store_true")
    arguments = parser.parse_intermixed_args()
    print(harness.machine(), end="\n\n")
    (race if arguments.race else accuracy)(arguments)
