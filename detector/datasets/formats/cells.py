"""Boxes that a table keeps in one cell: four numbers, an object with named numbers, or a list of either."""

import ast
import json
import re
from contextlib import suppress

from detector.datasets.discovery import columns
from detector.errors import DataError

_EMPTY = ("", "na", "nan", "null", "none", "nobox")

Box = tuple[tuple[str, ...], dict[str, str]]
"""The meanings that make up a box, or nothing for four unexplained numbers, and the row's cells by meaning."""


def boxes_in_cell(row: dict[str, str], where: str) -> list[Box]:
    """Return each box in a row's cell, with the row as it would be had the box columns of its own."""
    if columns.plain(row["box"]) in _EMPTY:
        return []
    items = _parsed(row["box"])
    if items is None:
        parts = row["box"].strip("[]() ;").split(";")
        items = (
            [re.findall(r"[^\s,\[\]()]+", part) for part in parts]
            if len(parts) != 4 or " " in parts[0]
            else parts
        )
    if not isinstance(items, list | tuple) or not isinstance(next(iter(items), []), list | tuple | dict):
        items = [items]
    labels = _parsed(row.get("class", ""))
    if isinstance(labels, list) and len(labels) != len(items):
        raise DataError(f"{where} has {len(items)} boxes but {len(labels)} classes. Correct it.")
    rows = (
        [row | {"class": str(label)} for label in labels] if isinstance(labels, list) else [row] * len(items)
    )
    return [_box(item, own, where) for item, own in zip(items, rows, strict=True)]


def _box(item: object, row: dict[str, str], where: str) -> Box:
    if isinstance(item, list | tuple) and len(item) == 4:
        return (), row | dict(zip(columns.CORNER_AND_SIZE, map(str, item), strict=True))
    if isinstance(item, dict):
        fields = {str(key): value for key, value in item.items()}
        # CreateML's, whose x, y are the centre.
        if isinstance(inner := fields.pop("coordinates", None), dict):
            fields |= {f"c{key}" if key in ("x", "y") else str(key): value for key, value in inner.items()}
        values, found = list(fields.values()), columns.meanings(list(fields))
        cells = row | {meaning: str(values[at]) for meaning, at in found.items() if meaning != "image"}
        if shape := columns.shape_of(found):
            if shape != columns.CELL:
                return shape, cells
            if isinstance(values[found["box"]], list):
                return _box(values[found["box"]], cells, where)
    raise DataError(f"{where}: expected a box of four numbers, found {str(item)[:60]}. Correct or remove it.")


def _parsed(text: str) -> object:
    """Return a list or an object as JSON or Python writes it, or None for any other text."""
    if text.startswith(("[", "{", "(")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    return None
