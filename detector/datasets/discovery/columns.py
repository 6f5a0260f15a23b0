"""What the columns of a table of boxes mean, from their names or, where it has none, from their values."""

import csv
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

CLASS_NAMES = (
    *("classname", "labelname", "categoryname", "class", "label", "category", "labels", "classes", "species"),
    *("objectname", "annotationtag"),
)
CLASS_IDS = ("classid", "labelid", "categoryid")

_NAMES = {
    "image": "filename imagepath imagename imagefile imagefilename filepath image imgpath imgname img file path "
    "imageid frame imagenames filenames images imageurl imgid photo picture",
    "class": " ".join((*CLASS_NAMES, "name", *CLASS_IDS, "object", "tag")),
    "box": "bboxxyxy boxxyxy xyxy bboxxywh boxxywh xywh bbox bboxes box boxes boundingbox boundingboxes boxesstring "
    "annotations annotation",
    "x1": "xmin minx x1 xtl left bboxxmin bboxleft roix1 topleftx upperleftcornerx startx xstart bboxx x",
    "y1": "ymin miny y1 ytl top bboxymin bboxtop roiy1 toplefty upperleftcornery starty ystart bboxy y",
    "x2": "xmax maxx x2 xbr right bboxxmax roix2 bottomrightx lowerrightcornerx endx xend",
    "y2": "ymax maxy y2 ybr bottom bboxymax roiy2 bottomrighty lowerrightcornery endy yend",
    "x3": "x3",
    "y3": "y3",
    "x4": "x4",
    "y4": "y4",
    "centre x": "xcenter centerx xcentre centrex cx xc",
    "centre y": "ycenter centery ycentre centrey cy yc",
    "box width": "bboxwidth boxwidth bboxw w width",
    "box height": "bboxheight boxheight bboxh h height",
    "image width": "imagewidth imgwidth width",
    "image height": "imageheight imgheight height",
    "angle": "angle rotation theta",
    "crowd": "iscrowd isgroupof crowd",
    "ignore": "ignore",
    "difficult": "difficult",
    "score": "score confidence conf",
    "split": "split subset set",
}
"""Each meaning's usual names, the most telling first, in lower case and without punctuation."""

SPELLINGS = {meaning: names.split() for meaning, names in _NAMES.items()}
POLYGON = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
CORNERS = POLYGON[:4]
CORNER_AND_SIZE = ("x1", "y1", "box width", "box height")
CENTRE_AND_SIZE = ("centre x", "centre y", "box width", "box height")
CELL = ("box",)

_MAX_TITLE_ROWS = 20
_NUMBERED_FROM_0 = {"x0": "x1", "y0": "y1", "x1": "x2", "y1": "y2"}
_UNIT = re.compile(r"(in)?(px|pixels?|pct|percent(age)?|norm(ali[sz]ed)?)$")
_NUMBERS_IN_A_CELL = re.compile(r"[\[({][^\n]{0,200}?\d|(\d[\d.]*,? +){3}\d|\"([\d.]+,){3}[\d.]+\"")
_IMAGE_FILE = re.compile(r"(?i)\.(jpe?g|png|bmp|tiff?|webp|p[pg]m|gif|avif)$")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_ROWS_SAMPLED = 200


class TableHeader(NamedTuple):
    """A table's row of column names."""

    line: int
    """How many lines come before it."""
    separator: str
    names: list[str]
    columns: dict[str, int]
    """The position of the column with each meaning."""
    shape: tuple[str, ...]
    """The meanings that make up a box, or nothing if some are missing."""
    is_implied: bool = False
    """Whether the table has no such row, and `line` is where it would be, before the first."""


