"""Plots of one evaluation. Each stays readable however many classes there are."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from detector.evaluation.analysis.analyze import Analysis
from detector.evaluation.analysis.thresholds import THRESHOLDS
from detector.evaluation.columns import Floats
from detector.evaluation.precision import RECALLS
from detector.evaluation.scores import Scores
from detector.reporting.report import canvas
from detector.reporting.report.canvas import BLUE, INK, MUTED, PALETTE, RED, WIDTH, chart, plain_text, widest
from detector.reporting.report.confusion_plot import confusion_plot

_Namer = Callable[[int], str]

_MOST_FAINT_LINES = 80
_MOST_BARS = 30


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
        "confusion": confusion_plot(confusion, name),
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
    size, margin = (WIDTH, 0.95 + 0.24 * len(shown)), widest(map(name, shown)) + 0.25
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
        axes.text(-gap, row, name, ha="right", va="center", **plain_text())
        axes.text(value + gap, row, f"{value:.3f}", va="center", **plain_text())


def _precision_recall(analysis: Analysis, name: _Namer) -> Axes:
    labels, curves = analysis.labelled.tolist(), analysis.curves[analysis.labelled]
    legend_width = widest(["each class", *map(name, labels if len(labels) <= len(PALETTE) else ())])
    axes = _unit_square(chart("Precision and recall", "recall", "precision", right=legend_width + 0.55))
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
