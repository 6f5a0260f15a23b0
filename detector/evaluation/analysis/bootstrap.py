"""The bootstrap: how far mAP, or the difference between two models, would move with another sample of images.

An image drawn twice has the same matches twice, so boxes are matched once and each resample only weights them.
Whole groups are drawn, since the frames of a clip succeed and fail together, and are one piece of evidence.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detector.datasets.analysis.groups import independent_parts
from detector.evaluation.analysis.matching import RECALLS, Matcher, ratio
from detector.evaluation.coco import IOUS, envelope
from detector.evaluation.results import Floats, Ints, Mask, groups

Weights = NDArray[np.uint16]
"""(resamples, images): how often each image was drawn."""

_TAILS = 0.025, 0.975
_SEED = 0
_FEWEST_GROUPS = 5
_MOST_CELLS = 1 << 20
"""Resamples × boxes worked on at a time."""


@dataclass(frozen=True)
class Difference:
    """The mAP of two models on the same images."""

    before: float
    after: float
    interval: tuple[float, float] | None
    """The 95% interval of `change`, or None with too few groups of images to tell."""

    @property
    def change(self) -> float:
        """The second model's mAP minus the first's."""
        return self.after - self.before

    @property
    def is_real(self) -> bool:
        """Whether the interval leaves out 0, so that another sample of such images would likely agree."""
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)

    def to_json(self) -> dict[str, Any]:
        """Return the fields and properties in plain values."""
        interval = self.interval and list(self.interval)
        figures = {"before": self.before, "after": self.after, "change": self.change}
        return {**figures, "interval": interval, "is_real": self.is_real}


def paired_difference(
    first: Sequence[Matcher],
    second: Sequence[Matcher],
    resamples: int,
    classes: Collection[str] | None = None,
    left_out: Sequence[Mask] | None = None,
) -> Difference | None:
    """Compare two models, each with a matcher for every dataset, on all classes or on the given ones.

    Both are scored on each resample, so the luck of the draw that they share cancels out. `left_out` marks the
    images of each dataset that do not count. Returns None if the classes have no ground truth.
    """
    random, aps, count = np.random.default_rng(_SEED), [], 0
    for number, pair in enumerate(zip(first, second, strict=True)):
        index = pair[0].index
        among = np.array([classes is None or name in classes for name in index.classes])
        counts = ~left_out[number] if left_out else np.ones(len(index), np.bool_)
        parts, owners = independent_parts(index), index.owners()
        count += len(np.unique(parts[owners[pair[0].ground_truth & among[index.labels] & counts[owners]]]))
        weights = _draw(parts, resamples, random) * counts
        aps.append([weighted_ap(matcher, weights, among) for matcher in pair])
    if not count:
        return None
    before, after = ratio(np.nansum(aps, axis=0), (~np.isnan(aps)).sum(axis=0))
    if count < _FEWEST_GROUPS:
        return Difference(float(before[0]), float(after[0]), None)
    changes = after - before
    low, high = changes[0] + _widening(count) * (
        np.nanquantile(changes[1:], _TAILS) - np.nanmedian(changes[1:])
    )
    return Difference(float(before[0]), float(after[0]), (float(low), float(high)))


def ap_interval(matcher: Matcher, resamples: int) -> tuple[float, float] | None:
    """Return the 95% bootstrap interval of mAP, or None without ground truth. A few clips leave it 0 to 1."""
    parts = independent_parts(matcher.index)
    labelled = np.unique(matcher.index.owners()[matcher.ground_truth])
    count = len(np.unique(parts[labelled]))
    weights = _draw(parts, resamples, np.random.default_rng(_SEED))
    aps = weighted_ap(matcher, weights)
    measured, resampled = aps[0], aps[1:][~np.isnan(aps[1:])]
    if not len(resampled):
        return None
    if count < min(_FEWEST_GROUPS, len(labelled)):
        return 0.0, 1.0
    # A resample has fewer distinct boxes, which flatters interpolated AP: with rare classes, the plain
    # percentiles can both lie above the measured value. So only their spread is taken.
    low, high = (
        measured + _widening(max(count, 2)) * (np.quantile(resampled, _TAILS) - np.median(resampled))
    ).clip(0, 1)
    return float(low), float(high)


def _widening(groups: int) -> float:
    """A small sample understates its own spread. This is about Student's t over 1.96, times Bessel's factor."""
    return (1 + 1.3 / (groups - 1)) * math.sqrt(groups / (groups - 1))


def _draw(parts: Ints, resamples: int, random: np.random.Generator) -> Weights:
    """Return the weights of the sample itself, then those of each resample. `parts` numbers each image's group."""
    weights, count = np.ones((1 + resamples, len(parts)), np.uint16), parts.max() + 1
    for row in weights[1:]:
        row[:] = np.bincount(random.integers(count, size=count), minlength=count)[parts]
    return weights


def weighted_ap(matcher: Matcher, weights: Weights, among: Mask | None = None) -> Floats:
    """Return COCO's mAP for each row of weights, as (resamples,). It is NaN where the images drawn have no box.

    `among` is a (classes,) mask of those that count.
    """
    index, results = matcher.index, matcher.results
    matches = [matcher.match(iou) for iou in IOUS]
    true_positives = np.array([each.true_positives for each in matches])
    ignored = ~(true_positives | [each.false_positives for each in matches])
    owners, detections_of = index.owners()[matcher.ground_truth], dict(groups(results.labels))
    sums, classes = np.zeros(len(weights)), np.zeros(len(weights))
    for label, boxes in groups(index.labels[matcher.ground_truth].astype(np.int64)):
        if among is not None and not among[label]:
            continue
        rows = detections_of.get(label, np.empty(0, np.int64))
        images, verdicts = results.images[rows], (true_positives[:, rows], ignored[:, rows])
        step = max(_MOST_CELLS // max(len(rows), len(boxes)), 1)
        for start in range(0, len(weights), step):
            some = slice(start, start + step)
            totals = weights[some].take(owners[boxes], axis=1).sum(axis=1, dtype=np.int64)
            sums[some] += _class_ap(weights[some].take(images, axis=1), *verdicts, totals)
            classes[some] += totals > 0
    return ratio(sums, classes)


def _class_ap(weights: Weights, true_positives: Mask, ignored: Mask, totals: Ints) -> Floats:
    """Return one class's AP for each resample.

    `weights` is (resamples, ranked detections), and the masks are (IoU thresholds, ranked detections).
    """

    def running_sum(columns: Ints) -> Ints:
        """Return the cumulative weights of these columns, with a 0 in front."""
        sums = np.zeros((len(weights), len(columns) + 1), np.int64)
        np.cumsum(weights.take(columns, axis=1), axis=1, out=sums[:, 1:])
        return sums

    seen, area = weights.cumsum(axis=1, dtype=np.int32), np.zeros(len(weights))
    for right, skipped in zip(map(np.flatnonzero, true_positives), map(np.flatnonzero, ignored), strict=True):
        found = running_sum(right)[:, 1:]
        judged = seen.take(right, axis=1) - running_sum(skipped).take(np.searchsorted(skipped, right), axis=1)
        precision = envelope(found / np.maximum(judged, 1))
        # A true positive's precision counts once for each recall level that it is the first to reach.
        reached = np.searchsorted(RECALLS, found / np.maximum(totals, 1)[:, None], side="right")
        area += (precision * np.diff(reached, axis=1, prepend=0)).sum(axis=1)
    return area / (len(RECALLS) * len(IOUS))
