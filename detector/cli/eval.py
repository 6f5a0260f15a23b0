"""Evaluate a checkpoint. Ours describe themselves; YOLOX's need -n or -f."""

import argparse
from pathlib import Path

from detector.cli.console import launched_rank
from detector.cli.experiment import (
    add_experiment_arguments,
    add_rank_arguments,
    experiment_from,
    ran_as_ranks,
)
from detector.engine import evaluate
from detector.files import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--ckpt", required=True, help="a checkpoint file, or `pretrained`")
    add_experiment_arguments(parser)
    add_rank_arguments(parser)
    parser.add_argument("-b", "--batch-size", metavar="N", help="images at a time on each rank")
    parser.add_argument("--conf", metavar="X", help="the least score kept; published AP uses 0.001")
    parser.add_argument("--nms", metavar="X", help="the IoU above which NMS drops a box")
    parser.add_argument("--tsize", metavar="N", help="the input size")
    parser.add_argument("--test", action="store_true", help="use the test split, such as COCO's test-dev")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the metrics here")
    parser.add_argument(
        "--results", type=Path, metavar="FILE", help="write the detections here, as COCO results"
    )


def run(args: argparse.Namespace) -> None:
    exp = experiment_from(
        args,
        required=False,
        eval_batch_size=args.batch_size,
        test_conf=args.conf,
        nmsthre=args.nms,
        test_size=args.tsize,
    )
    if ran_as_ranks(args, exp, shares_batches=False):
        return
    results = evaluate(exp, args.ckpt, split="test" if args.test else "val", results_file=args.results)
    if results is not None and launched_rank() == 0:
        print(results.table())
        if args.json:
            write_json(args.json, results.to_json())
