"""The kind of each error, and the AP50 that each kind costs, after TIDE (Bolya et al., 2020)."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from detector.evaluation.analysis.matching import MATCH_IOU, NO_BOX, Matcher, Matches, precision_curves
from detector.evaluation.results import Mask, Rows

NO_ERROR = -1


class Kind(IntEnum):
    CLASS = 0
    LOCATION = 1
    BOTH = 2
    DUPLICATE = 3
    BACKGROUND = 4
    MISS = 5


@dataclass(frozen=True)
class Mistakes:
    kinds: Rows
    """For each detection, its `Kind` or `NO_ERROR`."""
    meant: Rows
    """For an error of class or location, the box that it was meant for; else `NO_BOX`."""
    missed: Mask
    """The true boxes that were not found, even with the wrong class or loosely."""

    def count(self, kind: Kind) -> int:
        return int((self.missed if kind is Kind.MISS else self.kinds == kind).sum())


def classify(matcher: Matcher, matches: Matches) -> Mistakes:
    pairs = matcher.pairs
    pairs = pairs.where(matches.false[pairs.detections] & matcher.wanted[pairs.truths])
    close = pairs.iou >= MATCH_IOU
    duplicate = np.zeros_like(matches.false)
    duplicate[pairs.detections[pairs.same_class & close]] = True
    kinds, meant = np.where(matches.false, Kind.BACKGROUND, NO_ERROR), np.full(len(duplicate), NO_BOX)
    kinds[pairs.detections] = Kind.BOTH
    kinds[duplicate] = Kind.DUPLICATE
    # Where both fit, location wins.
    for kind, fits in (
        (Kind.CLASS, ~pairs.same_class & close),
        (Kind.LOCATION, pairs.same_class & ~duplicate[pairs.detections]),
    ):
        detections, best = np.unique(pairs.detections[fits], return_index=True)
        kinds[detections], meant[detections] = kind, pairs.truths[fits][best]
    missed = matcher.unfound(matches)
    missed[meant[meant != NO_BOX]] = False
    return Mistakes(kinds, meant, missed)


def ap_lost(matcher: Matcher, matches: Matches, mistakes: Mistakes) -> dict[Kind, float]:
    """How far AP50 would rise if one kind of error alone were put right."""
    index, labelled = matcher.index, matcher.totals > 0
    if not labelled.any():
        return dict.fromkeys(Kind, 0.0)

    def ap(labels: Rows, hit: Mask, false: Mask, totals: Rows = matcher.totals) -> float:
        # A class whose every box is missed has lost all of its AP to misses.
        return float(np.nan_to_num(precision_curves(labels, hit, false, totals)[labelled], nan=1).mean())

    # Once put right, the most confident detection meant for an unfound box is a hit. The rest just go.
    aiming = np.flatnonzero(mistakes.meant != NO_BOX)
    aiming = aiming[matcher.unfound(matches)[mistakes.meant[aiming]]]
    redeemable = aiming[np.unique(mistakes.meant[aiming], return_index=True)[1]]

    def ap_without(kind: Kind) -> float:
        labels, hit = matcher.found.labels.copy(), matches.hit.copy()
        redeemed = redeemable[mistakes.kinds[redeemable] == kind]
        labels[redeemed], hit[redeemed] = index.labels[mistakes.meant[redeemed]], True
        dropped = np.bincount(index.labels[mistakes.missed & (kind is Kind.MISS)], minlength=len(labelled))
        return ap(labels, hit, matches.false & (mistakes.kinds != kind), matcher.totals - dropped)

    as_is = ap(matcher.found.labels, matches.hit, matches.false)
    return {kind: ap_without(kind) - as_is for kind in Kind}
