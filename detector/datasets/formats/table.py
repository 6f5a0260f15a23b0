"""CSV with a row for each box and named columns, as TensorFlow, Roboflow, Open Images and DeepForest have it."""

import csv
import io
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from detector.datasets.discovery import columns
from detector.datasets.discovery.columns import TableHeader, find_header
from detector.datasets.discovery.draft import Draft
from detector.datasets.discovery.folders import Folder, split_of
from detector.datasets.discovery.layout import Request
from detector.datasets.formats.records import ONLY_CLASS, Collector, RecordReader
from detector.datasets.formats.shapes import Corners, around_centre, around_points
from detector.datasets.parsing import class_name, number, peek, read_lines, read_text, stated_side
from detector.datasets.problems import Kind
from detector.errors import DataError, did_you_mean, some_of

_FLAGS = ("crowd", "ignore", "difficult")
_BLANK = ("", "na", "n/a", "nan", "null", "none")
_FRACTION = re.compile(r"0?[.,]\d*[1-9]")
_DESCRIPTIONS = re.compile(r"(LabelName,DisplayName\s+)?/[mg]/\w+,\"?[^\W\d]")


@dataclass(frozen=True)
class CsvReader(RecordReader):
    """Reads CSV files, whose boxes are all in pixels or all fractions of the image's size."""

    split: str | None = None
    """Which rows to read, where a column names their split; None for all."""
    default: str = "train"
    """The split of rows that name none."""
    descriptions: Path | None = None
    """Open Images' table of what its class ids, such as /m/01yrx, stand for."""

    @classmethod
    def splits_in(
        cls, request: Request, files: Sequence[str], split: str | None
    ) -> dict[str | None, dict[str, Any]]:
        """Return the splits that the table's own column names, if it has one."""
        start, default = peek(Path(files[0])), split or "train"
        header, named = find_header(start), set[str]()
        if header and "split" in header.columns and Path(files[0]) not in request.annotations.values():
            rows = (row for file in files for _, row in _rows(Path(file), needs_image=False)[1])
            named = _splits({row.get("split", "") for row in rows}, default, files[0])
        options = {
            "default": default,
            "descriptions": _find_descriptions(request.root) if ",/m/" in start else None,
        }
        return {own: options | {"split": own} for own in sorted(named)} or {split: options}

    def read(self) -> Draft:
        """Read every file, and give Open Images' classes their names."""
        draft = super().read()
        if self.descriptions:
            rows = (line.partition(",") for _, line in read_lines(self.descriptions))
            names = {key: class_name(name.strip('"')) for key, _, name in rows}
            draft.index = replace(draft.index, classes=tuple(names.get(k) or k for k in draft.index.classes))
            draft.watched.append(str(self.descriptions))
        return draft

    def read_file(self, file: Path, collector: Collector) -> None:
        """Pass the file's rows to the collector. A row without a box lists a background image."""
        header, rows = _rows(file, needs_image=len(self.files) == 1)  # Or else there is one for each image.
        if "class" not in header.columns:
            unused = _unused(header)
            collector.note(
                Kind.ONE_CLASS, f"if one of {some_of(unused)} is the class, call it so" if unused else ""
            )
        has_corner_and_size = header.shape == columns.CORNER_AND_SIZE
        if has_corner_and_size and columns.plain(header.names[header.columns["x1"]]) == "x":
            collector.note(Kind.ASSUMED_CORNER, "call the columns xmin and ymin, or cx and cy")
        before, coordinates, is_scored = len(collector), array("d"), False
        for line, row in rows:
            if self.split and self.split != (split_of(row.get("split", "")) or self.default):
                continue
            where = f"{file}, line {line}"
            if not (image := row.get("image", file.stem)):
                raise DataError(f"{where} names no image. Correct or remove it.")
            collector.image(
                image, (stated_side(row.get("image height")), stated_side(row.get("image width")))
            )
            if all(row[meaning].lower() in _BLANK for meaning in header.shape):
                continue
            values = [number(row[meaning], where) for meaning in header.shape]
            if header.shape == columns.CENTRE_AND_SIZE and _is_rotated(row, where):
                raise DataError(
                    f"{where} has a rotated box, whose angle could be in degrees or radians. Write its corners "
                    "as x1, y1 to x4, y4, or remove that column if the box is upright."
                )
            coordinates.extend(values)
            flags = {flag: row[flag] for flag in _FLAGS if flag in row}
            collector.box(row.get("class", ONLY_CLASS), _corners(values, header.shape), flags)
            is_scored = is_scored or bool(_FRACTION.match(row.get("score", "")))
        if is_scored:
            collector.note(Kind.PREDICTED_BOX, times=len(collector) - before)
        if coordinates:
            # A few fractions may be past 1, where a box leaves its image.
            normalized = bool((np.abs(coordinates) > 1.5).mean() < 0.01)
            if before and normalized != collector.normalized:
                raise DataError(
                    f"{file} and the files beside it mix pixels with fractions. Use one or the other."
                )
            collector.normalized = normalized


