"""What a training run tells code of the user's, and trackers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detector.images import Image


@dataclass(frozen=True)
class RunInfo:
    """What a callback is told about a run when it starts or resumes."""

    folder: Path
    settings: Mapping[str, Any]
    classes: tuple[str, ...]
    step: int
    """The steps already done: 0 unless the run is resumed."""
    history: tuple[Mapping[str, Any], ...]
    """The rows of `metrics.jsonl` so far."""


class Callback:
    """Receives a training run's events. Override what you need.

    Only rank 0 calls these methods, between steps, and an exception aborts the run.
    """

    def on_start(self, run: RunInfo) -> None:
        """Called before the first step, and again whenever the run is resumed."""

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        """Called with each new row of `metrics.jsonl`. Those of evaluations hold the mAP as `ap`."""

    def on_image(self, name: str, bgr: Image, step: int) -> None:
        """Called with the `first_batch`, or `predictions` on a few validation images, as (height, width, 3)."""

    def on_checkpoint(self, path: Path, step: int) -> None:
        """Called once the latest, the best or an epoch's checkpoint has been written whole."""

    def should_stop(self, row: Mapping[str, Any]) -> bool:
        """Asked with each evaluation's row. If true, the run finishes here, with its best checkpoint and report."""
        return False

    def on_end(self, error: BaseException | None) -> None:
        """Called last, with None if the run has finished, or else with what stopped it."""


@contextmanager
def listening(callback: Callback, run: RunInfo) -> Iterator[None]:
    """Call `on_start` now, and `on_end` however the block ends."""
    callback.on_start(run)
    try:
        yield
    except BaseException as error:
        callback.on_end(error)
        raise
    callback.on_end(None)
