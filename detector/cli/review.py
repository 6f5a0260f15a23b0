"""List likely mistakes in the labels: a wrong class, or a missing, spurious, repeated or loose box."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

import detector
from detector.choices import SPLITS
from detector.cli.console import launched_rank
from detector.cli.eval import run_folder
from detector.cli.experiment import add_experiment_arguments, experiment_from
from detector.cli.outputs import check_json_destination
from detector.cli.trained import add_search_arguments, best_of_run, names_from, search_options
from detector.datasets.formats import WRITABLE
from detector.datasets.index import base_name
from detector.errors import SettingError
from detector.files import write_text
from detector.outputs import check_outputs
from detector.text import printable

_PRINTED = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-c",
        "--ckpt",
        help="a checkpoint, an export, a run's folder, or `pretrained` (default: the best of the experiment's run)",
    )
    add("-expn", "--experiment-name", metavar="NAME", help="the run's folder in output_dir")
    add_experiment_arguments(parser)
    add_search_arguments(parser)
    add("--names", metavar="A,B|FILE", help="the model's classes in order, if it names none")
    add("--split", choices=SPLITS, help="the images to review (default: those that eval scores)")
    add("--top", type=int, metavar="N", help="keep only the N likeliest mistakes")
    add("--json", type=Path, metavar="FILE", help="write the list here")
    add(
        "--report",
        type=Path,
        metavar="DIR",
        help="write the page here (default: review_SPLIT in the run's folder)",
    )
    add("--dataset", type=Path, metavar="OUT", help="write the flagged images and their labels here")
    add("--to", type=str.lower, choices=WRITABLE, help="that dataset's format")


def run(args: argparse.Namespace) -> None:
    if bool(args.dataset) != bool(args.to):
        raise SettingError("--dataset and --to go together, as in --dataset to_correct --to cvat.")
    exp = experiment_from(args, required=False, exp_name=args.experiment_name)
    ckpt, split = args.ckpt or best_of_run(exp), args.split or "val"
    check_json_destination(args.json, [ckpt, args.exp_file])
    if args.dataset and args.json:
        check_outputs("--json", [args.json], lambda _: None, outside=[args.dataset])
    rows = detector.review(
        exp,
        ckpt,
        split=split,
        top=args.top,
        report_dir=args.report or run_folder(Path(ckpt), exp) / f"review_{split}",
        hold_out=args.split == "val",
        names=names_from(args.names),
        **({"dataset_dir": args.dataset, "to": args.to} if args.dataset else {}),
        **search_options(args),
    )
    if launched_rank() == 0:
        print(_summary(rows))
        if args.json:
            write_text(args.json, "[" + ",".join(f"\n{json.dumps(row)}" for row in rows) + "\n]\n")


def _summary(rows: list[dict[str, Any]]) -> str:
    if not rows:
        return "No likely mistakes."
    kinds = ", ".join(
        f"{count:,} {kind}" for kind, count in Counter(row["kind"] for row in rows).most_common()
    )
    lines = [f"Likely mistakes: {kinds}. The likeliest:"]
    for row in rows[:_PRINTED]:
        name = f"{row['name']} -> {row['suggested']['name']}" if row["kind"] == "class" else row["name"]
        lines.append(printable(f"  {row['score']:.2f}  {row['kind']:<8}  {base_name(row['file'])}: {name}"))
    return "\n".join(lines)
