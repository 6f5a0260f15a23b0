"""The report's plots, of one evaluation and of a run over time. Each stays readable with any number of classes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.ticker import EngFormatter, MaxNLocator

from detector.evaluation.analysis.analyze import NOTHING, THRESHOLDS, Analysis
from detector.evaluation.analysis.matching import RECALLS
from detector.evaluation.comparison import Comparison
from detector.evaluation.report import canvas
from detector.evaluation.report.canvas import BLUE, GREEN, INK, MUTED, ORANGE, PALETTE, RED, WIDTH, chart
from detector.evaluation.results import Floats, Ints
from detector.evaluation.scores import Scores

History = Sequence[Mapping[str, Any]]
"""The rows of `metrics.jsonl`."""
_Namer = Callable[[int], str]

_MOST_FAINT_LINES = 80
_MOST_BARS = 30
_UNIT_SQUARE = {"xlim": (0, 1.005), "ylim": (-0.01, 1.02)}
_MOST_CONFUSED = 14
_EMPTY = 0.97
"""The brightness of a cell with nothing in it."""
_MOST_POINTS = 200
_FEW_POINTS = 30
_LEGEND_WIDTH = 1.15


def evaluation_plots(
    analysis: Analysis, scores: Scores, confusion: Counter[tuple[int, int]]
) -> dict[str, bytes]:
    """Return the plots of one split as PNGs by name. There are none without ground truth."""
    if not len(analysis.labelled):
        return {}
    classes = analysis.index.classes
    return {
        "classes": _with_key(classes, partial(_ap_by_class, analysis, scores)),
        "precision-recall": _with_key(classes, partial(_precision_recall, analysis)),
        "f1": canvas.png(_f1(analysis)),
        "thresholds": _with_key(classes, partial(_f1_by_class, analysis)),
        "errors": canvas.png(_errors(analysis)),
        "confusion": _with_key(classes, partial(_confusion, confusion)),
    }


def _with_key(classes: Sequence[str], plot: Callable[[_Namer], Axes]) -> bytes:
    names = canvas.Names(classes)
    axes = plot(names)
    return canvas.png(axes, names.key)


def _ap_by_class(analysis: Analysis, scores: Scores, name: _Namer) -> Axes:
    aps = [scores.per_class[each] or 0 for each in analysis.index.classes]
    shown, title = sorted(analysis.labelled.tolist(), key=lambda label: -aps[label]), "AP by class"
    if len(shown) > _MOST_BARS:
        half = _MOST_BARS // 2
        title = f"AP of the best and the worst {half} of {len(shown):,} classes"
        shown = shown[:half] + shown[-half:]
    size, margin = (WIDTH, 0.95 + 0.24 * len(shown)), canvas.widest(map(name, shown)) + 0.25
    axes = chart(title, size=size, left=margin, right=0.55, bottom=0.35)
    _bars(axes, [(name(label), aps[label]) for label in shown], BLUE, longest=1)
    return axes


def _errors(analysis: Analysis) -> Axes:
    axes = chart("AP50 lost to each kind of error", size=(WIDTH, 3), left=1.05, right=0.55, bottom=0.35)
    bars = [(kind.name.capitalize(), lost) for kind, lost in analysis.ap_lost.items()]
    _bars(axes, bars, RED, longest=max(*analysis.ap_lost.values(), 0.01))
    return axes


def _bars(axes: Axes, bars: list[tuple[str, float]], colour: str, longest: float) -> None:
    axes.barh(range(len(bars)), [value for _, value in bars], height=0.62, color=colour)
    axes.set(xlim=(0, longest), ylim=(len(bars) - 0.5, -0.5), yticks=[])
    gap = longest / 70
    for row, (name, value) in enumerate(bars):
        axes.text(-gap, row, name, ha="right", va="center", **canvas.plain_text())
        axes.text(value + gap, row, f"{value:.3f}", va="center", **canvas.plain_text())


def _precision_recall(analysis: Analysis, name: _Namer) -> Axes:
    labels, curves = analysis.labelled.tolist(), analysis.curves[analysis.labelled]
    legend_width = canvas.widest(["each class", *map(name, labels if len(labels) <= len(PALETTE) else ())])
    axes = chart("Precision and recall", "recall", "precision", right=legend_width + 0.55)
    axes.set(**_UNIT_SQUARE)
    entries: list[tuple[Any, str]] = []
    if len(labels) <= len(PALETTE):
        for label, curve, colour in zip(labels, curves, PALETTE, strict=False):
            entries.append((_line(axes, RECALLS, curve, colour, 2 if len(labels) == 1 else 1.1), name(label)))
    else:
        some = curves[:: -(-len(curves) // _MOST_FAINT_LINES)]
        lines = [np.column_stack([RECALLS, curve]) for curve in some]
        faint = axes.add_collection(LineCollection(lines, color=BLUE, alpha=0.22, linewidth=0.7))
        entries.append((faint, "each class" if len(some) == len(curves) else "a sample"))
    if len(labels) > 1:
        entries.insert(0, (_line(axes, RECALLS, curves.mean(axis=0), INK, 2.2), "mean"))
    canvas.legend(axes, entries)
    return axes


def _f1(analysis: Analysis) -> Axes:
    title = "Choosing a confidence threshold" if analysis.chooses else "By confidence threshold"
    axes = chart(title, "confidence threshold", left=0.5, right=1.25)
    axes.set(**_UNIT_SQUARE)
    sweep = analysis.overall
    entries = [
        (_line(axes, THRESHOLDS, sweep.f1, INK, 2.2), "F1"),
        (_line(axes, THRESHOLDS, sweep.precision, BLUE, 1.3), "precision"),
        (_line(axes, THRESHOLDS, sweep.recall, ORANGE, 1.3), "recall"),
    ]
    if not analysis.is_default:
        mark = axes.axvline(analysis.threshold, color=MUTED, linewidth=1, linestyle=(0, (2, 2)))
        point = analysis.threshold, sweep.f1[analysis.level]
        axes.plot(*point, "o", color=INK, markeredgecolor="white", markersize=8)
        entries.append((mark, f"common: {analysis.threshold:.2f}"))
    canvas.legend(axes, entries)
    return axes


def _f1_by_class(analysis: Analysis, name: _Namer) -> Axes:
    """Plot each class's F1, with a dot at its threshold. Of many classes, those whose thresholds stand out most."""
    distance = abs(analysis.levels - analysis.level)
    shown = sorted(sorted(analysis.labelled.tolist(), key=lambda label: -distance[label])[: len(PALETTE)])
    is_whole = len(shown) == len(analysis.labelled)
    title = "Thresholds by class" if is_whole else f"The {len(shown)} thresholds farthest from the common one"
    captions = [f"{THRESHOLDS[analysis.levels[label]]:.2f} {name(label)}" for label in shown]
    axes = chart(title, "confidence threshold", "F1", right=canvas.widest(captions) + 0.55)
    axes.set(**_UNIT_SQUARE)
    axes.axvline(analysis.threshold, color=MUTED, linewidth=1, linestyle=(0, (2, 2)))
    entries = []
    for label, caption, colour in zip(shown, captions, PALETTE, strict=False):
        f1, level = analysis.by_class[label].f1, analysis.levels[label]
        entries.append((_line(axes, THRESHOLDS, f1, colour, 1.3), caption))
        axes.plot(THRESHOLDS[level], f1[level], "o", color=colour, markeredgecolor="white", markersize=8)
    canvas.legend(axes, entries)
    return axes


