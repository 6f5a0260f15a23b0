"""What `predict`, `export` and `eval` share: choosing the trained model, and how it searches an image."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detector.cli.experiment import add_experiment_arguments, experiment_from
from detector.errors import SettingError
from detector.exp import Exp
from detector.exp.parse import parse_overrides
from detector.inference.detector import Detector
from detector.inference.load import load
from detector.standalone import InferenceOptions


def add_model_arguments(parser: argparse.ArgumentParser, files: str) -> None:
    add = parser.add_argument
    add(
        "-c",
        "--ckpt",
        help=f"{files}, a run's folder, or `pretrained` (default: the best of the experiment's run)",
    )
    add_experiment_arguments(parser)
    add("-expn", "--experiment-name", metavar="NAME", help="the run's folder in output_dir")
    add(
        "--conf",
        metavar="X|best|A=X,B=Y",
        help="the threshold; best has each class's best validation F1 (default: 0.25, or an export's own)",
    )
    add(
        "--recall",
        type=float,
        metavar="X",
        help="take the thresholds that found this share of each class in validation",
    )
    add(
        "--agnostic",
        action=argparse.BooleanOptionalAction,
        help="whether NMS works across classes (default: an object gets one class, unless the labels overlap so)",
    )
    add("--nms", metavar="X", help="the IoU threshold of NMS")
    add("--tsize", metavar="N", help="the input size, as 640 or HEIGHTxWIDTH")
    add("--names", metavar="A,B|FILE", help="the class names in order, or a file with one on each line")


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags that spend more time on each image: tiles, and test-time augmentation."""
    add = parser.add_argument
    add("--tile", type=int, metavar="N", help="also search tiles of this side, for small objects; 0 for none")
    add(
        "--overlap",
        type=float,
        metavar="X",
        help=f"the fraction by which tiles overlap ({InferenceOptions.overlap})",
    )
    add(
        "--tta",
        action="store_const",
        const=True,
        help="test-time augmentation: fuse up to three scaled, flipped views",
    )


def search_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return those flags as the arguments `tile`, `overlap` and `tta`."""
    return {"tile": args.tile, "overlap": args.overlap, "tta": args.tta}


def model_from(args: argparse.Namespace, **flags: Any) -> tuple[Detector, Exp]:
    """Load the model that the arguments name, and return it with its experiment. `flags` are further settings.

    An experiment file's `test_conf` is meant for evaluation, so only one that is typed counts here.
    """
    typed = args.conf or parse_overrides(args.settings).get("test_conf")
    is_number = typed not in (None, "best") and "=" not in str(typed)
    flags |= {"test_conf": typed if is_number else None, "nmsthre": args.nms, "test_size": args.tsize}
    exp = experiment_from(args, required=False, exp_name=args.experiment_name, **flags)
    confidence, names = exp.test_conf if is_number else typed, names_from(args.names)
    detector = load(
        args.ckpt or best_of_run(exp), exp, confidence=confidence, recall=args.recall, names=names
    )
    return detector.with_options(agnostic=args.agnostic), exp


def best_of_run(exp: Exp) -> Path:
    from detector.checkpoint.format import BEST

    if exp.exp_name is None:
        raise SettingError("Give a checkpoint with -c, or the name of a run with -expn.")
    if not (best := Path(exp.output_dir, exp.exp_name, BEST)).is_file():
        raise SettingError(f"No -c was given, and there is no {best}. Give a checkpoint with -c.")
    return best


def names_from(text: str | None) -> Sequence[str] | None:
    """Return the class names that `--names` lists, or that the file it names holds."""
    if text is None:
        return None
    if not (os.path.isfile(text) or text.endswith((".txt", ".names"))):  # noqa: PTH113  Path fails on a long list.
        return split_names(text)
    if text.lower().endswith((".yaml", ".yml", ".json")):
        raise SettingError(f"--names takes a file with one name on each line, which {text} is not.")
    from detector.datasets.formats.sidecars import read_class_names

    return read_class_names(Path(text))


def split_names(text: str) -> list[str]:
    """Return the class names in a list with commas between them."""
    from detector.datasets.parsing import class_name

    return [class_name(name) for name in text.removesuffix(",").split(",")]
