"""Which detection found which true box, by COCO's rules.

The scorers keep this to themselves, or give it as a dictionary for each image and class, which takes longer
than the scoring. The tests hold the two to the same AP.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from hotcoco.primitives import bbox_iou

from detector.datasets.index import Index, box_areas, to_xywh
from detector.evaluation.coco import LARGEST_AREA, image_numbers
from detector.evaluation.results import Floats, Found, Mask, Rows, counted, groups

NO_BOX = -1
MATCH_IOU = 0.5
"""The overlap at which precision, recall and errors are judged: that of AP50."""
NEAR_IOU = 0.1
"""With less overlap than this, a detection has nothing to do with a box."""


@dataclass(frozen=True)
class Pairs:
    """Detections and true boxes that overlap: by detection, and for each the likeliest box first."""

    detections: Rows
    truths: Rows
    iou: Floats
    """With a crowd, the share of the detection that lies inside it."""
    same_class: Mask

    def where(self, keep: Mask) -> Pairs:
        return Pairs(self.detections[keep], self.truths[keep], self.iou[keep], self.same_class[keep])

    def claim(self, shared: Mask) -> tuple[Rows, Rows]:
        """Each detection in turn takes its first free box. A `shared` box stays free."""
        claims: dict[int, int] = {}
        taken: set[int] = set()
        columns = self.detections.tolist(), self.truths.tolist(), shared[self.truths].tolist()
        for detection, truth, is_shared in zip(*columns, strict=True):
            if detection not in claims and (is_shared or truth not in taken):
                claims[detection] = truth
                taken.add(truth)
        return np.array(list(claims), np.int64), np.array(list(claims.values()), np.int64)


@dataclass(frozen=True)
class Matches:
    """The verdict on each detection. One on a crowd or a difficult box is neither a hit nor false."""

    truths: Rows
    """The box that each detection took, or `NO_BOX`."""
    hit: Mask
    false: Mask


class Matcher:
    """`found` holds the detections that the scorer counts, in the order in which it counts them."""

    def __init__(self, index: Index, found: Found, max_detections: int) -> None:
        self.index = index
        self.found = _ranked(index, found, max_detections)
        self.wanted = counted(index) & _has_scored_area(index.areas)
        self.totals = np.bincount(index.labels[self.wanted], minlength=len(index.classes))
        self.pairs = _overlapping(index, self.found, self.wanted)

    def match(self, iou: float) -> Matches:
        close = self.pairs.where(self.pairs.same_class & (self.pairs.iou >= iou))
        detections, boxes = close.claim(shared=self.index.crowd)
        truths, hit = np.full(len(self.found), NO_BOX), np.zeros(len(self.found), bool)
        truths[detections], hit[detections] = boxes, self.wanted[boxes]
        return Matches(truths, hit, (truths == NO_BOX) & self._can_be_false)

    def unfound(self, matches: Matches, among: Mask | bool = True) -> Mask:
        """The wanted boxes that no detection `among` these hits."""
        left = self.wanted.copy()
        left[matches.truths[matches.hit & among]] = False
        return left

    @cached_property
    def _can_be_false(self) -> Mask:
        return _has_scored_area(box_areas(self.found.boxes))


def _ranked(index: Index, found: Found, cap: int) -> Found:
    order = np.lexsort((image_numbers(index)[found.images], -found.scores))
    keys = (found.images * len(index.classes) + found.labels)[order]
    by_key = np.argsort(keys, kind="stable")
    over_cap = by_key[cap:][keys[by_key[cap:]] == keys[by_key[:-cap]]]
    return found.select(np.delete(order, over_cap))


def _overlapping(index: Index, found: Found, wanted: Mask) -> Pairs:
    parts = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    boxes, true_boxes = to_xywh(found.boxes), to_xywh(index.boxes)
    for image, rows in groups(found.images):
        own = index.rows(image)
        if own.start < own.stop:
            # The scorer's own arithmetic, so that an overlap right on a threshold falls on the same side.
            overlap = bbox_iou(boxes[rows], true_boxes[own], index.crowd[own])
            i, j = np.nonzero(overlap >= NEAR_IOU)
            parts.append((rows[i], own.start + j, overlap[i, j]))
    detections, truths, iou = map(np.concatenate, zip(*parts, strict=True))
    # COCO prefers a wanted box, then the larger overlap, then the later box.
    order = np.lexsort((-truths, -iou, ~wanted[truths], detections))
    detections, truths = detections[order], truths[order]
    return Pairs(detections, truths, iou[order], found.labels[detections] == index.labels[truths])


def _has_scored_area(areas: Floats) -> Mask:
    return (areas >= 0) & (areas <= LARGEST_AREA)


RECALLS = np.linspace(0, 1, 101)


def precision_curves(labels: Rows, hit: Mask, false: Mask, totals: Rows) -> Floats:
    """(classes, `RECALLS`), whose mean is a class's AP. NaN for a class without true boxes."""
    curves = np.where(totals[:, None] > 0, np.zeros(len(RECALLS)), np.nan)
    judged = hit | false
    hit = hit[judged]
    for label, rows in groups(labels[judged]):
        if totals[label]:
            ranks = np.flatnonzero(hit[rows]) + 1
            hits = np.arange(1, len(ranks) + 1)
            precision = np.append(best_from_here_on(hits / ranks), 0)
            curves[label] = precision[np.searchsorted(hits / totals[label], RECALLS)]
    return curves


def best_from_here_on(precision: Floats) -> Floats:
    """Along the last axis."""
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]


def ratio(part: Floats | Rows, whole: Floats | Rows) -> Floats:
    """NaN where the whole is 0."""
    return part / np.where(whole > 0, whole, np.nan)
