"""What a run tells as it goes: log lines, metrics and images, for people and for callbacks."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from loguru import logger

from detector import distributed
from detector.datasets import ImageStore
from detector.drawing import save_sheet
from detector.engine.run_dir import RunDir
from detector.engine.state import RunState
from detector.errors import DataError, RunError, some_of
from detector.evaluation.outcome import Results
from detector.evaluation.scores import Scores
from detector.exp.settings import settings_of
from detector.images import Image
from detector.progress import progress
from detector.reporting.callbacks import Callback, RunInfo, listening
from detector.reporting.metrics import MetricsLog
from detector.reporting.preview import batch_sheet, prediction_sheet
from detector.structures import Batch, Detections
from detector.tasks import BOXES
from detector.text import table

_DATA_WAIT_WORTH_ADVICE = 0.3


class Logger:
    """Every rank calls every method; only rank 0 writes, and tells the callbacks."""

    def __init__(self, state: RunState, run_dir: RunDir, images: int, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks if distributed.is_main() else ()
        self._state, self._run_dir, self._exp, self._schedule = state, run_dir, state.exp, state.schedule
        self._health = HealthCheck(state, max_unreadable=math.ceil(self._exp.max_unreadable * images))
        self._metrics: MetricsLog | None = None
        self._starved_readings, self._status = 0, ""

    @contextmanager
    def open(self, history: str) -> Iterator[None]:
        """Start the metrics, the callbacks and the progress bar. `history` is the text of the metrics so far."""
        schedule = self._schedule
        if distributed.is_main():
            self._metrics = MetricsLog(self._run_dir.path, history)
        with ExitStack() as stack:
            for callback in self._callbacks:
                facts = settings_of(self._exp), self._state.classes, schedule.step, self.rows()
                stack.enter_context(listening(callback, RunInfo(self._run_dir.path, *facts)))
            self._advance = stack.enter_context(progress("", schedule.total_steps, schedule.step, log=False))
            self.speed = SpeedMeter()
            yield

    @property
    def history(self) -> str:
        """The text of `metrics.jsonl`, on rank 0."""
        return self._metrics.history if self._metrics else ""

    def rows(self) -> tuple[dict[str, Any], ...]:
        """Return the rows of `metrics.jsonl`, on rank 0."""
        return self._metrics.rows() if self._metrics else ()

    def log_step(self, batch: Batch, photos: Batch | None = None) -> None:
        """Note a finished step. Every `print_interval` steps, read the meters and check the run's health."""
        schedule = self._schedule
        self._health.note(batch, photos)
        if schedule.step == 1 and distributed.is_main():
            sheet = batch_sheet(batch, self._state.model.pixels, self._state.classes, task=self._state.task)
            save_sheet(sheet, self._run_dir.first_batch)
            self._log_image("first_batch", sheet)
        self._advance(1, f"epoch {schedule.epoch}/{schedule.epochs}{self._status}", schedule.total_steps)
        if schedule.step % self._exp.print_interval == 0 or schedule.ends_epoch():
            self._log_training_row(batch, skipped=self._health.check())
        if schedule.step == schedule.plan.mosaic_steps and not schedule.finished:
            logger.info("Final phase: mosaic and mixup are off, and the L1 loss is on.")

    def log_validation(self, results: Results, loss: float | None, is_best: bool) -> None:
        row: dict[str, Any] = _aps(results)
        if loss is not None:
            row["val_loss"] = loss
        line = (
            f"Epoch {self._schedule.epoch}: {results.task.ap_name} {results.ap:.4f}, AP50 {results.ap50:.4f}"
        )
        if results.task != BOXES:
            line += f", box AP {results.box_ap:.4f}"
        if is_best:
            line += " (best)"
        if len(results.sources) > 1:
            row["sources"] = {name: _aps(scores) for name, scores in results.sources.items()}
            line += "".join(f"; {name}: AP {scores.ap:.4f}" for name, scores in results.sources.items())
        self._log_row(row)
        logger.info(line)

    def callback_that_stops(self) -> str | None:
        """Name a callback that wants the run to finish with the evaluation just logged."""
        rows = self.rows()
        asked = (each for each in self._callbacks if hasattr(each, "should_stop"))
        names = [type(each).__name__ for each in asked if each.should_stop(rows[-1])]
        return distributed.broadcast(names[0] if names else None)

    def log_baseline(self) -> None:
        """Say what the starting weights score."""
        if scored := [ap for ap in self._state.baseline.values() if ap is not None]:
            logger.info(
                f"The starting weights have an AP of {fmean(scored):.4f} on the classes that they know."
            )

    def log_summary(self, results: Results, step: int) -> None:
        """End a run with the results of the best weights, which are from `step`, and each class before and after."""
        origin = f"are from epoch {math.ceil(step / self._schedule.steps_per_epoch)}"
        logger.info(
            f"The best weights {origin if step else 'are the starting ones: no epoch beat them'}.\n{results.table()}"
        )
        before, after = self._state.baseline, results.per_class
        if old := [name for name, ap in before.items() if ap is not None and after.get(name) is not None]:
            rows = [(name, before.get(name), ap) for name, ap in after.items()]
            began, ended = (fmean(aps[name] or 0 for name in old) for aps in (before, after))
            rows.append(("(known classes)", began, ended))
            cells = (_before_and_after(*row) for row in rows)
            logger.info(
                "AP before and after this run:\n" + table([["Class", "Before", "After", "Change"], *cells])
            )
        logger.info(f"Finished. The best AP was {results.ap:.4f}; its weights are {self._run_dir.best}")

    def log_predictions(self, stores: dict[str, ImageStore], detections: dict[str, list[Detections]]) -> None:
        if distributed.is_main():
            for number, (source, store) in enumerate(stores.items(), 1):
                name = f"predictions_{number}" if len(stores) > 1 else "predictions"
                self._log_image(name, prediction_sheet(store, detections[source]))

    def log_checkpoint(self, path: Path) -> None:
        for callback in self._callbacks:
            callback.on_checkpoint(path, self._schedule.step)

    def _log_training_row(self, batch: Batch, skipped: int) -> None:
        height, width = batch.images.shape[-2:]
        schedule = self._schedule
        losses, speed = self._state.meter.read(), self.speed.read(self._exp.batch_size)
        self._log_row(
            losses | {"lr": schedule.lr(), "height": height, "width": width, "skipped": skipped} | speed
        )
        terms = ", ".join(
            f"{name[:-5]} {value:.2f}" for name, value in losses.items() if name.endswith("_loss")
        )
        sources = "".join(f"  {name} {each['loss']:.3f}" for name, each in losses.get("sources", {}).items())
        left = timedelta(seconds=round(self.speed.seconds_for(schedule.total_steps - schedule.step)))
        logger.info(
            f"epoch {schedule.epoch}/{schedule.epochs}  step {schedule.step}/{schedule.total_steps}  "
            f"loss {losses['loss']:.3f} ({terms}){sources}  lr {schedule.lr():.2e}  size {height}x{width}  "
            f"{speed['images_per_second']:.1f} img/s  data wait {speed['data_wait']:.0%}  ETA {left}"
        )
        self._status = f"  loss {losses['loss']:.3f}"
        if speed["data_wait"] > _DATA_WAIT_WORTH_ADVICE:
            self._starved_readings += 1
            if self._starved_readings == 3:  # The first readings include starting the workers.
                logger.warning(
                    f"Loading is the limit: {speed['data_wait']:.0%} of the time goes to waiting for data. Raise "
                    f"data_num_workers (now {self._exp.data_num_workers}) if there are idle cores"
                    + ("." if self._exp.cache in ("ram", "disk") else ", or set cache=ram.")
                )

    def _log_row(self, row: dict[str, Any]) -> None:
        if self._metrics is not None:
            row = self._metrics.add({"step": self._schedule.step, "epoch": self._schedule.epoch} | row)
            for callback in self._callbacks:
                callback.on_metrics(row)

    def _log_image(self, name: str, bgr: Image) -> None:
        for callback in self._callbacks:
            callback.on_image(name, bgr, self._schedule.step)


