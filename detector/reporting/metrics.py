"""A run's history, in `metrics.jsonl` and TensorBoard."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from detector.files import write_text

METRICS_FILE, TENSORBOARD_FOLDER = "metrics.jsonl", "tensorboard"


class MetricsLog:
    """The checkpoint holds `history`, and a resumed run rewrites the file from it: no row doubles or is lost."""

    def __init__(self, folder: Path, history: str = "") -> None:
        self._path = folder / METRICS_FILE
        self._lines = history.splitlines(keepends=True)
        write_text(self._path, history)
        # TensorBoard forgets everything from `purge_step` on. The last step's rows are written again, since
        # the run may have gone on to evaluate that step after it was saved.
        rows = [json.loads(line) for line in self._lines[-2:]]
        last_step = rows[-1]["step"] if rows else 0
        self._board = SummaryWriter(str(folder / TENSORBOARD_FOLDER), purge_step=last_step)
        for row in rows:
            if row["step"] == last_step:
                self._plot(row)

    @property
    def history(self) -> str:
        return "".join(self._lines)

    def add(self, row: Mapping[str, Any]) -> None:
        self._lines.append(json.dumps(_without_nan(row)) + "\n")
        with self._path.open("a", encoding="utf-8", newline="") as file:
            file.write(self._lines[-1])
        self._plot(row)

    def flush(self) -> None:
        self._board.flush()

    def close(self) -> None:
        with suppress(OSError):  # A full disk has been reported by now.
            self._board.close()

    def _plot(self, row: Mapping[str, Any]) -> None:
        for tag, value in _scalars(row, "val" if "ap" in row else "train"):
            self._board.add_scalar(tag, value, row["step"])


def _scalars(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _scalars(value, f"{prefix}/{name}")
        elif value is not None and name != "step":
            yield f"{prefix}/{name}", value


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {name: _without_nan(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
