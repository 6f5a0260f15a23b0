"""Plots of one evaluation. Each stays readable however many classes there are."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb

from detector.evaluation.analysis import NOTHING, Analysis
from detector.evaluation.columns import Floats
from detector.evaluation.precision import RECALLS
from detector.evaluation.scores import Scores
from detector.evaluation.thresholds import THRESHOLDS
from detector.reporting import canvas
from detector.reporting.canvas import BLUE, INK, MUTED, NAME_WIDTH, PALETTE, RED, WIDTH, chart, plain_text

_Namer = Callable[[int], str]

_MOST_FAINT_LINES = 80
_MOST_BARS = 30
_MOST_CONFUSED = 16


def evaluation_plots(
    analysis: Analysis, scores: Scores, confusion: Counter[tuple[int, int]]
) -> dict[str, bytes]:
    """PNGs by name; none without true boxes."""
    if not len(analysis.labelled):
        return {}
    name = cache(lambda label: canvas.short_name(analysis.index.classes[label], label))
    plots = {
        "classes": _ap_by_class(analysis, scores, name),
        "precision-recall": _precision_recall(analysis, name),
        "f1": _f1(analysis),
        "errors": _errors(analysis),
        "confusion": _confusion(confusion, name),
    }
    return {title: canvas.png(axes) for title, axes in plots.items()}


def _ap_by_class(analysis: Analysis, scores: Scores, name: _Namer) -> Axes:
    aps = {
        label: scores.per_class[analysis.index.classes[label]] or 0 for label in analysis.labelled.tolist()
    }
    shown, title = sorted(aps, key=lambda label: -aps[label]), "AP by class"
    if len(shown) > _MOST_BARS:
        half = _MOST_BARS // 2
        shown, title = (
            shown[:half] + shown[-half:],
            f"AP of the best and the worst {half} of {len(aps):,} classes",
        )
    axes = chart(
        title, size=(WIDTH, 0.95 + 0.24 * len(shown)), left=NAME_WIDTH + 0.25, right=0.55, bottom=0.35
    )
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
        axes.text(-gap, row, name, ha="right", va="center", **plain_text())
        axes.text(value + gap, row, f"{value:.3f}", va="center", **plain_text())


def _precision_recall(analysis: Analysis, name: _Namer) -> Axes:
    axes = _unit_square(chart("Precision and recall", "recall", "precision", right=NAME_WIDTH + 0.5))
    labels, curves = analysis.labelled.tolist(), analysis.curves[analysis.labelled]
    entries: list[tuple[Any, str]] = []
    if len(labels) <= len(PALETTE):
        for label, curve, colour in zip(labels, curves, PALETTE, strict=False):
            entries.append((_line(axes, RECALLS, curve, colour, 2 if len(labels) == 1 else 1.1), name(label)))
    else:
        some = curves[:: -(-len(curves) // _MOST_FAINT_LINES)]
        lines = [np.column_stack([RECALLS, curve]) for curve in some]
        faint = axes.add_collection(LineCollection(lines, color=BLUE, alpha=0.22, linewidth=0.7))
        entries.append((faint, "each class" if len(some) == len(curves) else f"{len(some)} of the classes"))
    if len(labels) > 1:
        entries.insert(0, (_line(axes, RECALLS, curves.mean(axis=0), INK, 2.2), "mean"))
    canvas.legend(axes, entries)
    return axes


def _f1(analysis: Analysis) -> Axes:
    axes = _unit_square(chart("Choosing a threshold", "confidence threshold", left=0.5, right=1.25))
    sweep = analysis.overall
    entries = [
        (_line(axes, THRESHOLDS, sweep.f1, INK, 2.2), "F1"),
        (_line(axes, THRESHOLDS, sweep.precision, BLUE, 1.3), "precision"),
        (_line(axes, THRESHOLDS, sweep.recall, canvas.ORANGE, 1.3), "recall"),
    ]
    if sweep.best is not None:
        mark = axes.axvline(analysis.threshold, color=MUTED, linewidth=1, linestyle=(0, (2, 2)))
        axes.plot(
            analysis.threshold, sweep.f1[sweep.best], "o", color=INK, markeredgecolor="white", markersize=8
        )
        entries.append((mark, f"best: {analysis.threshold:.2f}"))
    canvas.legend(axes, entries)
    return axes


def _unit_square(axes: Axes) -> Axes:
    axes.set(xlim=(0, 1.005), ylim=(-0.01, 1.02))
    return axes


def _line(axes: Axes, x: Floats, y: Floats, colour: str, width: float) -> Any:
    return axes.plot(x, y, color=colour, linewidth=width)[0]


def _confusion(counts: Counter[tuple[int, int]], name: _Namer) -> Axes:
    shown, others = _most_confused(counts)
    names = [*map(name, shown), *["(other classes)"] * bool(others)]
    place = (
        dict.fromkeys(others, len(shown))
        | {label: i for i, label in enumerate(shown)}
        | {NOTHING: len(names)}
    )
    matrix, right = np.zeros((2, len(names) + 1, len(names) + 1), int)
    for (true, detected), count in counts.items():
        if true != detected or true not in others:  # Among the others, only errors are of interest.
            (right if true == detected else matrix)[place[true], place[detected]] += count
    matrix += right

    title = f"Confusion: the {len(shown)} classes with the most errors" if others else "Confusion matrix"
    side, margin = WIDTH - NAME_WIDTH - 0.75, NAME_WIDTH + 0.5
    axes = chart(
        title,
        "detected",
        "true",
        size=(WIDTH, side + margin + 0.2),
        left=margin,
        right=0.25,
        bottom=margin - 0.32,
    )
    share = np.sqrt(matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1))
    colours = np.where(right[..., None] > 0, to_rgb(BLUE), to_rgb(RED))
    axes.pcolormesh(0.97 + share[..., None] * (colours - 0.97), edgecolors="white", linewidth=1)
    axes.set(xticks=[], yticks=[], ylim=(len(matrix), 0))
    size = min(11, 100 * side / len(matrix) / max(len(str(matrix.max())), 3.5))
    for (row, column), count in np.ndenumerate(matrix):
        if count:
            ink = "white" if share[row, column] > 0.7 else INK
            axes.text(column + 0.5, row + 0.5, str(count), color=ink, size=size, ha="center", va="center")
    gap, slanted = len(matrix) / 60, {"rotation": 45, "rotation_mode": "anchor", **plain_text()}
    for i, (true_name, seen_name) in enumerate(
        zip([*names, "(background)"], [*names, "(missed)"], strict=True)
    ):
        axes.text(-gap, i + 0.5, true_name, ha="right", va="center", **plain_text())
        axes.text(i + 0.5, len(matrix) + gap, seen_name, ha="right", va="center", **slanted)
    return axes


def _most_confused(counts: Counter[tuple[int, int]]) -> tuple[list[int], set[int]]:
    """The classes that get a row of their own, and those that share one."""
    errors: Counter[int] = Counter()
    for (true, detected), count in counts.items():
        for label in {true, detected} - {NOTHING}:
            errors[label] += count * (true != detected)
    ranked = [label for label, _ in errors.most_common()]
    return sorted(ranked[:_MOST_CONFUSED]), set(ranked[_MOST_CONFUSED:])
