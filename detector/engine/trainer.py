"""The training loop: steps, validation, and the checkpoints between them, `best_ckpt.pth` among them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from loguru import logger

from detector import distributed
from detector.checkpoint import Checkpoint, load_checkpoint
from detector.checkpoint.weights import known_classes
from detector.data.seeding import keyed_seed
from detector.engine.loader import TrainLoader
from detector.engine.logger import Logger
from detector.engine.run_dir import RunDir
from detector.engine.schedule import TimeBudget
from detector.engine.state import RunState
from detector.engine.step import StepInputs, TrainStep
from detector.engine.teacher import Teacher
from detector.errors import CheckpointError, Stopped
from detector.evaluation.evaluator import ValidationLoss
from detector.evaluation.outcome import Results
from detector.evaluation.validator import Validator
from detector.exp.settings import DATA_PATHS, Scope, in_scope
from detector.exp.start import Start
from detector.inference.detector import Detector
from detector.inference.model_settings import OPTION_OF_SETTING
from detector.runtime.signals import StopRequests
from detector.runtime.vote import Decision, Vote
from detector.runtime.watchdog import Watchdog
from detector.structures import Batch, Detections

_YARDSTICK = {*in_scope(Scope.SCORING), *OPTION_OF_SETTING} - {*DATA_PATHS, "bootstrap", "custom_data"}
"""The settings that AP depends on. The data is known by its fingerprints, wherever it lies."""


@dataclass
class Trainer:
    """Takes a run from where its state stands to its end. All ranks do the same; only rank 0 writes."""

    state: RunState
    loader: TrainLoader
    validator: Validator
    run_dir: RunDir
    logger: Logger
    watchdog: Watchdog

    def __post_init__(self) -> None:
        self.exp, self.schedule = self.state.exp, self.state.schedule
        self.train_step = TrainStep(self.state)
        self.requests = StopRequests()
        validation_batches = len(self.validator) / self.exp.batch_size
        self.budget = TimeBudget(self.schedule, validation_batches) if self.exp.time_budget else None
        self._batches: Iterator[tuple[Batch, ...]] | None = None
        self._best: tuple[int, dict[str, list[Detections]]] = 0, {}
        """The step of the best weights, and what they detect."""

    def fit(self, start: Start) -> None:
        """Train to the end of the schedule. After a signal, save and raise `Stopped`."""
        with self.requests.listening():
            try:
                if start.resumed or self.schedule.step:
                    self._rescore_best()
                elif (known := known_classes(start.weights, self.state.classes)) and start.has_task(
                    self.state.task
                ):
                    self._score_starting_weights(known)
                if self.schedule.evaluation_due():  # The run was stopped between a step and its validation.
                    self._validate()
                while not self.schedule.finished:
                    self._label_photos_if_due()
                    vote = Vote(self.requests, save=self.run_dir.is_overdue(self.exp.checkpoint_minutes))
                    batches = self._next_batches()
                    self._train_on(batches)
                    self.logger.log_step(*batches)
                    self._after_step(batches[0], vote.result())
            finally:
                self._batches = None

    def sum_up(self) -> None:
        """Show how the best weights score, beside the starting ones, and write the report on them."""
        exp, run_dir, (step, detections) = self.exp, self.run_dir, self._best
        self.watchdog.enter("scoring the best weights")
        pretrained = exp.started_from is not None or exp.pretrained_backbone
        results = self.validator.score(
            detections, steps=self.schedule.step, pretrained=pretrained, bootstrap=exp.bootstrap
        )
        self.logger.log_summary(results, step)
        if exp.report:
            weights = f"{run_dir.best.name}, from step {step:,} of {self.schedule.step:,}"
            self.validator.report(
                run_dir.report, run_dir.path.name, weights, detections, results, self.logger.rows()
            )

    def label_photos(self, teacher: Teacher) -> None:
        """Have the unlabelled photos labelled, for the steps from now on. A signal breaks it off."""
        self_training = self.state.self_training
        assert self_training is not None

        def should_continue() -> bool:
            self.watchdog.enter("labelling the photos")
            return not self.requests.signal

        if (objects := teacher.label(self_training.photos, should_continue)) is None:
            self._save_latest()
            self._stop_for(Vote(self.requests).result().signal)
        self_training.take(objects or (), self.schedule.step)
        self._batches = None

    def _label_photos_if_due(self) -> None:
        """Without a teacher the moving average is one, at the thresholds that validation finds for it."""
        self_training, schedule = self.state.self_training, self.schedule
        if self_training is None or not self_training.wants_own_labels(schedule.step, schedule.total_steps):
            return
        with self.logger.speed.paused():
            detector = self.state.detector()
            detections = self._detect(detector, "choosing the thresholds for the photos", can_stop=False)
            results = self.validator.score(detections, explain=False)
            if results.confidence is None:  # It has yet to find anything.
                self_training.take((), schedule.step)
                return
            info = replace(detector.info, best_confidence=results.confidence, by_class=results.by_class)
            self.label_photos(Teacher.of(replace(detector, info=info), self.state.classes, self.state.task))

    def _next_batches(self) -> list[Batch]:
        """Return the step's labelled batch, and then its batch of photos if it has one."""
        self.watchdog.enter(f"loading the batch of step {self.schedule.step + 1}")
        with self.logger.speed.waiting():
            if self._batches is None:
                where = self.schedule.plan, self.schedule.step, self.state.model.pixels
                streams = [each.batches(*where) for each in (self.loader, self.state.self_training) if each]
                self._batches = zip(*filter(None, streams), strict=True)
            return [replace(batch, final_phase=self.schedule.in_final_phase) for batch in next(self._batches)]

    def _train_on(self, batches: list[Batch]) -> None:
        schedule = self.schedule
        self.watchdog.enter(f"computing step {schedule.step + 1}, or waiting for other ranks to")
        # Dropout in a custom model then needs no saved state to resume.
        torch.manual_seed(keyed_seed(self.exp.seed, "step", schedule.step, distributed.rank()))
        schedule.step += 1
        self.train_step(StepInputs.of(batches, schedule.lr()))

    def _after_step(self, batch: Batch, decision: Decision) -> None:
        if self.budget is not None and self.budget.after_step(batch.images.shape[-2:]):
            self._batches = None
        validate = self.schedule.evaluation_due()
        with self.logger.speed.paused():
            if (
                decision.signal
                or decision.save
                or validate
                or self.schedule.ends_epoch(self.exp.checkpoint_epochs)
            ):
                self._save_latest()
            self._stop_for(decision.signal)
            if validate:
                self._validate()

    def _validate(self) -> None:
        schedule, loss = self.schedule, ValidationLoss(self.state.loss, self.state.model, self.exp.test_size)
        detections = self._detect(self.state.detector(), f"evaluating epoch {schedule.epoch}", loss)
        results = self.validator.score(detections, explain=False)
        is_best = schedule.record(results.ap)
        self.logger.log_validation(results, loss.mean(), is_best)
        self.logger.log_predictions(self.validator.stores, detections)
        if is_best:
            self._save_best(results, detections)
        if self.exp.save_history_ckpt:
            weights = replace(self.state.for_deployment(results.confidence), by_class=results.by_class)
            self._save(lambda: self.run_dir.save_epoch(weights, schedule.epoch))
        if not schedule.finished and (callback := self.logger.callback_that_stops()):
            logger.info(f"The callback {callback} ends the run after epoch {schedule.epoch}.")
            schedule.stop_early(final_phase=False)
        elif schedule.out_of_patience():
            logger.info(f"AP has not risen for {self.exp.patience} epochs: going on to the final phase.")
            schedule.stop_early(final_phase=True)
            self._batches = None  # What was prefetched followed the old plan.
        self._save_latest()

    def _score_starting_weights(self, known: list[str]) -> None:
        """Note what they score on the classes that they know. If that is all of them, they are the best so far."""
        detections = self._detect(self.state.detector(), "evaluating the starting weights", can_stop=False)
        results = self.validator.score(detections, explain=False)
        self.state.baseline = {name: results.per_class.get(name) for name in known}
        self.logger.log_baseline()
        if len(known) == len(self.state.classes):
            self.schedule.record(results.ap)
            self._save_latest()  # First, since a folder with weights alone cannot be resumed.
            self._save_best(results, detections)

    def _rescore_best(self) -> None:
        """Make the best AP of a resumed run that of `best_ckpt.pth`, on the validation data as it is now.

        The labels or thresholds may have changed, and the file may be from a later step, or not in this folder.
        """
        best = distributed.on_main(self._read_best)
        if best is None and self.schedule.best_ap is None:
            return
        detections = self._detect(self.state.detector(best), "evaluating the best weights so far")
        results = self.validator.score(detections, explain=False)
        ap, has_changed = results.ap, results.ap != self.schedule.best_ap
        is_outdated = best is not None and self._was_judged_otherwise(best, has_changed)
        if best is not None and is_outdated:
            kept = distributed.on_main(self.run_dir.keep_best)
            logger.info(
                f"AP is now measured in another way, so the best checkpoint until now stays as {kept}."
            )
            self._save_best(
                results, detections, replace(self.state.for_deployment(), model=best.model, step=best.step)
            )
        elif best is None or (has_changed and best.settings):
            self._save_best(results, detections, best)
        self._best = self.schedule.step if best is None or not best.settings else best.step, detections
        if has_changed:
            logger.info(
                f"The weights in {self.run_dir.best} have an AP of {ap:.4f}, which is the one to beat."
            )
            self.schedule.correct_best(ap, self._best[0])
        if is_outdated:  # Even if no step is left, so that both files have the same settings.
            self._save_latest()

    def _was_judged_otherwise(self, best: Checkpoint, has_other_ap: bool) -> bool:
        """Whether these weights were the best under other settings, or on other validation data."""
        if any(best.settings[name] != getattr(self.exp, name) for name in _YARDSTICK & best.settings.keys()):
            return True
        now = {value for split, value in self.state.fingerprints.items() if split.endswith("/val")}
        return has_other_ap and bool(best.settings) and not now <= set(best.fingerprints.values())

    def _read_best(self) -> Checkpoint | None:
        if not self.run_dir.best.exists():
            return None
        try:
            self.state.detector(best := load_checkpoint(self.run_dir.best))
        except CheckpointError as error:
            logger.warning(
                f"The best weights so far are lost. {error} It stays as {self.run_dir.keep_best()}."
            )
            return None
        return best

    def _detect(
        self, detector: Detector, stage: str, loss: ValidationLoss | None = None, can_stop: bool = True
    ) -> dict[str, list[Detections]]:
        """A signal breaks it off. All was saved before, and a resumed run evaluates again."""

        def should_continue(images: int) -> bool:
            self.watchdog.enter(stage)
            return not (can_stop and self.requests.signal)

        detections = self.validator.detect(detector, should_continue, loss)
        if detections is None:
            self._stop_for(Vote(self.requests).result().signal)
        return detections or {}

    def _save_latest(self) -> None:
        keep = self.exp.keep_checkpoints
        self._save(lambda: self.run_dir.save_latest(self.state.for_resuming(self.logger.history), keep))

    def _save_best(
        self, results: Results, detections: dict[str, list[Detections]], weights: Checkpoint | None = None
    ) -> None:
        """Write these weights, or the current ones, as `best_ckpt.pth`, with their best confidence threshold."""
        weights = weights or self.state.for_deployment()
        best = replace(weights, confidence=results.confidence, by_class=results.by_class)
        self._save(lambda: self.run_dir.save_best(best))
        self._best = weights.step, detections

    def _save(self, write: Callable[[], Path]) -> None:
        """Write on rank 0. No rank goes on, or exits, before the file is whole."""
        self.watchdog.enter("writing a checkpoint")
        distributed.on_main(lambda: self.logger.log_checkpoint(write()))

    def _stop_for(self, signal: int) -> None:
        if signal:
            logger.info(f"Stopped and saved at step {self.schedule.step}. Continue with `resume=True`.")
            raise Stopped(signal)