def _line(axes: Axes, x: Floats, y: Floats, colour: str, width: float) -> Any:
    return axes.plot(x, y, color=colour, linewidth=width)[0]


def _confusion(counts: Counter[tuple[int, int]], name: _Namer) -> Axes:
    """Plot the confusion matrix, cut down to the classes with the most errors where there are many."""
    shown, others = _most_confused(counts)
    names = [name(label) for label in shown] + (["(others)"] if others else [])
    rows, columns = [*names, "(background)"], [*names, "(missed)"]
    title = f"Confusion: the {len(shown)} classes with the most errors" if others else "Confusion matrix"
    left, bottom = canvas.widest(rows) + 0.45, 0.71 * canvas.widest(columns) + 0.45
    side = WIDTH - left - 0.25
    size = WIDTH, side + bottom + 0.52
    axes = chart(title, "detected", "true", size=size, left=left, right=0.25, bottom=bottom)
    _cells(axes, _matrix(counts, shown, others), len(shown), side)
    gap, slanted = len(rows) / 50, {"rotation": 45, "rotation_mode": "anchor", **canvas.plain_text()}
    for i, (row, column) in enumerate(zip(rows, columns, strict=True)):
        axes.text(-gap, i + 0.5, row, ha="right", va="center", **canvas.plain_text())
        axes.text(i + 0.5, len(rows) + gap, column, ha="right", va="center", **slanted)
    return axes


