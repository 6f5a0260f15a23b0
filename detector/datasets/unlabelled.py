"""Leaving out the images that nobody has labelled. As background, they would teach a model to miss their objects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from detector.datasets.checks import copies_of
from detector.datasets.discovery.draft import Draft
from detector.datasets.discovery.finder import before_upload, fold, places, stem
from detector.datasets.index import Index
from detector.datasets.problems import Kind, Problem

MAX_IMPLIED_BACKGROUND = 0.25
"""The share of a split up to which YOLO's images without a label file are background."""


def without_unlabelled(draft: Draft) -> Draft:
    """Return a merged draft without the images that have no label file or entry, each counted as a problem.

    A split with no boxes at all, such as a challenge's test set, teaches nothing and keeps its images.
    """
    index, left_out, others = draft.index, draft.unlabelled, []
    if draft.omitted:  # A supplement may have labelled some, and those that were skipped are counted already.
        skipped = (each.detail for each in draft.problems if each.kind is Kind.UNREVIEWED_IMAGE)
        files, names = set(index.files), {stem(before_upload(name)) for name in skipped}
        others = [
            file for file in draft.omitted if file not in files and stem(before_upload(file)) not in names
        ]
    if not len(index.boxes):
        left_out = [i for i in left_out if not index.sizes[i].all()]
    elif left_out and draft.implies_background and len(left_out) <= MAX_IMPLIED_BACKGROUND * len(index):
        labelled = index.files.select(np.flatnonzero(np.diff(index.offsets)))
        copies = copies_of(labelled, [index.files[i] for i in left_out])
        left_out = [i for i in left_out if index.files[i] in copies or not index.sizes[i].all()]
    problems = [
        Problem(Kind.UNLABELLED_IMAGE, file) for file in (*(index.files[i] for i in left_out), *others)
    ]
    return replace(draft.without(left_out), problems=draft.problems + problems)


def without_false_backgrounds(
    splits: Mapping[str, Index], problems: Sequence[Problem]
) -> tuple[dict[str, Index], list[Problem]]:
    """Leave out the images without boxes whose labels are in a file that was not read, and count them as such."""

    def key(file: str) -> tuple[str, ...]:
        return *places(file), fold(stem(stem(file)))  # The labels of a.jpg may be in a.jpg.txt.

    unread = {key(problem.file): problem.file for problem in problems if problem.kind is Kind.UNREAD_LABELS}
    if not unread:
        return dict(splits), list(problems)
    false = {problem.file: problem for problem in problems if problem.kind is Kind.FALSE_BACKGROUND}
    boxless = [(problem.split, problem.file) for problem in problems if problem.kind is Kind.UNLABELLED_IMAGE]
    for split, index in splits.items():
        if len(index.boxes):
            boxless += [
                (split, file) for file in index.files.select(np.flatnonzero(np.diff(index.offsets) == 0))
            ]
    for split, file in boxless:
        if labels := unread.get(key(file)):
            false.setdefault(file, Problem(Kind.FALSE_BACKGROUND, file, f"labelled in {labels}", split=split))
    if not false:
        return dict(splits), list(problems)
    kept = {}
    for split, index in splits.items():
        is_false = np.array([file in false for file in index.files], np.bool_) & (np.diff(index.offsets) == 0)
        kept[split] = index.select(~is_false)
    recounted = (Kind.UNLABELLED_IMAGE, Kind.FALSE_BACKGROUND)
    rest = [problem for problem in problems if problem.kind not in recounted or problem.file not in false]
    return kept, [*rest, *false.values()]
