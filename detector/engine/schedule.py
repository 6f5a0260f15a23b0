"""Where a run stands, and what it has planned for the steps ahead: learning rates, sizes and phases."""

import time
from collections.abc import Hashable
from typing import Any

import torch
from loguru import logger

from detector import distributed
from detector.data.multiscale import plan_sizes
from detector.data.samplers import StepPlan
from detector.exp import Exp, Scheduler
from detector.exp.experiment import call_hook
from detector.exp.resolve import rescheduled

_EARLY_ESTIMATES_AFTER_STEPS = frozenset(10 * 2**doublings for doublings in range(12))
_EVALUATION_OVER_TRAINING = 0.5
"""The time to evaluate an image over the time to train on one, generously."""


class Schedule:
    """`step` counts the steps done. `epochs` is `max_epoch`, unless the run has been cut short.

    All ranks change it together.
    """

    plan: StepPlan

    _SAVED = (
        "step",
        "evaluated_step",
        "best_step",
        "best_ap",
        "epochs",
        "steps_per_epoch",
        "seconds",
        "stopped_early",
    )

    def __init__(self, exp: Exp, steps_per_epoch: int) -> None:
        self._exp, self.steps_per_epoch = exp, steps_per_epoch
        self.step = self.evaluated_step = self.best_step = 0
        self.best_ap: float | None = None
        self.stopped_early = False
        self.seconds = 0.0
        """Spent on the steps so far; counted only under a time budget."""
        self._replan(exp.max_epoch, 1.0)

    @property
    def epoch(self) -> int:
        """The epoch of the last step done, counted from 1."""
        return -(-self.step // self.steps_per_epoch)

    @property
    def finished(self) -> bool:
        return self.step >= self.total_steps

    @property
    def in_final_phase(self) -> bool:
        """Whether the coming step is past the mosaic's end."""
        return self.step >= self.plan.mosaic_steps

    def lr(self) -> float:
        """Return the learning rate of the last step begun. `Exp.get_lr_scheduler` shapes it, up to the peak `lr`."""
        return self._scheduler.update_lr(self.step)

    def ends_epoch(self, every: int = 1) -> bool:
        """Whether the last step done ends the run, or an epoch whose number is a multiple of `every`."""
        return self.finished or self.step % (every * self.steps_per_epoch) == 0

    def evaluation_due(self) -> bool:
        return self.step > self.evaluated_step and self.ends_epoch(self._exp.eval_interval)

    def record(self, ap: float) -> bool:
        """Note this step's AP, and return whether it is the best so far.

        Of equal ones the later is, except that starting weights which detect something have to be beaten.
        """
        self.evaluated_step = self.step
        if self.best_ap is None or ap > self.best_ap:
            self.best_ap, self.best_step = ap, self.step
            return True
        return ap == self.best_ap and (self.best_step > 0 or ap == 0)

    def correct_best(self, ap: float, step: int) -> None:
        """Take this for the best AP so far, whatever was recorded."""
        self.best_ap, self.best_step = ap, max(step, self.best_step)

    def out_of_patience(self) -> bool:
        """Whether to stop early. That is never during the warm-up, or while AP has yet to leave 0."""
        waited = (self.step - self.best_step) // self.steps_per_epoch
        learning = bool(self.best_ap) and self.epoch >= self._exp.warmup_epochs * self._shrink
        return 0 < self._exp.patience <= waited and learning and not self.in_final_phase

    def stop_early(self, *, final_phase: bool) -> None:
        """End the run with this epoch, or with a final phase that begins after it."""
        self._replan(self.epoch + (self._final_epochs if final_phase else 0), self._shrink)
        self.stopped_early = True

    def fit_into_budget(self, seconds_per_step: float, seconds_to_finish: float, least_epochs: int) -> bool:
        """Shrink or stretch the whole schedule to the time left, and return whether that changed it."""
        steps_left = (60 * self._exp.time_budget - self.seconds - seconds_to_finish) / seconds_per_step
        # Once the final phase has begun, mosaic must not come back.
        most = self.epochs if self.in_final_phase or self.stopped_early else self._exp.max_epoch
        epochs = min(max(int(self.step + steps_left) // self.steps_per_epoch, least_epochs), most)
        if changed := epochs != self.epochs:
            self._replan(epochs, self._shrink * epochs / self.epochs)
        return changed

    def state_dict(self) -> dict[str, Any]:
        saved = {name: getattr(self, name) for name in self._SAVED}
        return saved | {"shrink": self._shrink, "sizes": torch.from_numpy(self.plan.sizes)}

    def load_state_dict(self, state: dict[str, Any], *, same_length: bool, same_sizes: bool) -> None:
        self.step, self.evaluated_step = state["step"], state["evaluated_step"]
        # A run of another length starts its patience anew, since its learning rate may have just risen.
        self.best_step, self.best_ap = state["best_step" if same_length else "step"], state["best_ap"]
        self.seconds, self.stopped_early = state["seconds"], same_length and state["stopped_early"]
        if same_length and state["epochs"] != self.epochs:
            self._replan(state["epochs"], state["shrink"])
        if same_length and same_sizes:  # An experiment's own draw need not be repeatable.
            self.plan = StepPlan(state["sizes"].numpy(), self.plan.mosaic_steps)

    def _replan(self, epochs: int, shrink: float) -> None:
        """Plan a run of this length, with its phases `shrink` times as long as they were set."""
        exp = rescheduled(self._exp, epochs, shrink)
        self.epochs, self._shrink, self._final_epochs = epochs, shrink, exp.no_aug_epochs
        self.total_steps = epochs * self.steps_per_epoch
        self._scheduler = call_hook(exp.get_lr_scheduler, Scheduler, exp.lr, self.steps_per_epoch)
        sizes = plan_sizes(exp, exp.seed, epochs, self.steps_per_epoch, exp.multiscale_interval)
        self.plan = StepPlan(sizes, mosaic_steps=self.total_steps - exp.no_aug_epochs * self.steps_per_epoch)


class TimeBudget:
    """Fits a schedule into `time_budget`, often at first and then after each epoch.

    The pace includes evaluations and checkpoints. It leaves out the first step at each size, in which kernels are
    tuned or compiled, and which can take a hundred times as long as the next.
    """

    def __init__(self, schedule: Schedule, validation_batches: float) -> None:
        self._schedule, self._validation_batches = schedule, validation_batches
        self._start = time.monotonic() - schedule.seconds
        self._sizes: set[Hashable] = set()
        self._timed_steps, self._timed_seconds = 0, 0.0

    def after_step(self, size: Hashable) -> bool:
        """Note a step at this size, and return whether the plan has changed. All ranks go by rank 0's clock."""
        schedule, before = self._schedule, self._schedule.seconds
        schedule.seconds = time.monotonic() - self._start
        if size in self._sizes:
            self._timed_steps += 1
            self._timed_seconds += schedule.seconds - before
        self._sizes.add(size)
        is_due = schedule.ends_epoch() or self._timed_steps in _EARLY_ESTIMATES_AFTER_STEPS
        if not (self._timed_steps and is_due) or schedule.finished:
            return False
        schedule.seconds, pace = distributed.broadcast(
            (schedule.seconds, self._timed_seconds / self._timed_steps)
        )
        # A run that ended at this very step would miss its decay and its final phase.
        least = schedule.step // schedule.steps_per_epoch + 1
        # A few early steps alone never cut a run to one epoch.
        if schedule.step < schedule.steps_per_epoch / 4:
            least += 1
        changed = schedule.fit_into_budget(
            pace, pace * self._validation_batches * _EVALUATION_OVER_TRAINING, least
        )
        if changed:
            logger.info(f"To fit the time budget, the run is now planned for {schedule.epochs} epochs.")
        return changed
