"""A report's tables, as rows for the page and as CSV."""

import csv
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import StringIO
from typing import Any

from detector.evaluation.analysis.analyze import NOTHING, THRESHOLDS, Analysis, Sweep
from detector.evaluation.analysis.matching import RECALLS
from detector.evaluation.scores import Scores

Row = dict[str, Any]

_METRICS = "ap ap50 ap75 ap_small ap_medium ap_large ar1 ar10 ar ar_small ar_medium ar_large"
_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    text = StringIO()
    writer = csv.writer(text)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    # Without the byte order mark, Excel reads the file in the system's code page.
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")


def summary(analysis: Analysis, scores: Scores) -> Row:
    stats = {
        name: None if value < 0 else value for name, value in zip(_METRICS.split(), scores.stats, strict=True)
    }
    low, high = scores.ap_interval or (None, None)
    counts = {
        "images": len(analysis.index),
        "boxes": analysis.overall.boxes,
        "detections": len(analysis.found),
    }
    at_threshold = {"threshold": analysis.threshold, **_operating_point(analysis.overall, analysis.level)}
    return {**stats, "ap_low": low, "ap_high": high, **counts, **at_threshold}


def classes(analysis: Analysis, scores: Scores) -> list[Row]:
    return [
        {
            "label": label,
            "class": name,
            "boxes": sweep.boxes,
            "ap": scores.per_class[name],
            "ap50": _defined(analysis.curves[label].mean()),
            "ar": scores.per_class_ar[name],
            **_operating_point(sweep, analysis.level),
            "best_threshold": None if (best := sweep.best) is None else THRESHOLDS[best],
        }
        for label, (name, sweep) in enumerate(zip(analysis.index.classes, analysis.by_class, strict=True))
    ]


def thresholds(analysis: Analysis) -> list[Row]:
    return [
        {"threshold": threshold, **_operating_point(analysis.overall, level)}
        for level, threshold in enumerate(THRESHOLDS)
    ]


def precision_recall(analysis: Analysis) -> list[Row]:
    """A row for each class, with its precision under each level of recall."""
    levels, names = [f"{recall:.2f}" for recall in RECALLS], analysis.index.classes
    return [
        {"class": names[label], **dict(zip(levels, analysis.curves[label].tolist(), strict=True))}
        for label in analysis.labelled
    ]


def errors(analysis: Analysis) -> list[Row]:
    return [
        {"error": kind.name.lower(), "ap50_lost": lost, "count": analysis.mistakes.count(kind)}
        for kind, lost in analysis.ap_lost.items()
    ]


def confusion(counts: Counter[tuple[int, int]], names: Sequence[str]) -> list[Row]:
    """Only the cells that are not 0, so that a thousand classes do not make a million."""

    def name(label: int) -> str | None:
        return None if label == NOTHING else names[label]

    return [
        {"true": name(true), "detected": name(seen), "count": n} for (true, seen), n in counts.most_common()
    ]


def worst_images(analysis: Analysis) -> list[Row]:
    counts, index = analysis.by_image().tolist(), analysis.index
    return [
        {"file": index.files[i], **dict(zip(("hits", "false", "missed"), counts[i], strict=True))}
        for i in analysis.worst_images()
    ]


def unlabelled(analysis: Analysis) -> list[Row]:
    found, index = analysis.found, analysis.index
    return [
        {
            "file": index.files[found.images[i]],
            "class": index.classes[found.labels[i]],
            "score": found.scores[i],
            **dict(zip(("x1", "y1", "x2", "y2"), found.boxes[i].round(1), strict=True)),
        }
        for i in analysis.unlabelled()
    ]


def history(rows: Iterable[Mapping[str, Any]]) -> list[Row]:
    return [dict(_flat(row)) for row in rows]


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _operating_point(sweep: Sweep, level: int) -> Row:
    hits = int(sweep.hits[level])
    return {
        "precision": _defined(sweep.precision[level]),
        "recall": _defined(sweep.recall[level]),
        "f1": _defined(sweep.f1[level]),
        "hits": hits,
        "false": int(sweep.false[level]),
        "missed": sweep.boxes - hits,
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
