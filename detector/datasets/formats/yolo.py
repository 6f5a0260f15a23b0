"""YOLO's label files."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray

from detector.boxes import to_centres
from detector.datasets.discovery.draft import Draft
from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.signatures import format_of, identify
from detector.datasets.formats.output import OutputSplit, format_number, write_file
from detector.datasets.formats.shapes import Corners, around_centre, around_points
from detector.datasets.formats.sidecars import SidecarReader
from detector.datasets.index import Dataset, Index, Record, base_name
from detector.datasets.parsing import number, read_lines
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of

MAX_UNNAMED_CLASSES = 10_000

_FILES_SAMPLED = 50
_NOT_LABELS = re.compile(r"(classes|labels|readme.*|licen[sc]e|train|trainval|val|valid|test)\.txt", re.I)


@dataclass(frozen=True)
class YoloReader(SidecarReader):
    """Reads the label files of one split: a row for each object, with its class and a normalised box."""

    classes: tuple[str, ...] | None
    keypoints: bool = False
    """Whether each row goes on with a pose after its box."""
    local_names: tuple[tuple[Path, tuple[str, ...]], ...] = ()
    """Each label folder's own names, where the folders number the classes differently."""

    def label_files(self) -> Sequence[str]:
        return self.sidecars.gather(".txt", is_label_file).origins

    def read_classes(self) -> Draft:
        """Return the declared classes. Without any, the label files must be read to count them."""
        return self.read() if self.classes is None else Draft(Index.from_records(self.classes, []), [], [])

    def read(self) -> Draft:
        """Read every file's rows. Boxes stay fractions until the images' sizes are known."""
        entries, origins, watched = self.sidecars.gather(".txt", is_label_file)
        problems, keypoints = [], self.keypoints
        if not keypoints and _look_like_poses([file for _, file in entries if file]):
            keypoints = True
            problems.append(Problem(Kind.POSE_ROWS, self.location, "state kpt_shape in data.yaml"))
        records, highest, further = [], -1, set[str]()
        for name, file in entries:
            try:
                boxes, labels = self._rows(Path(file), keypoints, further) if file else ([], [])
            except DataError as error:
                if not (other := identify(Path(file or ""))) or not other.remedy:
                    raise
                raise DataError(f"{error} If the file is {other.name}, {other.remedy}.") from None
            records.append(Record(name, (0, 0), boxes, labels, stem(name)))
            highest = max([highest, *labels])
        classes = self.classes or [str(label) for label in range(highest + 1)]
        if self.classes is None:
            problems.append(Problem(Kind.UNNAMED_CLASSES, self.location, "add a classes.txt", len(classes)))
        problems += [Problem(Kind.UNUSED_FIELD, self.location, name) for name in sorted(further)]
        index = Index.from_records(classes, records)
        # Notepad adds a suffix to a name that was typed with one.
        aliases = {
            i: name.removesuffix(".txt") for i, (name, _) in enumerate(entries) if name.endswith(".txt.txt")
        }
        unlabelled = [i for i, (_, file) in enumerate(entries) if not file]
        draft = Draft(
            index, origins, watched, problems, aliases, unlabelled=unlabelled, implies_background=True
        )
        return replace(draft, normalized=True, named_by_labels=True, written_with_sides=True)

    def _rows(self, file: Path, keypoints: bool, further: set[str]) -> tuple[list[list[float]], list[int]]:
        """Return a label file's corners, as fractions of the image's size, and its labels.

        `further` gains what else its rows hold.
        """
        if file.parts[-2:] in (("gt", "gt.txt"), ("det", "det.txt")):
            raise DataError(f"{file} is in MOTChallenge's text format, which is not read. Export it as COCO.")
        local = next((names for folder, names in self.local_names if file.is_relative_to(folder)), None)
        boxes, labels = [], []
        for line_number, line in read_lines(file):
            where = f"{file}, line {line_number}"
            label, *values = _numbers(line, where)
            is_pose = keypoints or _is_pose(values)
            boxes.append(_corners(values[:4] if is_pose else values, where))
            if len(values) > 4:
                further.add("keypoints" if is_pose else "polygons")
            labels.append(_label(label, local or self.classes, where))
        if local and self.classes:
            labels = [self.classes.index(local[label]) for label in labels]
        return boxes, labels