def _most_confused(counts: Counter[tuple[int, int]]) -> tuple[list[int], set[int]]:
    """The classes that get a row of their own, and those that share one."""
    errors: Counter[int] = Counter()
    for (true, detected), count in counts.items():
        for label in {true, detected} - {NOTHING}:
            errors[label] += 0 if true == detected else count
    ranked = [label for label, _ in errors.most_common()]
    return sorted(ranked[:_MOST_CONFUSED]), set(ranked[_MOST_CONFUSED:])


def _matrix(counts: Counter[tuple[int, int]], shown: list[int], others: set[int]) -> Ints:
    """The others' true positives are left out, since they would share a cell with their mix-ups."""
    last = len(shown) + bool(others)
    place = {label: i for i, label in enumerate(shown)} | dict.fromkeys(others, len(shown)) | {NOTHING: last}
    matrix = np.zeros((last + 1, last + 1), np.int64)
    for (true, detected), count in counts.items():
        if true != detected or true not in others:
            matrix[place[true], place[detected]] += count
    return matrix


def _cells(axes: Axes, matrix: Ints, classes: int, side: float) -> None:
    """Draw true positives in blue and errors in red, the deeper the larger their share of the row."""
    depth = np.sqrt(matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1))
    diagonal = np.diag(np.arange(len(matrix)) < classes)
    colours = np.where(diagonal[..., None], to_rgb(BLUE), to_rgb(RED))
    axes.pcolormesh(_EMPTY + depth[..., None] * (colours - _EMPTY), edgecolors="white", linewidth=1)
    axes.set(xticks=[], yticks=[], ylim=(len(matrix), 0))
    size = min(11, 100 * side / len(matrix) / max(len(str(matrix.max())), 3))
    for (row, column), count in np.ndenumerate(matrix):
        if count:
            ink = "white" if depth[row, column] > 0.72 else INK
            axes.text(column + 0.5, row + 0.5, str(count), color=ink, size=size, ha="center", va="center")


def history_plots(history: History) -> dict[str, bytes]:
    """Return the plots of loss and mAP by step as PNGs by name. One with nothing to show is left out."""
    # Without the L1 term, which starts in mid-run and which the validation loss lacks.
    trained = [row for row in history if row.get("loss") is not None]
    rows = [{**row, "loss": row["loss"] - (row.get("l1_loss") or 0)} for row in trained]
    losses = [
        ("training", _series(rows, "loss"), BLUE, 1.8),
        ("validation", _series(history, "val_loss"), ORANGE, 1.8),
        ("box", _series(rows, "iou_loss"), PALETTE[4], 0.8),
        ("objectness", _series(rows, "obj_loss"), PALETTE[5], 0.8),
        ("class", _series(rows, "cls_loss"), PALETTE[9], 0.8),
    ]
    aps = [("mAP", _series(history, "ap"), BLUE, 1.8), ("AP50", _series(history, "ap50"), GREEN, 1.8)]
    plots = {"loss": _over_time("Loss", losses), "ap": _over_time("mAP on the validation images", aps)}
    return {name: canvas.png(axes) for name, axes in plots.items() if axes}