def find_header(text: str) -> TableHeader | None:
    """Return the first row of a table that names most of a box's columns. A title may come before it."""
    lines = re.split(r"\r\n?|\n", text, maxsplit=_ROWS_SAMPLED)[:_ROWS_SAMPLED]
    for line, row in enumerate(lines[:_MAX_TITLE_ROWS]):
        for separator in ",;\t| ":
            with suppress(csv.Error):
                names = next(csv.reader([row], delimiter=separator, skipinitialspace=True), [])
                columns = meanings(names)
                shape = shape_of(columns)
                if separator == " " and ("image" not in columns or shape == CELL):  # A sentence about boxes.
                    continue
                if shape == CELL and not (
                    names[1:] and any(map(_NUMBERS_IN_A_CELL.search, lines[line + 1 :]))
                ):
                    continue
                if shape or len(columns.keys() & set(CORNERS)) == 3:
                    return TableHeader(line, separator, names, columns, shape)
    whole = lines[: -1 if lines[2:] else None]  # The last may be cut off.
    return next(filter(None, (_implied_header(whole, separator) for separator in ",;\t")), None)


def shape_of(columns: Mapping[str, int]) -> tuple[str, ...]:
    """Return the meanings among these that make up a box, or nothing."""
    shapes = (POLYGON, CORNERS, CENTRE_AND_SIZE, CORNER_AND_SIZE, CELL)
    return next((shape for shape in shapes if columns.keys() >= set(shape)), ())


def _implied_header(lines: Sequence[str], separator: str) -> TableHeader | None:
    """Name the columns of a table that has no header, if its values allow only one reading.

    That takes a column of image files, just one run of four numbers that are corners in every row, and at most one
    other column, which is the class.
    """
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)]
    except csv.Error:
        return None
    first = next(
        (at for at, row in enumerate(rows[:_MAX_TITLE_ROWS]) if len(list(filter(None, row))) >= 5), None
    )
    if first is None:
        return None
    width = max(at + 1 for row in rows[first:] for at, cell in enumerate(row) if cell)
    # A title may come before the first box, but so may a background image.
    first = next((at for at in range(first) if any(map(_IMAGE_FILE.search, rows[at]))), first)
    rows = [row[:width] for row in rows[first:]]
    cells = list(zip(*(row for row in rows if len(row) == width <= 6 and all(row)), strict=True))
    images = [at for at, column in enumerate(cells) if all(map(_IMAGE_FILE.search, column))]
    if len(images) != 1 or not any(map(_IMAGE_FILE.search, rows[0])):
        return None

    def are_corners(run: Sequence[Sequence[str]]) -> bool:
        if not all(_NUMBER.fullmatch(cell) for column in run for cell in column):
            return False
        boxes = [[float(cell.replace(",", ".")) for cell in box] for box in zip(*run, strict=True)]
        return sum(x1 < x2 and y1 < y2 for x1, y1, x2, y2 in boxes) >= 0.98 * len(boxes)

    starts = [at for at in range(len(cells) - 3) if are_corners(cells[at : at + 4])]
    if len(starts) != 1:
        return None
    names = ["class"] * len(cells)
    names[images[0]], names[starts[0] : starts[0] + 4] = "filename", ["xmin", "ymin", "xmax", "ymax"]
    if "class" in names and any(re.fullmatch(r"0?[.,]\d+", cell) for cell in cells[names.index("class")]):
        return None  # A score.
    return TableHeader(first - 1, separator, names, meanings(names), CORNERS, is_implied=True)


def plain(name: str) -> str:
    """Return a column's name as `SPELLINGS` has it."""
    return re.sub(r"[\W_]", "", name.lower())


def meanings(names: list[str]) -> dict[str, int]:
    """Return the position of each meaning among some names, which may end in a unit."""
    position = {_UNIT.sub("", plain(name)): at for at, name in reversed(list(enumerate(names)))}
    if "x0" in position and "x2" not in position:  # The corners are numbered from 0.
        position = {_NUMBERED_FROM_0.get(name, name): at for name, at in position.items()}
    columns = {}
    for meaning, spellings in SPELLINGS.items():
        if found := [position[spelling] for spelling in spellings if spelling in position]:
            columns[meaning] = found[0]
    for vague in ("name", "id"):
        if vague in position and position[vague] != columns.get("class"):
            columns.setdefault("image", position[vague])
    is_cell = "box" in columns and not columns.keys() & {"x1", "centre x"}
    # A bare `width` is the image's where the box is complete without it.
    for side in ("width", "height"):
        if columns.get(f"box {side}") == columns.get(f"image {side}"):
            columns.pop(f"box {side}" if columns.keys() & {"x2", "y2"} or is_cell else f"image {side}", None)
    return columns
