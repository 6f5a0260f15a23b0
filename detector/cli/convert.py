"""Write a dataset in another format, into a new folder. The source is only read."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, get_args

from loguru import logger

from detector.cli.check import add_dataset_arguments
from detector.datasets import Dataset, load_dataset
from detector.datasets.all_shapes import load_with_shapes
from detector.datasets.discovery.pairing import MissingImages
from detector.datasets.formats import FORMATS, WRITABLE
from detector.datasets.summary import list_problems, overview
from detector.datasets.write import write_dataset
from detector.tasks import TaskName

_EXAMPLES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser)
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--to", required=True, type=str.lower, choices=WRITABLE, help="the format to write")
    parser.add_argument("--labels-only", action="store_true", help="do not copy the images")
    parser.add_argument(
        "--task",
        choices=get_args(TaskName),
        help="write only the labels of this task (default: all that fit)",
    )


def run(args: argparse.Namespace) -> None:
    """Convert the dataset, and print what was repaired or lost on the way."""
    dataset, has_images = _load(args)
    losses = write_dataset(dataset, args.out, args.to, copy_images=has_images and not args.labels_only)
    done = f"Written as {FORMATS[args.to].name} to {args.out}"
    print(*overview(dataset), *list_problems(dataset.problems, _EXAMPLES), *losses, done, sep="\n")


def _load(args: argparse.Namespace) -> tuple[Dataset, bool]:
    """Load with the images if they are there, since they correct wrong sizes and tell how each is turned."""
    load = partial(load_dataset, args.data, images=args.images, train_on_crowds=args.train_on_crowds)

    def read(**options: Any) -> Dataset:
        return load(task=args.task, **options) if args.task else load_with_shapes(partial(load, **options))

    try:
        return read(), True
    except MissingImages as error:
        dataset = read(need_images=False)
        logger.warning("Only the labels are converted, at the sizes that they state. {}", error)
        return dataset, False