def is_label_file(file: str) -> bool:
    """Tell labels from the lists and notes among them, though an image may be called test.jpg."""
    return not _NOT_LABELS.fullmatch(base_name(file)) or format_of(Path(file)) == "YOLO"


def _numbers(line: str, where: str) -> list[float]:
    try:
        return [float(word) for word in line.split()]
    except ValueError:
        words = line.partition("#")[0].replace(";", " ").split()
        if len(words) < 5 or words[0].endswith(","):  # Commas between the numbers, not in them.
            words = " ".join(words).replace(",", " ").split()
        return [number(word, where) for word in words or [line]]


def _is_pose(values: list[float]) -> bool:
    """Tell whether a box is followed by x, y and visibility for each keypoint. No polygon holds a 2."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and 2 in flags and flags <= {0, 1, 2}


def _look_like_poses(files: Sequence[str]) -> bool:
    """Tell from a sample of the files whether rows are a box and keypoints, though they could be polygons.

    Poses all have one length, and their points lie in the box. A polygon's points may happen to as well,
    but then so does its second point, which in a pose is the box's width and height.
    """
    rows = []
    for file in files[:: len(files) // _FILES_SAMPLED + 1]:
        with suppress(DataError):  # Reading it will say what is wrong.
            rows += [_numbers(line, file)[1:] for _, line in read_lines(Path(file))]
    rows = [row for row in rows if len(row) > 5 and not _is_pose(row)]
    if len({len(row) for row in rows}) != 1:
        return False
    values = np.array(rows).clip(-9, 9)
    centres, halves = values[:, None, :2], values[:, None, 2:4] / 2 + 0.01

    def in_box(points: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.all(np.abs(points - centres) <= halves * 1.2, axis=2)

    if in_box(values[:, None, 2:4]).mean() > 0.75:
        return False
    in_image = (np.abs(centres - 0.5) + halves <= 0.53).all(axis=(1, 2))
    for step in (2, 3):
        if (values.shape[1] - 4) % step == 0:
            points = values[:, 4:].reshape(len(rows), -1, step)[..., :2]
            is_absent = (points <= 0).all(axis=2)
            if (in_image & (in_box(points) | is_absent).all(axis=1)).mean() >= 0.8:
                return True
    return False


def _corners(values: list[float], where: str) -> Corners:
    if len(values) == 4:
        corners, (width, height) = around_centre(*values), values[2:]
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = around_points(values[::2], values[1::2])
        width, height = corners[2] - corners[0], corners[3] - corners[1]
    else:
        hint = " The extra one may be a confidence or a track id; remove it." if len(values) == 5 else ""
        if len(values) > 5 and len(values) % 3 == 1:
            hint = " If keypoints follow the box, state kpt_shape in data.yaml."
        raise DataError(
            f"{where} has {len(values) + 1} numbers. A row is a class and then centre x, centre y, width "
            f"and height, or a polygon's points.{hint}"
        )
    if math.isfinite(width + height) and (min(width, height) > 1.5 or max(width, height) > 4):
        raise DataError(
            f"{where} looks like pixels: its box measures {width:g} × {height:g}, where YOLO expects shares "
            "of the image, 0 to 1. Divide by the image's width and height."
        )
    return corners


def _label(value: float, classes: tuple[str, ...] | None, where: str) -> int:
    limit = MAX_UNNAMED_CLASSES if classes is None else len(classes)
    if value.is_integer() and 0 <= value < limit:
        return int(value)
    named = f" ({some_of(map(repr, classes))})" if classes else ""
    raise DataError(
        f"{where} has class {value:g}, but classes are whole numbers from 0 to {limit - 1}{named}. "
        "Correct the row, or add the class to the names."
    )


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write `data.yaml` and a label file for each image. A row has no place for a score."""
    folders = {split.name or "train": split.image_folder for split in splits}
    description = folders | {"names": dict(enumerate(dataset.classes))}
    write_file(out / "data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False))
    for split in splits:
        index = split.index
        for i, name in enumerate(split.file_names):
            corners = (index.boxes[index.rows(i)] / index.sizes[i, [1, 0, 1, 0]]).clip(0, 1)
            rows = zip(index.labels[index.rows(i)].tolist(), to_centres(corners).tolist(), strict=True)
            lines = (f"{label} {' '.join(format_number(value, 9) for value in box)}\n" for label, box in rows)
            write_file(out / "labels" / split.name / f"{stem(name)}.txt", "".join(lines))
