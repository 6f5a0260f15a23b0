"""What the columns of a table of boxes mean, from their names."""

import csv
import re
from contextlib import suppress
from typing import NamedTuple

_NAMES = {
    "image": "filename imagepath imagename imagefile imagefilename filepath image imgpath imgname img file path "
    "imageid frame imagenames filenames images imageurl imgid photo picture",
    "class": "classname labelname categoryname class label category labels classes species name "
    "objectname annotationtag classid labelid categoryid object tag",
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

_MAX_TITLE_ROWS = 20
_NUMBERED_FROM_0 = {"x0": "x1", "y0": "y1", "x1": "x2", "y1": "y2"}
_KIND = re.compile(r"(class|label|category|species|(?<!shape)(?<!file)(?<!image)type)$")
"""How the name of a class's column ends, as in `cell_type`."""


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


def find_header(text: str) -> TableHeader | None:
    """Return the first row of a table that names most of a box's columns. A title may come before it."""
    for line, row in enumerate(re.split(r"\r\n?|\n", text, maxsplit=_MAX_TITLE_ROWS)[:_MAX_TITLE_ROWS]):
        for separator in ",;\t| ":
            with suppress(csv.Error):
                names = next(csv.reader([row], delimiter=separator, skipinitialspace=True), [])
                columns = _meanings(names)
                shapes = (POLYGON, CORNERS, CENTRE_AND_SIZE, CORNER_AND_SIZE)
                shape = next((shape for shape in shapes if columns.keys() >= set(shape)), ())
                if separator == " " and "image" not in columns:  # A sentence about boxes.
                    continue
                if shape or len(columns.keys() & set(CORNERS)) == 3:
                    return TableHeader(line, separator, names, columns, shape)
    return None


def plain(name: str) -> str:
    """Return a column's name as `SPELLINGS` has it."""
    return re.sub(r"[\W_]", "", name.lower())


def _meanings(names: list[str]) -> dict[str, int]:
    position = {plain(name): at for at, name in reversed(list(enumerate(names)))}
    if "x0" in position and "x2" not in position:  # The corners are numbered from 0.
        position = {_NUMBERED_FROM_0.get(name, name): at for name, at in position.items()}
    columns = {}
    for meaning, spellings in SPELLINGS.items():
        if found := [position[spelling] for spelling in spellings if spelling in position]:
            columns[meaning] = found[0]
    if kinds := [at for name, at in position.items() if _KIND.search(name)]:
        columns.setdefault("class", min(kinds))
    for vague in ("name", "id"):
        if vague in position and position[vague] != columns.get("class"):
            columns.setdefault("image", position[vague])
    # A bare `width` is the image's where the box is complete without it.
    for side in ("width", "height"):
        if columns.get(f"box {side}") == columns.get(f"image {side}"):
            columns.pop(f"box {side}" if "x2" in columns or "y2" in columns else f"image {side}", None)
    return columns
