"""What an evaluation returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detector.evaluation import Scores
from detector.evaluation.analysis.operating_point import OperatingPoint
from detector.tasks import Task


@dataclass(frozen=True)
class Results(OperatingPoint):
    """What `evaluate` returns: the scores of each dataset.

    With several, each AP is their mean, while precision, recall and the confusion matrix count all their boxes.
    Their thresholds have the best F1 on validation data. On any other split they are those stored with the model.
    """

    sources: dict[str, Scores]
    by_class: Mapping[str, Any] | None = field(default=None, repr=False)
    """What a checkpoint stores for choosing thresholds, as `ModelInfo` has it."""

    @property
    def task(self) -> Task:
        """What was scored."""
        return next(iter(self.sources.values())).task

    @property
    def stats(self) -> tuple[float, ...]:
        """COCO's metrics for the task, as in `Scores`."""
        return tuple(map(_mean, zip(*(scores.stats for scores in self.sources.values()), strict=True)))

    @property
    def ap(self) -> float:
        """COCO's AP for the task, or mAP@0.5:0.95, from 0 to 1."""
        return max(self.stats[0], 0)

    @property
    def box_ap(self) -> float:
        """That of the upright boxes, whatever the task."""
        return max(_mean(scores.box_ap for scores in self.sources.values()), 0)

    @property
    def ap50(self) -> float:
        """mAP@0.5, from 0 to 1."""
        return max(self.stats[1], 0)

    @property
    def per_class(self) -> dict[str, float | None]:
        """The AP of each class by name, or None for a class without ground truth."""
        per_source: dict[str, list[float]] = {}
        for scores in self.sources.values():
            for name, ap in scores.per_class.items():
                per_source.setdefault(name, []).extend([] if ap is None else [ap])
        return {name: fmean(aps) if aps else None for name, aps in per_source.items()}

    @property
    def confusion_matrix(self) -> NDArray[np.int64]:
        """Counts by true class (rows) and detected class (columns), as (classes + 1, classes + 1).

        Classes are in the order of `per_class`. The last row is the background, and the last column the misses.
        """
        return self.matrix(list(self.per_class))

    def to_json(self) -> dict[str, Any]:
        """Return COCO's metrics as `stats`, each class's AP as `per_class`, and the figures at the thresholds."""
        figures = "confidence", "class_confidence", "precision", "recall", "f1", "false_positives"
        counted = {name: getattr(self, name) for name in figures}
        each = {name: scores.to_json() for name, scores in self.sources.items()}
        if len(each) == 1:
            return next(iter(each.values())) | counted
        means = {"task": self.task.name, "ap": self.ap, "box_ap": self.box_ap, "stats": list(self.stats)}
        return means | {"per_class": self.per_class, "sources": each} | counted

    def table(self) -> str:
        """Return the metrics as text."""
        if len(self.sources) == 1:
            return next(iter(self.sources.values())).table()
        return "\n\n".join(f"{name}\n{scores.table()}" for name, scores in self.sources.items())


def _mean(values: Iterable[float]) -> float:
    defined = [value for value in values if value >= 0]
    return fmean(defined) if defined else -1.0
