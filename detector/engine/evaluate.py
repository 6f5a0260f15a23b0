"""Evaluating a checkpoint or an ONNX file."""

import copy
import time
from pathlib import Path

from loguru import logger

from detector import distributed
from detector.checkpoint import Checkpoint
from detector.datasets import Dataset
from detector.engine.model import fit_to_machine, read_checkpoint
from detector.engine.reports import report
from detector.engine.sources import check_num_classes, join_classes, load_sources, select_classes
from detector.engine.stored import Stored, network_of, open_stored
from detector.engine.validator import Results, Validator
from detector.errors import CheckpointError, DataError, SettingError, some_of
from detector.evaluation import write_results
from detector.exp import Exp
from detector.exp.checks import check_settings
from detector.progress import progress
from detector.runtime.faults import explained_faults
from detector.runtime.process_group import init_distributed
from detector.runtime.watchdog import Watchdog


def evaluate(
    exp: Exp,
    ckpt: str | Path,
    *,
    split: str = "val",
    results_file: str | Path | None = None,
    report_dir: str | Path | None = None,
) -> Results | None:
    """Score a checkpoint or an ONNX file, whose saved settings stand in for those that `exp` leaves unset.

    `results_file` receives the detections in COCO's format, and `report_dir` the report. A split without
    labels gives None, and its detections go into `report_dir` if there is no other place for them.
    """
    exp = copy.copy(exp)  # What this file fills in must not hold for the next.
    check_settings(exp)
    watchdog = Watchdog(exp.stall_minutes)
    with explained_faults(watchdog), init_distributed(exp.device, exp.dist_backend, watchdog) as (device, _):
        watchdog.enter("reading the checkpoint and the data")
        stored = open_stored(ckpt, exp, device, _read_on_main)
        fit_to_machine(exp, device)
        if results_file is not None and len(exp.sources) > 1:
            raise SettingError("A results file is for one data set. Choose it with data_dir.")

        sources = load_sources(exp, [split])
        selected = select_classes(sources, exp.classes)
        classes = _classes_of(stored, sources if stored.classes is None else selected)
        check_num_classes(exp, classes)
        exp.num_classes = len(classes)
        labelled = any(len(dataset.splits[split].boxes) for dataset in sources.values())
        if not labelled and split == "test" and report_dir is not None and len(sources) == 1:
            results_file = results_file or Path(report_dir, "detections.json")
        if not labelled and results_file is None:
            raise DataError(
                f"The {split} split has no boxes to score against. Write detections with --results."
            )
        network = network_of(stored, exp, device)
        validator = Validator(exp, selected, classes, network.device, split=split)

        started = time.perf_counter()
        with watchdog.watching(), progress("Evaluating", len(validator)) as advance:

            def go_on(images: int) -> bool:
                watchdog.enter("evaluating")
                advance(images * distributed.world_size())
                return True

            detections = validator.detect(network, go_on) or {}
        milliseconds = 1000 * (time.perf_counter() - started) / len(validator)
        logger.info(
            f"{len(validator):,} images at {exp.test_size} on {network.device}, {milliseconds:.1f} ms each"
        )
        if results_file is not None:
            [(name, found)] = detections.items()
            distributed.on_main(
                lambda: write_results(Path(results_file), validator.stores[name].index, found)
            )
            logger.info(f"Wrote {results_file}")
        if not labelled:
            return None
        results = validator.score(detections, bootstrap=exp.bootstrap)
        if report_dir is not None and exp.report:
            weights = Path(stored.path or ckpt)
            report(
                Path(report_dir),
                f"{weights.name} on {split}",
                str(weights),
                exp,
                validator,
                detections,
                results,
            )
        return results


def _read_on_main(ckpt: str | Path, exp: Exp) -> Checkpoint:
    return distributed.on_main(lambda: read_checkpoint(ckpt, exp))


def _classes_of(stored: Stored, sources: dict[str, Dataset]) -> tuple[str, ...]:
    """The model's classes: by name where the file has names, else by position."""
    labelled = tuple(dict.fromkeys(name for dataset in sources.values() for name in dataset.classes))
    if stored.classes is None:
        classes = join_classes(sources)
        if stored.num_classes not in (None, len(classes)):
            raise CheckpointError(
                f"{stored.path} has {stored.num_classes} classes, but the data has {len(classes)}: "
                f"{some_of(classes)}. To fine-tune it on this data, use `detector train -c`."
            )
        return classes
    unknown = [name for name in labelled if name not in stored.classes]
    if len(unknown) == len(labelled):
        raise CheckpointError(
            f"{stored.path} knows {some_of(stored.classes)}, but the data has {some_of(labelled)}. "
            "Classes are matched by name."
        )
    if unknown:
        logger.warning(f"The model does not know {some_of(unknown)}, which will score 0.")
    return stored.classes
