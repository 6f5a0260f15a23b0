"""Pascal VOC's average precision, at an IoU of 0.5."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np

from detector.datasets.index import Index
from detector.evaluation.results import Floats, Found, Rows, counted, groups, pairwise_iou

_MIN_IOU = 0.5
_NO_MATCH = -1
# VOC's corners are inclusive pixel numbers: a box from 1 to 10 is ten pixels wide.
_INCLUSIVE = np.array([0, 0, 1, 1])


@dataclass(frozen=True)
class VocAP:
    """One of VOC's two kinds of AP, for each class; None for a class without boxes."""

    per_class: dict[str, float | None]

    @property
    def mean(self) -> float | None:
        defined = [ap for ap in self.per_class.values() if ap is not None]
        return fmean(defined) if defined else None


def voc_ap(index: Index, found: Found) -> tuple[VocAP, VocAP]:
    """The 11-point AP of VOC2007, and the all-point AP of VOC2010 onwards."""
    wanted = counted(index)
    totals = np.bincount(index.labels[wanted], minlength=len(index.classes))
    order = np.argsort(-found.scores, kind="stable")
    matches, labels = _best_matches(index, found)[order], found.labels[order]
    ignored = np.isin(matches, np.flatnonzero(~wanted))
    matches, labels = matches[~ignored], labels[~ignored]
    hits = np.zeros(len(matches), bool)
    hits[np.unique(matches, return_index=True)[1]] = True  # Later claims on a box are duplicates.
    hits &= matches != _NO_MATCH

    eleven_point: dict[str, float | None] = dict.fromkeys(index.classes)
    all_point = eleven_point.copy()
    for label in np.flatnonzero(totals):
        name, total = index.classes[label], totals[label]
        precision = _precision_at_each_hit(np.flatnonzero(hits[labels == label]), total)
        # Whole numbers, so that a recall of exactly 0.3 reaches the level 0.3.
        hits_needed = np.maximum(-(-np.arange(11) * total // 10), 1)
        eleven_point[name] = float(precision[hits_needed - 1].mean())
        all_point[name] = float(precision.mean())
    return VocAP(eleven_point), VocAP(all_point)


def _best_matches(index: Index, found: Found) -> Rows:
    """For each detection, the true box of its class that it overlaps most, taken already or not."""
    matches = np.full(len(found), _NO_MATCH)
    for image, rows in groups(found.images):
        truth = index.rows(image)
        if truth.start < truth.stop:
            overlap = pairwise_iou(found.boxes[rows] + _INCLUSIVE, index.boxes[truth] + _INCLUSIVE)
            overlap *= found.labels[rows, None] == index.labels[truth]
            best = truth.start + overlap.argmax(axis=1)
            matches[rows] = np.where(overlap.max(axis=1) >= _MIN_IOU, best, _NO_MATCH)
    return matches


def _precision_at_each_hit(ranks: Rows, total: int) -> Floats:
    """The best precision at a recall of 1/total or more, 2/total or more, and so on up to 1."""
    precision = np.zeros(total)
    precision[: len(ranks)] = np.arange(1, len(ranks) + 1) / (ranks + 1)
    return np.maximum.accumulate(precision[::-1])[::-1]
