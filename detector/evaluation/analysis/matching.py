"""Matching detections to the ground truth by COCO's rules, and the precision curves that follow.

The scorers keep their matches to themselves, or give them as a dictionary for each image and class, which
takes longer than the scoring. The tests hold this module to the scorers' mAP. Its "IoU" is the overlap of the index's
task, and a "box" is an object with whatever shape.
"""

import copy
from dataclasses import dataclass

import numpy as np

from detector.datasets.index import Index
from detector.evaluation.coco import (
    AREA_RANGES,
    IOUS,
    UNDEFINED,
    Curves,
    envelope,
    ignored_boxes,
    image_numbers,
    recall_caps,
)
from detector.evaluation.overlaps import detected_areas, overlaps
from detector.evaluation.results import DetectionTable, Floats, Ints, Mask, groups, within_cap

NO_BOX = -1
"""In place of a ground-truth box's row, for a detection that has none."""
MATCH_IOU = 0.5
"""The IoU at which precision, recall and errors are judged: that of AP50."""
NEAR_IOU = 0.1
"""With less IoU than this, a detection has nothing to do with a box."""
RECALLS = np.linspace(0, 1, 101)
"""The recall levels at which COCO samples precision."""


@dataclass(frozen=True)
class Pairs:
    """The rows of detections and ground-truth boxes that overlap: by detection, the preferred box first."""

    detections: Ints
    boxes: Ints
    iou: Floats
    """As `Task.overlaps` gives it."""
    same_class: Mask

    def where(self, keep: Mask | Ints) -> "Pairs":
        """Return the pairs that `keep` marks or lists."""
        return Pairs(self.detections[keep], self.boxes[keep], self.iou[keep], self.same_class[keep])

    def assign(self, shared: Mask) -> tuple[Ints, Ints]:
        """Give each detection in turn its first free box, and return the rows of both. `shared` boxes stay free."""
        assigned: dict[int, int] = {}
        taken: set[int] = set()
        columns = self.detections.tolist(), self.boxes.tolist(), shared[self.boxes].tolist()
        for detection, box, is_shared in zip(*columns, strict=True):
            if detection not in assigned and (is_shared or box not in taken):
                assigned[detection] = box
                taken.add(box)
        return np.array(list(assigned), np.int64), np.array(list(assigned.values()), np.int64)


@dataclass(frozen=True)
class Matches:
    """The verdict on each detection, as (detections,) arrays. One on an ignored box is in neither mask."""

    boxes: Ints
    """The ground-truth box that each detection took, or `NO_BOX`."""
    true_positives: Mask
    false_positives: Mask


class Matcher:
    """Finds the overlaps of one split once, to match its detections at any IoU threshold."""

    def __init__(self, index: Index, results: DetectionTable, max_detections: int) -> None:
        self.index = index
        self.results = _ranked(index, results, max_detections)
        """The detections that the scorer counts, in the order in which it counts them."""
        self.pairs = _overlapping(index, self.results)
        self._cap, self._areas = max_detections, detected_areas(index, self.results)
        self._keep_to(*AREA_RANGES[0])

    def _keep_to(self, smallest: float, largest: float) -> None:
        """Ignore the boxes of other areas, and such detections too unless they find one."""
        index, pairs = self.index, self.pairs
        self.ground_truth = ~ignored_boxes(index) & (index.areas >= smallest) & (index.areas <= largest)
        """(boxes,): which boxes of the index a model is expected to find."""
        self.totals = np.bincount(index.labels[self.ground_truth], minlength=len(index.classes))
        """(classes,): how many of those each class has."""
        self._is_scored = (self._areas >= smallest) & (self._areas <= largest)
        # COCO prefers a box that is not ignored, then the larger IoU, then the later box.
        preference = -pairs.boxes, -pairs.iou, ~self.ground_truth[pairs.boxes], pairs.detections
        self.pairs = pairs.where(np.lexsort(preference))

    def match(self, iou: float) -> Matches:
        """Match each detection, most confident first, to a box of its class with at least this IoU."""
        close = self.pairs.where(self.pairs.same_class & (self.pairs.iou >= iou))
        detections, taken = close.assign(shared=self.index.crowd)
        boxes, true_positives = np.full(len(self.results), NO_BOX), np.zeros(len(self.results), bool)
        boxes[detections], true_positives[detections] = taken, self.ground_truth[taken]
        return Matches(boxes, true_positives, (boxes == NO_BOX) & self._is_scored)

    def missed(self, matches: Matches, among: Mask | bool = True) -> Mask:
        """Return a (boxes,) mask of the ground truth that no detection `among` these has found."""
        missed = self.ground_truth.copy()
        missed[matches.boxes[matches.true_positives & among]] = False
        return missed

    def curves(self) -> Curves:
        """Return what COCO's evaluation accumulates."""
        labels, classes = self.results.labels, len(self.totals)
        rows, keys = np.arange(len(labels)), self.results.images * classes + labels
        capped = [within_cap(rows, keys, cap) for cap in recall_caps(self._cap)]
        precision = np.empty((len(IOUS), len(RECALLS), classes, len(AREA_RANGES)))
        recall = np.empty((len(IOUS), classes, len(AREA_RANGES), len(capped)))
        for area, limits in enumerate(AREA_RANGES):
            part = copy.copy(self)
            part._keep_to(*limits)
            for level, matches in enumerate(map(part.match, IOUS)):
                right, wrong = matches.true_positives, matches.false_positives
                precision[level, ..., area] = precision_curves(labels, right, wrong, part.totals).T
                found = [np.bincount(labels[some[right[some]]], minlength=classes) for some in capped]
                recall[level, :, area] = ratio(np.array(found), part.totals).T
        return Curves(np.nan_to_num(precision, nan=UNDEFINED), np.nan_to_num(recall, nan=UNDEFINED))


def precision_curves(labels: Ints, true_positives: Mask, false_positives: Mask, totals: Ints) -> Floats:
    """Return COCO's interpolated precision for ranked detections, as (classes, `RECALLS`).

    A row's mean is that class's AP. It is NaN for a class without ground truth.
    """
    curves = np.where(totals[:, None] > 0, np.zeros(len(RECALLS)), np.nan)
    judged = true_positives | false_positives
    true_positives = true_positives[judged]
    for label, rows in groups(labels[judged]):
        if totals[label]:
            ranks = np.flatnonzero(true_positives[rows]) + 1
            found = np.arange(1, len(ranks) + 1)
            precision = np.append(envelope(found / ranks), 0)
            curves[label] = precision[np.searchsorted(found / totals[label], RECALLS)]
    return curves


def ratio(part: Floats | Ints, whole: Floats | Ints) -> Floats:
    """Divide, with NaN where the whole is 0."""
    return part / np.where(whole > 0, whole, np.nan)


def _ranked(index: Index, results: DetectionTable, cap: int) -> DetectionTable:
    """Sort by falling score, and keep the first `cap` of each class in each image."""
    order = np.lexsort((image_numbers(index)[results.images], -results.scores))
    keys = (results.images * len(index.classes) + results.labels)[order]
    return results[within_cap(order, keys, cap)]


def _overlapping(index: Index, results: DetectionTable) -> Pairs:
    parts = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    for image, rows in groups(results.images):
        own = index.rows(image)
        if own.start < own.stop:
            overlap = overlaps(index, image, results, rows)
            i, j = np.nonzero(overlap >= NEAR_IOU)
            parts.append((rows[i], own.start + j, overlap[i, j]))
    detections, boxes, iou = map(np.concatenate, zip(*parts, strict=True))
    return Pairs(detections, boxes, iou, results.labels[detections] == index.labels[boxes])
