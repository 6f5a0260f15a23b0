"""A model under evaluation: the images that are fair to it, and running and scoring it on them."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray

from detector import distributed
from detector.checkpoint import load_checkpoint
from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.checkpoint.info import ModelInfo
from detector.datasets import Dataset, Index
from detector.datasets.images.digests import image_digests
from detector.datasets.index import join_classes
from detector.errors import CheckpointError, DataError, SettingError, some_of
from detector.evaluation.analysis.diagnosis import explain_class_order
from detector.evaluation.classes import respelled
from detector.evaluation.outcome import Results
from detector.evaluation.own_split import (
    as_validated,
    check_own_folder,
    with_own_fold,
    without_trained_images,
)
from detector.evaluation.splits import images_to_score
from detector.evaluation.validator import Validator, detection_cap
from detector.exp import Exp
from detector.exp.data import (
    classes_of,
    folders_in,
    load_sources,
    note_near_duplicates,
    read_folder,
    recover_lineage,
    select_classes,
)
from detector.exp.derived import derive, fill
from detector.exp.inheritance import no_data_message
from detector.exp.settings import DATA_PATHS, is_given
from detector.exp.task import to_score
from detector.exp.trained import resolve_for_model
from detector.inference.detector import Detector
from detector.inference.export_backend import ExportBackend
from detector.inference.load import AnyModel, open_model
from detector.progress import progress
from detector.runtime.watchdog import Watchdog
from detector.structures import Detections


@dataclass(frozen=True)
class Candidate:
    """A detector at evaluation's confidence threshold, with the settings that it is scored under."""

    detector: Detector
    exp: Exp

    @classmethod
    def open(
        cls,
        model: AnyModel,
        given: Exp,
        device: torch.device,
        names: Sequence[str] | None = None,
        **overrides: Any,
    ) -> Self:
        """Open any kind of model. `overrides` are as for `Detector.with_options`. All ranks call this together."""
        detector, exp = open_model(model, given, device, names, shared=True)
        detector = replace(detector, info=distributed.on_main(partial(with_origins, detector)))
        if isinstance(detector.backend, ExportBackend):  # It may have learnt where its data is.
            exp = resolve_for_model(given, detector.info.settings, device.type)
            fill(exp, task=detector.task)
        if is_given(exp, "test_conf"):
            return cls(detector.with_options(confidence=exp.test_conf, **overrides), exp)
        detector = detector.with_options(confidence=1, **overrides).with_confidence_at_most(exp.test_conf)
        if (highest := max(detector.thresholds.values())) > exp.test_conf:
            logger.info(f"{detector.path} drops scores below {highest:g}, so its AP is that of the rest.")
        return cls(detector, exp)

    def matched_with(self, everything: dict[str, Dataset], selected: dict[str, Dataset]) -> Self:
        """Match the model's classes with the data's by name. One without names takes those of `everything` in order."""
        info, path, labelled = self.detector.info, self.detector.path, classes_of(selected)
        in_order, is_coco = classes_of(everything), info.classes == COCO_CLASSES
        info = replace(info, classes=respelled(info.classes, in_order))
        if not info.names_classes and set(info.classes) != set(in_order):
            # As in training, the data's classes may be mostly COCO's, in another order.
            known = [info.classes.index(name) == i for i, name in enumerate(in_order) if name in info.classes]
            is_reordered = is_coco and len(known) > len(in_order) / 2 and not all(known)
            if len(info.classes) == len(in_order) and not is_reordered:
                info = replace(info, classes=in_order)
            elif set(labelled).isdisjoint(info.classes) or info.classes[0].isdecimal():
                raise CheckpointError(
                    f"{path} has {len(info.classes)} classes, but the data has {len(in_order)}: "
                    f"{some_of(in_order)}. To fine-tune it on this data, train with it as `ckpt`."
                )
        unknown = [name for name in labelled if name not in info.classes]
        if len(unknown) == len(labelled):
            raise CheckpointError(
                f"{path} knows {some_of(info.classes)}, but the data has {some_of(labelled)}. "
                "Classes are matched by name."
            )
        if unknown:
            logger.warning(f"The model does not know {some_of(unknown)}, which will score 0.")
        return replace(self, detector=replace(self.detector, info=info))

    def detect(self, validator: Validator, watchdog: Watchdog) -> dict[str, list[Detections]]:
        """Run it over the validator's images behind a progress bar, and log its speed."""
        detector, started = self.detector, time.perf_counter()
        torch.set_num_threads(self.exp.num_threads)
        if detector.options_summary:
            logger.info(f"Using {detector.options_summary}")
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

    def score(
        self, validator: Validator, detections: dict[str, list[Detections]], bootstrap: int = 0
    ) -> Results:
        """Score its detections, and say so if its classes had no names and another order fits them better."""
        info = self.detector.info
        results = validator.score(detections, bootstrap=bootstrap, validated=info.best_confidence)
        if info.names_classes or not distributed.is_main():
            return results
        for name, store in validator.stores.items():
            if store.index.classes == info.classes and (
                advice := explain_class_order(store.index, detections[name], results.sources[name].ap)
            ):
                logger.warning(advice)
        return results

    def trained_on(self, validator: Validator) -> int:
        """Return how many of the validator's images the model is known to have been trained on."""
        lineage = self.detector.info.lineage
        trained = lineage.trained if lineage else frozenset()
        return sum(int(_among(store.index, trained).sum()) for store in validator.stores.values())

    def warn_if_trained_on(self, validator: Validator) -> int:
        """Return that number, and warn about any."""
        if count := self.trained_on(validator):
            logger.warning(
                f"{self.detector.path} was trained on {count:,} of the {len(validator):,} images that are scored, "
                "which flatters its AP."
            )
        return count


