"""Score a results file against a split of a dataset, or against one annotation file."""

import argparse
import math
from contextlib import suppress
from pathlib import Path
from typing import get_args

from loguru import logger

from detector.choices import SPLITS
from detector.cli.outputs import check_json_destination
from detector.datasets import DEFAULT_VAL_FRACTION, Dataset, Index, load_dataset
from detector.datasets.holdout import splitting_by
from detector.datasets.tasks import with_task
from detector.errors import DataError, SettingError
from detector.evaluation import explain_zero_ap, read_results, score, warn_about_cap
from detector.evaluation.dota import read_dota
from detector.evaluation.results import task_of_results
from detector.evaluation.scores import (
    NEARLY_ZERO,
    SCORERS,
    describe_split,
    warn_about_split,
)
from detector.evaluation.splits import images_to_score
from detector.files import write_json
from detector.structures import Detections
from detector.tasks import BOXES, Keypoints, Task, TaskName, task_named


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `detector score`."""
    add = parser.add_argument
    add("data", metavar="DATA", type=Path, help="a dataset, or a COCO JSON or CVAT XML file to score whole")
    add(
        "results",
        metavar="RESULTS",
        type=Path,
        help="a COCO results file, or a folder of DOTA's Task1_CLASS.txt",
    )
    add(
        "--task", choices=get_args(TaskName), help="what to score (default: the shapes that the results have)"
    )
    add(
        "--keypoint-sigmas",
        metavar="X[,X]",
        type=sigmas,
        default=(),
        help="how far each point may be off in OKS, or one value for all (default: COCO's for its 17, else 0.1)",
    )
    add("--json", metavar="FILE", type=Path, help="also write the scores here")
    add(
        "--split",
        choices=SPLITS,
        help="the images to score (default: val; without one, all, or the hold-out if the results keep to it)",
    )
    add("--scorer", choices=SCORERS, default=SCORERS[0], help="the library to use (default: %(default)s)")
    add(
        "--max-detections",
        metavar="N",
        type=int,
        help="max_detections: how many of a class count in an image (default: 100, or more if the labels have more)",
    )
    add("--voc", action="store_true", help="add Pascal VOC's metrics, as is done for data in VOC's layout")
    add(
        "--bootstrap",
        metavar="N",
        type=int,
        default=0,
        help="add a 95%% interval of mAP, from N resamples of the images; 1000 is usual",
    )
    add(
        "--val-fraction",
        metavar="X",
        type=float,
        default=DEFAULT_VAL_FRACTION,
        help="the share that training held out, for data with no validation split (default: %(default)s)",
    )


def sigmas(text: str) -> tuple[float, ...]:
    """Parse positive numbers with commas between them."""
    values = tuple(map(float, text.split(",")))
    if not all(0 < value < math.inf for value in values):
        raise ValueError(text)
    return values


def run(args: argparse.Namespace) -> None:
    """Score the results file, warn about what may have lowered the scores, and print them."""
    check_json_destination(args.json, [args.data, args.results])
    dataset, detections = _load(args)
    [(split, index)] = dataset.splits.items()
    voc = args.voc or dataset.layout == "VOC"
    scores = score(
        index,
        detections,
        scorer=args.scorer,
        max_detections=args.max_detections,
        voc=voc,
        bootstrap=args.bootstrap,
    )

    name = args.data.resolve().name
    images = (
        f"{name}: {len(index):,} images" if _is_lone_file(args.data) else describe_split(name, dataset, split)
    )
    logger.info(f"Scored {sum(map(len, detections)):,} detections on {images}")
    if dataset.problems:
        logger.warning("Some annotations were repaired or skipped. `detector check` lists them.")
    warn_about_split(index, name)
    warn_about_cap(index, scores.max_detections)
    if scores.ap < NEARLY_ZERO:
        for cause in explain_zero_ap(index, detections):
            logger.warning(cause)
    if args.json:
        write_json(args.json, scores.to_json())
    print(scores.table())


def _load(args: argparse.Namespace) -> tuple[Dataset, list[Detections]]:
    """Read one split and its detections. Without a validation split, the detections show which images are meant."""

    in_dota = args.results.is_dir()
    task: TaskName = args.task or ("rotated" if in_dota else task_of_results(args.results))
    if in_dota and task not in ("rotated", "boxes"):
        raise SettingError(f"DOTA's files hold rotated boxes, so they cannot be scored with --task {task}.")
    read_detections = read_dota if in_dota else read_results

    def read(split: str) -> Dataset:
        annotations = {"val": args.data.absolute()} if _is_lone_file(args.data) else {}
        dataset = load_dataset(
            args.data,
            annotations=annotations,
            splits=[split],
            val_fraction=args.val_fraction,
            need_images=False,
            need_sizes=task == "masks",
            task=task,
        )
        return with_task(dataset, _task_to_score(args, *dataset.splits.values()))

    def holds_all_detections(dataset: Dataset) -> bool:
        with suppress(DataError):
            return bool(read_detections(args.results, dataset.splits["val"]))
        return False

    # A lone file is one split, whatever it is called.
    split = "val" if _is_lone_file(args.data) else args.split
    dataset = images_to_score(read, split, holds_all_detections)
    if split is None and "all" in dataset.splits:  # They may be of a run that held out files by name.
        with splitting_by("name"), suppress(DataError):
            if (by_name := read("val")).held_out and holds_all_detections(by_name):
                dataset = by_name
    [index] = dataset.splits.values()
    if index.task.name != task:
        logger.warning(
            f"{args.data} has no {task_named(task).needs}, so only the boxes of the results are scored."
        )
    return dataset, read_detections(args.results, index)


def _task_to_score(args: argparse.Namespace, index: Index) -> Task:
    """Return the task that the index was read for. Unless that was asked for, labels without shapes mean boxes."""
    task = index.task
    if len(index.boxes) and not task.labelled(index).any():
        if args.task:
            raise DataError(
                f"--task {task.name} needs {task.needs}, but {args.data} has none. Give --task boxes."
            )
        return BOXES
    if task.skeleton:
        return Keypoints(task.skeleton.with_settings((), args.keypoint_sigmas))
    if args.keypoint_sigmas:
        raise SettingError(f"--keypoint-sigmas is for --task keypoints, but the task is {task.name}.")
    return task


def _is_lone_file(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".json", ".xml")
