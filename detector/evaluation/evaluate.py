"""Evaluating a checkpoint, an export or a loaded detector."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from loguru import logger

from detector import distributed
from detector.checkpoint import load_checkpoint
from detector.datasets import Dataset
from detector.errors import CheckpointError, DataError, SettingError, UsageError, some_of
from detector.evaluation import write_results
from detector.evaluation.analysis.analyze import DEFAULT_THRESHOLD
from detector.evaluation.analysis.diagnosis import explain_class_order
from detector.evaluation.provenance import Provenance
from detector.evaluation.scores import SPLITS
from detector.evaluation.validator import Results, Validator
from detector.exp import Exp, resolve
from detector.exp.data import classes_of, load_sources, read_folder, select_classes
from detector.exp.network import use_machine
from detector.exp.settings import is_given
from detector.inference.backends import TorchBackend
from detector.inference.detector import OVERLAP, Detector
from detector.inference.load import ModelFile, check_export_fits, detector_of, load_model, open_model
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
    hold_out: bool = False,
    names: Sequence[str] | None = None,
    tile: int | None = None,
    overlap: float = OVERLAP,
    tta: bool = False,
) -> Results | None:
    """Compute the mAP of a checkpoint, an export or a loaded `Detector`, at the confidence threshold `test_conf`.

    The model's own settings stand in for those that `exp` leaves unset, and `exp` is not changed. `split` is train,
    val, test or all. A folder without a validation split is scored whole, unless the model was trained on it or
    `hold_out` is true: then only on the images that training holds out. `names` are the model's classes in the
    order of its labels, in place of any that it has. `tile`, `overlap` and `tta` are as for calling a `Detector`.

    `results_file` receives the detections in COCO's format, and `report_dir` the report. A split without labels
    gives None, and its detections go into `report_dir` if there is no other place for them.
    """
    exp = resolve.fresh_copy(exp, device=str(ckpt.backend.device) if isinstance(ckpt, Detector) else None)
    watchdog = Watchdog(exp.stall_minutes)
    with explained_faults(watchdog), init_distributed(exp.device, exp.dist_backend, watchdog) as (device, _):
        watchdog.enter("reading the checkpoint and the data")
        candidate = open_candidate(ckpt, exp, device, names)
        exp, provenance = candidate.exp, candidate.provenance
        watchdog.minutes = exp.stall_minutes
        if results_file is not None and len(exp.sources) > 1:
            raise SettingError("A results file is for one dataset. Choose it with data_dir.")
        with use_machine(exp, device):
            everything = load_images(exp, split, [provenance], hold_out)
            sources = select_classes(everything, exp.classes)
            labelled = has_boxes(sources)
            if not labelled and split == "test" and report_dir is not None and len(sources) == 1:
                results_file = results_file or Path(report_dir, "detections.json")
            if not labelled and results_file is None:
                raise DataError(
                    f"The {split} split has no boxes to score against. Write detections with `results_file`."
                )
            detector = candidate.detector(everything, sources, device).with_options(tile, overlap, tta)
            validator = Validator(exp, sources, detector.backend.device, split)
            detections = detect(validator, detector, watchdog)

        if results_file is not None:
            [(name, found)], most = detections.items(), None if labelled else _MAX_PER_IMAGE_FOR_SERVERS
            index, path = validator.stores[name].index, Path(results_file)
            distributed.on_main(lambda: write_results(path, index, found, max_per_image=most))
            logger.info(f"Wrote {results_file}")
        if not labelled:
            return None
        results = candidate.score(validator, detector, detections, exp.bootstrap)
        candidate.warn_if_trained_on(validator)
        _log_operating_point(results, validator.is_validation)
        if report_dir is not None and exp.report:
            images = split if validator.is_validation or split != "val" else ", ".join(sources)
            title = f"{detector.path.name} on {images}"
            if detector.options_summary:
                title += f", using {detector.options_summary}"
            validator.report(Path(report_dir), title, str(detector.path), detections, results)
        return results


@dataclass(frozen=True)
class Candidate:
    """A model that has been opened for evaluation, with the settings that it is to run with."""

    model: ModelFile | Detector
    exp: Exp
    provenance: Provenance
    names: tuple[str, ...] | None = None
    """The classes that the user gave it."""

    def detector(
        self, everything: dict[str, Dataset], selected: dict[str, Dataset], device: torch.device
    ) -> Detector:
        """Match the model's classes with the data's: by name where it has names, else by position in `everything`."""
        model, classes = self.model, self.names or self.model.classes
        count = len(model.classes) if isinstance(model, Detector) else model.num_classes
        if self.names and count not in (None, len(self.names)):
            raise SettingError(f"{model.path} needs {count} `names`, but got: {some_of(self.names)}.")
        labelled = classes_of(selected if classes else everything)
        if not classes and count not in (None, len(labelled)):
            raise CheckpointError(
                f"{model.path} has {count} classes, but the data has {len(labelled)}: "
                f"{some_of(labelled)}. To fine-tune it on this data, train with it as `ckpt`."
            )
        classes = classes or labelled
        unknown = [name for name in labelled if name not in classes]
        if len(unknown) == len(labelled):
            raise CheckpointError(
                f"{model.path} knows {some_of(classes)}, but the data has {some_of(labelled)}. "
                "Classes are matched by name."
            )
        if unknown:
            logger.warning(f"The model does not know {some_of(unknown)}, which will score 0.")
        if isinstance(model, Detector):
            detector = detector_of(model.backend, self.exp, classes, model.path)
            return detector.with_options(model.tile, model.overlap, model.tta)
        return load_model(model, self.exp, classes, device)

    def score(
        self,
        validator: Validator,
        detector: Detector,
        detections: dict[str, list[Detections]],
        bootstrap: int = 0,
    ) -> Results:
        """Score its detections, and say so if its classes had no names and another order fits them better."""
        results = validator.score(detections, bootstrap=bootstrap, validated=self.provenance.confidence)
        if self.provenance.names_classes or not distributed.is_main():
            return results
        for name, store in validator.stores.items():
            if store.index.classes == detector.classes and (
                advice := explain_class_order(store.index, detections[name], results.sources[name].ap)
            ):
                logger.warning(advice)
        return results

    def warn_if_trained_on(self, validator: Validator) -> int:
        """Return how many of the scored images the model is known to have been trained on, and warn about any."""
        indexes = [store.index for store in validator.stores.values()]
        if count := distributed.on_main(lambda: sum(map(self.provenance.count_trained_on, indexes))):
            logger.warning(
                f"{self.model.path} was trained on {count:,} of the {len(validator):,} images that are scored, "
                "which flatters its AP."
            )
        return count


def open_candidate(
    ckpt: str | Path | Detector, exp: Exp, device: torch.device, names: Sequence[str] | None = None
) -> Candidate:
    """Open a model, with a copy of `exp` in which the model's own settings stand in for the unset ones."""
    exp = resolve.fresh_copy(exp)
    given = tuple(names) if names else None
    if not isinstance(ckpt, Detector):
        file = open_model(ckpt, exp, device, shared=True)
        return Candidate(file, exp, Provenance.of(file), given)
    check_export_fits(ckpt.backend, exp)
    resolve.from_trained_model(exp, ckpt.settings, ckpt.size)
    return Candidate(ckpt, exp, distributed.on_main(lambda: _provenance_of(ckpt)), given)


