"""What `predict` and `export` share: choosing the trained model."""

import argparse
from pathlib import Path
from typing import Any

from detector.cli.experiment import add_experiment_arguments, experiment_from
from detector.engine.loading import load
from detector.engine.run_folder import RunFolder
from detector.errors import SettingError
from detector.exp import Exp
from detector.exp.overrides import parse_overrides
from detector.inference.detector import CONFIDENCE, Detector


def add_model_arguments(parser: argparse.ArgumentParser, files: str) -> None:
    add = parser.add_argument
    add("-c", "--ckpt", help=f"{files}, or `pretrained` (default: the best of the experiment's run)")
    add_experiment_arguments(parser)
    add("-expn", "--experiment-name", metavar="NAME", help="the run's folder in output_dir")
    add("--conf", metavar="X", help=f"the least score kept (default: {CONFIDENCE})")
    add("--nms", metavar="X", help="the IoU above which NMS drops a box")
    add("--tsize", metavar="N", help="the input size, as 640 or HEIGHTxWIDTH")
    add("--names", metavar="A,B|FILE", help="the class names in order, or a file with one on each line")


def model_from(args: argparse.Namespace, **flags: Any) -> tuple[Detector, Exp]:
    """An experiment file's `test_conf` is meant for evaluation, so only one that is typed counts here."""
    confidence = args.conf or parse_overrides(args.settings).get("test_conf", CONFIDENCE)
    flags |= {"test_conf": confidence, "nmsthre": args.nms, "test_size": args.tsize}
    exp = experiment_from(args, required=False, exp_name=args.experiment_name, **flags)
    return load(args.ckpt or best_of_run(exp), exp, confidence=exp.test_conf, names=_names(args.names)), exp


def best_of_run(exp: Exp) -> Path:
    if exp.exp_name is None:
        raise SettingError("Give a checkpoint with -c, or the name of a run with -expn.")
    if not (best := RunFolder(Path(exp.output_dir, exp.exp_name)).best).is_file():
        raise SettingError(f"No -c was given, and there is no {best}. Give a checkpoint with -c.")
    return best


def _names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    is_file = "," not in text and (Path(text).is_file() or text.endswith((".txt", ".names")))
    names = Path(text).read_text("utf-8-sig", errors="replace").splitlines() if is_file else text.split(",")
    return [name.strip() for name in names if name.strip()]
