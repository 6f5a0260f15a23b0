"""The types of settings, and the shorthand in which users type them: `0.01/64`, `384x640`, `a,b`."""

import ast
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter, ValidationError

from detector.errors import SettingError, did_you_mean
from detector.images import MAX_STRIDE, MIN_SIDE, snap_to_stride

T = TypeVar("T")

MAX_SIDE = 16384
_MOST_FOLDS = 1000


def parse_overrides(words: Sequence[str]) -> dict[str, str]:
    """Read a command line's settings, given as `key=value` or as YOLOX's `key value`, in any mix."""
    pairs, remaining = {}, iter(words)
    for word in remaining:
        name, equals, text = word.partition("=")
        if (value := text if equals else next(remaining, None)) is None:
            raise SettingError(f"{name} has no value: write {name}=VALUE.")
        pairs[name.replace("-", "_")] = value
    return pairs


def convert(name: str, value: Any, kind: Any) -> Any:
    """Return `value` as a plain Python value of this type, or raise a `SettingError` that names the setting."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as failure:
        error = failure.errors()[0]
        rule = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
        hint = did_you_mean(str(error["input"]), re.findall(r"'(\w+)'", rule))
        raise SettingError(f"{name} is {value!r}, but {rule}.{hint}") from None


def parsed_like(current: Any, name: str, value: Any) -> Any:
    """Parse text to the type that a custom attribute of an experiment has now."""
    if not isinstance(value, str):
        return value
    if kind := {bool: bool, int: Integer, float: Real, str: Text}.get(type(current)):
        return convert(name, value, kind)
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(value)
    return value


_adapter = cache(TypeAdapter)


def _number(value: Any) -> Any:
    """Text may be a quotient, as in `basic_lr_per_img=0.01/64`."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and not value.isdecimal():
        top, _, bottom = value.partition("/")
        with suppress(ValueError, ZeroDivisionError):
            return float(top) / float(bottom or 1)
    return value


def _text(value: Any) -> str:
    """pydantic's own `str` would refuse a path that is not valid UTF-8."""
    if not isinstance(value, str | os.PathLike):
        raise ValueError("should be text")
    return str(os.fspath(value))


def _items(value: Any, separators: str = ",") -> list[Any]:
    """Split `a,b`, `(a, b)` or `[a, b]`. A lone value is a list of one."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, Sequence | np.ndarray) else [value]
    text = value.strip()
    if text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1]
    return [part.strip(" '\"") for part in re.split(f"[{separators}]", text) if part.strip()]


def _pair(value: Any) -> list[Any]:
    items = _items(value, ",x×")
    if len(items) not in (1, 2):
        raise ValueError("should be 2 values, or one for both")
    return [items[0], items[-1]]


def _pairs(value: Any) -> list[Any]:
    """Split `384x640,640x384` or `((384, 640), (640, 384))`."""
    in_brackets = re.findall(r"[(\[]([^()\[\]]+)[)\]]", value) if isinstance(value, str) else None
    return in_brackets or _items(value)


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("should be (least, greatest)")
    return pair


def _fold(fold: tuple[int, ...]) -> tuple[int, ...]:
    if fold and not (len(fold) == 2 and 1 <= fold[0] <= fold[1] and 2 <= fold[1] <= _MOST_FOLDS):
        raise ValueError(f"should be like 2/5: a fold, counted from 1, of 2 to {_MOST_FOLDS:,} folds")
    return fold


def _black_and_white(value: Any) -> Any:
    if isinstance(value, str) and value.lower() == "each":
        return "each"
    with suppress(ValueError):  # A `ValidationError` is one.
        black, white = _adapter(Several[Real]).validate_python(value)
        if black < white:
            return black, white
    raise ValueError("should be the samples of black and of white, such as 0,4095, or each")


def _whole_strides(side: int) -> int:
    if side % MAX_STRIDE:
        raise ValueError(f"should be a multiple of {MAX_STRIDE}. The nearest is {snap_to_stride(side)}")
    return side


def _absolute(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111  Path raises for an unknown ~user.


def _absolute_if_folder(name: str) -> str:
    return path if os.path.isdir(path := _absolute(name)) else name  # noqa: PTH112  Path raises for a long name.


Integer = Annotated[int, BeforeValidator(_number)]
Count = Annotated[Integer, Field(ge=1)]
Natural = Annotated[Integer, Field(ge=0)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
NonNegative = Annotated[Real, Field(ge=0)]
Positive = Annotated[Real, Field(gt=0)]
Probability = Annotated[Real, Field(ge=0, le=1)]
Text = Annotated[str, PlainValidator(_text)]
Location = Annotated[Text, AfterValidator(_absolute)]
NameOrFolder = Annotated[Text, AfterValidator(_absolute_if_folder)]
Choice = Annotated[T, BeforeValidator(lambda value: str(value).lower())]
Several = Annotated[tuple[T, ...], BeforeValidator(_items)]
Pair = Annotated[tuple[T, T], BeforeValidator(_pair)]
Range = Annotated[Pair[T], AfterValidator(_ascending)]
Levels = Annotated[tuple[float, float] | Literal["each"], PlainValidator(_black_and_white)]
Fold = Annotated[
    tuple[Integer, ...], BeforeValidator(lambda value: _items(value, ",/")), AfterValidator(_fold)
]
InputSize = Pair[Annotated[Integer, Field(ge=MIN_SIDE, le=MAX_SIDE), AfterValidator(_whole_strides)]]
InputSizes = Annotated[tuple[InputSize, ...], BeforeValidator(_pairs)]
