"""A dataset in words: the short form that precedes training, and the full one of `detector check`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detector.datasets.checks import repeated_boxes, repeated_images
from detector.datasets.index import Dataset, Index
from detector.datasets.problems import Kind, Problem
from detector.errors import some_of
from detector.structures import Size
from detector.text import printable

TINY_BOX = 4
"""Pixels at the input size: half the finest stride, below which a box is seldom learned."""

_SIDE_EDGES = (0, TINY_BOX, 8, 16, 32, 96)


def summarize(dataset: Dataset, input_size: Size) -> list[str]:
    """A few lines: the layout, what each split holds, and a count of everything that deserves a look."""
    problems = [*dataset.problems, *repeated_images(dataset.splits, thorough=False)]
    lines = overview(dataset) + _cautions(dataset, input_size)
    lines += [f"  {_headline(kind, total)}" for kind, total in _totals(problems).items()]
    if problems:
        lines.append("  `detector check` names the files.")
    return [printable(line) for line in lines]


def audit(dataset: Dataset) -> Dataset:
    """The dataset with the problems that take too long to look for before every run."""
    found = (*repeated_boxes(dataset.splits), *repeated_images(dataset.splits, thorough=True))
    return replace(dataset, problems=dataset.problems + found)


def describe(dataset: Dataset, input_size: Size, examples: int | None) -> list[str]:
    """Everything, with up to `examples` files for each kind of problem."""
    counts = {split: _per_class(index) for split, index in dataset.splits.items()}
    sides = {split: _side_counts(index, input_size) for split, index in dataset.splits.items()}
    lines = [
        *overview(dataset),
        "",
        *_table("Boxes by class", dataset.classes, counts),
        "",
        *_table(f"Shorter side at {input_size[0]} × {input_size[1]}", _side_names(), sides),
        "",
        *(line.strip() for line in _cautions(dataset, input_size)),
        *list_problems(dataset.problems, examples),
    ]
    if not dataset.problems:
        lines.append("Nothing needed repair.")
    return [printable(line) for line in lines]


def list_problems(problems: Sequence[Problem], examples: int | None) -> list[str]:
    lines = []
    for kind, total in _totals(problems).items():
        found = [problem for problem in problems if problem.kind is kind]
        lines.append(_headline(kind, total))
        for problem in found[:examples]:
            times = f" ({problem.times:,})" if problem.times > 1 else ""
            lines.append("  " + ": ".join(filter(None, (problem.file, problem.detail))) + times)
        if examples is not None and len(found) > examples:
            lines.append(f"  and {len(found) - examples:,} more")
    return [printable(line) for line in lines]


def as_json(dataset: Dataset, input_size: Size) -> dict[str, Any]:
    return {
        "layout": dataset.layout,
        "root": str(dataset.root),
        "classes": list(dataset.classes),
        "splits": {
            split: {
                "images": len(index),
                "boxes": len(index.boxes),
                "background_images": _background(index),
                "per_class": dict(zip(dataset.classes, _per_class(index).tolist(), strict=True)),
                "shorter_side": dict(
                    zip(_side_names(), _side_counts(index, input_size).tolist(), strict=True)
                ),
            }
            for split, index in dataset.splits.items()
        },
        "problems": [
            {
                "kind": problem.kind.name.lower(),
                "message": problem.kind.value,
                "split": problem.split,
                "file": problem.file,
                "detail": problem.detail,
                "count": problem.times,
            }
            for problem in dataset.problems
        ],
    }


def overview(dataset: Dataset) -> list[str]:
    classes = _counted(len(dataset.classes), "class")
    lines = [printable(f"{dataset.layout} data in {dataset.root}: {classes} ({some_of(dataset.classes)})")]
    for split, index in dataset.splits.items():
        extras = {
            "background image": _background(index),
            "crowd box": int(index.crowd.sum()),
            "difficult box": int(index.difficult.sum()),
        }
        line = f"  {split}: {_counted(len(index), 'image')}, {_counted(len(index.boxes), 'box')}"
        line += "".join(f", {_counted(total, noun)}" for noun, total in extras.items() if total)
        if split == "val" and dataset.held_out:
            line += "; held out of train by file name, as there is no validation split"
        lines.append(line)
    return lines


def _cautions(dataset: Dataset, input_size: Size) -> list[str]:
    train, lines = dataset.splits.get("train"), []
    if train is None:
        return []
    if tiny := _side_counts(train, input_size)[0]:
        lines.append(
            f"  training boxes under {TINY_BOX} pixels at {input_size[0]} × {input_size[1]}: {tiny:,} "
            f"({tiny / len(train.boxes):.1%}), hard to learn without a larger input_size"
        )
    if unseen := [name for name, total in zip(train.classes, _per_class(train), strict=True) if not total]:
        lines.append(f"  classes without training boxes: {len(unseen):,} ({some_of(unseen)})")
    return lines


def _totals(problems: Iterable[Problem]) -> dict[Kind, int]:
    totals = Counter[Kind]()
    for problem in problems:
        totals[problem.kind] += problem.times
    return {kind: totals[kind] for kind in Kind if totals[kind]}


def _headline(kind: Kind, total: int) -> str:
    what, _, outcome = kind.value.partition(": ")
    return f"{what}: {total:,}, {outcome}"


def _counted(total: int, noun: str) -> str:
    return f"{total:,} {noun}" + ("" if total == 1 else "es" if noun.endswith(("s", "x")) else "s")


def _background(index: Index) -> int:
    return int(np.count_nonzero(np.diff(index.offsets) == 0))


def _per_class(index: Index) -> NDArray[np.int64]:
    return np.bincount(index.labels, minlength=len(index.classes))


def _side_counts(index: Index, input_size: Size) -> NDArray[np.int64]:
    """How many boxes have their shorter side in each band, once their image is fitted to the input."""
    scale = (np.array(input_size) / index.sizes).min(axis=1)[index.owners()]
    sides = (index.boxes[:, 2:] - index.boxes[:, :2]).min(axis=1) * scale
    return np.bincount(np.digitize(sides, _SIDE_EDGES[1:]), minlength=len(_SIDE_EDGES))


def _side_names() -> list[str]:
    return [*(f"{low}–{high} px" for low, high in pairwise(_SIDE_EDGES)), f"{_SIDE_EDGES[-1]} px and up"]


def _table(title: str, rows: Sequence[str], columns: dict[str, NDArray[np.int64]]) -> list[str]:
    labels = [title, *(f"  {printable(row)}" for row in rows)]
    cells = [[name, *(f"{value:,}" for value in values)] for name, values in columns.items()]
    width = max(map(len, labels))
    return [f"{label:<{width}}" + "".join(f"{c[i]:>12}" for c in cells) for i, label in enumerate(labels)]
