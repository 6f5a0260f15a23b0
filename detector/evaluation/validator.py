"""Scoring a detector on each of an experiment's datasets."""

import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray

from detector import distributed
from detector.datasets import Dataset, ImageStore
from detector.errors import UsageError
from detector.evaluation import Scores, explain_zero_ap, score, warn_about_cap
from detector.evaluation.analysis.analyze import Analysis
from detector.evaluation.analysis.operating_point import OperatingPoint, best_confidence, operating_point
from detector.evaluation.evaluator import Evaluator, ValidationLoss
from detector.evaluation.report import Evaluated, History, write_report
from detector.evaluation.results import scorable
from detector.evaluation.scores import NEARLY_ZERO, describe_split, folder_names, warn_about_split
from detector.exp import Exp
from detector.inference.detector import Detector
from detector.runtime.workers import loader_options
from detector.structures import Detections


@dataclass(frozen=True)
class Results:
    """What `evaluate` returns: the scores of each dataset.

    With several, each AP is their mean, while precision, recall and the confusion matrix count all their boxes.
    """

    sources: dict[str, Scores]
    _point: OperatingPoint = field(default_factory=OperatingPoint, repr=False, compare=False)

    @property
    def ap(self) -> float:
        """COCO's AP, or mAP@0.5:0.95, from 0 to 1."""
        return max(self._mean(0), 0)

    @property
    def ap50(self) -> float:
        """mAP@0.5, from 0 to 1."""
        return max(self._mean(1), 0)

    @property
    def per_class(self) -> dict[str, float | None]:
        """The AP of each class by name, or None for a class without ground truth."""
        per_source: dict[str, list[float]] = {}
        for scores in self.sources.values():
            for name, ap in scores.per_class.items():
                per_source.setdefault(name, []).extend([] if ap is None else [ap])
        return {name: fmean(aps) if aps else None for name, aps in per_source.items()}

    @property
    def confidence(self) -> float | None:
        """The confidence threshold with the best F1 on validation data, or None if there is none.

        On any other split it is the one that training stored with the model. Precision, recall, F1 and the
        confusion matrix are counted at this threshold, or else at 0.25, and at an IoU of 0.5.
        """
        return self._point.confidence

    @property
    def precision(self) -> float | None:
        """The share of the detections that are true positives, or None if none reaches the threshold."""
        return self._point.precision

    @property
    def recall(self) -> float | None:
        """The share of the ground truth that is found, or None without ground truth."""
        return self._point.recall

    @property
    def f1(self) -> float | None:
        """The harmonic mean of precision and recall, or None if both are."""
        return self._point.f1

    @property
    def confusion_matrix(self) -> NDArray[np.int64]:
        """Counts by true class (rows) and detected class (columns), as (classes + 1, classes + 1).

        Classes are in the order of `per_class`. The last row is the background, and the last column the misses.
        """
        return self._point.matrix(list(self.per_class))

    def to_json(self) -> dict[str, Any]:
        """Return COCO's 12 metrics as `stats` and each class's AP as `per_class`, in plain values."""
        each = {name: scores.to_json() for name, scores in self.sources.items()}
        if len(each) == 1:
            return next(iter(each.values()))
        stats = [self._mean(metric) for metric in range(12)]
        return {"stats": stats, "per_class": self.per_class, "sources": each}

    def table(self) -> str:
        """Return the metrics as text."""
        if len(self.sources) == 1:
            return next(iter(self.sources.values())).table()
        return "\n\n".join(f"{name}\n{scores.table()}" for name, scores in self.sources.items())

    def _mean(self, metric: int) -> float:
        defined = [scores.stats[metric] for scores in self.sources.values() if scores.stats[metric] >= 0]
        return fmean(defined) if defined else -1.0


