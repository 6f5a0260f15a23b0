"""The types of settings, and turning what a user typed or assigned into one of them."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np

from detector.errors import did_you_mean
from detector.structures import MAX_STRIDE, MIN_SIDE, snap_to_stride


@dataclass(frozen=True)
class Limits:
    low: float
    high: float = math.inf


Count = Annotated[int, Limits(1)]
Natural = Annotated[int, Limits(0)]
NonNegative = Annotated[float, Limits(0)]
Positive = Annotated[float, "positive"]
Probability = Annotated[float, Limits(0, 1)]
Range = Annotated[tuple[Positive, Positive], "ascending"]
Side = Annotated[int, "stride", Limits(MIN_SIDE, 16384)]
InputSize = tuple[Side, Side]
Location = Annotated[str, "path"]

_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


def convert(value: Any, kind: Any) -> Any:
    """`value` as a plain Python value of this type. A ValueError's message completes "<setting> ..."."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        value = convert(value, arguments[0])
        for rule in arguments[1:]:
            value = _apply(rule, value)
        return value
    if origin is Literal:
        if str(value).lower() not in arguments:
            raise ValueError(f"must be one of {', '.join(arguments)}.{did_you_mean(str(value), arguments)}")
        return str(value).lower()
    if origin is tuple:
        return _tuple(value, arguments)
    if kind is bool:
        if str(value).lower() not in _TRUTH:
            raise ValueError("must be true or false.")
        return _TRUTH[str(value).lower()]
    if kind is str:
        if not isinstance(value, str | os.PathLike):
            raise ValueError("must be text.")
        return str(os.fspath(value))
    return _number(value, kind)


def _number(value: Any, kind: type) -> int | float:
    """Text may be a quotient, as in `basic_lr_per_img=0.01/64`."""
    try:
        if isinstance(value, str):
            top, _, bottom = value.partition("/")
            value = int(value) if value.isdecimal() else float(top) / float(bottom or 1)
        if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
            if kind is float:
                return float(value)
            if value % 1 == 0:
                return int(value) if isinstance(value, int) else int(float(value))
    except (ValueError, ArithmeticError):
        pass
    raise ValueError("must be a whole number." if kind is int else "must be a number.")


def _tuple(value: Any, kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = _split(value, kinds[0])
    items = list(value) if isinstance(value, Sequence | np.ndarray) else [value]
    if kinds[-1] is Ellipsis:
        return tuple(convert(item, kinds[0]) for item in items)
    if len(items) not in (1, len(kinds)):
        raise ValueError(f"must be {len(kinds)} values, or one for both.")
    return tuple(convert(item, kinds[0]) for item in items * (len(kinds) // len(items)))


def _split(text: str, item_kind: Any) -> list[str]:
    """`1,2`, `(1, 2)`, `[1, 2]` and `384x640`; and lists of pairs, `384x640,640x384` or `((1, 2), (3, 4))`."""
    text = text.strip()
    if get_origin(item_kind) is tuple:
        return re.findall(r"[(\[]([^()\[\]]+)[)\]]", text) or _split(text, str)
    if text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1]
    return [
        part.strip(" '\"") for part in re.split("[,x×]" if item_kind is Side else ",", text) if part.strip()
    ]


def _apply(rule: Limits | str, value: Any) -> Any:
    match rule:
        case Limits(low, high) if not low <= value <= high:
            raise ValueError(f"must be at least {low:g}." if value < low else f"must be at most {high:g}.")
        case "positive" if value <= 0:
            raise ValueError("must be above 0.")
        case "ascending" if value[0] > value[1]:
            raise ValueError("must be (least, greatest).")
        case "stride" if value % MAX_STRIDE:
            raise ValueError(f"must be a multiple of {MAX_STRIDE}. The nearest is {snap_to_stride(value)}.")
        case "path":
            return str(Path(value).expanduser().resolve())
    return value
