"""Precision, recall and F1 at each confidence threshold."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from detector.evaluation.columns import Floats, Mask, Rows
from detector.evaluation.matching import Matcher, Matches
from detector.evaluation.precision import ratio

THRESHOLDS = np.arange(101) / 100
"""Round numbers, so that what is suggested can be typed and gives the same figures."""


@dataclass(frozen=True)
class Sweep:
    """Counts of the detections that reach each of `THRESHOLDS`. A ratio of nothing is NaN."""

    hits: Rows
    false: Rows
    boxes: int
    floor: int
    """The threshold just below the lowest score. What a lower one would let through is not known."""

    @property
    def precision(self) -> Floats:
        return ratio(self.hits, self.hits + self.false)

    @property
    def recall(self) -> Floats:
        return ratio(self.hits, np.array(self.boxes))

    @property
    def f1(self) -> Floats:
        return ratio(2 * self.hits, self.hits + self.false + self.boxes)

    @property
    def best(self) -> int | None:
        """Where F1 peaks, and on a plateau its middle. None without a single hit."""
        if not self.hits.any():
            return None
        f1 = self.f1[self.floor :]
        peaks = np.flatnonzero(f1 == np.nanmax(f1))
        return self.floor + int(peaks[len(peaks) // 2])


def sweep(matcher: Matcher, matches: Matches) -> tuple[Sweep, list[Sweep]]:
    """For all boxes together, and for each class."""
    found = matcher.found
    passed = np.searchsorted(THRESHOLDS, found.scores, side="right")

    def reaching(chosen: Mask) -> Rows:
        counts = np.zeros((len(matcher.totals), len(THRESHOLDS) + 1), np.int64)
        np.add.at(counts, (found.labels[chosen], passed[chosen]), 1)
        return counts.sum(axis=1, keepdims=True) - counts.cumsum(axis=1)[:, :-1]

    hits, false = reaching(matches.hit), reaching(matches.false)
    floor = max(int(passed.min(initial=len(THRESHOLDS))) - 1, 0)
    overall = Sweep(hits.sum(axis=0), false.sum(axis=0), int(matcher.totals.sum()), floor)
    return overall, [
        Sweep(hits[i], false[i], total, floor) for i, total in enumerate(matcher.totals.tolist())
    ]
