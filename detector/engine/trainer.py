"""The step loop."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from loguru import logger
from torch import Tensor

from detector import distributed
from detector.data.seeding import keyed_seed
from detector.engine.budget import TimeBudget
from detector.engine.data import TrainLoader
from detector.engine.logger import Logger
from detector.engine.objective import Objective, across_ranks
from detector.engine.state import RunState
from detector.engine.validator import Validator
from detector.errors import Stopped
from detector.evaluation.loss import ValidationLoss
from detector.runtime.signals import Decision, StopRequests
from detector.runtime.watchdog import Watchdog
from detector.structures import Batch


@dataclass
class Trainer:
    state: RunState
    feed: TrainLoader
    validator: Validator
    journal: Logger
    watchdog: Watchdog

    def __post_init__(self) -> None:
        exp, device = self.state.exp, self.state.device
        self.exp, self.timeline = exp, self.state.timeline
        self.loss = exp.get_loss().to(device)
        self.objective = across_ranks(
            Objective(self.state.model, self.loss, exp.precision, exp.compile), device
        )
        self.requests = StopRequests()
        validation_batches = len(self.validator) / exp.batch_size
        self.budget = TimeBudget(self.timeline, validation_batches) if exp.time_budget else None
        self._batches: Iterator[Batch] | None = None

    def fit(self) -> None:
        with self.requests.listening():
            try:
                if self.timeline.evaluation_due():  # The run was stopped between a step and its evaluation.
                    self._evaluate()
                while not self.timeline.finished:
                    decision = self.requests.vote(save=self.journal.checkpoint_overdue())
                    batch = self._next_batch()
                    self._train_on(batch)
                    self.journal.log_step(batch)
                    self._after_step(decision())
            finally:
                self._batches = None

    def _next_batch(self) -> Batch:
        self.watchdog.enter(f"loading the batch of step {self.timeline.step + 1}")
        plan, step = self.timeline.plan, self.timeline.step
        with self.journal.speed.waiting():
            if self._batches is None:
                self._batches = self.feed.batches(plan, step, self.state.model.pixels)
            return next(self._batches)

    def _train_on(self, batch: Batch) -> None:
        timeline, updater, meter = self.timeline, self.state.updater, self.state.meter
        self.watchdog.enter(f"computing step {timeline.step + 1}, or waiting for other ranks to")
        # Dropout in a home-made model then needs no saved state to resume.
        torch.manual_seed(keyed_seed(self.exp.seed, "step", timeline.step, distributed.rank()))
        updater.begin()
        terms = meter.share(self._backward(batch, use_l1=timeline.in_final_phase), batch.source)
        timeline.step += 1
        meter.add(terms, accepted=updater.finish(terms.sum(), timeline.lr()))

    def _backward(self, batch: Batch, use_l1: bool) -> dict[str, Tensor]:
        """Accumulate the batch's gradient part by part, and return the mean of its loss terms."""
        parts, means = self.exp.accumulate, dict[str, Tensor]()
        defer_averaging = getattr(self.objective, "no_sync", nullcontext)
        split = (tensor.chunk(parts) for tensor in (batch.images, batch.targets, batch.counts))
        for part, (images, targets, counts) in enumerate(zip(*split, strict=True), 1):
            with defer_averaging() if part < parts else nullcontext():
                terms = self.objective(images, targets, counts, use_l1)
                self.state.updater.backward(torch.stack([*terms.values()]).sum() / parts)
            means = {name: means.get(name, 0) + term.detach() / parts for name, term in terms.items()}
        return means

    def _after_step(self, decision: Decision) -> None:
        if self.budget is not None and self.budget.after_step():
            self._batches = None
        evaluate = self.timeline.evaluation_due()
        scheduled = self.timeline.ends_epoch(self.exp.checkpoint_epochs)
        with self.journal.speed.paused():
            if decision.signal or decision.save or evaluate or scheduled:
                self._save()
            self._stop_for(decision.signal)
            if evaluate:
                self._evaluate()

    def _evaluate(self) -> None:
        timeline = self.timeline

        def go_on(images: int) -> bool:
            self.watchdog.enter(f"evaluating epoch {timeline.epoch}")
            return not self.requests.signal

        loss = ValidationLoss(self.loss)
        detections = self.validator.detect(self.state.deployed_model, go_on, loss)
        if detections is None:
            decision = self.requests.vote()
            self._stop_for(decision().signal)
            return
        results = self.validator.score(detections, steps=timeline.step if timeline.finished else 0)
        self.journal.log_evaluation(results, loss.mean(), is_best=timeline.record(results.ap))
        self.journal.log_predictions(self.validator.stores, detections)
        if timeline.out_of_patience():
            logger.info(f"AP has not risen for {self.exp.patience} epochs: going on to the final phase.")
            timeline.jump_to_final_phase()
            self._batches = None  # What was prefetched followed the old plan.
        self._save()

    def _save(self) -> None:
        self.watchdog.enter("writing a checkpoint")
        self.journal.save_latest()

    def _stop_for(self, signal: int) -> None:
        if signal:
            logger.info(f"Stopped and saved at step {self.timeline.step}. Continue with --resume.")
            raise Stopped(signal)