def _splits(names: set[str], default: str, file: str) -> set[str]:
    """Return the splits that a column's names stand for. One such as "dev" is refused, lest it be trained on."""
    unknown = sorted(name for name in names if name and not split_of(name))
    if unknown and any(map(split_of, names)):
        raise DataError(f"{file} has rows of the split {unknown[0]!r}. Call each split train, val or test.")
    return {split_of(name) or default for name in names}


def _find_descriptions(root: Folder) -> Path | None:
    files = (file for folder in root.walk(3, skip_closed=True) for file in folder.files(".csv"))
    return next((file for file in files if _DESCRIPTIONS.match(peek(file))), None)


def _rows(file: Path, needs_image: bool) -> tuple[TableHeader, Iterator[tuple[int, dict[str, str]]]]:
    """Return a table's header, and each row's line number and cells by their meaning."""
    text = read_text(file)
    header = _complete(find_header(text), file, needs_image)

    def rows() -> Iterator[tuple[int, dict[str, str]]]:
        stream = io.StringIO(text, newline="")
        for _ in range(header.line + 1):
            stream.readline()
        reader = csv.reader(stream, delimiter=header.separator, skipinitialspace=True)
        try:
            for cells in reader:
                line = header.line + 1 + reader.line_num
                if cells == header.names or not "".join(cells).strip() or _is_comment(cells):
                    continue
                if "".join(cells[len(header.names) :]).strip():
                    raise DataError(
                        f"{file}, line {line} has {len(cells)} cells under {len(header.names)} column names. "
                        f"Put quotes around cells that hold {header.separator!r}."
                    )
                cells += [""] * (len(header.names) - len(cells))
                yield line, {meaning: cells[at].strip() for meaning, at in header.columns.items()}
        except csv.Error as error:
            raise DataError(f"{file} is not valid CSV: {error}. Mend it or export it again.") from None

    return header, rows()


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not "".join(cells[1:]).strip()


def _complete(header: TableHeader | None, file: Path, needs_image: bool) -> TableHeader:
    """Return the header if it names an image and a box. Raises `DataError` with what it lacks."""
    if header is None:
        raise DataError(
            f"{file} has no row that names a box's columns. Add one, with xmin, ymin, xmax and ymax."
        )
    needed, unused = header.shape or columns.CORNERS, _unused(header)
    if needs_image:
        needed = ("image", *needed)
    for meaning in (*needed, "class"):
        if meaning not in header.columns:
            spellings = columns.SPELLINGS[meaning]
            usual = "class" if meaning == "class" else spellings[0]
            typo = next((name for name in unused if did_you_mean(columns.plain(name), spellings, 0.75)), None)
            if typo or meaning in needed:
                remedy = f"If {typo!r} is meant, rename it." if typo else "Add or rename one."
                raise DataError(f"{file} has no column {usual!r} among {some_of(header.names, 12)}. {remedy}")
    return header


def _unused(header: TableHeader) -> list[str]:
    names = (name.strip() for at, name in enumerate(header.names) if at not in header.columns.values())
    return list(filter(None, names))


def _is_rotated(row: dict[str, str], where: str) -> bool:
    angle = row.get("angle", "")
    return angle.lower() not in _BLANK and number(angle, where) != 0


def _corners(values: list[float], shape: tuple[str, ...]) -> Corners:
    if shape == columns.POLYGON:
        return around_points(values[::2], values[1::2])
    if shape == columns.CENTRE_AND_SIZE:
        return around_centre(*values)
    if shape == columns.CORNER_AND_SIZE:
        x, y, width, height = values
        return [x, y, x + width, y + height]
    return values