def _before_and_after(name: str, before: float | None, after: float | None) -> list[str]:
    change = "" if before is None or after is None else f"{after - before:+.4f}"
    return [name, *("-" if ap is None else f"{ap:.4f}" for ap in (before, after)), change]


class SpeedMeter:
    """Images a second, the share of time spent waiting for them, and the time left."""

    def __init__(self) -> None:
        self._started = self._since = time.perf_counter()
        self._steps = self._all_steps = 0
        self._waited = 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._waited += time.perf_counter() - started
        self._steps += 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Evaluating and saving count towards the time left, but not against the speed."""
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def read(self, batch_size: int) -> dict[str, float]:
        elapsed = time.perf_counter() - self._since
        reading = {
            "images_per_second": self._steps * batch_size / elapsed,
            "data_wait": self._waited / elapsed,
        }
        self._all_steps += self._steps
        self._since, self._steps, self._waited = time.perf_counter(), 0, 0.0
        return reading

    def seconds_for(self, steps: int) -> float:
        return steps * (time.perf_counter() - self._started) / max(self._all_steps, 1)


class HealthCheck:
    """Unreadable images and skipped steps: reported when few, and the end of the run when many."""

    def __init__(self, state: RunState, max_unreadable: int) -> None:
        self._state, self._max_unreadable = state, max_unreadable
        self._last_files: tuple[str, ...] = ()
        self._unreadable: set[str] = set()
        self._unreported: set[str] = set()
        self._unreadable_photos: set[str] = set()
        self._faults = 0

    def note(self, batch: Batch, photos: Batch | None) -> None:
        self._last_files = batch.files
        self._unreported.update(batch.unreadable)
        if photos is not None:  # No label is lost with them, so they do not count towards max_unreadable.
            self._last_files += photos.files
            for problem in sorted(set(photos.unreadable) - self._unreadable_photos):
                logger.warning(f"Another unlabelled photo stands in for an unreadable one. {problem}")
            self._unreadable_photos.update(photos.unreadable)

    def check(self) -> int:
        """Warn or raise, and return how many steps have been skipped. All ranks call this together."""
        for problem in sorted(set().union(*distributed.gather(self._unreported)) - self._unreadable):
            logger.warning(f"Another image stands in for an unreadable one. {problem}")
            self._unreadable.add(problem)
        self._unreported.clear()
        if len(self._unreadable) > self._max_unreadable:
            raise DataError(
                f"{len(self._unreadable)} training images cannot be read, which is more than max_unreadable "
                f"allows. Restore them, or raise it. One of them: {min(self._unreadable)}"
            )
        updater, schedule = self._state.updater, self._state.schedule
        skipped, streak = int(updater.skipped), int(updater.streak)
        if (faults := skipped - int(updater.rescaled)) > self._faults:
            logger.warning(f"Steps skipped so far because the loss or a gradient was not finite: {faults}")
            self._faults = faults
        # However short it is, a run must not finish without having learnt.
        if streak >= min(self._state.exp.max_skipped_steps, schedule.total_steps):
            files = dict.fromkeys(file for rank in distributed.gather(self._last_files) for file in rank)
            raise RunError(
                f"The loss or its gradient was not finite for {streak} steps in a row, up to step {schedule.step}. "
                "The weights are as they were before those. Lower the learning rate, set max_grad_norm, or use "
                f"precision=bf16 or fp32. The last batch showed: {some_of(files, 64)}"
            )
        if schedule.finished and skipped > schedule.total_steps / 2 > faults:
            logger.warning(
                f"{skipped} of the run's few steps went to finding fp16's loss scale. Use precision=fp32."
            )
        return skipped


def _aps(scored: Results | Scores) -> dict[str, float]:
    return {"ap": scored.ap, "ap50": scored.ap50, "box_ap": scored.box_ap}
