"""Put runs, checkpoints or exports side by side on the same images, each held against the first."""

import argparse
import os
from itertools import takewhile
from pathlib import Path

import detector
from detector.cli.console import launched_rank
from detector.cli.eval import add_split_argument, run_folder
from detector.cli.experiment import add_experiment_arguments, experiment_from
from detector.cli.outputs import check_json_destination
from detector.cli.trained import add_search_arguments, search_options
from detector.exp.settings import TYPES
from detector.files import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `detector compare`."""
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="two or more runs' folders, checkpoints or exports")
    add_experiment_arguments(parser)
    add_search_arguments(parser)
    add_split_argument(parser, "the last model's validation images")
    add("--json", type=Path, metavar="FILE", help="write the comparison here")
    add(
        "--report",
        type=Path,
        metavar="DIR",
        help="write the page here (default: compare in the last run's folder)",
    )
    add(
        "--bootstrap", metavar="N", help="how many resamples of the images judge a difference (default: 1000)"
    )


def run(args: argparse.Namespace) -> None:
    """Evaluate the models, and print and write the comparison."""
    words = [*args.models, *args.settings]  # To argparse, both are just words.
    models = [*takewhile(_is_model, words)]
    args.settings = words[len(models) :]
    exp = experiment_from(args, required=False, bootstrap=args.bootstrap)
    check_json_destination(args.json, [*models, args.exp_file])
    last = Path(*models[-1:])
    comparison = detector.compare(
        models,
        exp,
        split=args.split or "val",
        hold_out=args.split == "val",
        report_dir=args.report or run_folder(last, exp) / "compare",
        **search_options(args),
    )
    if launched_rank() == 0:
        print(comparison.table())
        if args.json:
            write_json(args.json, comparison.to_json())


def _is_model(word: str) -> bool:
    """A sweep's folders may well be called `lr=0.01`, so what exists is a model."""
    return os.path.exists(word) or not ("=" in word or word in TYPES)  # noqa: PTH110  Path fails on a long word.
