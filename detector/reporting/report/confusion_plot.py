"""The confusion matrix, cut down to the classes that matter where there are many."""

from collections import Counter
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from detector.evaluation.analysis.analyze import NOTHING
from detector.evaluation.columns import Rows
from detector.reporting.report.canvas import BLUE, INK, RED, WIDTH, chart, plain_text, widest

_MOST_CLASSES = 14
_EMPTY = 0.97
"""The brightness of a cell with nothing in it."""


def confusion_plot(counts: Counter[tuple[int, int]], name: Callable[[int], str]) -> Axes:
    shown, others = _most_confused(counts)
    names = [*map(name, shown), *["(others)"] * bool(others)]
    rows, columns = [*names, "(background)"], [*names, "(missed)"]
    title = f"Confusion: the {len(shown)} classes with the most errors" if others else "Confusion matrix"
    left, bottom = widest(rows) + 0.45, 0.71 * widest(columns) + 0.45
    side = WIDTH - left - 0.25
    size = WIDTH, side + bottom + 0.52
    axes = chart(title, "detected", "true", size=size, left=left, right=0.25, bottom=bottom)
    _cells(axes, _matrix(counts, shown, others), len(shown), side)
    gap, slanted = len(rows) / 50, {"rotation": 45, "rotation_mode": "anchor", **plain_text()}
    for i, (row, column) in enumerate(zip(rows, columns, strict=True)):
        axes.text(-gap, i + 0.5, row, ha="right", va="center", **plain_text())
        axes.text(i + 0.5, len(rows) + gap, column, ha="right", va="center", **slanted)
    return axes


def _most_confused(counts: Counter[tuple[int, int]]) -> tuple[list[int], set[int]]:
    """The classes that get a row of their own, and those that share one."""
    errors: Counter[int] = Counter()
    for (true, detected), count in counts.items():
        for label in {true, detected} - {NOTHING}:
            errors[label] += count * (true != detected)
    ranked = [label for label, _ in errors.most_common()]
    return sorted(ranked[:_MOST_CLASSES]), set(ranked[_MOST_CLASSES:])


def _matrix(counts: Counter[tuple[int, int]], shown: list[int], others: set[int]) -> Rows:
    """The others' hits are left out, since they would share a cell with their mix-ups."""
    last = len(shown) + bool(others)
    place = {label: i for i, label in enumerate(shown)} | dict.fromkeys(others, len(shown)) | {NOTHING: last}
    matrix = np.zeros((last + 1, last + 1), np.int64)
    for (true, detected), count in counts.items():
        if true != detected or true not in others:
            matrix[place[true], place[detected]] += count
    return matrix


def _cells(axes: Axes, matrix: Rows, classes: int, side: float) -> None:
    """Hits in blue and errors in red, the deeper the larger their share of the row."""
    depth = np.sqrt(matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1))
    hits = np.diag(np.arange(len(matrix)) < classes)
    colours = np.where(hits[..., None], to_rgb(BLUE), to_rgb(RED))
    axes.pcolormesh(_EMPTY + depth[..., None] * (colours - _EMPTY), edgecolors="white", linewidth=1)
    axes.set(xticks=[], yticks=[], ylim=(len(matrix), 0))
    size = min(11, 100 * side / len(matrix) / max(len(str(matrix.max())), 3))
    for (row, column), count in np.ndenumerate(matrix):
        if count:
            ink = "white" if depth[row, column] > 0.72 else INK
            axes.text(column + 0.5, row + 0.5, str(count), color=ink, size=size, ha="center", va="center")
