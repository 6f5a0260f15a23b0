"""The accuracy of `recipe="auto"` on real datasets.

    python tools/benchmarks/recipes.py DATA [--tasks ...] [--seeds 0 1] [--jobs 2] [--output DIR] [key=value ...]

DATA holds the folders `football`, `road-signs`, `aquarium`, `bccd` and `coco`, and `weights/yolox_nano.pth`. Each run
is `detector train -n yolox-nano -b 8` on one thread, given only the data, the weights, the size and the epochs, and
scored at its last epoch. Settings on the command line go to every run, which shows what an ingredient is worth.
Finished runs are found again in the output folder, so the benchmark can be stopped and continued.
"""

import argparse
import json
import shlex
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import harness


class Task(NamedTuple):
    data: str
    settings: str
    pretrained: bool = True


TASKS = {
    "football": Task("football", "max_epoch=10"),
    "football-whole": Task("football", "max_epoch=10 train_on_crops=false"),
    "football-brief": Task("football", "max_epoch=5"),
    "football-brief-stride-4": Task("football", "max_epoch=5 strides=4,8,16,32"),
    "road-signs": Task("road-signs", "input_size=192 max_epoch=8"),
    "aquarium": Task("aquarium", "input_size=416 max_epoch=10"),
    "bccd": Task("bccd", "input_size=416 max_epoch=10"),
    "bccd-scratch": Task("bccd", "input_size=320 max_epoch=30", pretrained=False),
    "coco-tta": Task("coco", "--tta"),
    "long": Task("bccd", "input_size=160 max_epoch=60"),
    "long-yolox": Task("bccd", "input_size=160 max_epoch=60 recipe=yolox"),
}


def folder_of(name: str, seed: int, args: argparse.Namespace) -> Path:
    return args.output / "_".join([name, str(seed), *args.settings])


def measure(name: str, task: Task, seed: int, args: argparse.Namespace) -> tuple[float, float]:
    """Return the AP, and the CPU seconds of the whole command."""
    folder = folder_of(name, seed, args)
    if not (result := folder / "result.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        words = ["-n", "yolox-nano", *["-c", args.data / "weights/yolox_nano.pth"] * task.pretrained]
        words += [
            f"data_dir={args.data / task.data}",
            *shlex.split(task.settings),
            "report=false",
            "num_threads=1",
        ]
        if "max_epoch" in task.settings:
            words += ["batch_size=8", f"seed={seed}", "eval_interval=1000", *args.settings]
            cost = harness.detector("train", *words, f"output_dir={folder}", "exp_name=run", "--overwrite")
            ap = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])["ap"]
        else:
            cost = harness.detector("eval", *words, "--json", folder / "scores.json")
            ap = json.loads((folder / "scores.json").read_text())["stats"][0]
        result.write_text(json.dumps([ap, cost.seconds]))
    ap, seconds = json.loads(result.read_text())
    print(f"{name}, seed {seed}: AP {ap:.4f} in {seconds:.0f} s", file=sys.stderr, flush=True)
    return ap, seconds


def main(
    description: str, tasks: dict[str, Task], measure: Callable[..., tuple[float, float]], output: str
) -> None:
    """Measure the tasks that the command line asks for, and print their table."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--output", type=Path, default=Path(output))
    args = parser.parse_intermixed_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {
            name: [pool.submit(measure, name, tasks[name], seed, args) for seed in args.seeds]
            for name in args.tasks
        }
    print(f"{harness.machine()}\n\n| Task | Mean AP | Each seed | CPU seconds |\n|---|---|---|---|")
    for name, results in runs.items():
        aps, seconds = zip(*(result.result() for result in results), strict=True)
        each = ", ".join(f"{ap:.3f}" for ap in aps)
        print(f"| {name} | {fmean(aps):.3f} | {each} | {fmean(seconds):.0f} |")


if __name__ == "__main__":
    main(__doc__, TASKS, measure, "runs/recipes")