def comparison_plots(comparison: Comparison) -> dict[str, bytes]:
    """Return the plots of a comparison as PNGs by name, with one colour for each model."""
    models = list(zip(comparison.models, PALETTE, strict=False))
    title = f"Precision and recall at an {comparison.task.overlap_name} of 0.5"
    curves = chart(title, "recall", "mean precision", right=0.75)
    curves.set(**_UNIT_SQUARE)
    canvas.legend(curves, [(_line(curves, RECALLS, m.precision_curve, c, 1.8), m.name) for m, c in models])
    plots: dict[str, Axes | None] = {"precision-recall": curves}
    for name, key, title in (("ap", "ap", "Validation mAP"), ("loss", "val_loss", "Validation loss")):
        plots[name] = _over_time(title, [(m.name, _series(m.history, key), c, 1.8) for m, c in models])
    drawn, names = (
        {name: canvas.png(axes) for name, axes in plots.items() if axes},
        canvas.Names([*comparison.boxes]),
    )
    if classes := _classes_compared(comparison, names):
        drawn["classes"] = canvas.png(classes, names.key)
    return drawn


def _classes_compared(comparison: Comparison, name: _Namer) -> Axes | None:
    """Plot a row for each class, with a dot for each model that knows it. The largest changes come first."""
    classes = list(comparison.boxes)
    aps = np.array([[model.per_class.get(each) for model in comparison.models] for each in classes], float)
    scored = np.flatnonzero(~np.isnan(aps).all(axis=1))
    if not len(scored):
        return None
    shown = scored[np.argsort(-np.ptp(np.nan_to_num(aps[scored]), axis=1), kind="stable")][:_MOST_BARS]
    names = [*map(name, shown)]
    title = "AP by class" if len(shown) == len(scored) else f"AP of the {len(shown)} classes that differ most"
    size = WIDTH, max(0.95 + 0.24 * len(shown), 2.2)
    axes = chart(title, size=size, left=canvas.widest(names) + 0.3, right=0.75, bottom=0.35)
    axes.set(xlim=(-0.02, 1.02), ylim=(len(shown) - 0.5, -0.5), yticks=[])
    rows, entries = np.arange(len(shown)), []
    axes.hlines(rows, np.nanmin(aps[shown], axis=1), np.nanmax(aps[shown], axis=1), color=MUTED, linewidth=1)
    for model, values, colour in zip(comparison.models, aps[shown].T, PALETTE, strict=False):
        entries.append((axes.plot(values, rows, "o", color=colour, markersize=6, alpha=0.85)[0], model.name))
    for row, text in enumerate(names):
        axes.text(-0.035, row, text, ha="right", va="center", **canvas.plain_text())
    canvas.legend(axes, entries)
    return axes


def _over_time(title: str, lines: list[tuple[str, Floats, str, float]]) -> Axes | None:
    if not (lines := [line for line in lines if len(line[1])]):
        return None
    axes, entries = chart(title, "step", left=0.55, right=_LEGEND_WIDTH), []
    for name, points, colour, width in lines:
        marker = "o" if len(points) <= _FEW_POINTS else None
        [line] = axes.plot(*points.T, color=colour, linewidth=width, marker=marker, markersize=2 * width)
        entries.append((line, name))
    canvas.legend(axes, entries)
    values = np.concatenate([points[:, 1] for _, points, _, _ in lines])
    # One wild value, as at the start of a run, must not flatten the rest.
    top = min(values.max(), 4 * np.quantile(values, 0.9, method="lower") or np.inf)
    axes.set(xlim=(0, None), ylim=(0, 1.06 * top or 1))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes


def _series(rows: History, key: str) -> Floats:
    """(points, 2): step and value. In a long run each point is the mean of several rows."""
    points = np.array([(row["step"], row.get(key)) for row in rows], float).reshape(-1, 2)
    points = points[np.isfinite(points[:, 1])]
    if len(points) <= _MOST_POINTS:
        return points
    return np.array([part.mean(axis=0) for part in np.array_split(points, _MOST_POINTS)])
