"""TensorBoard, MLflow and Weights & Biases, as callbacks that can never end or hold up a run."""

import queue
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from loguru import logger

from detector.choices import TrackerName
from detector.images import Image
from detector.privacy import redacted
from detector.reporting.callbacks import Callback, RunInfo
from detector.reporting.trackers.services import MLflow, WeightsAndBiases
from detector.reporting.trackers.tensorboard import TensorBoard

MOST_WAITING = 2_000
SECONDS_TO_FINISH, SECONDS_TO_STOP = 60.0, 5.0
"""How long a run waits at its end for what is unsent. One that is being pre-empted has no time to spare."""
_SERVICES = {"mlflow": MLflow, "wandb": WeightsAndBiases}


def open_trackers(names: Iterable[TrackerName]) -> list[Callback]:
    """Return TensorBoard, which only writes to the run's folder, and the named trackers, which may use a network."""
    remote = [ShieldedInBackground(_SERVICES[name]()) for name in dict.fromkeys(names)]
    return [Shielded(TensorBoard()), *remote]


class Shielded(Callback):
    """Passes events on to a tracker. A failure is logged once, and later events are still sent: an outage may pass."""

    def __init__(self, tracker: Callback) -> None:
        self._tracker, self._name = tracker, type(tracker).__name__
        self._started = self._warned = False

    def on_start(self, run: RunInfo) -> None:
        self._send("on_start", run)

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        self._send("on_metrics", row)

    def on_image(self, name: str, bgr: Image, step: int) -> None:
        self._send("on_image", name, bgr, step)

    def on_checkpoint(self, path: Path, step: int) -> None:
        self._send("on_checkpoint", path, step)

    def on_end(self, error: BaseException | None) -> None:
        self._send("on_end", error)

    def _send(self, event: str, *arguments: object) -> None:
        if not (self._started or event == "on_start"):
            return
        try:
            getattr(self._tracker, event)(*arguments)
        except (Exception, SystemExit) as error:
            trouble = "failed" if self._started else "could not start"
            self._warn(f"{trouble} ({type(error).__name__}: {redacted(str(error))})")
        else:
            self._started = True

    def _warn(self, trouble: str) -> None:
        if not self._warned:
            logger.warning(
                f"{self._name} {trouble}. The run is not affected, and metrics.jsonl has every row."
            )
        self._warned = True


class ShieldedInBackground(Shielded):
    """Passes events on from a thread, since a client may retry for minutes while every rank waits."""

    def on_start(self, run: RunInfo) -> None:
        self._waiting = queue.SimpleQueue[tuple[str, tuple[object, ...]]]()
        self._thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        self._thread.start()
        super().on_start(run)

    def on_end(self, error: BaseException | None) -> None:
        super().on_end(error)
        self._thread.join(SECONDS_TO_FINISH if error is None else SECONDS_TO_STOP)
        if self._thread.is_alive():
            self._warn("does not answer, and has not received everything")

    def _send(self, event: str, *arguments: object) -> None:
        if self._waiting.qsize() < MOST_WAITING or event == "on_end":
            self._waiting.put((event, arguments))
        else:
            self._warn("has fallen behind, and misses what it has no time for")

    def _work(self) -> None:
        event = ""
        while event != "on_end":
            event, arguments = self._waiting.get()
            super()._send(event, *arguments)
