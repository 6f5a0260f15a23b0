"""Evaluate a checkpoint. Ours describe themselves; YOLOX's need -n or -f."""

import argparse
from pathlib import Path

from loguru import logger

import detector
from detector.choices import SPLITS
from detector.cli.console import launched_rank
from detector.cli.experiment import (
    add_experiment_arguments,
    add_rank_arguments,
    experiment_from,
    ran_as_ranks,
)
from detector.cli.outputs import check_json_destination
from detector.cli.trained import (
    add_search_arguments,
    best_of_run,
    names_from,
    search_options,
)
from detector.errors import SettingError
from detector.exp import Exp
from detector.files import write_json
from detector.reporting.metrics import METRICS_FILE

_WITHOUT_EFFECT = {
    "seed": "evaluation draws no random numbers",
    "fuse": "BatchNorm is always fused",
    "speed": "every evaluation gives the time for an image",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--ckpt",
        help="a checkpoint, an export, a run's folder, or `pretrained` (default: the best of the experiment's run)",
    )
    parser.add_argument("-expn", "--experiment-name", metavar="NAME", help="the run's folder in output_dir")
    add_experiment_arguments(parser)
    add_rank_arguments(parser)
    parser.add_argument("-b", "--batch-size", metavar="N", help="the batch size on each rank")
    parser.add_argument("--conf", metavar="X", help="the confidence threshold; published AP uses 0.001")
    parser.add_argument("--nms", metavar="X", help="the IoU threshold of NMS")
    parser.add_argument("--tsize", metavar="N", help="the input size")
    add_search_arguments(parser)
    add_split_argument(parser, "the validation images")
    parser.add_argument("--test", action="store_true", help="--split test, such as COCO's test-dev")
    parser.add_argument("--names", metavar="A,B|FILE", help="the model's classes in order, if it names none")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the metrics here")
    parser.add_argument(
        "--results", type=Path, metavar="FILE", help="write the detections here, as COCO results"
    )
    parser.add_argument(
        "--dota", type=Path, metavar="DIR", help="write rotated detections here, as DOTA's Task1_CLASS.txt"
    )
    parser.add_argument(
        "--report",
        type=Path,
        metavar="DIR",
        help="write the report here (default: eval_SPLIT in the run's folder)",
    )
    parser.add_argument(
        "--bootstrap", metavar="N", help="give AP a 95%% interval from N resamples, such as 1000"
    )
    yolox = parser.add_argument_group("for YOLOX's command lines")
    yolox.add_argument("--seed", type=int, metavar="N", help="has no effect")
    for flag in ("--fuse", "--speed"):
        yolox.add_argument(flag, action="store_const", const=True, help="has no effect")
    yolox.add_argument("--trt", action="store_true", help="is not supported")


def add_split_argument(parser: argparse.ArgumentParser, default: str) -> None:
    """Declare `--split`, and describe the images that are scored without it."""
    parser.add_argument(
        "--split",
        choices=SPLITS,
        help=f"the images to score (default: {default}, or all of a new folder that has none)",
    )


def run(args: argparse.Namespace) -> None:
    if args.trt:
        raise SettingError(
            "--trt is not supported. Evaluate the checkpoint, or the ONNX file that the engine is built from."
        )
    exp = experiment_from(
        args,
        required=False,
        eval_batch_size=args.batch_size,
        test_conf=args.conf,
        nmsthre=args.nms,
        test_size=args.tsize,
        exp_name=args.experiment_name,
        bootstrap=args.bootstrap,
    )
    if args.test and args.split not in (None, "test"):
        raise SettingError(f"--test and --split {args.split} ask for different images. Give one of them.")
    ckpt, split = args.ckpt or best_of_run(exp), "test" if args.test else args.split or "val"
    check_json_destination(args.json, [ckpt, args.exp_file])
    if args.json and args.results and args.json.resolve() == args.results.resolve():
        raise SettingError(f"--json and --results need a file each, but both name {args.json}.")
    if ran_as_ranks(args, exp, shares_batches=False):
        return
    for flag, reason in _WITHOUT_EFFECT.items():
        if getattr(args, flag) is not None:
            logger.warning(f"--{flag} has no effect: {reason}.")
    report_dir = args.report or run_folder(Path(ckpt), exp) / f"eval_{split}"
    results = detector.evaluate(
        exp,
        ckpt,
        split=split,
        results_file=args.results,
        dota_dir=args.dota,
        report_dir=report_dir,
        hold_out=args.split == "val",
        names=names_from(args.names),
        **search_options(args),
    )
    if results is not None and launched_rank() == 0:
        print(results.table())
        if args.json:
            write_json(args.json, results.to_json())


def run_folder(ckpt: Path, exp: Exp) -> Path:
    """Return the folder for reports on these weights. Outside a run they may lie among anything, so not beside them."""
    runs = [folder for folder in (ckpt, ckpt.parent) if (folder / METRICS_FILE).is_file()]
    return runs[0] if runs else Path(exp.output_dir, exp.exp_name or ckpt.stem)
