"""Likely mistakes in the labels: where a model disagrees with them in a way that is unlike its own errors.

It looks at all detections, however weak. A label of the wrong class stands out less by what the model says instead
than by the model's giving its class nothing at all.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from detector.boxes import area, iou
from detector.datasets.index import Index
from detector.evaluation.analysis.matching import MATCH_IOU, NEAR_IOU
from detector.evaluation.classes import class_groups, coinciding
from detector.evaluation.overlaps import overlaps
from detector.evaluation.results import DetectionTable, Floats, Ints, Mask, flatten, groups
from detector.standalone import ONE_OBJECT_IOU
from detector.structures import Detections
from detector.tasks import BOXES
from detector.tasks.base import Truth

Mistake = Literal["class", "missing", "spurious", "repeated", "loose"]

LEAST_SCORE = 0.3
"""A finding that scores less is not worth a look."""

_LOOSE_IOU, _TIGHT_IOU = 0.6, 0.75
_OWN_WEIGHT = 12
"""How much more a score for a label's class says for it than another class's says against it."""
_FAINT = 0.1
"""From this score on, the model has surely seen something."""
_BY_ABSENCE = 0.7
"""The most that a label scores because the model sees nothing there, as it does on many a hard object too."""
_COMMON = 0.2
"""A sign of a mistake counts half where this share of similar labels shows it. It is then the model's weakness."""
_PEERS = 25
"""How many smaller labels, and how many larger ones, are like a label in size."""
_TINY = 1e-9


class Finding(NamedTuple):
    """One likely mistake."""

    score: float
    """From 0 to 1. It ranks, and is no probability."""
    kind: Mistake
    image: int
    box: int | None
    """The label's row in the index, unless it is missing."""
    detection: int | None = None
    """The row of what the model would have instead."""
    twin: int | None = None
    """The row of the label that this one repeats."""


class _Evidence:
    """What the detections say of each label: (boxes,) scores, and the rows of the detections that have them."""

    def __init__(self, boxes: int) -> None:
        self.own = np.zeros(boxes)
        """The best score of its class on it."""
        self.anything = np.zeros(boxes)
        """The best score of any class on it, or of its class near it."""
        self.tight = np.zeros(boxes)
        """The best score of its class that fits it tightly."""
        self.rival, self.rival_row = np.zeros(boxes), np.zeros(boxes, np.int64)
        """The best score on it of another class, which no other label accounts for."""
        self.nearest, self.nearest_row = np.zeros(boxes), np.zeros(boxes, np.int64)
        """The best score of its class that is nearer to it than to any other label of that class."""
        self.fit = np.zeros(boxes)
        """That detection's overlap with it."""


def find_mistakes(
    index: Index, detections: Sequence[Detections], known: Mask | bool = True
) -> tuple[list[Finding], DetectionTable]:
    """Return the findings, likeliest first, and the detections whose rows they give.

    `known` marks the classes that the model has. Only repeats are found of the others.
    """
    results = flatten(index, detections)
    results = results[np.argsort(-results.scores, kind="stable")]
    single = ~index.crowd
    of_class = np.array(class_groups([index], index.classes) or [0] * len(index.classes))
    evidence, unlabelled = _gather(index, results, of_class)
    judged = single & ~index.difficult & np.broadcast_to(known, len(index.classes))[index.labels]
    findings = {each.box: each for each in _doubted(index, evidence, judged)}
    for each in sorted(_repeated(index, evidence, of_class)):
        findings[each.box] = each
    offered = {each.detection for each in findings.values() if each.score >= LEAST_SCORE}
    missing = [each for each in unlabelled if each.detection not in offered]
    ranked = sorted([*findings.values(), *missing], key=lambda each: -each.score)
    return [each for each in ranked if each.score >= LEAST_SCORE], results


def _gather(index: Index, results: DetectionTable, of_class: Ints) -> tuple[_Evidence, list[Finding]]:
    """Hold each image's detections, which come best first, against its labels. Also return those without a label."""
    evidence, has_shape = _Evidence(len(index.boxes)), index.task.scored(index) & ~index.crowd
    missing: list[Finding] = []
    for image, rows in groups(results.images):
        own, found = index.rows(image), results[rows]
        boxes, labels, crowd = index.boxes[own], index.labels[own], index.crowd[own]
        inside = BOXES.overlaps(found.boxes, None, Truth(boxes, None, area(boxes), np.ones_like(crowd)))
        upright = iou(found.boxes[:, None], boxes) * ~crowd
        fit = (
            np.where(has_shape[own], overlaps(index, image, results, rows), upright)
            if len(boxes)
            else upright
        )
        # A label whose shape is far off is still on its object.
        near = np.maximum(fit, upright)
        same = found.labels[:, None] == labels
        rivals = of_class[found.labels, None] == of_class[labels]
        on = near >= MATCH_IOU
        is_labelled = (same & (on | crowd & (inside >= MATCH_IOU))).any(axis=1)
        nearest = same & (near >= NEAR_IOU) & (near == (near * same).max(axis=1, initial=0, keepdims=True))

        evidence.own[own], _ = _best(found, same & on)
        evidence.anything[own], _ = _best(found, on | nearest)
        evidence.tight[own], _ = _best(found, same & (fit >= _TIGHT_IOU))
        evidence.rival[own], first = _best(found, rivals & on & ~is_labelled[:, None])
        evidence.rival_row[own] = rows[first]
        evidence.nearest[own], first = _best(found, nearest)
        evidence.nearest_row[own], evidence.fit[own] = rows[first], fit[first, np.arange(len(boxes))]

        covered = np.maximum(near * rivals / MATCH_IOU, inside * same).max(axis=1, initial=0).clip(max=1)
        missing += _missing(image, rows, found, found.scores * (1 - covered**2))
    return evidence, missing


