"""YOLO's label files."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray

from detector.boxes import to_centres
from detector.datasets.discovery.draft import Draft
from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.signatures import format_of, identify
from detector.datasets.formats.output import OutputSplit, format_number, write_file
from detector.datasets.formats.seams import seamed, unseamed
from detector.datasets.formats.shapes import Corners, around_centre, around_points
from detector.datasets.formats.sidecars import SidecarReader
from detector.datasets.formats.yolo_poses import Pose, PoseRow, pose_settings
from detector.datasets.index import Dataset, Index, Record, base_name, join_skeletons
from detector.datasets.parsing import number, read_lines
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of
from detector.tasks import Keypoints
from detector.tasks.keypoints import SHARE_OF_BOX
from detector.tasks.rotated import are_rectangles

MAX_UNNAMED_CLASSES = 10_000

_FILES_SAMPLED = 50
_NOT_LABELS = re.compile(r"(classes|labels|readme.*|licen[sc]e|train|trainval|val|valid|test)\.txt", re.I)


class _Row(NamedTuple):
    """One object, in fractions of its image's size. It has a polygon, points after its box, or neither."""

    label: int
    corners: Corners
    polygon: list[float]
    points: list[float]
    where: str


@dataclass(frozen=True)
class YoloReader(SidecarReader):
    """Reads the label files of one split: a row for each object, with its class and a box, a polygon or a pose."""

    classes: tuple[str, ...] | None
    pose: Pose | None = None
    """What the dataset's description says of keypoints, if it has one."""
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
        problems, pose = [], self.pose or Pose(self.location, {})
        are_poses = pose.is_stated
        if not are_poses and _look_like_poses([file for _, file in entries if file]):
            are_poses = True
            problems.append(Problem(Kind.POSE_ROWS, self.location, "state kpt_shape in data.yaml"))
        records, poses, highest, has_polygons, has_poses = [], list[PoseRow](), -1, False, False
        for name, file in entries:
            rows = self._rows(Path(file), are_poses) if file else []
            labels, is_outlined = [row.label for row in rows], any(row.polygon for row in rows)
            outlines = (
                unseamed([row.polygon for row in rows]) if is_outlined and self.wants_outlines else None
            )
            records.append(
                Record(name, (0, 0), [row.corners for row in rows], labels, stem(name), outlines=outlines)
            )
            if self.wants_keypoints:
                poses += (PoseRow(row.points, row.where) for row in rows)
            highest = max([highest, *labels])
            has_polygons, has_poses = (
                has_polygons or is_outlined,
                has_poses or any(row.points for row in rows),
            )
        classes = self.classes or [str(label) for label in range(highest + 1)]
        if self.classes is None:
            problems.append(Problem(Kind.UNNAMED_CLASSES, self.location, "add a classes.txt", len(classes)))
        problems += self.unused(has_polygons, has_poses)
        index = Index.from_records(classes, records)
        if has_poses and self.wants_keypoints:
            keypoints, skeleton = pose.keypoints(poses, index.labels, classes)
            areas = index.areas if index.outlines else SHARE_OF_BOX * index.areas
            index = replace(index, keypoints=keypoints, skeleton=skeleton, areas=areas)
        # Notepad adds a suffix to a name that was typed with one.
        aliases = {
            i: name.removesuffix(".txt") for i, (name, _) in enumerate(entries) if name.endswith(".txt.txt")
        }
        unlabelled = [i for i, (_, file) in enumerate(entries) if not file]
        draft = Draft(
            index, origins, watched, problems, aliases, unlabelled=unlabelled, implies_background=True
        )
        return replace(draft, normalized=True, named_by_labels=True, written_with_sides=True)

    def _rows(self, file: Path, are_poses: bool) -> list[_Row]:
        """Return a label file's rows. A file in another format is refused as that."""
        try:
            return [*self._parse(file, are_poses)]
        except DataError as error:
            if not (other := identify(file)) or not other.remedy:
                raise
            raise DataError(f"{error} If the file is {other.name}, {other.remedy}.") from None

    def _parse(self, file: Path, are_poses: bool) -> Iterator[_Row]:
        if file.parts[-2:] in (("gt", "gt.txt"), ("det", "det.txt")):
            raise DataError(f"{file} is in MOTChallenge's text format, which is not read. Export it as COCO.")
        local = next((names for folder, names in self.local_names if file.is_relative_to(folder)), None)
        for line_number, line in read_lines(file):
            where = f"{file}, line {line_number}"
            written, *values = _numbers(line, where)
            points = values[4:] if are_poses or _is_pose(values) else []
            polygon = values if len(values) > 4 and not points else []
            corners, label = (
                _corners(polygon or values[:4], where),
                _label(written, local or self.classes, where),
            )
            if local and self.classes:
                label = self.classes.index(local[label])
            yield _Row(label, corners, polygon, points, where)


def is_label_file(file: str) -> bool:
    """Tell labels from the lists and notes among them, though an image may be called test.jpg."""
    return not _NOT_LABELS.fullmatch(base_name(file)) or format_of(Path(file)) in ("YOLO", "DOTA")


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
    """Write `data.yaml` and a label file for each image. A row holds a pose or else a polygon, and never a score."""
    folders = {split.name or "train": split.image_folder for split in splits}
    description = folders | {"names": dict(enumerate(dataset.classes))}
    if skeleton := join_skeletons(split.index for split in splits):
        description |= pose_settings(skeleton, len(dataset.classes))
    write_file(out / "data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False))
    for split in splits:
        index = split.index.for_task(Keypoints(skeleton)) if skeleton else split.index
        for i, name in enumerate(split.file_names):
            rows = zip(index.labels[index.rows(i)].tolist(), row_values(index, i), strict=True)
            lines = (f"{label} {' '.join(format_number(value, 9) for value in row)}\n" for label, row in rows)
            write_file(out / "labels" / split.name / f"{stem(name)}.txt", "".join(lines))


def row_values(index: Index, i: int) -> list[list[float]]:
    """Return the numbers after the class in each row of image `i`. An object without an outline has its box."""
    rows, size = index.rows(i), index.sizes[i, ::-1]
    boxes = to_centres((index.boxes[rows] / np.tile(size, 2)).clip(0, 1))
    if index.keypoints is not None:
        points = index.keypoints[rows] / (*size, 1)
        is_written = (points[..., 2] > 0) & (abs(points[..., :2] - 0.5) <= 0.5).all(axis=2)
        points = np.where(is_written[..., None], points, 0)
        return np.hstack([boxes, points.reshape(len(boxes), 3 * points.shape[1])]).tolist()
    shares = boxes.tolist()
    if index.outlines is not None:
        whole = index.outlines[rows]
        inside = whole.clipped(np.array([0, 0, *size]))
        for row, is_rectangle in enumerate(are_rectangles(whole)):  # Cut, it would not have four corners.
            if rings := (whole if is_rectangle else inside).rings(row):
                shares[row] = (seamed(rings) / size).ravel().tolist()
    return shares
