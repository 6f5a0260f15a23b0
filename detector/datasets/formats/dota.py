"""DOTA: a text file for each image, with a row of four corners, a class and a difficulty for each object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detector.datasets.discovery.draft import Draft, index_by_class_name
from detector.datasets.discovery.finder import stem
from detector.datasets.formats.output import (
    OutputSplit,
    format_number,
    require_plain_names,
    write_class_names,
    write_file,
)
from detector.datasets.formats.shapes import around_points
from detector.datasets.formats.sidecars import SidecarReader
from detector.datasets.formats.yolo import is_label_file
from detector.datasets.index import Dataset, Index, Record
from detector.datasets.parsing import class_name, number, read_lines
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError
from detector.tasks.rotated import Rotated

_HEADERS = ("imagesource", "gsd", "acquisition dates")
_DIFFICULTIES = ("0", "1", "2")
"""DOTA's own tool gives a 2 to an object that it cuts when it splits an image."""


@dataclass(frozen=True)
class DotaReader(SidecarReader):
    """Reads the label files of one split."""

    declared: tuple[str, ...]
    """Classes that come first, in this order. The rest follow alphabetically."""

    def label_files(self) -> Sequence[str]:
        return self.sidecars.gather(".txt", is_label_file).origins

    def read(self) -> Draft:
        """Read every file's rows. The corners are in pixels, and may run either way."""
        files, origins, watched = self.sidecars.gather(".txt", is_label_file)
        spellings = {_one_word(name): name for name in self.declared} | {name: name for name in self.declared}
        problems: list[Problem] = []
        records = [self._record(image, file, spellings, problems) for image, file in files]
        index = index_by_class_name(records, self.declared)
        unlabelled = [i for i, (_, file) in enumerate(files) if not file]
        return Draft(index, origins, watched, problems, named_by_labels=True, unlabelled=unlabelled)

    def _record(
        self, image: str, file: str | None, spellings: Mapping[str, str], problems: list[Problem]
    ) -> Record:
        """Return an image's record, with class names as its labels."""
        lines = read_lines(Path(file)) if file else []
        rows = [
            _row(line, f"{file}, line {at}")
            for at, line in lines
            if line.partition(":")[0].lower() not in _HEADERS
        ]
        rings = [ring for ring, _, _ in rows]
        if file and (slanted := sum(len({*ring[::2]}) > 2 or len({*ring[1::2]}) > 2 for ring in rings)):
            problems.append(Problem(Kind.BOX_FROM_POLYGON, file, times=slanted))
        return Record(
            image,
            (0, 0),
            [around_points(ring[::2], ring[1::2]) for ring in rings],
            [spellings.get(name, name) for _, name, _ in rows],
            stem(image),
            difficult=[is_difficult for _, _, is_difficult in rows],
            outlines=[[ring] for ring in rings] if self.wants_outlines else None,
        )


def _row(line: str, where: str) -> tuple[list[float], str, bool]:
    """Return an object's eight coordinates, its class and whether it is difficult, which a row may leave out."""
    words = line.split()
    has_difficulty = len(words) > 9 and words[-1] in _DIFFICULTIES
    name = words[8 : len(words) - has_difficulty]
    if not name or (name[1:] and not name[0].strip("0123456789.,+-")):
        raise DataError(
            f"{where} has {len(words)} entries. A row of DOTA's is x and y of four corners, a class, and 0 or 1 for "
            "difficult. Correct it."
        )
    ring = [number(word, where) for word in words[:8]]
    return ring, class_name(" ".join(name)), has_difficulty and words[-1] != "0"


def _one_word(name: str) -> str:
    return "-".join(name.split())


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write a file for each image, with the least rectangle around any outline of more than four corners.

    A row's class must be one word, so spaces become hyphens. `classes.txt` keeps the names as they were.
    """
    require_plain_names(dataset.classes, "DOTA")
    words = [*map(_one_word, dataset.classes)]
    if len(set(words)) < len(words):
        raise DataError(
            "DOTA writes hyphens for spaces, and two classes would become one. Rename one of them."
        )
    write_class_names(out, dataset.classes)
    # Without it, rows whose class is a number would pass for YOLO's. Not every program takes it.
    header = "" if all(word[0].isalpha() for word in words) else "imagesource:unknown\ngsd:null\n"
    for split in splits:
        index = split.index
        corners = _corners(index)
        for i, name in enumerate(split.file_names):
            lines = (
                f"{' '.join(map(format_number, corners[row]))} {words[index.labels[row]]} {index.difficult[row]:d}\n"
                for row in range(index.offsets[i], index.offsets[i + 1])
            )
            write_file(out / split.name / "labelTxt" / f"{stem(name)}.txt", header + "".join(lines))


def _corners(index: Index) -> list[list[float]]:
    """Return eight numbers for each object. Four corners stay as they are, since the first may mark its front."""
    rectangles = index.for_task(Rotated()).outlines
    assert rectangles is not None
    corners = rectangles.points.reshape(-1, 8)
    if (outlines := index.outlines) is not None:
        has_four = (outlines.counts() == 4) & (np.diff(outlines.offsets) == 1)
        corners[has_four] = outlines[has_four].points.reshape(-1, 8)
    return corners.tolist()
