"""Several models side by side, on the same images."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np
from loguru import logger

from detector import distributed
from detector.datasets import Dataset
from detector.engine.run_dir import RunDir
from detector.errors import CheckpointError, DataError, SettingError, UsageError
from detector.evaluation.analysis.bootstrap import paired_difference
from detector.evaluation.analysis.matching import MATCH_IOU, Matcher, precision_curves
from detector.evaluation.comparison import ComparedModel, Comparison
from detector.evaluation.evaluate import Candidate, detect, has_boxes, load_images, open_candidate
from detector.evaluation.report.comparison import MOST_MODELS, write_comparison
from detector.evaluation.results import Floats, flatten
from detector.evaluation.validator import Validator
from detector.exp import Exp, resolve
from detector.exp.data import classes_of, select_classes
from detector.exp.network import use_machine
from detector.exp.settings import Scope, in_scope
from detector.inference.detector import Detector
from detector.reporting.metrics import METRICS_FILE, read_history
from detector.runtime.faults import explained_faults
from detector.runtime.process_group import init_distributed
from detector.runtime.watchdog import Watchdog

_RESAMPLES = 1000
_SETTINGS_OF_EVALUATION = ("test_size", "test_conf", "nmsthre", "multi_label", "box_voting", "max_detections")


@dataclass(frozen=True)
class _Scored:
    """One model's results, and its matches in each dataset."""

    model: ComparedModel
    matchers: list[Matcher]


def compare(
    models: Sequence[str | os.PathLike[str] | Detector],
    exp: Exp | None = None,
    *,
    split: str = "val",
    hold_out: bool = False,
    report_dir: str | Path | None = None,
) -> Comparison:
    """Evaluate runs, checkpoints, exports or loaded detectors on the same images, and hold each against the first.

    A run's folder stands for its best weights. The images are the validation data of the last model that names
    its data, unless `exp` names some; `split` and `hold_out` are as for `evaluate`. What `exp` sets applies to all
    models, and each keeps its own settings otherwise. `report_dir` receives the comparison as a page.
    """
    if isinstance(models, str | os.PathLike) or not 2 <= len(models) <= MOST_MODELS:
        raise SettingError(f"A comparison needs a list of 2 to {MOST_MODELS} runs, checkpoints or exports.")
    exp = resolve.fresh_copy(exp or Exp())
    watchdog = Watchdog(exp.stall_minutes)
    with explained_faults(watchdog), init_distributed(exp.device, exp.dist_backend, watchdog) as (device, _):
        watchdog.enter("reading the checkpoints and the data")
        candidates = [open_candidate(weights_of(model), exp, device) for model in models]
        data_exp = next((c for c in candidates[::-1] if c.provenance.folders), candidates[-1]).exp
        with use_machine(data_exp, device):
            everything = load_images(data_exp, split, [c.provenance for c in candidates], hold_out)
        sources = select_classes(
            everything, exp.classes or _classes_to_score(data_exp, candidates, everything)
        )
        if not has_boxes(sources):
            raise DataError(f"The {split} split has no boxes to score against.")

        scored: list[_Scored] = []
        for letter, candidate in zip(ascii_uppercase, candidates, strict=False):
            with use_machine(candidate.exp, device):
                detector = candidate.detector(everything, sources, device)
                validator = Validator(
                    candidate.exp, sources, detector.backend.device, split, quiet=bool(scored)
                )
                logger.info(f"{letter} is {detector.path}")
                scored.append(_score(letter, candidate, detector, validator, watchdog))
        comparison = _with_differences(scored, validator.description, exp.bootstrap or _RESAMPLES)
        if report_dir is not None and exp.report and distributed.is_main():
            try:
                logger.info(f"The report is {write_comparison(Path(report_dir), comparison)}")
            except (OSError, UsageError) as error:
                logger.warning(f"The report could not be written: {error}")
        return comparison


