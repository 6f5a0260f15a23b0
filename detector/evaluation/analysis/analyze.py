"""Where a model fails: all that a report says about one split, as numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from hotcoco.primitives import bbox_iou

from detector.datasets.index import Index, to_xywh
from detector.evaluation.analysis.errors import ap_lost, classify
from detector.evaluation.analysis.matching import MATCH_IOU, Matcher, Matches, precision_curves, ratio
from detector.evaluation.results import Floats, Mask, Rows, flatten, groups
from detector.structures import Detections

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


NOTHING = -1
"""In place of a label: no true box under a detection, or no detection on a true box."""

_FALLBACK_LEVEL = 25
_CONFIDENT = 0.5


class Analysis:
    """Judged at an IoU of 0.5. Detections are numbered as in `found`, most confident first."""

    def __init__(self, index: Index, detections: Sequence[Detections], max_detections: int) -> None:
        self._matcher = matcher = Matcher(index, flatten(index, detections), max_detections)
        self._matches = matches = matcher.match(MATCH_IOU)
        self.index, self.found, self.wanted = index, matcher.found, matcher.wanted

        self.curves = precision_curves(self.found.labels, matches.hit, matches.false, matcher.totals)
        self.mistakes = classify(matcher, matches)
        self.ap_lost = ap_lost(matcher, matches, self.mistakes)
        self.overall, self.by_class = sweep(matcher, matches)
        self.labelled = np.flatnonzero(matcher.totals)
        """The classes that have true boxes."""

        self.level = _FALLBACK_LEVEL if self.overall.best is None else self.overall.best
        """The position of `threshold` in a sweep. What follows counts only the detections that reach it."""
        self.threshold = float(THRESHOLDS[self.level])
        self.kept = self.found.scores >= self.threshold
        self.hit, self.false = matches.hit & self.kept, matches.false & self.kept
        self.unfound = matcher.unfound(matches, among=self.kept)
        self.confident = max(self.threshold, _CONFIDENT)

    def confusion(self) -> Counter[tuple[int, int]]:
        """Counts by (true, detected) label. The diagonal holds the scorer's hits, and the rest its errors."""
        pairs, true, detected = self._matcher.pairs, self.index.labels, self.found.labels
        left = pairs.where(
            self.false[pairs.detections] & self.unfound[pairs.truths] & (pairs.iou >= MATCH_IOU)
        )
        detections, boxes = left.claim(shared=self.index.crowd)
        under = np.where(self.hit, detected, NOTHING)
        under[detections] = true[boxes]
        judged, missed = self.hit | self.false, np.setdiff1d(np.flatnonzero(self.unfound), boxes)
        counts = Counter(zip(under[judged].tolist(), detected[judged].tolist(), strict=True))
        counts.update((label, NOTHING) for label in true[missed].tolist())
        return counts

    def by_image(self) -> Rows:
        """(images, 3): hits, false detections and unfound boxes."""
        images = self.found.images
        owners = images[self.hit], images[self.false], self.index.owners()[self.unfound]
        return np.column_stack([np.bincount(each, minlength=len(self.index)) for each in owners])

    def worst_images(self) -> Rows:
        """Those with errors, the most first; of two with as many, the one with fewer hits."""
        hits, false, unfound = self.by_image().T
        return np.lexsort((hits, -(false + unfound)))[: np.count_nonzero(false + unfound)]

    def unlabelled(self) -> Rows:
        """Confident detections near no box, be it a crowd or of another class, and inside none of their own."""
        index, found = self.index, self.found
        alone = self.false & (found.scores >= self.confident)
        alone[self._matcher.pairs.detections] = False
        rows = np.flatnonzero(alone)
        for image, some in groups(found.images[rows]):
            own, mine = index.rows(image), rows[some]
            # Against a crowd, the IoU is the share of a detection that lies inside it.
            as_crowds = np.ones(own.stop - own.start, bool)
            inside = bbox_iou(to_xywh(found.boxes[mine]), to_xywh(index.boxes[own]), as_crowds) >= MATCH_IOU
            alone[mine] = ~(inside & (found.labels[mine, None] == index.labels[own])).any(axis=1)
        return np.flatnonzero(alone)
