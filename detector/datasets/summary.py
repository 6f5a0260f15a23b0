"""A dataset in words: the short form that precedes training, and the full one of `detector check`."""

import os
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detector.choices import DEFAULT_VAL_FRACTION
from detector.datasets.analysis.near_duplicates import NearDuplicate, find_near_duplicates
from detector.datasets.checks import repeated_boxes, repeated_images
from detector.datasets.holdout import hold_out, pooled_if_same
from detector.datasets.index import Dataset, Index
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of
from detector.images import Size
from detector.text import printable, table

MIN_BOX = 1
"""Pixels at the input size: training leaves out a box whose shorter side is no longer than this."""
TINY_BOX = 4
"""Pixels at the input size: half the finest stride, below which a box is seldom learned."""

_HELD_OUT = "held-out"
_ALWAYS_NAMED = (
    Kind.UNREAD_LABELS,
    Kind.UNREAD_SPLIT,
    Kind.CLASS_FIELD,
    Kind.ASSUMED_COLUMNS,
    Kind.UNUSED_FIELD,
)
"""Findings whose count alone would not tell what to do."""
_SIDE_EDGES = (0, TINY_BOX, 8, 16, 32, 96)


@dataclass(frozen=True)
class Audit:
    """A dataset, with the findings that take too long to look for before every run."""

    dataset: Dataset
    near_duplicates: list[NearDuplicate]
    compared: dict[str, int]
    """How many images of each split were compared with the training images."""
    hold_out: str = ""
    """What training does for want of a validation split, in words."""


def summarize(dataset: Dataset, input_size: Size) -> list[str]:
    """Return a few lines: the layout, what each split holds, and a count of all that deserves a look.

    Boxes are measured at `input_size`, the network's (height, width).
    """
    problems = [*dataset.problems, *repeated_images(dataset.splits, thorough=False)]
    lines = overview(dataset) + _cautions(dataset, input_size)
    for kind, total in _totals(problems).items():
        lines.append(f"  {_headline(kind, total)}")
        if kind in _ALWAYS_NAMED:
            lines += [f"  {line}" for line in _by_reason(p for p in problems if p.kind is kind)]
    if problems:
        lines.append("  `detector check` names the files.")
    return [printable(line) for line in lines]


def audit(dataset: Dataset) -> Audit:
    """Read every image, and look for repeated boxes, repeated images and near-duplicates across splits."""
    found = (*repeated_boxes(dataset.splits), *repeated_images(dataset.splits, thorough=True))
    others = dict(dataset.splits)
    train, pairs, plan = others.pop("train", None), [], ""
    if train is not None:
        lack = "There is no validation split"
        if "val" in others and (pooled := pooled_if_same(train, others["val"])):
            train, lack = pooled, "The validation split repeats the training split"
            del others["val"]
        if "val" not in others:
            try:
                train, others[_HELD_OUT] = hold_out(train, DEFAULT_VAL_FRACTION)
                plan = _about_the_hold_out(lack, train, others[_HELD_OUT])
            except DataError as error:
                plan = str(error)
        exact = {(problem.split, problem.file) for problem in found if problem.kind is Kind.LEAKED_IMAGE}
        pairs = [pair for pair in find_near_duplicates(train, others) if (pair.split, pair.file) not in exact]
    compared = {split: len(index) for split, index in others.items()}
    return Audit(replace(dataset, problems=dataset.problems + found), pairs, compared, plan)


def _about_the_hold_out(lack: str, train: Index, val: Index) -> str:
    if not len(val):
        return "These are pre-labels that nobody has changed: they can be extra_data, but validate nothing."
    return (
        f"{lack}: training will hold out {_counted(len(val), 'image')} (val_fraction) and train on {len(train):,}, "
        "keeping clips, scenes and copies together."
    )


def about_unlabelled_photos(dataset: Dataset) -> str:
    """Say how training could use the images that were left out for want of labels, if there are any."""
    kinds = Kind.UNLABELLED_IMAGE, Kind.UNREVIEWED_IMAGE
    found = [each for each in dataset.problems if each.kind in kinds and each.split not in ("val", "test")]
    if not found or "train" not in dataset.splits:
        return ""
    # A task that nobody has reviewed is known by its label file. Its image is taken to lie with the others.
    files = [
        each.file if each.kind is Kind.UNLABELLED_IMAGE else dataset.splits["train"].files[0]
        for each in found
    ]
    folder = os.path.commonpath({Path(dataset.root, file).parent for file in files})
    return printable(
        f"Training can also learn from the {_counted(sum(each.times for each in found), 'photo')} without labels: "
        f"add unlabelled={shlex.quote(folder)} and, best, a larger model as teacher=CKPT."
    )