def weights_of(model: str | os.PathLike[str] | Detector) -> str | Path | Detector:
    """Return the best checkpoint for a run's folder, and anything else as it is."""
    if isinstance(model, Detector):
        return model
    if (best := RunDir(Path(model)).best).is_file():
        return best
    if Path(model, METRICS_FILE).is_file():
        raise CheckpointError(f"{model} has no {best.name} yet. Give one of the run's other checkpoints.")
    return model if isinstance(model, str) else Path(model)


def _classes_to_score(
    data_exp: Exp, candidates: Sequence[Candidate], sources: dict[str, Dataset]
) -> tuple[str, ...]:
    """Where the data's model was trained on some classes only, leave out those that no model knows."""
    if not data_exp.classes:
        return ()
    known = {name for candidate in candidates for name in candidate.model.classes or ()}
    return tuple(name for name in classes_of(sources) if name in known)


def _score(
    letter: str, candidate: Candidate, detector: Detector, validator: Validator, watchdog: Watchdog
) -> _Scored:
    exp, provenance = candidate.exp, candidate.provenance
    detections = detect(validator, detector, watchdog)
    results = candidate.score(validator, detector, detections)
    indexes = {name: store.index for name, store in validator.stores.items()}
    matchers = [
        Matcher(index, flatten(index, detections[name]), exp.max_detections)
        for name, index in indexes.items()
    ]
    settings: dict[str, Any] = {
        name: value
        for name, value in provenance.settings.items()
        if name not in {"exp_name", "output_dir", *in_scope(Scope.MACHINE)}
    }
    settings |= {name: getattr(exp, name) for name in _SETTINGS_OF_EVALUATION}
    settings |= {"test_tile": detector.tile or 0, "tta": detector.tta}
    # An export that merely lies in a run's folder need not come from that run.
    has_history = provenance.settings and (provenance.path.parent / METRICS_FILE).is_file()
    model = ComparedModel(
        name=letter,
        path=detector.path,
        ap=results.ap,
        ap50=results.ap50,
        per_class={name: ap for name, ap in results.per_class.items() if name in detector.classes},
        confidence=results.confidence,
        precision=results.precision,
        recall=results.recall,
        f1=results.f1,
        trained_on=candidate.warn_if_trained_on(validator),
        settings=settings,
        precision_curve=_mean_precision_curve(matchers),
        history=read_history(provenance.path.parent) if has_history else [],
    )
    return _Scored(model, matchers)


def _mean_precision_curve(matchers: Sequence[Matcher]) -> Floats:
    """Return the precision at 101 levels of recall and an IoU of 0.5, averaged as AP50 is."""
    means = []
    for matcher in matchers:
        matches = matcher.match(MATCH_IOU)
        verdicts = matches.true_positives, matches.false_positives
        curves = precision_curves(matcher.results.labels, *verdicts, matcher.totals)
        if matcher.totals.any():
            means.append(curves[matcher.totals > 0].mean(axis=0))
    return np.mean(means or [np.zeros(curves.shape[1])], axis=0)


def _with_differences(scored: Sequence[_Scored], data: str, resamples: int) -> Comparison:
    """Hold each model against the first: over all classes and, if they know different ones, over those they share."""
    first, *others = scored
    boxes: dict[str, int] = {}
    for matcher in first.matchers:
        for name, total in zip(matcher.index.classes, matcher.totals.tolist(), strict=True):
            boxes[name] = boxes.get(name, 0) + total
    models = [first.model]
    for other in others:
        shared = first.model.per_class.keys() & other.model.per_class.keys()
        difference = paired_difference(first.matchers, other.matchers, resamples)
        on_shared = None
        if any(boxes[name] for name in first.model.per_class.keys() ^ other.model.per_class.keys()):
            on_shared = paired_difference(first.matchers, other.matchers, resamples, shared)
        models.append(replace(other.model, difference=difference, shared_difference=on_shared))
    return Comparison(data, boxes, models)
