"""Evaluating a checkpoint, an export or a loaded detector."""

import time
from pathlib import Path

import torch
from loguru import logger

from detector import distributed
from detector.datasets import Dataset
from detector.engine.data import classes_of, load_sources, select_classes
from detector.engine.load import ModelFile, check_export_fits, detector_of, load_model, open_model
from detector.engine.model import use_machine
from detector.engine.validator import Results, Validator
from detector.errors import CheckpointError, DataError, SettingError, some_of
from detector.evaluation import write_results
from detector.exp import Exp, resolve
from detector.inference.detector import Detector
from detector.progress import progress
from detector.runtime.faults import explained_faults
from detector.runtime.process_group import init_distributed
from detector.runtime.watchdog import Watchdog
from detector.structures import Detections

_MAX_PER_IMAGE_FOR_SERVERS = 100
"""COCO's evaluation server scores no more, and limits the size of a file."""


def evaluate(
    exp: Exp,
    ckpt: str | Path | Detector,
    *,
    split: str = "val",
    results_file: str | Path | None = None,
    report_dir: str | Path | None = None,
) -> Results | None:
    """Compute the mAP of a checkpoint, an ONNX file or a loaded `Detector`, at the confidence threshold `test_conf`.

    The model's own settings stand in for those that `exp` leaves unset, and `exp` is not changed. `results_file`
    receives the detections in COCO's format, and `report_dir` the report. A split without labels gives None, and
    its detections go into `report_dir` if there is no other place for them.
    """
    exp = resolve.fresh_copy(exp, device=str(ckpt.backend.device) if isinstance(ckpt, Detector) else None)
    watchdog = Watchdog(exp.stall_minutes)
    with explained_faults(watchdog), init_distributed(exp.device, exp.dist_backend, watchdog) as (device, _):
        watchdog.enter("reading the checkpoint and the data")
        model = (
            _adopt(ckpt, exp) if isinstance(ckpt, Detector) else open_model(ckpt, exp, device, shared=True)
        )
        watchdog.minutes = exp.stall_minutes
        if results_file is not None and len(exp.sources) > 1:
            raise SettingError("A results file is for one dataset. Choose it with data_dir.")
        with use_machine(exp, device):
            everything = load_sources(exp, [split])
            sources = select_classes(everything, exp.classes)
            labelled = any(len(dataset.splits[split].boxes) for dataset in sources.values())
            if not labelled and split == "test" and report_dir is not None and len(sources) == 1:
                results_file = results_file or Path(report_dir, "detections.json")
            if not labelled and results_file is None:
                raise DataError(
                    f"The {split} split has no boxes to score against. Write detections with `results_file`."
                )
            detector = _detector(model, exp, everything if model.classes is None else sources, device)
            validator = Validator(exp, sources, detector.backend.device, split)
            detections = _detect(validator, detector, watchdog)

        if results_file is not None:
            [(name, found)], most = detections.items(), None if labelled else _MAX_PER_IMAGE_FOR_SERVERS
            index, path = validator.stores[name].index, Path(results_file)
            distributed.on_main(lambda: write_results(path, index, found, max_per_image=most))
            logger.info(f"Wrote {results_file}")
        if not labelled:
            return None
        results = validator.score(detections, bootstrap=exp.bootstrap)
        if report_dir is not None and exp.report:
            validator.report(
                Path(report_dir), f"{detector.path.name} on {split}", str(detector.path), detections, results
            )
        return results


def _adopt(detector: Detector, exp: Exp) -> Detector:
    check_export_fits(detector.backend, exp)
    resolve.from_trained_model(exp, detector.settings, detector.size)
    return detector


def _detector(
    model: ModelFile | Detector, exp: Exp, sources: dict[str, Dataset], device: torch.device
) -> Detector:
    """Match the model's classes with the data's: by name where it has names, else by position."""
    labelled = classes_of(sources)
    if (
        not isinstance(model, Detector)
        and model.classes is None
        and model.num_classes not in (None, len(labelled))
    ):
        raise CheckpointError(
            f"{model.path} has {model.num_classes} classes, but the data has {len(labelled)}: "
            f"{some_of(labelled)}. To fine-tune it on this data, train with it as `ckpt`."
        )
    classes = model.classes or labelled
    unknown = [name for name in labelled if name not in classes]
    if len(unknown) == len(labelled):
        raise CheckpointError(
            f"{model.path} knows {some_of(classes)}, but the data has {some_of(labelled)}. Classes are matched by name."
        )
    if unknown:
        logger.warning(f"The model does not know {some_of(unknown)}, which will score 0.")
    if isinstance(model, Detector):
        return detector_of(model.backend, exp, classes, model.path)
    return load_model(model, exp, classes, device)


def _detect(validator: Validator, detector: Detector, watchdog: Watchdog) -> dict[str, list[Detections]]:
    started = time.perf_counter()
    with watchdog.watching(), progress("Evaluating", len(validator)) as advance:

        def go_on(images: int) -> bool:
            watchdog.enter("evaluating")
            advance(images * distributed.world_size())
            return True

        detections = validator.detect(detector, go_on) or {}
    milliseconds = 1000 * (time.perf_counter() - started) / len(validator)
    logger.info(
        f"{len(validator):,} images at {detector.size} on {detector.backend.device}, {milliseconds:.1f} ms each"
    )
    return detections
