"""Failures whose message says it all: the file, the cause and the remedy. They print without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

__all__ = [
    "CheckpointError",
    "DataError",
    "DetectorError",
    "RunError",
    "SettingError",
    "Stopped",
    "UsageError",
]


class DetectorError(Exception):
    """The base of every error that this package raises on purpose."""

    exit_status = 1


class RunError(DetectorError):
    """The work could not go on: a full disk, no memory, a diverged loss."""


class Stopped(DetectorError):
    """A signal ended the run, and everything has been saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_status = 128 + signal_number


class UsageError(DetectorError, ValueError):
    """A mistake that the user can put right."""

    exit_status = 2


class SettingError(UsageError):
    """A setting, an argument or an experiment file is wrong."""


class DataError(UsageError):
    """A dataset or a results file cannot be used as it is."""


class CheckpointError(UsageError):
    """A checkpoint cannot be read, or does not fit the model."""


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence to append to a message, or nothing when no choice is close."""
    matches = get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """Return the first few items and how many were left out: "a, b and 7 more".

    An item with a line break or another control character is quoted and escaped, so that it stays one item.
    """
    names = [name if name.isprintable() else repr(name) for name in map(str, items)]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
