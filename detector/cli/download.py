"""Fetch public data sets or YOLOX's released weights from their publishers, and print where each one is."""

import argparse
from functools import partial
from pathlib import Path

from detector.datasets.catalogue import DATA_SETS, WEIGHTS
from detector.hub import fetch_data_set, fetch_weights, look_up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data_sets = "; ".join(f"{name} ({data_set.summary})" for name, data_set in DATA_SETS.items())
    weights = ", ".join(f"yolox-{model}" for model in WEIGHTS)
    parser.add_argument("names", metavar="NAME", nargs="+", help=f"{data_sets}; or weights: {weights}")
    parser.add_argument(
        "--dir", type=Path, default=Path("datasets"), help="where data sets go (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    jobs = {name: partial(fetch_data_set, name, args.dir) for name in DATA_SETS}
    jobs |= {f"yolox-{model}": partial(fetch_weights, model) for model in WEIGHTS}
    # Every name is checked before the first download, which may take hours.
    for job in [look_up(name.lower().replace("_", "-"), jobs) for name in args.names]:
        print(job())
