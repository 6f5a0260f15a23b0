"""What a training run tells code of the user's, and trackers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detector.structures import Image


@dataclass(frozen=True)
class RunInfo:
    folder: Path
    settings: Mapping[str, Any]
    classes: tuple[str, ...]
    step: int
    """The steps already done: 0 unless the run is resumed."""
    history: tuple[Mapping[str, Any], ...]
    """The rows of `metrics.jsonl` so far."""


class Callback:
    """Override what you need. Only rank 0 calls these, between steps, and an exception ends the run."""

    def on_start(self, run: RunInfo) -> None:
        """Before the first step, and again whenever the run is resumed."""

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        """A new row of `metrics.jsonl`. Those of evaluations have `ap`."""

    def on_image(self, name: str, bgr: Image, step: int) -> None:
        """The `first_batch`, or the `predictions` on a few validation images."""

    def on_checkpoint(self, path: Path, step: int) -> None:
        """The latest, the best or an epoch's checkpoint has been written whole."""

    def on_end(self, error: BaseException | None) -> None:
        """The run has finished, or `error` has stopped it."""


@contextmanager
def listening(callback: Callback, run: RunInfo) -> Iterator[None]:
    callback.on_start(run)
    try:
        yield
    except BaseException as error:
        callback.on_end(error)
        raise
    callback.on_end(None)
