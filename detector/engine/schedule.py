"""Where a run stands, and everything that it has decided for the steps ahead."""

import copy
import math
from typing import Any

import torch

from detector.data.multiscale import plan_sizes
from detector.data.samplers import StepPlan
from detector.exp import Exp


class Schedule:
    """`step` counts the steps done. `epochs` is `max_epoch`, unless the run has been cut short.

    All ranks change it together.
    """

    def __init__(self, exp: Exp, steps_per_epoch: int) -> None:
        self._exp, self.steps_per_epoch = exp, steps_per_epoch
        self.step = self.evaluated_step = self.best_step = 0
        self.best_ap: float | None = None
        self.stopped_early = False
        self.seconds = 0.0
        """Spent on the steps so far; counted only under a time budget."""
        self._replan(exp.max_epoch, 1.0)

    def jump_to_final_phase(self) -> None:
        self._replan(self.epoch + self._final_epochs, self._shrink)
        self.stopped_early = True

    def fit_into_budget(self, seconds_per_step: float, seconds_to_finish: float, least_epochs: int) -> bool:
        """Shrink or stretch the whole schedule to the time left, and say whether that changed it."""
        steps_left = (60 * self._exp.time_budget - self.seconds - seconds_to_finish) / seconds_per_step
        # Once the final phase has begun, mosaic must not come back.
        most = self.epochs if self.in_final_phase or self.stopped_early else self._exp.max_epoch
        epochs = min(max(int(self.step + steps_left) // self.steps_per_epoch, least_epochs), most)
        if changed := epochs != self.epochs:
            self._replan(epochs, self._shrink * epochs / self.epochs)
        return changed

    def _replan(self, epochs: int, shrink: float) -> None:
        """The rates and sizes of a run of this length, with its phases `shrink` times as long as they were set."""
        exp = copy.copy(self._exp)
        self.epochs, self._shrink = epochs, shrink
        exp.max_epoch = epochs
        exp.warmup_epochs *= shrink
        exp.milestones = tuple(epoch * shrink for epoch in exp.milestones)
        exp.fixed_size_epochs = math.ceil(exp.fixed_size_epochs * shrink)
        shortest_final_phase = min(exp.no_aug_epochs, epochs - 1, 1)
        exp.no_aug_epochs = self._final_epochs = max(round(exp.no_aug_epochs * shrink), shortest_final_phase)
        self.total_steps = epochs * self.steps_per_epoch
        self._scheduler = exp.get_lr_scheduler(exp.lr, self.steps_per_epoch)
        sizes = plan_sizes(exp, exp.seed, epochs, self.steps_per_epoch, exp.multiscale_interval)
        self.plan = StepPlan(sizes, mosaic_steps=self.total_steps - exp.no_aug_epochs * self.steps_per_epoch)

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
        """The rate of the last step begun."""
        return self._scheduler.update_lr(self.step)

    def ends_epoch(self, every: int = 1) -> bool:
        return self.finished or self.step % (every * self.steps_per_epoch) == 0

    def evaluation_due(self) -> bool:
        return self.step > self.evaluated_step and self.ends_epoch(self._exp.eval_interval)

    def record(self, ap: float) -> bool:
        """Note this step's AP, and say whether it is the best so far."""
        self.evaluated_step = self.step
        improved = self.best_ap is None or ap > self.best_ap
        if improved:
            self.best_step = self.step
        # Of equal scores, the longer-trained weights are kept.
        is_best = improved or ap == self.best_ap
        if is_best:
            self.best_ap = ap
        return is_best

    def out_of_patience(self) -> bool:
        """Not during the warm-up, or while AP has yet to leave 0."""
        exp = self._exp
        waited = (self.step - self.best_step) // self.steps_per_epoch
        learning = bool(self.best_ap) and self.epoch >= exp.warmup_epochs * self._shrink
        return 0 < exp.patience <= waited and learning and not self.in_final_phase

    def state_dict(self) -> dict[str, Any]:
        names = (
            "step",
            "evaluated_step",
            "best_step",
            "best_ap",
            "epochs",
            "steps_per_epoch",
            "seconds",
            "stopped_early",
        )
        return {name: getattr(self, name) for name in names} | {
            "shrink": self._shrink,
            "sizes": torch.from_numpy(self.plan.sizes),
        }

    def load_state_dict(self, state: dict[str, Any], *, same_length: bool, same_sizes: bool) -> None:
        self.step, self.evaluated_step = state["step"], state["evaluated_step"]
        # A run of another length starts its patience anew, since its rate may have just risen.
        self.best_step, self.best_ap = state["best_step" if same_length else "step"], state["best_ap"]
        self.seconds, self.stopped_early = state["seconds"], same_length and state["stopped_early"]
        if same_length and state["epochs"] != self.epochs:
            self._replan(state["epochs"], state["shrink"])
        if same_length and same_sizes:  # An experiment's own draw need not be repeatable.
            self.plan = StepPlan(state["sizes"].numpy(), self.plan.mosaic_steps)
