"""Train a model. Example: detector train -n yolox-s -c pretrained -b 16 data_dir=my_data max_epoch=50"""

import argparse

from detector.cli.experiment import add_experiment_arguments, experiment_from, ran_as_ranks
from detector.engine import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)
    parser.add_argument("-b", "--batch-size", metavar="N", help="images in a step over all ranks, or `auto`")
    parser.add_argument("-c", "--ckpt", help="weights to start from: a file, or `pretrained`")
    parser.add_argument("-expn", "--experiment-name", metavar="NAME", help="the run's folder in output_dir")
    parser.add_argument("--resume", action="store_true", help="continue the run, or start it if it is new")
    parser.add_argument("--overwrite", action="store_true", help="replace the run that is in the folder")
    parser.add_argument("--cache", nargs="?", const="ram", metavar="ram|disk", help="keep decoded images")


def run(args: argparse.Namespace) -> None:
    if "=" in (args.cache or ""):  # A bare --cache, followed by a setting.
        args.cache, args.settings = "ram", [*args.settings, args.cache]
    exp = experiment_from(
        args, required=True, batch_size=args.batch_size, exp_name=args.experiment_name, cache=args.cache
    )
    exp.auto_batch |= args.batch_size == "auto"
    if not ran_as_ranks(args, exp, shares_batches=True):
        train(exp, args.ckpt, resume=args.resume, overwrite=args.overwrite)
