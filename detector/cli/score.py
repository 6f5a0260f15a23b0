"""Score a COCO results file against a dataset's validation split, or against one annotation file."""

import argparse
from pathlib import Path

from loguru import logger

from detector.cli.check import refuse_to_overwrite_annotations
from detector.datasets import DEFAULT_VAL_FRACTION, Dataset, load_dataset
from detector.errors import SettingError
from detector.evaluation import explain_zero_ap, read_results, score, warn_about_cap
from detector.evaluation.scores import MAX_DETECTIONS, NEARLY_ZERO, SCORERS
from detector.files import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `detector score`."""
    add = parser.add_argument
    add("data", metavar="DATA", type=Path, help="a dataset, or a COCO JSON or CVAT XML file to score whole")
    add("results", metavar="RESULTS", type=Path, help="a JSON list of image_id, category_id, bbox and score")
    add("--json", metavar="FILE", type=Path, help="also write the scores here")
    add("--scorer", choices=SCORERS, default=SCORERS[0], help="the library to use (default: %(default)s)")
    add(
        "--max-detections",
        metavar="N",
        type=int,
        default=MAX_DETECTIONS,
        help="max_detections: how many of a class count in an image (default: %(default)s)",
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


def run(args: argparse.Namespace) -> None:
    """Score the results file, warn about what may have lowered the scores, and print them."""
    if args.json and args.json.resolve() in (args.data.resolve(), args.results.resolve()):
        raise SettingError(f"--json would overwrite {args.json}, which is being scored. Choose another file.")
    refuse_to_overwrite_annotations(args.json)
    dataset = _load_ground_truth(args.data, args.val_fraction)
    index = dataset.splits["val"]
    detections = read_results(args.results, index)
    voc = args.voc or dataset.layout == "VOC"
    scores = score(
        index,
        detections,
        scorer=args.scorer,
        max_detections=args.max_detections,
        voc=voc,
        bootstrap=args.bootstrap,
    )

    held_out = ", held out from train" if dataset.held_out else ""
    logger.info(f"Scored {sum(map(len, detections)):,} detections on {len(index):,} images{held_out}.")
    if dataset.problems:
        logger.warning("Some annotations were repaired or skipped. `detector check` lists them.")
    warn_about_cap(index, args.max_detections)
    if scores.ap < NEARLY_ZERO:
        for cause in explain_zero_ap(index, detections):
            logger.warning(cause)
    if args.json:
        write_json(args.json, scores.to_json())
    print(scores.table())


def _load_ground_truth(path: Path, val_fraction: float) -> Dataset:
    """Load the validation split. A lone annotation file is that split, whatever it is called."""
    lone_file = path.is_file() and path.suffix.lower() in (".json", ".xml")
    annotations = {"val": path.absolute()} if lone_file else {}
    return load_dataset(
        path,
        annotations=annotations,
        splits=["val"],
        val_fraction=val_fraction,
        need_images=False,
        need_sizes=False,
    )
