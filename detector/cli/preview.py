"""Draw augmented batches as the model will see them. It takes the same experiment and settings as `train`."""

import argparse
from pathlib import Path

from detector.cli.experiment import add_experiment_arguments, experiment_from
from detector.engine.preview import preview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)
    add = parser.add_argument
    add("-b", "--batch-size", metavar="N", help="images in a batch, of which up to 16 are drawn")
    add("-c", "--ckpt", help="the weights that choose the anchors: a file, or `pretrained`")
    add("--anchors", action="store_true", help="mark the anchors that SimOTA picks for each box")
    add("--batches", type=int, default=4, metavar="N", help="how many to draw (default: %(default)s)")
    add("--epoch", type=int, default=1, metavar="N", help="whose batches to draw (default: %(default)s)")
    add(
        "--output",
        type=Path,
        metavar="DIR",
        help="where to write them (default: preview/ in the run's folder)",
    )


def run(args: argparse.Namespace) -> None:
    exp = experiment_from(args, required=True, batch_size=args.batch_size)
    folder = args.output or Path(exp.output_dir, exp.exp_name, "preview")
    preview(exp, args.ckpt, folder, epoch=args.epoch, batches=args.batches, anchors=args.anchors)
