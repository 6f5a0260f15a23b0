"""Describe a dataset and say what is wrong with it. Exits with 0 if it can be trained on."""

import argparse
from pathlib import Path

from detector.datasets import load_dataset
from detector.datasets.formats.coco import looks_like_coco
from detector.datasets.summary import as_json, audit, describe
from detector.errors import SettingError
from detector.files import write_json

_EXAMPLES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `detector check`."""
    parser.add_argument("data", type=Path, help="a dataset, or its annotation file or folder")
    parser.add_argument("--images", type=Path, metavar="DIR", help="where the images are, if elsewhere")
    parser.add_argument("--tsize", type=int, default=640, metavar="N", help="input size to measure boxes at")
    parser.add_argument(
        "--all", action="store_true", help=f"name every file, not {_EXAMPLES} for each problem"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the whole report here")


def run(args: argparse.Namespace) -> None:
    """Print the report, and write it as JSON if asked."""
    if args.tsize <= 0:
        raise SettingError(f"--tsize must be a positive number of pixels, not {args.tsize}.")
    refuse_to_overwrite_annotations(args.json)
    dataset, input_size = audit(load_dataset(args.data, images=args.images)), (args.tsize, args.tsize)
    if args.json:
        write_json(args.json, as_json(dataset, input_size))
    print(*describe(dataset, input_size, None if args.all else _EXAMPLES), sep="\n")
    if "train" not in dataset.splits:
        print("There is no training split: this data serves for evaluation.")
    elif "val" not in dataset.splits:
        print("There is no validation split: training will hold out a share of train (val_fraction).")


def refuse_to_overwrite_annotations(report: Path | None) -> None:
    """Raise a `SettingError` if the path given to `--json` holds COCO annotations."""
    if report and report.is_file() and looks_like_coco(report):
        raise SettingError(f"--json {report} would overwrite annotations. Choose another file.")
