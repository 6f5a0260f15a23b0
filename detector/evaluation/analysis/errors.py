"""The kind of each error, and the AP50 that each kind costs, after TIDE (Bolya et al., 2020)."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from detector.evaluation.analysis.matching import MATCH_IOU, NO_BOX, Matcher, Matches, precision_curves
from detector.evaluation.results import Ints, Mask

NO_ERROR = -1
"""In place of a `Kind`, for a detection that is no false positive."""


class Kind(IntEnum):
    """TIDE's six kinds of error. All but the last are kinds of false positive."""

    CLASS = 0
    LOCATION = 1
    BOTH = 2
    DUPLICATE = 3
    BACKGROUND = 4
    MISS = 5


@dataclass(frozen=True)
class Errors:
    """The errors of one split, by kind."""

    kinds: Ints
    """For each detection, its `Kind` or `NO_ERROR`."""
    targets: Ints
    """For an error of class or location, the box that it was aimed at; else `NO_BOX`."""
    missed: Mask
    """The ground-truth boxes that were not found, even with the wrong class or loosely."""

    def count(self, kind: Kind) -> int:
        """Return how many errors are of this kind."""
        return int((self.missed if kind is Kind.MISS else self.kinds == kind).sum())


def classify(matcher: Matcher, matches: Matches) -> Errors:
    """Give each false positive its kind, and find the boxes that nothing was aimed at."""
    pairs = matcher.pairs
    pairs = pairs.where(matches.false_positives[pairs.detections] & matcher.ground_truth[pairs.boxes])
    close = pairs.iou >= MATCH_IOU
    duplicate = np.zeros_like(matches.false_positives)
    duplicate[pairs.detections[pairs.same_class & close]] = True
    kinds = np.where(matches.false_positives, Kind.BACKGROUND, NO_ERROR)
    targets = np.full(len(kinds), NO_BOX)
    kinds[pairs.detections] = Kind.BOTH
    kinds[duplicate] = Kind.DUPLICATE
    # Where both fit, location wins.
    for kind, fits in (
        (Kind.CLASS, ~pairs.same_class & close),
        (Kind.LOCATION, pairs.same_class & ~duplicate[pairs.detections]),
    ):
        detections, best = np.unique(pairs.detections[fits], return_index=True)
        kinds[detections], targets[detections] = kind, pairs.boxes[fits][best]
    missed = matcher.missed(matches)
    missed[targets[targets != NO_BOX]] = False
    return Errors(kinds, targets, missed)


def ap_lost(matcher: Matcher, matches: Matches, errors: Errors) -> dict[Kind, float]:
    """Return how far AP50 would rise if each kind of error alone were corrected."""
    index, labelled = matcher.index, matcher.totals > 0
    if not labelled.any():
        return dict.fromkeys(Kind, 0.0)

    def ap(labels: Ints, true_positives: Mask, false_positives: Mask, totals: Ints = matcher.totals) -> float:
        # A class whose every box is missed has lost all of its AP to misses.
        curves = precision_curves(labels, true_positives, false_positives, totals)
        return float(np.nan_to_num(curves[labelled], nan=1).mean())

    # Once put right, the most confident detection aimed at a missed box is a true positive. The rest go.
    aiming = np.flatnonzero(errors.targets != NO_BOX)
    aiming = aiming[matcher.missed(matches)[errors.targets[aiming]]]
    fixable = aiming[np.unique(errors.targets[aiming], return_index=True)[1]]

    def ap_without(kind: Kind) -> float:
        labels, true_positives = matcher.results.labels.copy(), matches.true_positives.copy()
        fixed = fixable[errors.kinds[fixable] == kind]
        labels[fixed], true_positives[fixed] = index.labels[errors.targets[fixed]], True
        totals = matcher.totals
        if kind is Kind.MISS:
            totals = totals - np.bincount(index.labels[errors.missed], minlength=len(totals))
        return ap(labels, true_positives, matches.false_positives & (errors.kinds != kind), totals)

    as_is = ap(matcher.results.labels, matches.true_positives, matches.false_positives)
    return {kind: ap_without(kind) - as_is for kind in Kind}
