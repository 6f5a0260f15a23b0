"""A run's history, in `metrics.jsonl`."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detector.files import write_text

METRICS_FILE = "metrics.jsonl"


class MetricsLog:
    """The checkpoint holds `history`, and a resumed run rewrites the file from it: no row doubles or is lost."""

    def __init__(self, folder: Path, history: str = "") -> None:
        self._path = folder / METRICS_FILE
        self._lines = history.splitlines(keepends=True)
        write_text(self._path, history)

    @property
    def history(self) -> str:
        return "".join(self._lines)

    def rows(self) -> tuple[dict[str, Any], ...]:
        return tuple(map(json.loads, self._lines))

    def add(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the row as it was written."""
        written = _without_nan(row)
        self._lines.append(json.dumps(written) + "\n")
        with self._path.open("a", encoding="utf-8", newline="") as file:
            file.write(self._lines[-1])
        return written


def scalars(row: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """A row's numbers, under names such as `train/loss` and `val/sources/day/ap`."""
    prefix = prefix or ("val" if "ap" in row else "train")
    flat: dict[str, float] = {}
    for name, value in row.items():
        if isinstance(value, Mapping):
            flat |= scalars(value, f"{prefix}/{name}")
        elif value is not None and name != "step":
            flat[f"{prefix}/{name.removeprefix('val_')}"] = value
    return flat


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {name: _without_nan(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
