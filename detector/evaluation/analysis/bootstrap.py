"""The bootstrap interval: how far mAP would move with another sample of images.

An image drawn twice has the same matches twice, so boxes are matched once and each resample only weights them.
"""

import numpy as np
from numpy.typing import NDArray

from detector.evaluation.analysis.matching import RECALLS, Matcher, ratio
from detector.evaluation.coco import envelope
from detector.evaluation.results import Floats, Ints, Mask, groups

Weights = NDArray[np.uint16]
"""(resamples, images): how often each image was drawn."""

_IOUS = np.linspace(0.5, 0.95, 10)
_TAILS = 0.025, 0.975
_SEED = 0
_MOST_CELLS = 1 << 20
"""Resamples × boxes worked on at a time."""


def ap_interval(matcher: Matcher, resamples: int) -> tuple[float, float] | None:
    """Return the 95% bootstrap interval of mAP, or None without ground truth."""
    images, random = len(matcher.index), np.random.default_rng(_SEED)
    weights = np.ones((1 + resamples, images), np.uint16)
    for row in weights[1:]:
        row[:] = np.bincount(random.integers(images, size=images), minlength=images)
    aps = weighted_ap(matcher, weights)
    measured, resampled = aps[0], aps[1:][~np.isnan(aps[1:])]
    if not len(resampled):
        return None
    # A resample has fewer distinct boxes, which flatters interpolated AP: with rare classes, the plain
    # percentiles can both lie above the measured value. So only their spread is taken.
    low, high = (measured + (np.quantile(resampled, _TAILS) - np.median(resampled))).clip(0, 1)
    return float(low), float(high)


def weighted_ap(matcher: Matcher, weights: Weights) -> Floats:
    """Return COCO's mAP for each row of weights, as (resamples,). It is NaN where the images drawn have no box."""
    index, results = matcher.index, matcher.results
    matches = [matcher.match(iou) for iou in _IOUS]
    true_positives = np.array([each.true_positives for each in matches])
    ignored = ~(true_positives | [each.false_positives for each in matches])
    owners, detections_of = index.owners()[matcher.ground_truth], dict(groups(results.labels))
    sums, classes = np.zeros(len(weights)), np.zeros(len(weights))
    for label, boxes in groups(index.labels[matcher.ground_truth].astype(np.int64)):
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
    return area / (len(RECALLS) * len(_IOUS))
