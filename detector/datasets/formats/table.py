"""CSV with a row for each box or each image, as TensorFlow, Roboflow, Open Images, DeepForest and Kaggle have it."""

import csv
import io
import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from detector.datasets.discovery import columns
from detector.datasets.discovery.columns import TableHeader, find_header
from detector.datasets.discovery.draft import Draft
from detector.datasets.discovery.finder import fold, from_url, stem
from detector.datasets.discovery.folders import Folder, split_of
from detector.datasets.discovery.inventory import Inventory
from detector.datasets.discovery.layout import Request
from detector.datasets.formats.cells import Box, boxes_in_cell
from detector.datasets.formats.fields import class_field, state_class_field
from detector.datasets.formats.records import ONLY_CLASS, Collector, RecordReader
from detector.datasets.formats.shapes import Corners, around_centre, around_points
from detector.datasets.parsing import class_name, number, peek, read_lines, read_text, stated_side
from detector.datasets.problems import Kind
from detector.errors import DataError, did_you_mean, some_of

_FLAGS = ("crowd", "ignore", "difficult")
_BLANK = ("", "na", "n/a", "nan", "null", "none")
_FRACTION = re.compile(r"0?[.,]\d*[1-9]")
_PERCENT = re.compile(r"(?i)%|pct|percent")
_UNQUOTED_LIST = r'(?m)^((?:[^"\[{{\r\n]*{0})?) *([\[{{][^\r\n]*[\]}}])(?={0}|\r?$)'
_END = "\x1a"
"""A last line that is added to a table. If it lands in a cell, a quote was left open."""
_ROWS_SAMPLED = 1000
_DESCRIPTIONS = re.compile(r"(LabelName,DisplayName\s+)?/[mg]/\w+,\"?[^\W\d]")


