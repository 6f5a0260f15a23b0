"""Our speed and memory beside Ultralytics' and the reference YOLOX's, on the CPU: each in turn, on the same work.

    python tools/benchmarks/compare.py COCO_FOLDER [--simulator SCRIPT] [--rounds 3] [--only ROW ...]

COCO_FOLDER holds val2017/ and annotations/instances_val2017.json; 200 images are enough. The operators are counted
only with a simulated GPU: see operators.py. The rows `loss` and `evaluation` run only if named, and the latter needs
the released nano as --weights. It needs Linux, and two idle cores.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path
from statistics import median
from typing import NamedTuple

import harness
import numpy as np

from detector.datasets import Dataset, load_dataset
from detector.datasets.write import write_dataset

LISTED_PHOTOS = 3000


class Run(NamedTuple):
    """A side of the comparison, and the command line of its workload."""

    side: str
    words: str


class Row(NamedTuple):
    title: str
    baseline: Run
    ours: Run
    target: float | None = None
    """The ratio that we must reach."""
    is_cost: bool = False
    """Whether the ratio is our time over the baseline's, and the target a maximum."""
    memory: bool = False
    figure: str = "ms"
    """Which of the workload's times is compared: on the wall clock, or `cpu_ms`."""


# Ultralytics' warm-up fills its buffer of eight batches.
LOADING = "loading --size 640 --batch 16 --warmup 8 --steps 20"
MIXUP = "loading --size 640 --batch 16 --warmup 8 --steps 10 --mixup"
STEPS = "training --model s --size 192 --batch 8 --warmup 2 --steps 10"
ONE_CORE = "--settings recipe=auto precision=bf16 num_threads=1 data_num_workers=0"
S = "training --model s --size 640 --batch 4 --warmup 1 --steps 3"
NANO = "training --model nano --size 416 --batch 8 --warmup 2 --steps 8"

ROWS = {
    "sample": Row(
        "A 640 sample, default augmentation, `cache=off`; CPU ms",
        Run("peer_ultralytics", LOADING),
        Run("ours", f"{LOADING} --settings recipe=auto cache=off"),
        target=1.2,
        figure="cpu_ms",
        memory=True,
    ),
    "mixup": Row(
        "The same with mixup and rotation; CPU ms",
        Run("peer_ultralytics", MIXUP),
        Run("ours", f"{MIXUP} --settings recipe=auto cache=off"),
        target=2.5,
        figure="cpu_ms",
    ),
    "cached": Row(
        "The first row with no flag given; CPU ms",
        Run("peer_ultralytics", LOADING),
        Run("ours", f"{LOADING} --settings recipe=auto"),
        target=2,
        figure="cpu_ms",
    ),
    "muon": Row(
        "Training s with Muon: bf16, 192 px, batch 8; CPU ms an image",
        Run("ours", f"{STEPS} {ONE_CORE} optimizer_type=adamw"),
        Run("ours", f"{STEPS} {ONE_CORE} optimizer_type=muon"),
        target=1.5,
        figure="cpu_ms",
        is_cost=True,
    ),
    "s": Row("Training s, precision unset; ms an image", Run("peer", S), Run("ours", S), 1.8, memory=True),
    "nano": Row("Training nano; ms an image", Run("peer", NANO), Run("ours", NANO), 1.8, memory=True),
    "loss": Row("Assignment and loss; ms", Run("peer", "loss"), Run("ours", "loss")),
    "evaluation": Row(
        "Evaluating nano; ms an image",
        Run("peer", "evaluation --batch 8"),
        Run("ours", "evaluation --batch 8"),
        memory=True,
    ),
}
DEFAULT_ROWS = ["sample", "mixup", "cached", "muon", "operators", "s", "nano"]
BASELINES = {"peer": "YOLOX", "peer_ultralytics": "Ultralytics", "ours": "AdamW"}
MOST_OPERATORS = 1500