def _best(found: DetectionTable, among: Mask) -> tuple[Floats, Ints]:
    """Return each label's best score among these (detections, boxes) pairs, or 0, and whose it is."""
    first = among.argmax(axis=0)
    return found.scores[first] * among.any(axis=0), first


def _missing(image: int, rows: Ints, found: DetectionTable, scores: Floats) -> Iterator[Finding]:
    """Yield each unlabelled object once, with its best class."""
    taken: list[int] = []
    for i in np.flatnonzero(scores >= LEAST_SCORE).tolist():
        if not (iou(found.boxes[taken], found.boxes[i]) >= MATCH_IOU).any():
            taken.append(i)
            yield Finding(float(scores[i]), "missing", image, None, int(rows[i]))


def _doubted(index: Index, evidence: _Evidence, judged: Mask) -> Iterator[Finding]:
    """Yield the likeliest mistake of each label: its class, its being there at all, or its fit."""
    own, rival, nearest = evidence.own, evidence.rival, evidence.nearest
    wrong = rival**0.25 * (rival - own) / (rival + _OWN_WEIGHT * own + _TINY)
    unseen = np.interp(evidence.anything, (0, _FAINT), (1, 0))
    off = np.interp(evidence.fit, (_LOOSE_IOU, _TIGHT_IOU), (1, 0))
    loose = off * (nearest - evidence.tight)
    spurious = _BY_ABSENCE * unseen * _rarity(index, unseen, judged)
    scores = np.stack([wrong, spurious, loose * _rarity(index, loose, judged)])
    kinds: tuple[Mistake, ...] = ("class", "spurious", "loose")
    owners = index.owners()
    for row in np.flatnonzero(judged & (scores.max(axis=0) >= LEAST_SCORE)).tolist():
        kind = kinds[scores[:, row].argmax()]
        instead = {"class": int(evidence.rival_row[row]), "loose": int(evidence.nearest_row[row])}.get(kind)
        yield Finding(float(scores[:, row].max()), kind, int(owners[row]), row, instead)


def _rarity(index: Index, sign: Floats, judged: Mask) -> Floats:
    """Return for each label how seldom others of its size, and others of its class, show this sign: from 0 to 1."""
    rows = np.flatnonzero(judged)
    rows = rows[np.argsort(area(index.boxes[rows]) / index.sizes[index.owners()[rows]].prod(axis=1))]
    own, places, labels = sign[rows], np.arange(len(rows)), index.labels[rows]
    first, last = (places - _PEERS).clip(min=0), (places + _PEERS + 1).clip(max=len(rows))
    totals = np.append(0, own.cumsum())
    by_size = (totals[last] - totals[first] - own) / (last - first)
    beyond_size = own - by_size
    by_class = (np.bincount(labels, beyond_size)[labels] - beyond_size) / (
        np.bincount(labels)[labels] + _PEERS
    )
    rarity = np.zeros(len(sign))
    rarity[rows] = 1 / (1 + ((by_size + by_class).clip(min=0) / _COMMON) ** 2)
    return rarity


def _repeated(index: Index, evidence: _Evidence, of_class: Ints) -> Iterator[Finding]:
    """Of two labels on one object, yield the one that the model bears out less."""
    rows, owners = np.flatnonzero(~index.crowd), index.owners()
    for pair in rows[coinciding(index.keep_boxes(~index.crowd))].T.tolist():
        if len(set(of_class[index.labels[pair]])) == 1:
            twin, row = sorted(pair, key=lambda row: (-evidence.own[row], -evidence.fit[row], row))
            score = np.interp(
                iou(*index.boxes[pair]), (ONE_OBJECT_IOU, _TIGHT_IOU, 1), (LEAST_SCORE, 0.85, 1)
            )
            yield Finding(float(score), "repeated", int(owners[row]), row, twin=twin)
