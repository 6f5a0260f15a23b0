"""Describe a dataset, its faults, and the settings that suit it. Exits with 0 if it can be read."""

import argparse
import hashlib
import os
import tempfile
from functools import partial
from pathlib import Path

from loguru import logger

from detector.cli.outputs import check_json_destination
from detector.datasets import Dataset, load_dataset
from detector.datasets.all_shapes import describe_tasks, load_with_shapes, tasks_as_json
from detector.datasets.analysis.findings import depth_finding, scale_finding, symmetry_findings
from detector.datasets.analysis.sheets import sheet_paths, write_sheets
from detector.datasets.images.depth import Depths
from detector.datasets.summary import about_unlabelled_photos, as_json, audit, describe
from detector.datasets.tasks import allowed_tasks
from detector.errors import SettingError, some_of
from detector.exp.parse import parse_overrides
from detector.files import cache_folder, write_json
from detector.images import Size
from detector.outputs import check_outputs

_EXAMPLES = 10
_INPUT_SIZE = (640, 640)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `detector check`."""
    add_dataset_arguments(parser, required=False)
    parser.add_argument(
        "-f", "--exp_file", "--exp-file", metavar="EXP.py", help="check the data as this experiment reads it"
    )
    parser.add_argument("settings", nargs="*", metavar="key=value", help="settings of that experiment")
    parser.add_argument(
        "--tsize", type=int, metavar="N", help="the model's input size (default: 640, or the experiment's)"
    )
    parser.add_argument(
        "--all", action="store_true", help=f"name every file, not {_EXAMPLES} for each problem"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the whole report here")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="where to draw the sheets of labels (default: in the cache folder)",
    )


def add_dataset_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Declare the arguments that say which dataset to read, and how."""
    parser.add_argument(
        "data",
        type=Path if required else str,
        nargs=None if required else "?",
        help="a dataset, or its annotation file or folder",
    )
    parser.add_argument("--images", type=Path, metavar="DIR", help="where the images are, if elsewhere")
    parser.add_argument(
        "--train-on-crowds", action="store_true", help="take boxes marked as crowds for single objects"
    )


def run(args: argparse.Namespace) -> None:
    """Print the report, write it as JSON if asked, and draw the sheets."""
    if args.tsize is not None and args.tsize <= 0:
        raise SettingError(f"--tsize must be a positive number of pixels, not {args.tsize}.")
    dataset, input_size = _read_experiment(args) if args.exp_file else (_read_folder(args), _INPUT_SIZE)
    if args.tsize:
        input_size = args.tsize, args.tsize
    if args.output:
        check_outputs("--output", [args.output], lambda _: None, outside=_image_folders(dataset))
        check_outputs("--output", sheet_paths(dataset, args.output))
    report = audit(dataset)
    train = [dataset.splits["train"]] if "train" in dataset.splits else []
    findings = [scale_finding(train, input_size), *symmetry_findings(train)] if train else []
    if len(depths := Depths.measure(train)):
        findings.append(depth_finding(depths))
    if args.json:
        advice = [{"fact": finding.fact, "settings": finding.settings} for finding in findings]
        write_json(args.json, as_json(report, input_size) | tasks_as_json(dataset) | {"findings": advice})
    print(*describe(report, input_size, None if args.all else _EXAMPLES), sep="\n")
    if not args.exp_file or len(allowed_tasks(dataset.splits.values())) > 1:  # It may have read boxes alone.
        print("", *describe_tasks(dataset), sep="\n")
    if findings:
        print("\nWhat training chooses for this data, unless you set it:", *findings, "", sep="\n")
    if "train" not in dataset.splits:
        print("There is no training split: this data serves for evaluation.")
    elif report.hold_out:
        print(report.hold_out)
    if photos := about_unlabelled_photos(dataset):
        print(photos)
    if sheets := _draw_sheets(dataset, args.output):
        print(f"Look over the labels in {sheets[0].parent}: {some_of(sheet.name for sheet in sheets)}")


def _read_folder(args: argparse.Namespace) -> Dataset:
    if args.data is None or args.settings:
        raise SettingError("Give one dataset, or an experiment file with -f. Only that takes settings.")
    check_json_destination(args.json, [Path(args.data)])
    return load_with_shapes(
        partial(load_dataset, args.data, images=args.images, train_on_crowds=args.train_on_crowds)
    )


def _read_experiment(args: argparse.Namespace) -> tuple[Dataset, Size]:
    """Return the splits that a run would read, and its input size."""
    from detector.compat import load_experiment
    from detector.exp.data import data_folders, read_folder

    if args.images or args.train_on_crowds:
        raise SettingError(
            "Beside -f, give settings: train_images=DIR, val_images=DIR, train_on_crowds=true."
        )
    first = [] if args.data is None else [args.data if "=" in args.data else f"data_dir={args.data}"]
    exp, splits = load_experiment(args.exp_file, **parse_overrides(first + args.settings)), ["train", "val"]
    folders = data_folders(exp, splits)
    if len(folders) > 1:
        raise SettingError(f"{args.exp_file} has several sources. Check each in turn, with data_dir=FOLDER.")
    if exp.extra_data:
        logger.info(
            "Of extra_data, only the corrections to this dataset count here. Check each folder by itself."
        )
    check_json_destination(args.json, folders)
    return read_folder(exp, folders[0], splits), exp.input_size


def _draw_sheets(dataset: Dataset, output: Path | None) -> list[Path]:
    """Draw into `output`, or else into a default folder, which it is no failure to be unable to write."""
    if output:
        return write_sheets(dataset, output)
    try:
        return write_sheets(dataset, _default_folder(dataset))
    except OSError as error:
        logger.warning(f"The sheets of labels could not be written ({error}). Choose a folder with `output`.")
        return []


def _default_folder(dataset: Dataset) -> Path:
    """Return this dataset's own folder in the cache, or a temporary one if the cache lies in the dataset."""
    root = dataset.root.resolve()
    folder = (
        cache_folder() / "check" / f"{root.name[:40]}-{hashlib.sha256(os.fsencode(root)).hexdigest()[:8]}"
    )
    if any(folder.resolve().is_relative_to(each.resolve()) for each in (root, *_image_folders(dataset))):
        return Path(tempfile.mkdtemp(prefix="detector-check-"))
    return folder


def _image_folders(dataset: Dataset) -> set[Path]:
    return {Path(file).parent for index in dataset.splits.values() for file in index.files}
