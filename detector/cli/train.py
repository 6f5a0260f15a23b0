"""Train a model. Example: detector train -n yolox-s -c pretrained -b 16 data_dir=my_data max_epoch=50"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from loguru import logger

import detector
from detector.choices import TrackerName
from detector.cli.experiment import (
    add_experiment_arguments,
    add_rank_arguments,
    experiment_from,
    ran_as_ranks,
)
from detector.errors import SettingError
from detector.exp.parse import parse_overrides
from detector.exp.reference import as_help
from detector.reporting.metrics import METRICS_FILE

if TYPE_CHECKING:
    from detector.exp import Exp

_WANDB_VARIABLES = {
    "project": "WANDB_PROJECT",
    "name": "WANDB_NAME",
    "id": "WANDB_RUN_ID",
    "entity": "WANDB_ENTITY",
    "save_dir": "WANDB_DIR",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = as_help(), argparse.RawDescriptionHelpFormatter
    add_experiment_arguments(parser)
    add_rank_arguments(parser)
    parser.add_argument("-b", "--batch-size", metavar="N", help="images in a step over all ranks, or `auto`")
    parser.add_argument(
        "-c", "--ckpt", help="weights to start from: a file, or `pretrained`. One of ours needs no -f or -n"
    )
    parser.add_argument("-expn", "--experiment-name", metavar="NAME", help="the run's folder in output_dir")
    parser.add_argument("--resume", action="store_true", help="continue the run, or start it if it is new")
    parser.add_argument("--overwrite", action="store_true", help="replace the run that is in the folder")
    parser.add_argument(
        "--cache",
        nargs="?",
        const="ram",
        metavar="ram|disk|off",
        help="keep decoded images (default: in RAM, if they fit)",
    )
    parser.add_argument(
        "-l", "--logger", choices=["tensorboard", *get_args(TrackerName)], help="sets `trackers`"
    )
    yolox = parser.add_argument_group("for YOLOX's command lines")
    yolox.add_argument(
        "-e", "--start_epoch", type=int, metavar="N", help="where --resume continues YOLOX's checkpoint"
    )
    yolox.add_argument("-o", "--occupy", action="store_true", help="has no effect")


def run(args: argparse.Namespace) -> None:
    args = _without_swallowed_setting(args)
    args.settings = _without_wandb_options(args.settings)
    exp = experiment_from(
        args,
        required=args.ckpt in (None, "pretrained"),
        batch_size=args.batch_size,
        auto_batch=True if args.batch_size == "auto" else None,
        exp_name=args.experiment_name,
        cache=args.cache,
        trackers=() if args.logger == "tensorboard" else args.logger,
    )
    if not (args.exp_file or args.name):
        exp.update(**_folder_to_continue_in(Path(args.ckpt), exp, args.resume))
    if ran_as_ranks(args, exp, shares_batches=True):
        return
    if args.occupy:
        logger.warning("--occupy has no effect: a run takes the GPU memory that it needs, and no more.")
    theirs, ours = (Path(parent, exp.exp_name) for parent in ("YOLOX_outputs", exp.output_dir))
    if args.resume and not args.ckpt and theirs.is_dir() and not ours.exists():
        raise SettingError(
            f"There is no {ours} to resume, but there is {theirs}. Add output_dir={theirs.parent} to continue that "
            "run, or choose another name with -expn."
        )
    detector.train(exp, args.ckpt, resume=args.resume, overwrite=args.overwrite, start_epoch=args.start_epoch)


def _folder_to_continue_in(ckpt: Path, exp: Exp, resume: bool) -> dict[str, Path | str]:
    """Name a run that only -c describes. Resuming goes on in place, and a new run after `pets` is `pets_2`."""
    from detector.checkpoint import load_checkpoint
    from detector.checkpoint.format import BEST, LATEST, checkpoint_in

    checkpoint = load_checkpoint(ckpt := checkpoint_in(ckpt, LATEST if resume else BEST))
    if not checkpoint.settings:
        raise SettingError(f"{ckpt} does not say which model it is. Name it, as in -n yolox-s.")
    if exp.exp_name is not None:
        return {}
    run = ckpt.resolve().parent
    if resume and checkpoint.training and (run / METRICS_FILE).is_file():
        return {"output_dir": run.parent, "exp_name": run.name}
    name = checkpoint.settings["exp_name"]
    stem, _, number = name.rpartition("_")
    return {"exp_name": f"{stem}_{int(number) + 1}" if stem and number.isdecimal() else f"{name}_2"}


def _without_swallowed_setting(args: argparse.Namespace) -> argparse.Namespace:
    """A bare --cache takes the next word for its value, even a `key=value` or the key of a `key value`."""
    lacks_a_key = sum("=" not in word for word in args.settings) % 2
    if args.cache in (None, "ram", "disk", "off") or not ("=" in args.cache or lacks_a_key):
        return args
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    words = ["--cache=ram" if word == "--cache" else word for word in args.argv[1:]]
    return parser.parse_intermixed_args(words, argparse.Namespace(argv=args.argv))


def _without_wandb_options(words: list[str]) -> list[str]:
    """YOLOX configures W&B through pairs such as `wandb-project pets`. W&B itself reads the environment."""
    settings = parse_overrides(words)
    for name in [name for name in settings if name.startswith("wandb_")]:
        value, option = settings.pop(name), name.removeprefix("wandb_")
        if option in _WANDB_VARIABLES:
            os.environ[_WANDB_VARIABLES[option]] = value
        else:
            logger.warning(
                f"wandb-{option} has no effect: W&B gets the settings, the metrics and sample predictions."
            )
    return [f"{name}={value}" for name, value in settings.items()]
