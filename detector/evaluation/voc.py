"""Pascal VOC's average precision, at an IoU of 0.5."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np

from detector.boxes import iou
from detector.datasets.index import Index
from detector.evaluation.coco import envelope, ignored_boxes
from detector.evaluation.results import DetectionTable, Ints, groups

_MIN_IOU = 0.5
_NO_BOX = -1
# VOC's corners are inclusive pixel numbers: a box from 1 to 10 is ten pixels wide.
_INCLUSIVE = np.array([0, 0, 1, 1])


@dataclass(frozen=True)
class VocAP:
    """Pascal VOC's AP of each class by name, at an IoU of 0.5. It is None for a class without ground truth."""

    per_class: dict[str, float | None]

    @property
    def mean(self) -> float | None:
        """The mAP over the classes that have ground truth, or None if none has."""
        defined = [ap for ap in self.per_class.values() if ap is not None]
        return fmean(defined) if defined else None


def voc_ap(index: Index, results: DetectionTable) -> tuple[VocAP, VocAP]:
    """Return the 11-point AP of VOC2007, and the all-point AP of VOC2010 onwards."""
    ignored = ignored_boxes(index)
    totals = np.bincount(index.labels[~ignored], minlength=len(index.classes))
    order = np.argsort(-results.scores, kind="stable")
    matches, labels = _best_matches(index, results)[order], results.labels[order]
    judged = ~np.isin(matches, np.flatnonzero(ignored))
    matches, labels = matches[judged], labels[judged]
    true_positives = np.zeros(len(matches), bool)
    true_positives[np.unique(matches, return_index=True)[1]] = True  # Later matches of a box are duplicates.
    true_positives &= matches != _NO_BOX

    eleven_point: dict[str, float | None] = dict.fromkeys(index.classes)
    all_point = eleven_point.copy()
    for label in np.flatnonzero(totals):
        name, total = index.classes[label], totals[label]
        ranks = np.flatnonzero(true_positives[labels == label]) + 1
        # The best precision at a recall of 1/total or more, 2/total or more, and so on up to 1.
        precision = envelope(np.pad(np.arange(1, len(ranks) + 1) / ranks, (0, total - len(ranks))))
        # Whole numbers, so that a recall of exactly 0.3 reaches the level 0.3.
        needed = np.maximum(-(-np.arange(11) * total // 10), 1)
        eleven_point[name] = float(precision[needed - 1].mean())
        all_point[name] = float(precision.mean())
    return VocAP(eleven_point), VocAP(all_point)


def _best_matches(index: Index, results: DetectionTable) -> Ints:
    """Return the box of its class that each detection overlaps most, whether it is taken already or not."""
    matches = np.full(len(results), _NO_BOX)
    for image, rows in groups(results.images):
        own = index.rows(image)
        if own.start < own.stop:
            overlap = iou(results.boxes[rows, None] + _INCLUSIVE, index.boxes[own] + _INCLUSIVE)
            overlap *= results.labels[rows, None] == index.labels[own]
            best = own.start + overlap.argmax(axis=1)
            matches[rows] = np.where(overlap.max(axis=1) >= _MIN_IOU, best, _NO_BOX)
    return matches
