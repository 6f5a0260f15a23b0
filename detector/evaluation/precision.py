"""COCO's interpolated precision, from detections that have been judged and ranked."""

import numpy as np

from detector.evaluation.columns import Floats, Mask, Rows, groups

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
