"""Our speed beside the reference's (pixeltable-yolox), on the CPU: both in turn, on the same work.

    python tools/benchmarks/compare.py COCO_FOLDER yolox_nano.pth [--rounds 3] [--only loss ...]

COCO_FOLDER holds val2017/ and annotations/instances_val2017.json; 200 images are enough. Needs Linux.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import harness

WORK = {
    "sample": ("Sample at 640, CPU ms", "sample"),
    "cached": ("Sample at 640 with `--cache ram`, CPU ms", "sample --cache"),
    "loss": ("Assignment and loss, ms", "loss"),
    "nano": ("Nano training, images/s", "training --model nano --size 416 --batch 8 --warmup 2 --steps 8"),
    "s": ("S training, images/s", "training --model s --size 640 --batch 4 --warmup 1 --steps 3"),
    "eval": ("Nano evaluation, ms an image", "evaluation --batch 8"),
}
OTHER_FIGURES = {
    "first_step_s": "first step done after, s",
    "operations": "operations",
    "host_reads": "host reads",
    "loss": "value",
    "ap": "AP",
}


def spread(values: list[float]) -> str:
    def short(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    low, high = short(min(values)), short(max(values))
    return short(median(values)) + (f" ({low}–{high})" if low != high else "")


def compare(name: str, args: argparse.Namespace) -> None:
    title, words = WORK[name]
    words = [*words.split(), "--data", args.data, "--weights", args.weights]
    commands = {"peer": [*words, "--workers", args.peer_workers], "ours": words}
    runs = {side: [] for side in commands}
    for _ in range(args.rounds):
        for side, own_words in commands.items():
            runs[side].append(harness.measure(side, own_words))

    def both(key: str) -> list[list[float]]:
        return [[figures[key] for figures in side] for side in runs.values()]

    timed = "ms" in runs["ours"][0]
    peer, ours = both("ms" if timed else "images_per_second")
    ratios = [theirs / mine if timed else mine / theirs for theirs, mine in zip(peer, ours, strict=True)]
    print(f"| {title} | {spread(peer)} | {spread(ours)} | {spread(ratios)} |")
    for key, label in OTHER_FIGURES.items():
        if key in runs["ours"][0]:
            print(f"| … {label} | {' | '.join(map(spread, both(key)))} | |", flush=True)
    if words[0] in ("training", "evaluation"):
        peaks = (
            harness.measure(side, own_words, memory=True)["peak_mb"] for side, own_words in commands.items()
        )
        print(f"| … peak memory, MB | {' | '.join(f'{peak:,.0f}' for peak in peaks)} | |", flush=True)


def seconds_for_help() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "detector", "--help"], check=True, capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("weights", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument(
        "--peer-workers",
        type=int,
        default=max(os.cpu_count() // 8, 1),
        help="loader workers for the reference",
    )
    arguments = parser.parse_args()
    harness.install_peer()
    print(f"{harness.machine()}. Medians of {arguments.rounds} rounds (least–greatest).\n")
    print("| Work | Reference | detector | Times faster |\n|---|---|---|---|", flush=True)
    for work in arguments.only:
        compare(work, arguments)
    print(f"| `detector --help`, s | | {spread([seconds_for_help() for _ in range(5)])} | |")