def give_one_cap(candidates: Sequence[Candidate], sources: dict[str, Dataset]) -> None:
    """Let all these models be scored with the same cap on detections: the largest that any would have."""
    indexes = [index for dataset in sources.values() for index in dataset.splits.values()]
    cap = detection_cap(max((each.exp for each in candidates), key=lambda exp: exp.max_detections), indexes)
    for candidate in candidates:
        if not is_given(candidate.exp, "max_detections"):
            derive(candidate.exp, max_detections=cap)


def with_origins(detector: Detector) -> ModelInfo:
    """Return its info, with what its file leaves out about its data, where that can be found out.

    An export holds no paths, so one that lies beside the best checkpoint of its run takes that one's.
    """
    info, is_export = detector.info, isinstance(detector.backend, ExportBackend)
    with suppress(CheckpointError):
        if info.lineage is None and not is_export:
            return replace(info, lineage=recover_lineage(load_checkpoint(detector.path).settings))
        if is_export and info.lineage and info.lineage.trained:
            best = load_checkpoint(detector.path.parent)
            if best.lineage == info.lineage:
                paths = {name: best.settings[name] for name in DATA_PATHS if name in best.settings}
                return replace(info, settings={**paths, **info.settings}, folders=folders_in(paths))
    return info


def load_images(
    exp: Exp, candidates: Sequence[Candidate], split: str, hold_out: bool
) -> tuple[dict[str, Dataset], dict[str, Dataset]]:
    """Read the images to score these models on, as datasets of one split each: with all classes, and with those scored.

    Where a model was trained on some classes only, those that no model knows are left out.
    """
    models = [candidate.detector.info for candidate in candidates]
    if not (exp.data_dir or exp.sources) and type(exp).find_data is Exp.find_data:
        _check_default_data(exp, candidates[-1].detector, split)
    asked = split if split != "val" or hold_out else None
    everything = load_sources(exp, [split], partial(_fair_images, exp, models, asked))
    for candidate in candidates:
        everything = to_score(everything, exp, candidate.detector.info.task, candidate.detector.path)
    if asked in (None, "test"):
        everything = {
            name: without_trained_images(name, data, split, models) for name, data in everything.items()
        }
    everything = note_near_duplicates(exp, everything, (model.lineage for model in models))
    classes = exp.classes if is_given(exp, "classes") else ()
    if not classes and any(model.settings.get("classes") for model in models):
        known = join_classes(respelled(model.classes, classes_of(everything)) for model in models)
        classes = tuple(name for name in known if name in classes_of(everything))
    return everything, select_classes(everything, classes)


def _check_default_data(exp: Exp, detector: Detector, split: str) -> None:
    """For a model of ours, the remedy for a missing COCO is not to download it."""
    if detector.info.lineage and detector.info.lineage.trained:
        try:
            distributed.on_main(lambda: exp.find_data([split]))
        except SettingError:
            raise SettingError(no_data_message(detector.path)) from None


def _fair_images(exp: Exp, models: Sequence[ModelInfo], split: str | None, folder: Path) -> Dataset:
    """Unless a split is asked for, a folder without a validation split gives no image that a model was trained on."""
    lineages = [model.lineage for model in models if model.lineage]
    trained = frozenset().union(*(lineage.trained for lineage in lineages))
    validated = frozenset().union(*(lineage.validated for lineage in lineages))

    check_own_folder(exp, models, folder)
    exp = with_own_fold(exp, models, folder)

    def read(split: str) -> Dataset:
        dataset = read_folder(exp, folder, [split])  # A custom `get_data` may return more than was asked for.
        dataset = replace(dataset, splits={split: dataset.splits[split]})
        return as_validated(dataset, exp, models, partial(read_folder, exp, folder, ["train"]))

    def keeps_hold_out(dataset: Dataset) -> bool:
        if len(lineages) < len(models):
            logger.info(
                f"A model does not say what it was trained on, so {folder} keeps its hold-out. "
                '`split="all"` scores it whole.'
            )
            return True
        if not trained:
            return is_given(exp, "val_fraction")
        index = dataset.splits["val"]
        if _among(index, trained - validated).any():
            return False
        # Its own folder holds its training images even if all have been saved anew, which changes their digests.
        is_own = any(folder.resolve() == own.resolve() for model in models for own in model.folders)
        return is_own or bool(_among(index, validated).any())

    dataset = images_to_score(read, split, keeps_hold_out)
    [(name, index)] = dataset.splits.items()
    if split is not None or name == "val":
        return dataset
    seen = _among(index, trained)
    if seen.all():
        raise DataError(
            f'The model was trained on these images of {folder}. To score them, give `split="all"`.'
        )
    if not trained:
        logger.info(
            f"{folder} has no validation split, so it is scored whole. `hold_out=True` takes its hold-out."
        )
    return replace(dataset, splits={name: index.select(~seen)}, held_out=bool(seen.any()))


def _among(index: Index, digests: frozenset[str]) -> NDArray[np.bool_]:
    """Return which images have one of these digests. Rank 0 reads them for all."""
    if not digests:
        return np.zeros(len(index), np.bool_)
    return distributed.on_main(
        lambda: np.array([digest in digests for digest in image_digests(index)], np.bool_)
    )