class Comparison(ExitStack):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self._args = args
        self._figures = cache(lambda run, _round: self._measure(run))  # Two rows share a baseline.

    def lines(self, name: str) -> Iterator[list[str]]:
        """Yield the cells of a row, and then those of its memory."""
        if name == "operators":
            yield self._operators()
            return
        row = ROWS[name]
        baseline = BASELINES[row.baseline.side]
        rounds = [
            [self._figures(run, number)[row.figure] for run in (row.baseline, row.ours)]
            for number in range(self._args.rounds)
        ]
        theirs, ours = np.array(rounds).T
        ratios = ours / theirs if row.is_cost else theirs / ours
        target = ""
        if row.target is not None:
            met = median(ratios) <= row.target if row.is_cost else median(ratios) >= row.target
            target = verdict(f"{row.target:g}×", met)
        ratio = spread(ratios, "× as long" if row.is_cost else "× as fast")
        yield [row.title, f"{baseline} {spread(theirs)}", spread(ours), ratio, target]
        if row.memory:
            theirs, ours = (self._measure(run, memory=True)["peak_mb"] for run in (row.baseline, row.ours))
            figures = [f"{baseline} {theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs:.2f}× as much"]
            yield ["… peak memory; MB", *figures, verdict("under 1×", ours < theirs)]

    def _operators(self) -> list[str]:
        title = "Operators in a default step of s, on a simulated GPU"
        if self._args.simulator is None:
            return [title, "", "not counted", "", ""]
        theirs, _ = count_operators(self._args.simulator, "optimizer_type=sgd")
        count, waits = count_operators(self._args.simulator)
        target = verdict(f"{MOST_OPERATORS:,}, no wait", count <= MOST_OPERATORS and not waits)
        return [
            title,
            f"SGD {theirs:,.0f}",
            f"{count:,.0f}, {waits:g} waits",
            f"{count / theirs:.2f}× as many",
            target,
        ]

    def _measure(self, run: Run, memory: bool = False) -> dict[str, float]:
        words = run.words.split()
        words += ["--data", self._listed_photos if words[0] == "loading" else self._args.data]
        if self._args.weights:
            words += ["--weights", self._args.weights]
        if run.side == "peer":
            words += ["--workers", self._args.peer_workers]
        if run.side in harness.PEERS:
            harness.install_peer(run.side)
        return harness.measure(run.side, words, memory=memory)

    @cached_property
    def _listed_photos(self) -> Path:
        return list_photos(self._args.data, Path(self.enter_context(tempfile.TemporaryDirectory()), "photos"))


def list_photos(coco: Path, folder: Path) -> Path:
    """Write a dataset in YOLO's layout, which both loaders read: copies of the photos, under names of their own."""
    photos = load_dataset(coco).splits["val"]
    splits = {"train": photos.select(np.arange(LISTED_PHOTOS) % len(photos)), "val": photos.select([0])}
    write_dataset(Dataset("COCO", coco, photos.classes, splits), folder, "yolo", copy_images=True)
    return folder


def count_operators(simulator: Path, *settings: str) -> tuple[float, float]:
    """Return the operators of a step, and its waits for the device."""
    command = [sys.executable, harness.HERE / "operators.py", simulator, *settings]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    counts = dict(re.findall(r"^(\w+) in a step: (\S+)", result.stdout.replace(",", ""), re.MULTILINE))
    return float(counts["Operators"]), float(counts["Waits"])


def spread(values: np.ndarray, unit: str = "") -> str:
    def short(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    low, high = short(min(values)), short(max(values))
    return short(median(values)) + unit + (f" ({low}–{high})" if low != high else "")


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--simulator", type=Path)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*ROWS, "operators"], default=DEFAULT_ROWS)
    parser.add_argument(
        "--peer-workers", type=int, default=max(os.cpu_count() // 8, 1), help="for YOLOX's loader"
    )
    arguments = parser.parse_args()
    if "evaluation" in arguments.only and not arguments.weights:
        parser.error("the row `evaluation` needs --weights")
    print(f"{harness.machine()}. Medians of {arguments.rounds} rounds (least–greatest).\n")
    print("| Work | Peer or baseline | detector | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    with Comparison(arguments) as comparison:
        for work in arguments.only:
            for cells in comparison.lines(work):
                print(f"| {' | '.join(cells)} |", flush=True)
