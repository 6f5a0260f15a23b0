"""Where a model fails: all that a report says about one split, as numbers."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from detector.datasets.index import Index
from detector.evaluation.analysis.errors import Errors, Kind, ap_lost, classify
from detector.evaluation.analysis.matching import MATCH_IOU, Matcher, Matches, precision_curves, ratio
from detector.evaluation.results import Floats, Ints, Mask, as_deployed, flatten
from detector.structures import Detections

NOTHING = -1
"""In place of a label: no ground-truth box under a detection, or no detection on a ground-truth box."""
THRESHOLDS = np.arange(101) / 100
"""Round numbers, so that what is suggested can be typed and gives the same figures."""
DEFAULT_THRESHOLD = 0.25
"""Where errors are counted when no confidence threshold has been chosen."""

_PULL = 10
"""What it costs a class to leave the common threshold, in boxes × F1 for each squared unit of distance."""


@dataclass(frozen=True)
class Sweep:
    """How many detections reach each of the confidence `THRESHOLDS`. Each array is (101,); 0/0 is NaN."""

    true_positives: Ints
    false_positives: Ints
    boxes: int
    """The number of ground-truth boxes."""
    floor: int
    """The threshold just below the lowest score. What a lower one would let through is not known."""

    @property
    def precision(self) -> Floats:
        """The share of the detections that are true positives."""
        return ratio(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> Floats:
        """The share of the ground truth that is found."""
        return ratio(self.true_positives, np.array(self.boxes))

    @property
    def f1(self) -> Floats:
        """The harmonic mean of precision and recall."""
        return ratio(2 * self.true_positives, self.true_positives + self.false_positives + self.boxes)

    @property
    def best(self) -> int | None:
        """The position of the best F1, or the middle of a plateau. It is None without a true positive."""
        if not self.true_positives.any():
            return None
        f1 = self.f1[self.floor :]
        peaks = np.flatnonzero(f1 == np.nanmax(f1))
        return self.floor + int(peaks[len(peaks) // 2])

    def best_near(self, common: int) -> int:
        """Return the position of a class's threshold: that of its best F1, drawn towards the `common` one.

        The gain in F1 weighs as much as the class has boxes. So one box hardly moves it, and nine that the common
        threshold would all miss do.
        """
        worth = self.boxes * np.nan_to_num(self.f1) - _PULL * (THRESHOLDS - THRESHOLDS[common]) ** 2
        floor = min(self.floor, common)
        return floor + int(worth[floor:].argmax())


def sweep(matcher: Matcher, matches: Matches) -> tuple[Sweep, list[Sweep]]:
    """Count at each confidence threshold, for all classes together and for each class."""
    results = matcher.results
    passed = np.searchsorted(THRESHOLDS, results.scores, side="right")

    def reaching(chosen: Mask) -> Ints:
        counts = np.zeros((len(matcher.totals), len(THRESHOLDS) + 1), np.int64)
        np.add.at(counts, (results.labels[chosen], passed[chosen]), 1)
        return counts.sum(axis=1, keepdims=True) - counts.cumsum(axis=1)[:, :-1]

    true_positives, false_positives = reaching(matches.true_positives), reaching(matches.false_positives)
    floor = max(int(passed.min(initial=len(THRESHOLDS))) - 1, 0)
    totals = matcher.totals.tolist()
    overall = Sweep(true_positives.sum(axis=0), false_positives.sum(axis=0), sum(totals), floor)
    return overall, [Sweep(true_positives[i], false_positives[i], n, floor) for i, n in enumerate(totals)]


def _level(threshold: float) -> int:
    return int(np.abs(THRESHOLDS - threshold).argmin())


class Analysis:
    """One split's errors at an IoU of 0.5. Detections are numbered as in `results`, most confident first.

    What is counted at a threshold is of the detections that are deployed. What explains AP is of all that are scored.
    """

    def __init__(self, index: Index, detections: Sequence[Detections], max_detections: int) -> None:
        self._detections, self._cap = detections, max_detections
        deployed = flatten(index, [as_deployed(each) for each in detections])
        self._matcher = matcher = Matcher(index, deployed, max_detections)
        self._matches = matcher.match(MATCH_IOU)
        self.index, self.results, self.ground_truth = index, matcher.results, matcher.ground_truth
        self.overall, self.by_class = sweep(matcher, self._matches)
        self.labelled = np.flatnonzero(matcher.totals)
        """The classes that have ground-truth boxes."""
        self.chooses = True
        """Whether thresholds are chosen on this split, which only validation data may be used for."""
        best = self.overall.best
        self._count_at(best, [] if best is None else [each.best_near(best) for each in self.by_class])

    def at(
        self, confidence: float | None, class_confidence: Mapping[str, float] = {}, chooses: bool = False
    ) -> "Analysis":
        """Return the analysis at thresholds that were chosen elsewhere, or else at `DEFAULT_THRESHOLD`."""
        other = copy.copy(self)
        other.chooses = chooses
        if confidence is None:
            other._count_at(None, [])
        else:
            levels = [_level(class_confidence.get(name, confidence)) for name in self.index.classes]
            other._count_at(_level(confidence), levels)
        return other

    def _count_at(self, level: int | None, levels: Sequence[int]) -> None:
        self.is_default = level is None
        self.level = _level(DEFAULT_THRESHOLD) if level is None else level
        """The position in a sweep of `threshold`, the common one."""
        self.levels = np.array(levels or [self.level] * len(self.by_class), np.int64)
        """That of each class's threshold. What follows counts only the detections that reach theirs."""
        self.threshold = float(THRESHOLDS[self.level])
        self.kept = self.results.scores >= THRESHOLDS[self.levels][self.results.labels]
        self.true_positives = self._matches.true_positives & self.kept
        self.false_positives = self._matches.false_positives & self.kept
        self.missed = self._matcher.missed(self._matches, among=self.kept)

    @cached_property
    def scored(self) -> tuple[Matcher, Matches]:
        """All the detections that AP counts, and their matches."""
        matcher = Matcher(self.index, flatten(self.index, self._detections), self._cap)
        return matcher, matcher.match(MATCH_IOU)

    @cached_property
    def curves(self) -> Floats:
        """The interpolated precision, as (classes, recall levels)."""
        matcher, matches = self.scored
        verdicts = matches.true_positives, matches.false_positives
        return precision_curves(matcher.results.labels, *verdicts, matcher.totals)

    @cached_property
    def errors(self) -> Errors:
        """The kind of every error, at any confidence."""
        return classify(*self.scored)

    @cached_property
    def kinds(self) -> Ints:
        """The kind of error of each detection in `results`."""
        return classify(self._matcher, self._matches).kinds

    @cached_property
    def ap_lost(self) -> dict[Kind, float]:
        """The AP50 that each kind of error costs."""
        return ap_lost(*self.scored, self.errors)

    def confusion(self) -> Counter[tuple[int, int]]:
        """Count by (true, detected) label. The diagonal holds the true positives, and the rest the errors."""
        pairs, true, detected = self._matcher.pairs, self.index.labels, self.results.labels
        unmatched = self.false_positives[pairs.detections] & self.missed[pairs.boxes]
        detections, boxes = pairs.where(unmatched & (pairs.iou >= MATCH_IOU)).assign(shared=self.index.crowd)
        under = np.where(self.true_positives, detected, NOTHING)
        under[detections] = true[boxes]
        judged = self.true_positives | self.false_positives
        counts = Counter(zip(under[judged].tolist(), detected[judged].tolist(), strict=True))
        missed = np.setdiff1d(np.flatnonzero(self.missed), boxes)
        return counts + Counter((label, NOTHING) for label in true[missed].tolist())

    def by_image(self) -> Ints:
        """Return each image's true positives, false positives and missed boxes, as (images, 3)."""
        images = self.results.images
        owners = images[self.true_positives], images[self.false_positives], self.index.owners()[self.missed]
        return np.column_stack([np.bincount(each, minlength=len(self.index)) for each in owners])

    def worst_images(self) -> Ints:
        """Return the images with errors, the most first; of two with as many, the one that found less."""
        true_positives, false_positives, missed = self.by_image().T
        errors = false_positives + missed
        return np.lexsort((true_positives, -errors))[: np.count_nonzero(errors)]