@dataclass(frozen=True)
class CsvReader(RecordReader):
    """Reads CSV files, whose boxes are all in pixels, or all fractions or percentages of the image's size."""

    split: str | None = None
    """Which rows to read, where a column names their split; None for all."""
    default: str = "train"
    """The split of rows that name none."""
    descriptions: Path | None = None
    """Open Images' table of what its class ids, such as /m/01yrx, stand for."""
    image_column: int | None = None
    """The position of the column whose values name the images, if its own name does not say so."""

    @classmethod
    def splits_in(
        cls, request: Request, files: Sequence[str], split: str | None
    ) -> dict[str | None, dict[str, Any]]:
        """Return the splits that the table's own column names, if it has one."""
        start, default = peek(Path(files[0]), 2**18), split or "train"
        header, named = find_header(start), set[str]()
        if header and "split" in header.columns and Path(files[0]) not in request.annotations.values():
            named = _splits({name for file in files for name in _split_names(Path(file))}, default, files[0])
        options = {
            "default": default,
            "image_column": _image_column(request, start, header) if header and len(files) == 1 else None,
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
        text = read_text(file)
        header, fields = self._header(file, text, collector)
        is_percent = any(_PERCENT.search(header.names[header.columns[meaning]]) for meaning in header.shape)
        before, coordinates, is_scored, has_class = len(collector), array("d"), False, False
        prefix, own_image = f"{file}, line ", file.stem
        for line, cells in _rows(file, text, header):
            row = {meaning: cells[at] for meaning, at in header.columns.items()}
            if self.split and self.split != (split_of(row.get("split", "")) or self.default):
                continue
            where = f"{prefix}{line}"
            if not (image := row.get("image", own_image)):
                raise DataError(f"{where} names no image. Correct or remove it.")
            collector.image(
                image, (stated_side(row.get("image height")), stated_side(row.get("image width")))
            )
            for shape, box in _boxes(row, header, where):
                collector.may_be_corners |= not shape
                shape = shape or columns.CORNER_AND_SIZE
                values = _coordinates([box[meaning] for meaning in shape], is_percent, where)
                if shape == columns.CENTRE_AND_SIZE and _is_rotated(box, where):
                    raise DataError(
                        f"{where} has a rotated box, whose angle could be in degrees or radians. Write its "
                        "corners as x1, y1 to x4, y4, or remove that column if the box is upright."
                    )
                coordinates.extend(values)
                flags = {flag: box[flag] for flag in _FLAGS if flag in box}
                collector.box(box.get("class", ONLY_CLASS), _corners(values, shape), flags)
                is_scored = is_scored or ("score" in box and bool(_FRACTION.match(box["score"])))
                has_class = has_class or "class" in box
        if str(file) == self.files[0]:
            _state_reading(header, fields, has_class, collector)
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

    def _header(self, file: Path, text: str, collector: Collector) -> tuple[TableHeader, list[str]]:
        """Return the header with the image's and the class's columns, and the names of all that may be a class."""
        header = find_header(text)
        if header is None:
            raise DataError(
                f"{file} has no row that names a box's columns. Add one, with xmin, ymin, xmax and ymax."
            )
        taken = {meaning: at for meaning, at in header.columns.items() if meaning != "class"}
        if self.image_column is not None:
            taken["image"] = self.image_column
        free = {
            name.strip(): at
            for at, name in enumerate(header.names)
            if name.strip() and at not in taken.values()
        }
        sample = [cells for _, cells in islice(_rows(file, text, header), _ROWS_SAMPLED)]
        values = {name: {cells[at] for cells in sample} - {""} for name, at in free.items()}
        if chosen := class_field(values, collector, any_name=False):
            taken["class"] = free[chosen]
        header = header._replace(columns=taken)
        # Several files may be one for each image.
        _refuse_incomplete(header, file, needs_image=len(self.files) == 1)
        return header, list(free)


def _state_reading(
    header: TableHeader, fields: Collection[str], has_class: bool, collector: Collector
) -> None:
    """Say what was taken for the class, and for the box where the header does not tell."""
    if "class" in header.columns:
        state_class_field(header.names[header.columns["class"]].strip(), fields, collector)
    elif has_class:
        collector.note(Kind.CLASS_FIELD, f"the labels inside {header.names[header.columns['box']]!r}")
    else:
        state_class_field(None, fields, collector)
    if header.is_implied:
        collector.note(Kind.ASSUMED_COLUMNS, ", ".join(header.names))
    if header.shape == columns.CORNER_AND_SIZE and columns.plain(header.names[header.columns["x1"]]) == "x":
        collector.note(Kind.ASSUMED_CORNER, "call the columns xmin and ymin, or cx and cy")


def _image_column(request: Request, start: str, header: TableHeader) -> int | None:
    """Return the column whose values name the most images, unless the one with an image's name does about as well."""
    named = header.columns.get("image")
    taken = {at for meaning, at in header.columns.items() if meaning not in ("image", "class")}
    candidates = [at for at in range(len(header.names)) if at not in taken]
    if candidates == [named]:
        return None
    given = [
        *filter(None, [request.images]),
        *(folder for some in request.image_dirs.values() for folder in some),
    ]
    stems = set().union(*(each.image_stems for each in (request.inventory, *map(Inventory, given))))
    rows = []
    with suppress(DataError):  # This is only the file's start, and reading it will say what is wrong.
        for _, cells in islice(_rows(Path(), start, header), _ROWS_SAMPLED):
            rows.append(cells)
    found = {at: {row[at] for row in rows if fold(stem(from_url(row[at]))) in stems} for at in candidates}
    hits = {at: sum(row[at] in found[at] for row in rows) for at in candidates}
    best = max(hits.values(), default=0)
    good = [at for at in candidates if best and 2 * hits[at] > best]
    # Row numbers and other ids may happen to be the names of numbered images.
    files = [at for at in good if any(stem(value) != value for value in found[at])]
    good = files or [at for at in good if not all(map(str.isdecimal, found[at]))] or good
    if named in good or (named is not None and 2 * best < len(rows)):
        return None
    good = [
        at
        for at in good
        if header.names[at].strip() and (files or len(good) == 1 or at != header.columns.get("class"))
    ]
    return good[0] if len({tuple(stem(row[at]) for row in rows) for at in good}) == 1 else None


def _boxes(row: dict[str, str], header: TableHeader, where: str) -> list[Box]:
    if header.shape != columns.CELL:
        for meaning in header.shape:
            if row[meaning].lower() not in _BLANK:
                return [(header.shape, row)]
        return []
    boxes, name = boxes_in_cell(row, where), columns.plain(header.names[header.columns["box"]])
    if stated := columns.CORNERS if "xyxy" in name else columns.CORNER_AND_SIZE if "xywh" in name else ():
        return [
            (shape, box) if shape else (stated, box | {"x2": box["box width"], "y2": box["box height"]})
            for shape, box in boxes
        ]
    return boxes


def _coordinates(texts: list[str], is_percent: bool, where: str) -> list[float]:
    if is_percent or "%" in "".join(texts):
        return [number(text.removesuffix("%"), where) / 100 for text in texts]
    try:
        return list(map(float, texts))  # Several times faster, and right wherever it succeeds.
    except ValueError:
        return [number(text, where) for text in texts]


def _split_names(file: Path) -> set[str]:
    header = find_header(text := read_text(file))
    if header is None or "split" not in header.columns:
        return {""}
    return {cells[header.columns["split"]] for _, cells in _rows(file, text, header)}


def _splits(names: set[str], default: str, file: str) -> set[str]:
    """Return the splits that a column's names stand for. One such as "dev" is refused, lest it be trained on."""
    unknown = sorted(name for name in names if name and not split_of(name))
    if unknown and any(map(split_of, names)):
        raise DataError(f"{file} has rows of the split {unknown[0]!r}. Call each split train, val or test.")
    return {split_of(name) or default for name in names}


def _find_descriptions(root: Folder) -> Path | None:
    files = (file for folder in root.walk(3, skip_closed=True) for file in folder.files(".csv"))
    return next((file for file in files if _DESCRIPTIONS.match(peek(file))), None)


def _rows(file: Path, text: str, header: TableHeader) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's first line, and its cells, as many as the header has."""
    if header.shape == columns.CELL:  # Some programs put no quotes around a list.
        pattern = _UNQUOTED_LIST.format(re.escape(header.separator))
        text = re.sub(pattern, lambda match: match[1] + '"' + match[2].replace('"', '""') + '"', text)
    stream, width = io.StringIO(f"{text}\n{_END}", newline=""), len(header.names)
    for _ in range(header.line + 1):
        stream.readline()
    reader = csv.reader(stream, delimiter=header.separator, skipinitialspace=True)
    line = end = header.line + 1
    try:
        for cells in reader:
            line, end = end + 1, header.line + 1 + reader.line_num
            if end > line and _has_open_quote(cells, header):
                raise DataError(
                    f"{file}, line {line} opens a quote that swallows the rows after it. Close it."
                )
            if cells == header.names or not "".join(cells).strip().strip(_END) or _is_comment(cells):
                continue
            if len(cells) > width and "".join(cells[width:]).strip():
                raise DataError(
                    f"{file}, line {line} has {len(cells)} cells under {width} column names. "
                    f"Put quotes around cells that hold {header.separator!r}."
                )
            yield line, list(map(str.strip, cells[:width])) + [""] * (width - len(cells))
    except csv.Error as error:
        raise DataError(
            f"{file}, line {end + 1} is not valid CSV: {error}. Close its quote, or mend it."
        ) from None


def _has_open_quote(cells: list[str], header: TableHeader) -> bool:
    """Tell whether a row of several lines runs to the file's end, or has lines in a cell that look like rows."""
    later_lines = (
        line for cell in cells if not cell.startswith(("[", "{")) for line in cell.splitlines()[1:]
    )
    least = min(len(header.names) - 1, 4)
    return cells[-1].endswith(_END) or any(
        line.count(header.separator) >= least and re.search(r"\d", line) for line in later_lines
    )


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not "".join(cells[1:]).strip()


def _refuse_incomplete(header: TableHeader, file: Path, needs_image: bool) -> None:
    """Raise `DataError`, with what the header lacks, unless it names an image and a box."""
    needed, unused = header.shape or columns.CORNERS, _unused(header)
    if needs_image:
        needed = ("image", *needed)
    for meaning in (*needed, "class"):
        if meaning not in header.columns:
            spellings = columns.SPELLINGS[meaning]
            usual = "class" if meaning == "class" else spellings[0]
            typo = next((name for name in unused if _is_typo(columns.plain(name), spellings)), None)
            if typo or meaning in needed:
                remedy = f"If {typo!r} is meant, rename it." if typo else "Add or rename one."
                raise DataError(f"{file} has no column {usual!r} among {some_of(header.names, 12)}. {remedy}")


def _is_typo(name: str, spellings: Collection[str]) -> bool:
    return name not in spellings and bool(did_you_mean(name, spellings, 0.75))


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