def describe(report: Audit, input_size: Size, examples: int | None) -> list[str]:
    """Return the lines of the full report, with up to `examples` files for each kind of problem."""
    dataset = report.dataset
    counts = {split: _per_class(index) for split, index in dataset.splits.items()}
    sides = {split: _per_side(index, input_size) for split, index in dataset.splits.items()}
    lines = [
        *overview(dataset),
        "",
        *_table("Boxes by class", counts),
        "",
        *_table(f"Shorter side at {input_size[0]} × {input_size[1]}", sides),
        "",
        *(line.strip() for line in _cautions(dataset, input_size)),
        *list_problems(dataset.problems, examples),
    ]
    if not dataset.problems:
        lines.append("Nothing needed repair.")
    lines += _near_duplicates(report, examples)
    return [printable(line) for line in lines]


def list_problems(problems: Sequence[Problem], examples: int | None) -> list[str]:
    """Return a headline for each kind of problem, and under it up to `examples` files (None for all)."""
    lines = []
    for kind, total in _totals(problems).items():
        found = [problem for problem in problems if problem.kind is kind]
        lines.append(_headline(kind, total))
        lines += _first([_example(problem) for problem in found], examples)
    return [printable(line) for line in lines]


def as_json(report: Audit, input_size: Size) -> dict[str, Any]:
    """Return the report of `describe` as plain values, with every problem listed."""
    dataset = report.dataset
    splits = {
        split: {
            "images": len(index),
            "boxes": int((~index.crowd).sum()),
            "crowd_boxes": int(index.crowd.sum()),
            "background_images": _background(index),
            "per_class": _per_class(index),
            "shorter_side": _per_side(index, input_size),
            "too_small_to_train_on": int((_shorter_sides(index, input_size) <= MIN_BOX).sum()),
        }
        for split, index in dataset.splits.items()
    }
    problems = [
        {
            "kind": kind.name.lower(),
            "message": kind.value,
            "split": split,
            "file": file,
            "detail": detail,
            "count": times,
        }
        for kind, file, detail, times, split in dataset.problems
    ]
    header = {"layout": dataset.layout, "root": str(dataset.root), "classes": list(dataset.classes)}
    pairs = [pair._asdict() | {"similarity": round(pair.similarity, 3)} for pair in report.near_duplicates]
    return {**header, "splits": splits, "problems": problems, "near_duplicates": pairs}


def overview(dataset: Dataset) -> list[str]:
    """Return a line about the dataset, and one for each split."""
    classes = _counted(len(dataset.classes), "class")
    lines = [printable(f"{dataset.layout} data in {dataset.root}: {classes} ({some_of(dataset.classes)})")]
    for split, index in dataset.splits.items():
        extras = {
            "background image": _background(index),
            "crowd box": int(index.crowd.sum()),
            "difficult box": int((index.difficult & ~index.crowd).sum()),
        }
        line = f"  {split}: {_counted(len(index), 'image')}, {_counted(int((~index.crowd).sum()), 'box')}"
        line += "".join(f", {_counted(total, noun)}" for noun, total in extras.items() if total)
        if split == "val" and dataset.fold:
            line += "; fold {} of {}".format(*dataset.fold)
        elif split == "val" and dataset.held_out:
            held_out = len(dataset.held_out_files())
            if held_out == len(index):
                line += "; held out of train, as there is no separate validation split"
            else:
                line += f"; {held_out:,} held out of train, in folders without a separate validation split"
        lines.append(line)
    return lines


