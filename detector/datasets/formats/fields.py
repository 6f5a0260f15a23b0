"""Choosing the class among the columns of a table or the attributes of a region, which the user has named."""

import re
from collections.abc import Collection, Mapping

from detector.datasets.discovery.columns import CLASS_IDS, CLASS_NAMES, plain
from detector.datasets.discovery.folders import split_of
from detector.datasets.formats.records import Collector
from detector.datasets.problems import Kind
from detector.errors import DataError, some_of

_MAY_BE_CLASS = re.compile(r"^(names?|objects?|tag)$|(class|label|category|species|(?<!file)(?<!image)type)$")
_SCORE = re.compile(r"(score|conf|confidence|prob|probability)$")
_ABOUT_THE_RECORD = re.compile(
    r"id$|note|comment|remark|descr|source|url|path|folder|file|date|time|pose|quality|annotator|author|user"
)
_NO_CLASS = frozenset(
    (
        "",
        "notdefined",
        "undefined",
        "unspecified",
        "unknown",
        "none",
        "rect",
        "rectangle",
        "box",
        "bbox",
        "polygon",
    )
)
"""Tools' default values, and the kinds of shape."""


def class_field(fields: Mapping[str, Collection[str]], collector: Collector, *, any_name: bool) -> str | None:
    """Return which of the fields, each given with its values, holds the class. Raises `DataError` if several may.

    With `any_name`, a lone field is the class whatever it is called.
    """
    by_plain = {plain(name): name for name in reversed(list(fields))}
    if usual := next((by_plain[name] for name in CLASS_NAMES if name in by_plain), None):
        return usual
    telling = [name for name, values in fields.items() if _tells(values) and not _SCORE.search(plain(name))]
    ids = [by_plain[name] for name in CLASS_IDS if name in by_plain][:1]
    likely = [name for name in telling if _MAY_BE_CLASS.search(plain(name))]
    if ids:  # A field that has a value for each id names them.
        return next((name for name in likely if len(fields[name]) == len(fields[ids[0]])), ids[0])
    others = [name for name in telling if name not in likely and not _ABOUT_THE_RECORD.search(plain(name))]
    if [plain(name) for name in likely] == ["name"]:  # It could be anybody's.
        likely += [
            name for name in others if len(fields[name]) > 1 and any(map(str.isalpha, "".join(fields[name])))
        ]
    if not likely and any_name:
        likely = others or telling
    if len(likely) > 1:
        raise DataError(
            f"{collector.file}: the class could be any of {some_of(map(repr, sorted(likely)))}. "
            "Rename the right one to 'class'."
        )
    return likely[0] if likely else None


def state_class_field(chosen: str | None, fields: Collection[str], collector: Collector) -> None:
    """Say which field was taken for the class and which were not used, unless the file leaves nothing to say."""
    unused = some_of(repr(name) for name in fields if name != chosen)
    if chosen is None:
        collector.note(Kind.ONE_CLASS, f"if one of {unused} is the class, call it so" if unused else "")
    elif unused or plain(chosen) != "class":
        collector.note(Kind.CLASS_FIELD, f"{chosen!r}; not used: {unused}" if unused else repr(chosen))


def _tells(values: Collection[str]) -> bool:
    return any(
        plain(value) not in _NO_CLASS and not (value.isalpha() and split_of(value)) for value in values
    )
