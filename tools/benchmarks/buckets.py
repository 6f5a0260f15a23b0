"""The padding and time that aspect-ratio buckets save, with the AP beside it.

    python tools/benchmarks/buckets.py yolox_nano.pth DATA... [key=value ...]

Nano is fine-tuned on each dataset twice: on square batches, and on buckets with rectangular evaluation.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
from loguru import logger

from detector import evaluate, train
from detector.data import AspectRatioBatchSampler, YoloBatchSampler
from detector.data.augment import fitted_size
from detector.datasets import load_dataset
from detector.exp import Exp, Nano
from detector.exp.parse import parse_overrides


def padding(exp: Exp) -> float:
    """The share of an epoch's pixels that is padding, without mosaic."""
    sizes = load_dataset(exp.data_dir, splits=["train"], val_fraction=exp.val_fraction).splits["train"].sizes
    buckets = exp.bucket_sizes if exp.buckets == "aspect" else [exp.input_size]
    batches = AspectRatioBatchSampler(sizes, exp.batch_size, exp.input_size, buckets)
    items = [item for batch in YoloBatchSampler(batches, None, False, exp.input_size) for item in batch]
    used = sum(np.prod(fitted_size(sizes[image], dim)) for dim, image, _ in items)
    return 1 - used / sum(np.prod(dim) for dim, _, _ in items)


def measure(data: Path, weights: Path, bucketed: bool, settings: dict[str, str]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        exp = Nano().update(
            data_dir=data, output_dir=scratch, batch_size=8, max_epoch=2, multiscale_range=0, seed=0
        )
        exp.update(
            buckets="aspect" if bucketed else "none", rect_eval=bucketed, eval_interval=1000, **settings
        )
        folder = train(exp, weights)
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        speed = np.median([row["images_per_second"] for row in rows if "loss" in row])
        started = time.perf_counter()
        ap = evaluate(Exp(), folder / "latest_ckpt.pth").ap
        seconds = time.perf_counter() - started
    batches = "buckets" if bucketed else "square"
    return f"| {data.name} | {batches} | {padding(exp):.0%} | {speed:.1f} | {seconds:.1f} | {ap:.3f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("weights", type=Path)
    parser.add_argument("words", nargs="+", metavar="DATA | key=value")
    args = parser.parse_args()
    overrides = parse_overrides([word for word in args.words if "=" in word])
    logger.remove()
    print(
        f"{harness.machine()}\n\n| Data | Batches | Padding | Training images/s | Evaluation s | AP |\n|{'---|' * 6}"
    )
    for data_set in (Path(word) for word in args.words if "=" not in word):
        for with_buckets in (False, True):
            print(measure(data_set, args.weights, with_buckets, overrides), flush=True)
