"""Plots of a run over time, from the rows of `metrics.jsonl`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from detector.evaluation.columns import Floats
from detector.reporting.report.canvas import BLUE, GREEN, ORANGE, PALETTE, chart, legend, png

History = Sequence[Mapping[str, Any]]

_MOST_POINTS = 200
_FEW_POINTS = 30
_LEGEND_WIDTH = 1.15


def history_plots(history: History) -> dict[str, bytes]:
    """PNGs by name. A plot with nothing to show is left out."""
    # Without the L1 term, which starts in mid-run and which the validation loss lacks.
    rows = [
        {**row, "loss": row["loss"] - (row.get("l1_loss") or 0)}
        for row in history
        if row.get("loss") is not None
    ]
    losses = [
        ("training", _series(rows, "loss"), BLUE, 1.8),
        ("validation", _series(history, "val_loss"), ORANGE, 1.8),
        ("box", _series(rows, "iou_loss"), PALETTE[4], 0.8),
        ("objectness", _series(rows, "obj_loss"), PALETTE[5], 0.8),
        ("class", _series(rows, "cls_loss"), PALETTE[9], 0.8),
    ]
    aps = [("AP", _series(history, "ap"), BLUE, 1.8), ("AP50", _series(history, "ap50"), GREEN, 1.8)]
    plots = {"loss": _plot("Loss", losses), "ap": _plot("AP on the validation images", aps)}
    return {name: png(axes) for name, axes in plots.items() if axes}


def _plot(title: str, lines: list[tuple[str, Floats, str, float]]) -> Axes | None:
    if not (lines := [line for line in lines if len(line[1])]):
        return None
    axes, entries = chart(title, "step", left=0.55, right=_LEGEND_WIDTH), []
    for name, points, colour, width in lines:
        marker = "o" if len(points) <= _FEW_POINTS else None
        [line] = axes.plot(*points.T, color=colour, linewidth=width, marker=marker, markersize=2 * width)
        entries.append((line, name))
    legend(axes, entries)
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