def _provenance_of(detector: Detector) -> Provenance:
    """A detector's settings are those that it was loaded with. Only its file says what it was trained on."""
    backend = detector.backend
    if isinstance(backend, ModelFile):
        return Provenance.of(backend)
    provenance = Provenance(detector.path, detector.settings)
    with suppress(CheckpointError):  # The file may be gone by now.
        provenance = Provenance.of(load_checkpoint(detector.path))
    return replace(
        provenance, confidence=backend.best_confidence if isinstance(backend, TorchBackend) else None
    )


def load_images(exp: Exp, split: str, models: Sequence[Provenance], hold_out: bool) -> dict[str, Dataset]:
    """Read the images to score these models on, as datasets of one split each.

    For "val", a folder without a validation split is read whole, unless `hold_out` is true or one of the models
    was trained on it.
    """
    if split not in SPLITS:
        raise SettingError(f"split must be one of {', '.join(SPLITS)}, not {split!r}.")
    data_is_known = all(model.folders for model in models)
    hold_out = hold_out or (is_given(exp, "val_fraction") and not data_is_known)

    def read(folder: Path, split: str) -> Dataset:
        dataset = read_folder(exp, folder, [split])  # A custom `get_data` may return more than was asked for.
        return replace(dataset, splits={split: dataset.splits[split]})

    def validation_or_whole(folder: Path) -> Dataset:
        try:
            dataset = read(folder, "val")
        except DataError:  # There may be only a test split, or too few images to hold any out.
            with suppress(UsageError):
                return read(folder, "all")
            raise
        if not dataset.held_out:
            return dataset
        both = read_folder(exp, folder, ["train", "val"])
        if distributed.on_main(lambda: any(model.was_trained_on(folder, both) for model in models)):
            return dataset
        if data_is_known:
            logger.info(f"{folder} has no validation split and is not training data, so it is scored whole.")
        else:
            logger.warning(
                f"{folder} has no validation split, so it is scored whole. Exports and YOLOX's checkpoints do not "
                "say what they were trained on: if it was this, score its hold-out with `hold_out=True`."
            )
        return read(folder, "all")

    if split == "val" and not hold_out:
        return load_sources(exp, [split], validation_or_whole)
    return load_sources(exp, [split], partial(read, split=split))


def has_boxes(sources: dict[str, Dataset]) -> bool:
    """Whether there is any ground truth to score against."""
    return any(len(index.boxes) for dataset in sources.values() for index in dataset.splits.values())


def _log_operating_point(results: Results, chosen_here: bool) -> None:
    if results.confidence is None:
        threshold = f"{DEFAULT_THRESHOLD}, the default"
    else:
        origin = "the best for F1 here" if chosen_here else "chosen on validation data in training"
        threshold = f"{results.confidence:.2f}, {origin}"
    figures = {"precision": results.precision, "recall": results.recall, "F1": results.f1}
    shown = ", ".join(f"{name} {'-' if value is None else f'{value:.3f}'}" for name, value in figures.items())
    logger.info(f"At a confidence threshold of {threshold}: {shown}")


def detect(validator: Validator, detector: Detector, watchdog: Watchdog) -> dict[str, list[Detections]]:
    """Run the detector over the validator's images behind a progress bar, and log its speed."""
    if detector.options_summary:
        logger.info(f"Using {detector.options_summary}")
    started = time.perf_counter()
    with watchdog.watching(), progress("Evaluating", len(validator)) as advance:

        def should_continue(images: int) -> bool:
            watchdog.enter("evaluating")
            advance(images * distributed.world_size())
            return True

        detections = validator.detect(detector, should_continue) or {}
    milliseconds = 1000 * (time.perf_counter() - started) / len(validator)
    logger.info(
        f"{len(validator):,} images at {detector.size} on {detector.backend.device}, {milliseconds:.1f} ms each"
    )
    return detections