class Validator:
    """Runs and scores detectors on one split. Detections of a class that a dataset lacks do not count there.

    A confidence threshold is chosen only if every image is validation data, so not where a folder was read whole.
    Unless `quiet`, it logs which images these are, and warns about what makes their scores unreliable.
    """

    def __init__(
        self,
        exp: Exp,
        sources: dict[str, Dataset],
        device: torch.device,
        split: str = "val",
        quiet: bool = False,
    ) -> None:
        self._exp = exp
        self._voc = {name for name, dataset in sources.items() if "voc" in dataset.layout.lower()}
        folders = [folder for dataset in sources.values() for folder in dataset.parts or [dataset]]
        self.is_validation = all(folder.scored_split(split) == "val" for folder in folders)
        self.description = "; ".join(describe_split(*source, split) for source in sources.items())
        """Which images are scored, in words."""
        indexes = {name: dataset.splits[dataset.scored_split(split)] for name, dataset in sources.items()}
        self.stores = {
            name: ImageStore(index, exp.test_size, exp.cache, fitted=True) for name, index in indexes.items()
        }
        batch_bytes = exp.eval_batch_size * 3 * exp.test_size[0] * exp.test_size[1]
        options = loader_options(device, exp.data_num_workers, exp.worker_start_method, batch_bytes)
        # Forked workers start in an instant, and would only hold memory in between. Others take seconds each.
        forks = multiprocessing.get_context(exp.worker_start_method).get_start_method() == "fork"
        options["persistent_workers"] = bool(exp.data_num_workers) and not forks
        self._evaluators = {name: self._evaluator(store, options) for name, store in self.stores.items()}
        if quiet:
            return
        logger.info(f"Scoring on {self.description}")
        for name, store in self.stores.items():
            warn_about_split(store.index, " + ".join(folder_names(name, sources[name])))
            warn_about_cap(store.index, exp.max_detections)

    def __len__(self) -> int:
        return sum(len(store.index) for store in self.stores.values())

    def sanity_check(self, detector: Detector) -> None:
        """Evaluate one batch of each dataset, so that validation cannot first fail hours into a run."""
        for name, store in self.stores.items():
            few = store.index.select(range(min(len(store.index), self._exp.eval_batch_size)))
            evaluator = self._evaluator(ImageStore(few, detector.size), {})
            found = evaluator.detect(detector, lambda images: True, self._keeper(name, detector)) or []
            score(few, found, scorer=self._exp.scorer, voc=name in self._voc)

    def detect(
        self, detector: Detector, should_continue: Callable[[int], bool], loss: ValidationLoss | None = None
    ) -> dict[str, list[Detections]] | None:
        """Return each dataset's detections, labelled with its own classes; or None if that was broken off."""
        detections = {}
        for name, evaluator in self._evaluators.items():
            if (
                found := evaluator.detect(detector, should_continue, self._keeper(name, detector), loss)
            ) is None:
                return None
            detections[name] = found
        return detections

    def score(
        self,
        detections: dict[str, list[Detections]],
        explain: bool = True,
        steps: int | None = None,
        bootstrap: int = 0,
        pretrained: bool = False,
        validated: float | None = None,
    ) -> Results:
        """Score on rank 0, for every rank.

        With `explain`, an AP of about 0 gets its causes, which fit a run of so many `steps` from `pretrained`
        weights or from scratch. `validated` is the model's confidence threshold, for a split that may not choose one.
        """

        def scores(name: str) -> Scores:
            index, found, exp, voc = self.stores[name].index, detections[name], self._exp, name in self._voc
            result = score(
                index,
                found,
                scorer=exp.scorer,
                max_detections=exp.max_detections,
                voc=voc,
                bootstrap=bootstrap,
            )
            if explain and result.ap < NEARLY_ZERO:
                causes = explain_zero_ap(
                    index, found, confidence=exp.test_conf, steps=steps, pretrained=pretrained
                )
                logger.warning(f"AP on {name} is about 0. The likeliest causes:\n- " + "\n- ".join(causes))
            return result

        def results() -> Results:
            sources = {name: scores(name) for name in detections}
            cap = self._exp.max_detections
            analyses = [Analysis(self.stores[name].index, found, cap) for name, found in detections.items()]
            confidence = best_confidence(analyses) if self.is_validation else validated
            return Results(sources, operating_point(analyses, confidence))

        return distributed.on_main(results)

    def report(
        self,
        folder: Path,
        title: str,
        weights: str,
        detections: dict[str, list[Detections]],
        results: Results,
        history: History = (),
    ) -> None:
        """Write the HTML report on rank 0. A folder that cannot be written costs a warning, not the scores."""
        if not distributed.is_main():
            return
        sources = {
            name: Evaluated(
                self.stores[name].index, detections[name], s, self.is_validation, results.confidence
            )
            for name, s in results.sources.items()
        }
        facts = {
            "Weights": weights,
            "Data": self.description,
            "Input": "{} × {}".format(*self._exp.test_size),
            "Confidence threshold": f"{self._exp.test_conf:g}",
            "NMS at IoU": f"{self._exp.nmsthre:g}",
        }
        try:
            logger.info(f"The report is {write_report(folder, title, sources, history, facts)}")
        except (OSError, UsageError) as error:
            logger.warning(f"The report could not be written: {error}")

    def _evaluator(self, store: ImageStore, options: dict[str, Any]) -> Evaluator:
        return Evaluator(store, self._exp.test_size, self._exp.eval_batch_size, self._exp.rect_eval, options)

    def _keeper(self, name: str, detector: Detector) -> Callable[[Detections], Detections]:
        """Return a function that gives detections a dataset's labels, and drops those that scoring cannot use."""
        own = {each: label for label, each in enumerate(self.stores[name].index.classes)}
        to_own = np.array([own.get(each, -1) for each in detector.classes])

        def keep(found: Detections) -> Detections:
            found = Detections(found.boxes, found.scores, to_own[found.labels])
            return scorable(found[found.labels >= 0], self._exp.max_detections, name not in self._voc)

        return keep
