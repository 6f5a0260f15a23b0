"""What a run writes down as it goes: log lines, metrics, pictures and checkpoints."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from loguru import logger

from detector import distributed
from detector.checkpoint import save_checkpoint
from detector.datasets.discovery.folders import OUTPUT_MARK
from detector.datasets.images.store import ImageStore
from detector.engine.meters import BatchTroubles, SpeedMeter
from detector.engine.run_dir import FIRST_BATCH_FILE, RunDir
from detector.engine.state import RunState
from detector.engine.validator import Results
from detector.exp.parse import settings_of
from detector.progress import progress
from detector.reporting.callbacks import Callback, RunInfo, listening
from detector.reporting.metrics import MetricsLog
from detector.reporting.preview import batch_sheet, prediction_sheet, save_sheet
from detector.structures import Batch, Detections, Image

_DATA_WAIT_WORTH_ADVICE = 0.3
_HALVINGS_OF_THE_LOSS_SCALE = 16


class Logger:
    """Every rank calls every method; only rank 0 writes, and tells the callbacks."""

    def __init__(self, state: RunState, folder: RunDir, images: int, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks if distributed.is_main() else ()
        self._state, self._folder = state, folder
        self._exp, self._timeline = state.exp, state.timeline
        most_unreadable = math.ceil(self._exp.max_unreadable * images)
        # A short run must not finish without having learnt, but fp16's loss scale needs steps to come down.
        allowance = _HALVINGS_OF_THE_LOSS_SCALE if self._exp.precision == "fp16" else 0
        longest_streak = min(self._exp.max_skipped_steps, self._timeline.total_steps + allowance)
        self._troubles = BatchTroubles(most_unreadable, longest_streak)
        self._metrics: MetricsLog | None = None
        self._starved_readings = 0
        self._status = ""

    @contextmanager
    def open(self, history: str) -> Iterator[None]:
        with ExitStack() as stack:
            if distributed.is_main():
                (self._folder.path / OUTPUT_MARK).touch()
                self._metrics = MetricsLog(self._folder.path, history)
            facts = settings_of(self._exp), self._state.classes, self._timeline.step, self.rows()
            for callback in self._callbacks:
                stack.enter_context(listening(callback, RunInfo(self._folder.path, *facts)))
            self._show = stack.enter_context(
                progress("", self._timeline.total_steps, self._timeline.step, log=False)
            )
            self.speed, self._saved_at = SpeedMeter(), time.monotonic()
            yield

    def log_step(self, batch: Batch) -> None:
        timeline, updater = self._timeline, self._state.updater
        self._troubles.note(batch)
        if timeline.step == 1 and distributed.is_main():
            sheet = batch_sheet(batch, self._state.model.pixels, self._state.classes)
            save_sheet(sheet, self._folder.path / FIRST_BATCH_FILE)
            self._show_image("first_batch", sheet)
        self._show(1, f"epoch {timeline.epoch}/{timeline.epochs}{self._status}", timeline.total_steps)
        if timeline.step % self._exp.print_interval == 0 or timeline.ends_epoch():
            skipped, streak = int(updater.skipped), int(updater.streak)
            self._troubles.check(timeline.step, skipped, streak)
            self._log_training_row(list(batch.images.shape[-2:]), skipped)
        if timeline.step == timeline.plan.mosaic_steps and not timeline.finished:
            logger.info("Final phase: mosaic and mixup are off, and the L1 loss is on.")

    def log_evaluation(self, results: Results, loss: float, is_best: bool) -> None:
        timeline = self._timeline
        row: dict[str, Any] = {"ap": results.ap, "ap50": results.ap50, "val_loss": loss}
        line = f"Epoch {timeline.epoch}: AP {results.ap:.4f}, AP50 {results.ap50:.4f}" + " (best)" * is_best
        if len(results.sources) > 1:
            row["sources"] = {name: {"ap": s.ap, "ap50": s.ap50} for name, s in results.sources.items()}
            line += "".join(f"; {name}: AP {scores.ap:.4f}" for name, scores in results.sources.items())
        self._add(row)
        logger.info(f"{line}\n{results.table()}" if timeline.finished else line)
        # A run that was resumed from another folder's checkpoint has a best AP, but no file for it.
        if distributed.is_main() and (is_best or not self._folder.best.exists()):
            self._save_weights(self._folder.best)
        if distributed.is_main() and self._exp.save_history_ckpt:
            self._save_weights(self._folder.for_epoch(timeline.epoch))

    def log_predictions(self, stores: dict[str, ImageStore], detections: dict[str, list[Detections]]) -> None:
        for number, (source, store) in enumerate(stores.items() if distributed.is_main() else (), 1):
            name = f"predictions_{number}" if len(stores) > 1 else "predictions"
            self._show_image(name, prediction_sheet(store, detections[source]))

    def rows(self) -> tuple[dict[str, Any], ...]:
        """Those of `metrics.jsonl`, on rank 0."""
        return self._metrics.rows() if self._metrics else ()

    def checkpoint_overdue(self) -> bool:
        return time.monotonic() - self._saved_at > 60 * self._exp.checkpoint_minutes

    def save_latest(self) -> None:
        """No rank goes on, or exits, before the file is whole."""

        def save() -> None:
            assert self._metrics is not None
            checkpoint = self._state.for_resuming(self._metrics.history)
            self._folder.save_latest(checkpoint, self._exp.keep_checkpoints)
            self._announce(self._folder.latest)

        distributed.on_main(save)
        self._saved_at = time.monotonic()

    def _log_training_row(self, size: list[int], skipped: int) -> None:
        timeline = self._timeline
        losses, speed = self._state.meter.read(), self.speed.read(self._exp.batch_size)
        self._add(
            losses | {"lr": timeline.lr(), "height": size[0], "width": size[1], "skipped": skipped} | speed
        )
        terms = ", ".join(
            f"{name[:-5]} {value:.2f}" for name, value in losses.items() if name.endswith("_loss")
        )
        sources = "".join(f"  {name} {each['loss']:.3f}" for name, each in losses.get("sources", {}).items())
        left = timedelta(seconds=round(self.speed.seconds_for(timeline.total_steps - timeline.step)))
        logger.info(
            f"epoch {timeline.epoch}/{timeline.epochs}  step {timeline.step}/{timeline.total_steps}  "
            f"loss {losses['loss']:.3f} ({terms}){sources}  lr {timeline.lr():.2e}  size {size[0]}x{size[1]}  "
            f"{speed['images_per_second']:.1f} img/s  data wait {speed['data_wait']:.0%}  ETA {left}"
        )
        self._status = f"  loss {losses['loss']:.3f}"
        self._starved_readings += speed["data_wait"] > _DATA_WAIT_WORTH_ADVICE
        # The first readings include starting the workers.
        if self._starved_readings == 3 and speed["data_wait"] > _DATA_WAIT_WORTH_ADVICE:
            logger.warning(
                f"Loading is the limit: {speed['data_wait']:.0%} of the time goes to waiting for data. Raise "
                f"data_num_workers (now {self._exp.data_num_workers}) if there are idle cores"
                + ("." if self._exp.cache else ", or add --cache ram.")
            )

    def _add(self, row: dict[str, Any]) -> None:
        if self._metrics is not None:
            row = self._metrics.add({"step": self._timeline.step, "epoch": self._timeline.epoch} | row)
            for callback in self._callbacks:
                callback.on_metrics(row)

    def _show_image(self, name: str, bgr: Image) -> None:
        for callback in self._callbacks:
            callback.on_image(name, bgr, self._timeline.step)

    def _save_weights(self, path: Path) -> None:
        save_checkpoint(self._state.for_deployment(), path)
        self._announce(path)

    def _announce(self, checkpoint: Path) -> None:
        for callback in self._callbacks:
            callback.on_checkpoint(checkpoint, self._timeline.step)
