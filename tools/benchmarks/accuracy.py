"""Whether the defaults that make training faster cost AP: shared mosaic partners, and bf16.

    python tools/benchmarks/accuracy.py yolox_nano.pth DATASET ... [--variants "key=value ..." ...] [--seeds 0 1]

It fine-tunes nano at batch 8 with the cache off, and with mosaic in all epochs but the last. Each of the default
variants differs from the one before in one setting. A window of 16 is the smallest that a recipe chooses.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

import harness
from loguru import logger

import detector
from detector.exp import Nano
from detector.exp.parse import parse_overrides

VARIANTS = [
    "mosaic_window=0 precision=fp32",
    "mosaic_window=16 precision=fp32",
    "mosaic_window=16 precision=bf16",
]


def final_ap(data: Path, variant: str, seed: int, args: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        exp = Nano().update(
            data_dir=data,
            output_dir=folder,
            input_size=args.size,
            max_epoch=args.epochs,
            no_aug_epochs=1,
            eval_interval=args.epochs,
            batch_size=8,
            seed=seed,
            cache="off",
            report=False,
        )
        exp.update(**parse_overrides(variant.split()))
        rows = (detector.train(exp, args.weights) / "metrics.jsonl").read_text().splitlines()
    return [row["ap"] for row in map(json.loads, rows) if "ap" in row][-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--variants", nargs="+", default=VARIANTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--size", type=int, default=192)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    logger.remove()
    print(f"{harness.machine()}\n\n| Dataset | Settings | Mean AP | Each seed |\n|---|---|---|---|")
    for dataset in arguments.datasets:
        for settings in arguments.variants:
            aps = [final_ap(dataset, settings, seed, arguments) for seed in arguments.seeds]
            each = ", ".join(f"{ap:.3f}" for ap in aps)
            print(f"| {dataset.name} | `{settings}` | {fmean(aps):.3f} | {each} |", flush=True)
