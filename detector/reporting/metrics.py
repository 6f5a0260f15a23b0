"""A run's history, in `metrics.jsonl`."""

import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from detector.errors import DataError
from detector.files import write_text

METRICS_FILE = "metrics.jsonl"


class MetricsLog:
    """Writes `metrics.jsonl`. A resumed run rewrites it from the checkpoint's `history`: no row doubles or is lost."""

    def __init__(self, folder: Path, history: str = "") -> None:
        self._path = folder / METRICS_FILE
        self._lines = history.splitlines(keepends=True)
        write_text(self._path, history)

    @property
    def history(self) -> str:
        """The text of the file so far."""
        return "".join(self._lines)

    def rows(self) -> tuple[dict[str, Any], ...]:
        """Return the rows so far."""
        return tuple(map(json.loads, self._lines))

    def add(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Append a row, and return it as it was written, with None for NaN and infinity."""
        written = _without_nan(row)
        self._lines.append(json.dumps(written) + "\n")
        with self._path.open("a", encoding="utf-8", newline="") as file:
            file.write(self._lines[-1])
        return written


def read_history(run: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Return the rows of `metrics.jsonl` in a run's folder, in order. Those of validations have the key "ap".

    The run may still be going on. Raises DataError if the folder holds no readable history.
    """
    path = Path(run, METRICS_FILE)
    if not path.is_file():
        raise DataError(f"{run} has no {METRICS_FILE}. Give a run's folder, as `train` returns it.")
    *lines, last = path.read_bytes().split(b"\n")
    try:
        rows = [dict(json.loads(line)) for line in lines if line.strip()]
    except (TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged ({error}). Resuming the run writes it again.") from None
    with suppress(TypeError, ValueError):  # A row without its newline may be half written.
        rows.append(dict(json.loads(last)))
    return rows


def flat(row: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a row without nesting, under names such as `sources/day/ap`."""
    values: dict[str, Any] = {}
    for name, value in row.items():
        values |= flat(value, f"{prefix}{name}/") if isinstance(value, Mapping) else {prefix + name: value}
    return values


def scalars(row: Mapping[str, Any]) -> dict[str, float]:
    """Return a row's numbers under a tracker's tags, such as `train/loss` and `val/sources/day/ap`."""
    tags = flat(row, "val/" if "ap" in row else "train/")
    numbers = {tag: value for tag, value in tags.items() if value is not None and not tag.endswith("/step")}
    return {re.sub("/val_(?=[^/]*$)", "/", tag): value for tag, value in numbers.items()}


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {name: _without_nan(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
