"""What the columns of a table of boxes mean, from their names."""

import csv
import re
from contextlib import suppress
from typing import NamedTuple

_NAMES = {
    "image": "filename imagepath imagename imagefile imagefilename filepath image imgpath imgname img file path "
    "imageid frame",
    "class": "classname labelname categoryname class label category labels classes species name "
    "classid labelid categoryid",
    "x1": "xmin minx x1 xtl left bboxxmin bboxleft bboxx x",
    "y1": "ymin miny y1 ytl top bboxymin bboxtop bboxy y",
    "x2": "xmax maxx x2 xbr right bboxxmax",
    "y2": "ymax maxy y2 ybr bottom bboxymax",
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
    "crowd": "iscrowd isgroupof crowd",
    "ignore": "ignore",
    "difficult": "difficult",
    "split": "split subset set",
}
"""Each meaning's usual names, the most telling first, in lower case and without punctuation."""

SPELLINGS = {meaning: names.split() for meaning, names in _NAMES.items()}
POLYGON = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
CORNERS = POLYGON[:4]
CORNER_AND_SIZE = ("x1", "y1", "box width", "box height")
CENTRE_AND_SIZE = ("centre x", "centre y", "box width", "box height")

_MAX_TITLE_ROWS = 20


class Header(NamedTuple):
    """A table's row of column names."""

    line: int
    """How many lines come before it."""
    separator: str
    names: list[str]
    columns: dict[str, int]
    """The position of the column with each meaning."""
    shape: tuple[str, ...]
    """The meanings that make up a box, or nothing if some are missing."""


def find_header(text: str) -> Header | None:
    """Return the first row of a table that names most of a box's columns. A title may come before it."""
    for line, row in enumerate(re.split(r"\r\n?|\n", text, maxsplit=_MAX_TITLE_ROWS)[:_MAX_TITLE_ROWS]):
        for separator in ",;\t|":
            with suppress(csv.Error):
                names = next(csv.reader([row], delimiter=separator, skipinitialspace=True), [])
                columns = _meanings(names)
                shapes = (POLYGON, CORNERS, CENTRE_AND_SIZE, CORNER_AND_SIZE)
                shape = next((shape for shape in shapes if columns.keys() >= set(shape)), ())
                if shape or len(columns.keys() & set(CORNERS)) == 3:
                    return Header(line, separator, names, columns, shape)
    return None


def plain(name: str) -> str:
    """Return a column's name as `SPELLINGS` has it."""
    return re.sub(r"[\W_]", "", name.lower())


def _meanings(names: list[str]) -> dict[str, int]:
    position = {plain(name): at for at, name in reversed(list(enumerate(names)))}
    columns = {}
    for meaning, spellings in SPELLINGS.items():
        if found := [position[spelling] for spelling in spellings if spelling in position]:
            columns[meaning] = found[0]
    # A bare `width` is the image's where the box is complete without it.
    for side in ("width", "height"):
        if columns.get(f"box {side}") == columns.get(f"image {side}"):
            columns.pop(f"box {side}" if "x2" in columns or "y2" in columns else f"image {side}", None)
    return columns
