"""Images and boxes that occur more than once."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from detector.datasets.index import Index, base_name
from detector.datasets.problems import Kind, Problem

_Entry = tuple[str, str]
"""A split and a file."""


def repeated_boxes(splits: Mapping[str, Index]) -> list[Problem]:
    problems = []
    for split, index in splits.items():
        rows = np.column_stack([index.owners(), index.labels, index.boxes])
        rows = rows[np.lexsort(rows.T)]
        repeats = rows[1:][(rows[1:] == rows[:-1]).all(axis=1)]
        images, counts = np.unique(repeats[:, 0].astype(np.int64), return_counts=True)
        for i, times in zip(images.tolist(), counts.tolist(), strict=True):
            problems.append(Problem(Kind.DUPLICATE_BOX, index.files[i], "", times, split))
    return problems


def repeated_images(splits: Mapping[str, Index], *, thorough: bool) -> list[Problem]:
    """Files with the same bytes. Unless `thorough`, only those that train and val both have a name for."""
    entries = [(split, file) for split, index in splits.items() for file in index.files]
    groups = [entries]
    if not thorough:
        groups = _refine(groups, base_name)
        groups = [group for group in groups if {"train", "val"} <= {split for split, _ in group}]
    # Each step reads more of fewer files.
    for key in (_size, _digest_of_start, _digest):
        groups = _refine(groups, key)
    problems = []
    for group in groups:
        first: dict[str, str] = {}
        for split, file in group:
            if split in first:
                problems.append(Problem(Kind.DUPLICATE_IMAGE, file, f"same as {first[split]}", split=split))
            elif split == "val" and "train" in first:
                problems.append(Problem(Kind.LEAKED_IMAGE, file, f"same as {first['train']}", split=split))
            first.setdefault(split, file)
    return problems


def _refine(groups: Iterable[list[_Entry]], key: Callable[[str], Hashable]) -> list[list[_Entry]]:
    """Split each group by `key`, and keep what is still alike. An unreadable file is like no other."""
    alike = defaultdict(list)
    for number, group in enumerate(groups):
        for entry in group:
            with suppress(OSError, ValueError):
                alike[number, key(entry[1])].append(entry)
    return [group for group in alike.values() if len(group) > 1]


def _size(file: str) -> int:
    return Path(file).stat().st_size


def _digest_of_start(file: str) -> bytes:
    with Path(file).open("rb") as stream:
        return hashlib.sha256(stream.read(8192)).digest()


def _digest(file: str) -> bytes:
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
