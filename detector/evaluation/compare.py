"""Several models side by side, on the same images."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np
from loguru import logger

from detector import distributed
from detector.checkpoint import load_checkpoint
from detector.datasets.images.digests import image_digests
from detector.errors import CheckpointError, DataError, SettingError, UsageError
from detector.evaluation.analysis.bootstrap import paired_difference
from detector.evaluation.analysis.matching import MATCH_IOU, Matcher, precision_curves
from detector.evaluation.candidate import Candidate, give_one_cap, load_images
from detector.evaluation.comparison import ComparedModel, Comparison
from detector.evaluation.evaluate import has_boxes
from detector.evaluation.report.comparison import MOST_MODELS, write_comparison
from detector.evaluation.results import Floats, Mask, flatten
from detector.evaluation.scores import check_bootstrap
from detector.evaluation.validator import Validator
from detector.exp import Exp
from detector.exp.data import folders_in
from detector.exp.derived import as_given
from detector.exp.settings import Scope, in_scope
from detector.inference.load import AnyModel
from detector.inference.model_settings import OPTION_OF_SETTING
from detector.inference.torch_backend import TorchBackend
from detector.reporting.metrics import METRICS_FILE, read_history
from detector.runtime.session import session
from detector.runtime.watchdog import Watchdog

_RESAMPLES = 1000


@dataclass(frozen=True)
class _Scored:
    """One model's results, and its matches in each dataset."""

    model: ComparedModel
    matchers: list[Matcher]
    trained: list[Mask]
    """Which images of each dataset it was trained on."""


def compare(
    models: Sequence[AnyModel],
    exp: Exp | None = None,
    *,
    split: str = "val",
    hold_out: bool = False,
    report_dir: str | Path | None = None,
    tile: int | None = None,
    overlap: float | None = None,
    tta: bool | None = None,
) -> Comparison:
    """Evaluate runs, checkpoints, exports or loaded detectors on the same images, and hold each against the first.

    A run's folder stands for its best weights. The images are the validation data of the last model that names
    its data, unless `exp` names some; the other arguments are as for `evaluate`. What is given applies to all
    models, and each keeps its own settings otherwise. `report_dir` receives the comparison as a page.
    """
    if isinstance(models, str | os.PathLike) or not 2 <= len(models) <= MOST_MODELS:
        raise SettingError(f"A comparison needs a list of 2 to {MOST_MODELS} runs, checkpoints or exports.")
    exp = as_given(exp or Exp())
    check_bootstrap(exp.bootstrap)
    watchdog = Watchdog(exp.stall_minutes)
    with session(exp.device, exp.dist_backend, watchdog) as place:
        watchdog.enter("reading the checkpoints and the data")
        candidates = [
            Candidate.open(model, exp, place.device, tile=tile, overlap=overlap, tta=tta) for model in models
        ]
        if len({each.exp.task for each in candidates}) > 1:
            tasks = ", ".join(f"{each.detector.path} has task={each.exp.task}" for each in candidates)
            raise SettingError(
                f"Different tasks' APs cannot be compared: {tasks}. Give task=boxes to compare the boxes."
            )
        with_data = [each for each in candidates if folders_in(each.detector.info.settings)] or candidates
        everything, sources = load_images(with_data[-1].exp, candidates, split, hold_out)
        if not has_boxes(sources):
            raise DataError(f"The {split} split has no boxes to score against.")

        give_one_cap(candidates, sources)
        scored: list[_Scored] = []
        for letter, candidate in zip(ascii_uppercase, candidates, strict=False):
            candidate = candidate.matched_with(everything, sources)
            validator = Validator(candidate.exp, sources, candidate.detector, split, quiet=bool(scored))
            logger.info(f"{letter} is {candidate.detector.path}")
            scored.append(_score(letter, candidate, validator, watchdog))
        comparison = _with_differences(scored, validator.description, exp.bootstrap or _RESAMPLES)
        if report_dir is not None and exp.report and distributed.is_main():
            try:
                logger.info(f"The report is {write_comparison(Path(report_dir), comparison)}")
            except (OSError, UsageError) as error:
                logger.warning(f"The report could not be written: {error}")
        return comparison


def _score(letter: str, candidate: Candidate, validator: Validator, watchdog: Watchdog) -> _Scored:
    exp, detector = candidate.exp, candidate.detector
    detections = candidate.detect(validator, watchdog)
    results = candidate.score(validator, detections)
    indexes = {name: store.index for name, store in validator.stores.items()}
    matchers = [
        Matcher(index, flatten(index, detections[name]), exp.max_detections)
        for name, index in indexes.items()
    ]
    training: Mapping[str, Any] = {}
    if isinstance(detector.backend, TorchBackend):
        with suppress(CheckpointError):  # The file of a loaded model may be gone by now.
            training = load_checkpoint(detector.path).settings
    settings = {name: value for name, value in training.items() if name not in in_scope(Scope.MACHINE)}
    settings |= {name: getattr(detector.options, option) for name, option in OPTION_OF_SETTING.items()}
    settings |= {
        "test_conf": detector.options.confidence,
        "max_detections": exp.max_detections,
        "tta": detector.options.tta,
    }
    # An export that merely lies in a run's folder need not come from that run.
    has_history = training and (detector.path.parent / METRICS_FILE).is_file()
    model = ComparedModel(
        name=letter,
        path=detector.path,
        ap=results.ap,
        ap50=results.ap50,
        box_ap=results.box_ap,
        per_class={name: ap for name, ap in results.per_class.items() if name in detector.classes},
        confidence=results.confidence,
        precision=results.precision,
        recall=results.recall,
        f1=results.f1,
        trained_on=candidate.warn_if_trained_on(validator),
        settings=settings,
        precision_curve=_mean_precision_curve(matchers),
        history=read_history(detector.path.parent) if has_history else [],
    )
    known = detector.info.lineage.trained if detector.info.lineage else frozenset()
    trained = distributed.on_main(
        lambda: [np.array([each in known for each in image_digests(index)]) for index in indexes.values()]
    )
    return _Scored(model, matchers, trained)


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
    """Hold each model against the first: over all classes and, if they know different ones, over those they share.

    An image that only one of the two was trained on says nothing about which is better, and does not count.
    """
    first, *others = scored
    boxes: dict[str, int] = {}
    for matcher in first.matchers:
        for name, total in zip(matcher.index.classes, matcher.totals.tolist(), strict=True):
            boxes[name] = boxes.get(name, 0) + total
    models = [first.model]
    for other in others:
        shared = first.model.per_class.keys() & other.model.per_class.keys()
        unfair = [ours ^ theirs for ours, theirs in zip(first.trained, other.trained, strict=True)]
        difference = paired_difference(first.matchers, other.matchers, resamples, left_out=unfair)
        on_shared = None
        if any(boxes[name] for name in first.model.per_class.keys() ^ other.model.per_class.keys()):
            on_shared = paired_difference(first.matchers, other.matchers, resamples, shared, unfair)
        left_out = sum(int(mask.sum()) for mask in unfair)
        models.append(
            replace(other.model, difference=difference, shared_difference=on_shared, left_out=left_out)
        )
    return Comparison(data, boxes, models, first.matchers[0].index.task)
