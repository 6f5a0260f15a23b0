"""Fetch public datasets or YOLOX's released weights from their publishers, and print where each one is."""

import argparse
from functools import partial
from pathlib import Path

from detector.hub import DATASETS, WEIGHTS, fetch_dataset, fetch_weights, look_up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    datasets = "; ".join(f"{name} ({dataset.summary})" for name, dataset in DATASETS.items())
    weights = ", ".join(f"yolox-{model}" for model in WEIGHTS)
    parser.add_argument("names", metavar="NAME", nargs="+", help=f"{datasets}; or weights: {weights}")
    parser.add_argument(
        "--dir", type=Path, default=Path("datasets"), help="where datasets go (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    jobs = {name: partial(fetch_dataset, name, args.dir) for name in DATASETS}
    jobs |= {f"yolox-{model}": partial(fetch_weights, model) for model in WEIGHTS}
    # Every name is checked before the first download, which may take hours.
    for job in [look_up(name.lower().replace("_", "-"), jobs) for name in args.names]:
        print(job())
