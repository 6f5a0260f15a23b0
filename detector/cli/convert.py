"""Write a dataset in another format, into a new folder. The source is only read."""

import argparse
from pathlib import Path

from loguru import logger

from detector.datasets import Dataset, load_dataset
from detector.datasets.discovery.pairing import MissingImages
from detector.datasets.formats import FORMATS
from detector.datasets.summary import list_problems, overview
from detector.datasets.write import write_dataset

_EXAMPLES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `detector convert`."""
    writable = [name for name, format in FORMATS.items() if format.write]
    parser.add_argument("data", type=Path, help="a dataset, or its annotation file or folder")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--to", required=True, type=str.lower, choices=writable, help="the format to write")
    parser.add_argument("--images", type=Path, metavar="DIR", help="where the images are, if elsewhere")
    parser.add_argument("--labels-only", action="store_true", help="do not copy the images")


def run(args: argparse.Namespace) -> None:
    """Convert the dataset, and print what was repaired or lost on the way."""
    dataset, has_images = _load(args.data, args.images)
    losses = write_dataset(dataset, args.out, args.to, copy_images=has_images and not args.labels_only)
    done = f"Written as {FORMATS[args.to].name} to {args.out}"
    print(*overview(dataset), *list_problems(dataset.problems, _EXAMPLES), *losses, done, sep="\n")


def _load(data: Path, images: Path | None) -> tuple[Dataset, bool]:
    """Load with the images if they are there, since they correct wrong sizes and tell how each is turned."""
    try:
        return load_dataset(data, images=images), True
    except MissingImages as error:
        dataset = load_dataset(data, images=images, need_images=False)
        logger.warning("Only the labels are converted, at the sizes that they state. {}", error)
        return dataset, False
