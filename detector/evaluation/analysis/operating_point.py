"""Precision, recall and the confusion matrix at one confidence threshold, over any number of datasets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from detector.evaluation.analysis.analyze import NOTHING, THRESHOLDS, Analysis, Sweep
from detector.evaluation.results import Ints


@dataclass(frozen=True, kw_only=True)
class OperatingPoint:
    """What the detections that reach a confidence threshold get right and wrong, at an IoU of 0.5."""

    confidence: float | None = None
    """The threshold. Where it is None, the counts are at `DEFAULT_THRESHOLD`."""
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


def best_confidence(analyses: Sequence[Analysis]) -> float | None:
    """Return the threshold with the best F1 over the boxes of all these splits, or None without a true positive."""
    sweeps = [analysis.overall for analysis in analyses]
    pooled = Sweep(
        np.sum([sweep.true_positives for sweep in sweeps], axis=0),
        np.sum([sweep.false_positives for sweep in sweeps], axis=0),
        sum(sweep.boxes for sweep in sweeps),
        min(sweep.floor for sweep in sweeps),
    )
    return None if pooled.best is None else float(THRESHOLDS[pooled.best])


def operating_point(analyses: Sequence[Analysis], confidence: float | None) -> OperatingPoint:
    """Count the errors of all these splits at one threshold, with their classes matched by name."""
    counts: Counter[tuple[str | None, str | None]] = Counter()
    for analysis in analyses:
        names = {NOTHING: None, **dict(enumerate(analysis.index.classes))}
        for (true, detected), count in analysis.at(confidence).confusion().items():
            counts[names[true], names[detected]] += count
    return OperatingPoint(confidence=confidence, counts=counts)
