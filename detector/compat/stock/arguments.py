"""Explaining an argument that only a fork of YOLOX takes."""

import inspect
from collections.abc import Iterable
from functools import wraps
from typing import Any, TypeVar

from detector.errors import SettingError, did_you_mean

_Class = TypeVar("_Class", bound=type[Any])


class UnknownArgument(SettingError, TypeError):
    """A stock class got an argument that it lacks. It is a TypeError too, which files catch to tell releases apart."""


def unknown_argument(owner: str, argument: object, known: Iterable[str]) -> UnknownArgument:
    """Return the error for an argument that the stock class called `owner` does not take."""
    return UnknownArgument(
        f"YOLOX's stock {owner} has no argument {argument!r}.{did_you_mean(str(argument), known, cutoff=0.8)} "
        "Changes to a copy of YOLOX do not come along: leave the argument out, or see what to use instead in "
        "docs/migration.md."
    )


def stock_arguments(kind: _Class) -> _Class:
    """Make a class answer a keyword that it does not take with a remedy."""
    initialize = kind.__init__
    known = list(inspect.signature(initialize).parameters)[1:]

    @wraps(initialize)
    def checked(self: object, *values: Any, **named: Any) -> None:
        for name in named:
            if name not in known:
                raise unknown_argument(kind.__name__, name, known)
        initialize(self, *values, **named)

    kind.__init__ = checked
    return kind
