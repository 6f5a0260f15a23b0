"""Precision, recall and the confusion matrix at the confidence thresholds, over any number of datasets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from detector.evaluation.analysis.analyze import NOTHING, THRESHOLDS, Analysis, Sweep
from detector.evaluation.classes import respelled
from detector.evaluation.results import Ints


@dataclass(frozen=True, kw_only=True)
class OperatingPoint:
    """What the detections that reach a confidence threshold get right and wrong, at an IoU of 0.5."""

    confidence: float | None = None
    """The common threshold. Where it is None, the counts are at `DEFAULT_THRESHOLD`."""
    class_confidence: dict[str, float] = field(default_factory=dict)
    """The thresholds that classes have in its place, by name."""
    counts: Counter[tuple[str | None, str | None]] = field(default_factory=Counter, repr=False)
    """By (true, detected) class. None is the background, or a miss."""

    @property
    def precision(self) -> float | None:
        """The share of the detections that are true positives, or None without detections."""
        return self._true_positives / self._detections if self._detections else None

    @property
    def recall(self) -> float | None:
        """The share of the ground truth that is found, or None without ground truth."""
        return self._true_positives / self._boxes if self._boxes else None

    @property
    def f1(self) -> float | None:
        """The harmonic mean of precision and recall, or None if both are."""
        total = self._detections + self._boxes
        return 2 * self._true_positives / total if total else None

    @property
    def false_positives(self) -> int:
        """How many detections are on no box of their class."""
        return self._detections - self._true_positives

    def found(self) -> dict[str, tuple[int, int]]:
        """Return how many boxes of each class are found, and how many there are."""
        boxes = Counter[str]()
        for (true, _), count in self.counts.items():
            if true is not None:
                boxes[true] += count
        return {name: (self.counts[name, name], total) for name, total in boxes.items()}

    def matrix(self, classes: Sequence[str]) -> Ints:
        """Return the counts as (classes + 1, classes + 1): a row for each true class, then the background's."""
        position = {name: i for i, name in enumerate([*classes, None])}
        matrix = np.zeros((len(position), len(position)), np.int64)
        for (true, detected), count in self.counts.items():
            matrix[position[true], position[detected]] = count
        return matrix

    @property
    def _true_positives(self) -> int:
        return sum(count for (true, detected), count in self.counts.items() if true == detected)

    @property
    def _detections(self) -> int:
        return sum(count for (_, detected), count in self.counts.items() if detected is not None)

    @property
    def _boxes(self) -> int:
        return sum(count for (true, _), count in self.counts.items() if true is not None)


def best_thresholds(
    analyses: Sequence[Analysis], classes: Sequence[str]
) -> tuple[float | None, dict[str, Any] | None]:
    """Return the threshold with the best F1 over all these splits, and `ModelInfo.by_class` for a model's `classes`.

    Both are None without a true positive.
    """
    common = _pooled([analysis.overall for analysis in analyses]).best
    if common is None:
        return None, None
    sweeps: dict[str, list[Sweep]] = {name: [] for name in classes}
    for analysis in analyses:
        for name, sweep in zip(respelled(analysis.index.classes, classes), analysis.by_class, strict=True):
            sweeps.setdefault(name, []).append(sweep)
    pooled = [_pooled(sweeps[name]) for name in classes]
    return float(THRESHOLDS[common]), {
        "confidence": [float(THRESHOLDS[each.best_near(common)]) for each in pooled],
        "boxes": [each.boxes for each in pooled],
        "true_positives": [each.true_positives.tolist() for each in pooled],
    }


def _pooled(sweeps: Sequence[Sweep]) -> Sweep:
    zeros = np.zeros(len(THRESHOLDS), np.int64)
    return Sweep(
        sum((sweep.true_positives for sweep in sweeps), zeros),
        sum((sweep.false_positives for sweep in sweeps), zeros),
        sum(sweep.boxes for sweep in sweeps),
        min((sweep.floor for sweep in sweeps), default=0),
    )


def operating_point(
    analyses: Sequence[Analysis], confidence: float | None, class_confidence: Mapping[str, float] = {}
) -> OperatingPoint:
    """Count the errors of all these splits at these thresholds, with their classes matched by name."""
    counts: Counter[tuple[str | None, str | None]] = Counter()
    for analysis in analyses:
        names = {NOTHING: None, **dict(enumerate(analysis.index.classes))}
        for (true, detected), count in analysis.at(confidence, class_confidence).confusion().items():
            counts[names[true], names[detected]] += count
    return OperatingPoint(confidence=confidence, class_confidence=dict(class_confidence), counts=counts)
