"""A report's tables, as rows for the page and as CSV."""

import csv
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from io import StringIO
from typing import Any

import numpy as np

from detector.evaluation.analysis.analyze import NOTHING, THRESHOLDS, Analysis, Sweep
from detector.evaluation.analysis.matching import RECALLS
from detector.evaluation.scores import Scores

Row = dict[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Encode rows as a CSV file that a spreadsheet opens safely. The columns are all keys, in order."""
    text = StringIO()
    writer = csv.writer(text)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    # Without the byte order mark, Excel reads the file in the system's code page.
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")


def summary(analysis: Analysis, scores: Scores) -> Row:
    """Return COCO's metrics, the interval of mAP, and the figures at the classes' confidence thresholds."""
    stats = {name: None if x < 0 else x for name, x in (scores.metrics | {"box_ap": scores.box_ap}).items()}
    low, high = scores.ap_interval or (None, None)
    boxes, (matcher, _) = analysis.overall.boxes, analysis.scored
    counts = {"images": len(analysis.index), "boxes": boxes, "detections": len(matcher.results)}
    right, wrong = (np.array([each.sum()]) for each in (analysis.true_positives, analysis.false_positives))
    at_threshold = {"threshold": analysis.threshold, **_operating_point(Sweep(right, wrong, boxes, 0), 0)}
    return {**stats, "ap_low": low, "ap_high": high, **counts, **at_threshold}


def classes(analysis: Analysis, scores: Scores) -> list[Row]:
    """Return a row for each class: its AP, its threshold and its figures there, and where its own F1 peaks."""
    return [
        {
            "label": label,
            "class": name,
            "boxes": sweep.boxes,
            "ap": scores.per_class[name],
            "ap50": _defined(analysis.curves[label].mean()),
            "ar": scores.per_class_ar[name],
            **_operating_point(sweep, analysis.levels[label]),
            "best_threshold": THRESHOLDS[sweep.best] if analysis.chooses and sweep.best is not None else None,
            "threshold": THRESHOLDS[analysis.levels[label]],
        }
        for label, (name, sweep) in enumerate(zip(analysis.index.classes, analysis.by_class, strict=True))
    ]


def thresholds(analysis: Analysis) -> list[Row]:
    """Return precision, recall and F1 at each confidence threshold."""
    return [
        {"threshold": threshold, **_operating_point(analysis.overall, level)}
        for level, threshold in enumerate(THRESHOLDS)
    ]


def precision_recall(analysis: Analysis) -> list[Row]:
    """Return a row for each class, with its precision at each level of recall."""
    levels, names = [f"{recall:.2f}" for recall in RECALLS], analysis.index.classes
    return [
        {"class": names[label], **dict(zip(levels, analysis.curves[label].tolist(), strict=True))}
        for label in analysis.labelled
    ]


def errors(analysis: Analysis) -> list[Row]:
    """Return a row for each kind of error, with its count and the AP50 that it costs."""
    return [
        {"error": kind.name.lower(), "ap50_lost": lost, "count": analysis.errors.count(kind)}
        for kind, lost in analysis.ap_lost.items()
    ]


def confusion(counts: Counter[tuple[int, int]], classes: Sequence[str]) -> list[Row]:
    """Return a row for each cell that is not 0, so that a thousand classes do not make a million."""
    names = {NOTHING: None, **dict(enumerate(classes))}
    return [
        {"true": names[true], "detected": names[seen], "count": n} for (true, seen), n in counts.most_common()
    ]


def worst_images(analysis: Analysis, file_names: Mapping[str, str]) -> list[Row]:
    """Return a row for each image with an error, the worst first."""
    counts, index = analysis.by_image().tolist(), analysis.index
    columns = "file", "true_positives", "false_positives", "missed"
    return [
        dict(zip(columns, (file_names[index.files[i]], *counts[i]), strict=True))
        for i in analysis.worst_images()
    ]


def _operating_point(sweep: Sweep, level: int) -> Row:
    true_positives = int(sweep.true_positives[level])
    return {
        "precision": _defined(sweep.precision[level]),
        "recall": _defined(sweep.recall[level]),
        "f1": _defined(sweep.f1[level]),
        "true_positives": true_positives,
        "false_positives": int(sweep.false_positives[level]),
        "missed": sweep.boxes - true_positives,
    }


def _defined(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    # A spreadsheet would run such a name as a formula. The apostrophe marks it as text.
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value
