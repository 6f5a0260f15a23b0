"""Text, JSON, XML, YAML and numbers as other people's programs save them. Every failure is a `DataError`."""

import json
import os
import re
import stat
import unicodedata
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import chardet
import msgspec
import yaml
from loguru import logger

from detector.errors import DataError

MAX_BYTES = {".json": 2**32, ".xml": 2**30, ".yaml": 2**20, ".yml": 2**20}
MAX_OTHER_BYTES = 2**28
MAX_YAML_DEPTH = 16
NOT_TEXT = r"\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff"
"""The characters that XML or a list of names cannot hold, as the inside of a regular expression's `[]`."""

# Windows' Western, Cyrillic, Chinese, Japanese and Korean code pages. With a second Latin one, such as
# cp1250, short Western class lists are misread.
_CODE_PAGES = ("cp1252", "cp1251", "gb18030", "big5hkscs", "cp932", "cp949")
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_DECLARED_ENCODING = re.compile(rb"\s*<\?xml[^>]{0,40}encoding=[\"']([\w-]+)")
_DEFAULT_NAMESPACE = re.compile(r"""\sxmlns=("[^"<]*"|'[^'<]*')""")
_USUAL_KEYS = {"image_id", "category_id", "supercategory", "imageData", "imagePath", "shape_type"}
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_bytes(path: Path, size: int = -1) -> bytes:
    """Return a file's first `size` bytes, or all of them if the file is within the limit for its kind."""
    limit = MAX_BYTES.get(path.suffix.lower(), MAX_OTHER_BYTES)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe waits for ever, and a device may have no end.
            raise DataError(f"{path} is not a regular file, so it is not opened. Replace or remove it.")
        if size < 0 and status.st_size > limit:
            raise DataError(f"{path} is over the limit of {limit >> 20:,} MiB for its kind. Split it up.")
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None


def peek(path: Path, size: int = 4096) -> str:
    """Return the start of a file, decoded well enough to tell its format. A pipe or a device gives nothing."""
    if not os.path.isfile(path) and os.path.exists(path):  # noqa: PTH110, PTH113 - these never raise
        return ""
    data = read_bytes(path, size)
    return data.decode(_detect_encoding(data) or "utf-8", errors="replace").lstrip()


def decode(data: bytes, path: Path) -> str:
    """Return the text of the file at `path`, with a warning if its encoding had to be guessed."""
    if declared := _DECLARED_ENCODING.match(data):  # XML states its own, which may be any.
        with suppress(UnicodeError, LookupError):
            # .NET declares UTF-16 whatever it writes.
            if (text := data.decode(declared[1].decode())).lstrip().startswith("<?xml"):
                return text
    encoding = _detect_encoding(data)
    if encoding in _CODE_PAGES:
        logger.warning(
            f"{path} is not UTF-8 and was read as {encoding}. Check its names, or save it as UTF-8."
        )
    with suppress(UnicodeError):
        if encoding:
            return data.decode(encoding)
    raise DataError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def read_text(path: Path) -> str:
    """Return a file's text, whatever its encoding."""
    return decode(read_bytes(path), path)


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the numbered and trimmed lines that are neither blank nor `#` comments."""
    lines = enumerate((line.strip() for line in read_text(path).splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def read_json(path: Path, schema: Any, format_name: str) -> Any:
    """Return a JSON file as the msgspec type `schema`. Only its fields are decoded, which makes large files quick."""
    data = read_bytes(path)
    with suppress(ValueError, RecursionError, msgspec.MsgspecError):
        return msgspec.json.decode(data, type=schema, strict=False)
    text = decode(data, path)  # The slow way takes other encodings, and the NaN that Python writes.
    try:
        return msgspec.convert(json.loads(text), schema, strict=False)
    except msgspec.ValidationError as error:
        missing = re.search(r"missing required field `(\w+)`", str(error))
        hint = near_miss(path, missing[1]) if missing else ""
        raise DataError(
            f"{path} is not {format_name} annotations: {error}.{hint} Correct that record."
        ) from None
    except RecursionError:
        raise DataError(f"{path} is nested too deeply to be {format_name} annotations.") from None
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON: {error}. Mend it or export it again.") from None


def near_miss(path: Path, key: str) -> str:
    """Return a sentence that names the key in a JSON file which may be `key` misspelled, or nothing."""
    keys = {found.decode() for found in set(re.findall(rb'"([\w -]{1,40})"\s*:', read_bytes(path)))}
    by_spelling = {each.lower(): each for each in sorted(keys - _USUAL_KEYS - {key})}
    close = get_close_matches(key.lower(), by_spelling, n=1, cutoff=0.75)
    return f" It has the key {by_spelling[close[0]]!r}, where {key!r} is expected." if close else ""


def read_xml(path: Path) -> ElementTree.Element:
    """Return the root element of an XML file, without its default namespace. Entities are refused."""
    text = read_text(path).lstrip()
    if "<!ENTITY" in text:  # The only way for XML to expand without end or to read another file.
        raise DataError(f"{path} declares XML entities, which are not accepted. Remove its DOCTYPE.")
    try:
        return ElementTree.fromstring(_DEFAULT_NAMESPACE.sub("", text) if "xmlns=" in text else text)
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"{path} is not valid XML: {error}. Mend it or export it again.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Return a YAML mapping whose scalars all stay text, so that classes can be called `no` or `007`."""
    text, depth = read_text(path), 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_YAML_DEPTH:
                raise DataError(f"{path} nests more than {MAX_YAML_DEPTH} levels deep. Simplify it.")
            if tag := getattr(event, "tag", None):
                raise DataError(f"{path} holds the YAML tag {tag!r}, which is not accepted. Remove it.")
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise DataError(f"{path} is not valid YAML: {cause}") from None
    if not isinstance(document, dict):
        raise DataError(f"{path} should hold `key: value` lines, such as `names: [cat, dog]`.")
    return document


def number(text: str | None, where: str) -> float:
    """Parse a number with a decimal point or a decimal comma. `where` names its file and record."""
    text = (text or "").strip()
    if "," in text and _THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise DataError(f"{where}: the comma in {text!r} could mark thousands or decimals. Use a point.")
    try:
        return float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        found = repr(text[:40]) if text else "nothing"
        raise DataError(f"{where}: expected a number, found {found}. Correct or remove it.") from None


def is_set(flag: object) -> bool:
    """Tell whether a flag is on, however it is spelled."""
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def class_name(text: str | None) -> str:
    """Strip a name and spell its accents one way, so that one class stays one."""
    return unicodedata.normalize("NFC", (text or "").strip())


@lru_cache(maxsize=4096)
def stated_side(value: str | float | None) -> int:
    """Parse a width or height. Returns 0 where it is missing or absurd, and the image must tell."""
    with suppress(ValueError, OverflowError):
        pixels = round(float(value or 0))
        return pixels if 0 < pixels < 2**31 else 0
    return 0


def _detect_encoding(data: bytes) -> str | None:
    """Return the codec's name, or None for bytes that are not text.

    A few accents are so little evidence that chardet takes "cat, pêche" for Cyrillic, with a confidence
    under 0.1. Such a guess gives way to the commonest code page.
    """
    # As label rows are, and chardet would take longer than reading them.
    if data.isascii() and 0 not in data:
        return "ascii"
    likely = _UNICODE + _CODE_PAGES
    guess = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=likely, compat_names=False)
    return "cp1252" if guess["encoding"] in _CODE_PAGES and guess["confidence"] < 0.1 else guess["encoding"]
