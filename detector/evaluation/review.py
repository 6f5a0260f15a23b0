"""Reviewing a dataset's labels with a trained model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from detector import distributed
from detector.datasets import Dataset
from detector.datasets.all_shapes import load_with_shapes
from detector.datasets.formats import FORMATS, WRITABLE
from detector.datasets.index import join_indexes
from detector.datasets.write import prepare_destination, write_dataset
from detector.errors import SettingError
from detector.evaluation.analysis.mistakes import find_mistakes
from detector.evaluation.candidate import Candidate, load_images
from detector.evaluation.classes import respelled
from detector.evaluation.report.folder import check_unchanged
from detector.evaluation.report.review import Case, write_review
from detector.evaluation.validator import Validator
from detector.exp import Exp
from detector.exp.data import folders_in, read_whole
from detector.exp.derived import as_given, variant
from detector.exp.settings import settings_of
from detector.inference.detector import Detector
from detector.inference.load import AnyModel
from detector.outputs import check_outputs
from detector.privacy import short_name
from detector.runtime.session import session
from detector.runtime.watchdog import Watchdog
from detector.structures import Detections


def review(
    exp: Exp,
    ckpt: AnyModel,
    *,
    split: str = "val",
    top: int | None = None,
    report_dir: str | Path | None = None,
    dataset_dir: str | Path | None = None,
    to: str = "coco",
    hold_out: bool = False,
    names: Sequence[str] | None = None,
    tile: int | None = None,
    overlap: float | None = None,
    tta: bool | None = None,
) -> list[dict[str, Any]]:
    """List the labels that a model takes for mistakes, the likeliest first: all of them, or the `top` ones.

    Each has its `file`, `bbox`, `name`, `kind` and `score`, and what the model has `suggested`. `report_dir` receives
    a page of crops. `dataset_dir` receives the flagged images with their labels as they are, in the format `to`. The
    rest is as for `evaluate`.
    """
    if top is not None and top < 1:
        raise SettingError(f"top must be at least 1, not {top}.")
    if to not in WRITABLE:
        raise SettingError(f"to must be one of {', '.join(WRITABLE)}, not {to!r}.")
    device = str(ckpt.backend.device) if isinstance(ckpt, Detector) else None
    exp = as_given(exp, device=device, clip_boxes=True)
    watchdog = Watchdog(exp.stall_minutes)
    with session(exp.device, exp.dist_backend, watchdog) as place:
        candidate = Candidate.open(ckpt, exp, place.device, names, tile=tile, overlap=overlap, tta=tta)
        exp = candidate.exp
        if dataset_dir is not None and exp.task not in ("boxes", *FORMATS[to].shapes):
            raise SettingError(
                f"{FORMATS[to].name} cannot hold the labels of task={exp.task}, so their corrections would lose "
                "them. Choose another format, such as coco or cvat."
            )
        report_dir = report_dir if exp.report else None
        everything, sources = load_images(exp, [candidate], split, hold_out)
        folders = [part for dataset in everything.values() for part in dataset.parts or [dataset]]
        distributed.on_main(partial(_check_destinations, report_dir, dataset_dir, folders))
        candidate = candidate.matched_with(everything, sources)
        detector = candidate.detector
        if detector.backend.built_in is None:  # Each label needs the score of its own class, best or not.
            candidate = replace(candidate, detector=detector.with_options(multi_label=True))
        validator = Validator(exp, sources, candidate.detector, split, quiet=True)
        logger.info(f"Reviewing {validator.description}")
        if trained := candidate.trained_on(validator):
            logger.info(
                f"The model was trained on {trained:,} of these images, and may have learnt some of their mistakes."
            )
        detections = candidate.detect(validator, watchdog)
        cases = sorted(_cases(validator, detections, detector), key=lambda case: -case.finding.score)[:top]
        rows = [case.to_json() for case in cases]
        if report_dir is not None:
            root = folders[0].root.absolute()
            facts = {"Weights": short_name(detector.path), "Data": validator.description}
            title = f"Likely mistakes in {', '.join(sources)}"
            page = distributed.on_main(partial(write_review, Path(report_dir), title, facts, cases, root))
            logger.info(f"The page is {page}")
        if dataset_dir is not None:
            files = [*dict.fromkeys(row["file"] for row in rows)]
            distributed.on_main(partial(_write_flagged, exp, folders, files, Path(dataset_dir), to))
        return rows


def _check_destinations(
    report_dir: str | Path | None, dataset_dir: str | Path | None, folders: Sequence[Dataset]
) -> None:
    if report_dir is not None:
        check_unchanged(Path(report_dir))
    if dataset_dir is not None:
        out = Path(dataset_dir)
        roots = [each.root for each in folders if not all(index.reader for index in each.splits.values())]
        check_outputs("The review", [out], lambda _: None, outside=roots)
        check_outputs("The page", [Path(report_dir)] if report_dir else [], lambda _: None, outside=[out])
        prepare_destination(out)


def _cases(
    validator: Validator, detections: dict[str, list[Detections]], detector: Detector
) -> Iterator[Case]:
    for name, store in validator.stores.items():
        index = store.index
        known = np.isin(index.classes, respelled(detector.classes, index.classes))
        findings, results = find_mistakes(index, detections[name], known)
        yield from (Case(finding, index, results) for finding in findings)


def _write_flagged(exp: Exp, folders: Sequence[Dataset], files: Sequence[str], out: Path, to: str) -> None:
    """Write these images in order, with every class and shape, since what comes back replaces all their labels."""
    if not files:
        logger.info(f"No image is flagged, so nothing is written to {out}.")
        return

    def read(folder: Path, task: str = "boxes") -> Dataset:
        return read_whole(variant(exp, task=task), folder)

    paths = [] if exp.has_custom_data() else folders_in(settings_of(exp))
    datasets = [*(load_with_shapes(partial(read, path)) for path in paths), *folders]
    index = join_indexes([index for dataset in datasets for index in dataset.splits.values()])
    # The first entry of a file has every shape. A fuller one has the old objects that stayed beside its corrections.
    ranked = np.argsort(-np.diff(index.offsets), kind="stable").tolist()
    fullest = {index.files[i]: i for i in reversed(ranked)}
    index = index.select([fullest[file] for file in files])
    for loss in write_dataset(Dataset(to, out, index.classes, {"all": index}), out, to, copy_images=True):
        logger.warning(loss)
    logger.info(
        f"Wrote {len(files):,} images with their labels to {out}, as {FORMATS[to].name}. Correct them, and give "
        "the result as extra_data."
    )
