"""What the sides of a comparison do, and how it is timed. It imports none of them."""

import argparse
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

Figures = dict[str, float]


def time_batches(batches: Iterable[object], args: argparse.Namespace) -> Figures:
    """The CPU time of a sample, from a loader without workers.

    `--in-trainer` puts an untimed layer's step between the batches. As in a real run, that empties the CPU's caches,
    and its large tensors teach glibc to keep freed memory, which spares a loader most of its page faults.
    """
    batches, layer, seconds = iter(batches), torch.nn.Conv2d(3, 16, 3, stride=2), []
    for _ in range(args.warmup + args.steps):
        started = time.process_time()
        next(batches)
        seconds.append(time.process_time() - started)
        if args.in_trainer:
            layer(torch.ones(4, 3, 640, 640)).relu().sum().backward()
    return {"cpu_ms": 1000 * sum(seconds[args.warmup :]) / (args.steps * args.batch)}


class StepClock:
    """Call `tick` at the same point of every step, until it answers True."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._times, self._cpu_times = args, [], []

    def tick(self) -> bool:
        if self._args.device == "cuda" and len(self._times) in (self._args.warmup, self._last):
            torch.cuda.synchronize()
        self._times.append(time.time())
        self._cpu_times.append(time.process_time())
        return len(self._times) > self._last

    def figures(self) -> Figures:
        images, first = self._args.steps * self._args.batch, self._args.warmup
        elapsed = self._times[self._last] - self._times[first]
        return {
            "ms": 1000 * elapsed / images,
            "cpu_ms": 1000 * (self._cpu_times[self._last] - self._cpu_times[first]) / images,
            "images_per_second": images / elapsed,
            "first_step_at": self._times[0],
        }

    @property
    def _last(self) -> int:
        return self._args.warmup + self._args.steps


def run_one(**workloads: Callable[[argparse.Namespace], Figures]) -> None:
    """A side's command line: run one workload, and print its figures as the last line."""
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=workloads)
    parser.add_argument(
        "--data", type=Path, help="a folder with val2017/ and annotations/instances_val2017.json"
    )
    parser.add_argument("--model", default="s")
    parser.add_argument("--device", default="cpu")
    for name, default in {"size": 640, "batch": 4, "warmup": 1, "steps": 3, "workers": None}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("mixup", "in-trainer", "compile", "no-prefetch"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--settings", nargs="*", default=[], metavar="key=value", help="for our side")
    args = parser.parse_args()
    print("\n" + json.dumps(workloads[args.workload](args)), flush=True)