def _cautions(dataset: Dataset, input_size: Size) -> list[str]:
    """Say which boxes and classes the model will not learn, or hardly."""
    train, lines = dataset.splits.get("train"), []
    if train is None:
        return []
    sides = _shorter_sides(train, input_size)
    left_out, tiny = sides <= MIN_BOX, (sides > MIN_BOX) & (sides < TINY_BOX)
    for found, size, outcome in [
        (left_out, f"of {MIN_BOX} pixel or less", "left out of training unless augmentation enlarges them"),
        (tiny, f"of {MIN_BOX} to {TINY_BOX} pixels", "hard to learn"),
    ]:
        if found.any():
            lines.append(
                f"  training boxes {size} at {input_size[0]} × {input_size[1]}: {found.sum():,} "
                f"({found.mean():.1%}), {outcome}; raise input_size, or use train_on_crops"
            )
    if unseen := [name for name, total in _per_class(train).items() if not total]:
        lines.append(f"  classes without training boxes: {len(unseen):,} ({some_of(unseen)})")
    spellings = Counter(map(_without_case, dataset.classes))
    if alike := [name for name in dataset.classes if spellings[_without_case(name)] > 1]:
        lines.append(
            f"  classes that differ only in letter case, and are learned apart: {some_of(alike, 10)}"
        )
    return lines


def _without_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _near_duplicates(report: Audit, examples: int | None) -> list[str]:
    """Say how much of each split is nearly the same as training images, and show some pairs."""
    lines = []
    for split, total in report.compared.items():
        if pairs := [pair for pair in report.near_duplicates if pair.split == split]:
            lines.append(
                f"{split} images that are near-duplicates of training images (resized or recompressed copies, "
                f"neighbouring video frames): {len(pairs):,} of {total:,}, which flatters AP; "
                "training leaves out the copies, and also gives the AP without the rest"
            )
            lines += _first([f"{pair.file}: like {pair.train_file}" for pair in pairs], examples)
    return lines


def _example(problem: Problem) -> str:
    times = f" ({problem.times:,})" if problem.times > 1 else ""
    return ": ".join(filter(None, (problem.file, problem.detail))) + times


def _by_reason(problems: Iterable[Problem]) -> list[str]:
    """Return a line for each of the first ten reasons, with a few of its files."""
    files = defaultdict(list)
    for problem in problems:
        files[problem.detail].append(problem.file)
    return _first([f"{some_of(some, 3)}: {reason}" for reason, some in files.items()], 10)


def _first(lines: list[str], most: int | None) -> list[str]:
    """Indent up to `most` of the lines (None for all), and count the rest."""
    shown = [f"  {line}" for line in lines[:most]]
    if len(shown) < len(lines):
        shown.append(f"  and {len(lines) - len(shown):,} more")
    return shown


def _totals(problems: Iterable[Problem]) -> dict[Kind, int]:
    totals = Counter[Kind]()
    for problem in problems:
        totals[problem.kind] += problem.times
    return {kind: totals[kind] for kind in Kind if totals[kind]}


def _headline(kind: Kind, total: int) -> str:
    what, _, outcome = kind.value.partition(": ")
    return f"{what}: {total:,}, {outcome}"


def _counted(total: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "x")) else "s")
    return f"{total:,} {noun if total == 1 else plural}"


def _background(index: Index) -> int:
    return int(np.count_nonzero(np.diff(index.offsets) == 0))


def _per_class(index: Index) -> dict[str, int]:
    totals = np.bincount(index.labels[~index.crowd], minlength=len(index.classes))
    return dict(zip(index.classes, totals.tolist(), strict=True))


def _shorter_sides(index: Index, input_size: Size) -> NDArray[np.float64]:
    """Return (boxes,) lengths in input pixels, as training sees them: without crowds, clipped, then fitted."""
    index = index.keep_boxes(~index.crowd)
    sizes = index.sizes[index.owners()]
    boxes = index.boxes.clip(0, sizes[:, [1, 0, 1, 0]])
    return (boxes[:, 2:] - boxes[:, :2]).min(axis=1) * (np.array(input_size) / sizes).min(axis=1)


def _per_side(index: Index, input_size: Size) -> dict[str, int]:
    """Count the boxes whose shorter side lies in each band."""
    bands = [*(f"{low}–{high} px" for low, high in pairwise(_SIDE_EDGES)), f"{_SIDE_EDGES[-1]} px and up"]
    totals, _ = np.histogram(_shorter_sides(index, input_size), [*_SIDE_EDGES, np.inf])
    return dict(zip(bands, totals.tolist(), strict=True))


def _table(title: str, counts: dict[str, dict[str, int]]) -> list[str]:
    """Lay out each split's counts as a column."""
    names = next(iter(counts.values()))
    rows = [[f"  {name}", *(f"{column[name]:,}" for column in counts.values())] for name in names]
    return table([[title, *counts], *rows]).splitlines()
