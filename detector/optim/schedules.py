"""Learning rate as a function of the step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from detector.choices import ScheduleName


@dataclass(frozen=True)
class LRSchedule:
    """A learning-rate schedule, whose highest learning rate is `peak`. All lengths are in steps.

    yoloxwarmcos  a quadratic warm-up, a half cosine down to `min_lr_ratio`, then flat for `final_steps`
    warmcos       a linear warm-up, then a half cosine down to 0
    wsd           warm-up, stable, decay: a linear warm-up, the peak for half of the rest, then a line down to 0
    cos           a half cosine down to 0
    multistep     the peak, times `gamma` at each of the `milestones`
    """

    name: ScheduleName
    peak: float
    total_steps: int
    warmup_steps: float = 0
    final_steps: int = 0
    warmup_lr: float = 0.0
    min_lr_ratio: float = 0.05
    milestones: Sequence[float] = ()
    gamma: float = 0.1

    def update_lr(self, step: int) -> float:
        """Return the learning rate of this step, counted from 1."""
        if self.total_steps == 1:  # Its only step is also its last, where a cosine has come down to 0.
            return self.peak
        match self.name:
            case "yoloxwarmcos":
                return self._warm_cosine(step, 2, self.total_steps - self.final_steps, self.min_lr_ratio)
            case "warmcos":
                return self._warm_cosine(step, 1, self.total_steps, 0)
            case "wsd":
                return self._warm_stable_decay(step)
            case "cos":
                return self.peak * _half_cosine(step / self.total_steps)
            case "multistep":
                return self.peak * self.gamma ** sum(step >= milestone for milestone in self.milestones)

    def _warm_cosine(self, step: int, power: int, end: int, floor: float) -> float:
        if step <= self.warmup_steps > 0:
            return self._warming(step, power)
        progress = 1 if step >= end else (step - self.warmup_steps) / (end - self.warmup_steps)
        return self.peak * (floor + (1 - floor) * _half_cosine(progress))

    def _warm_stable_decay(self, step: int) -> float:
        if step <= self.warmup_steps > 0:
            return self._warming(step, 1)
        end = self.total_steps
        left = 0 if step >= end else (end - step) / (end - self.warmup_steps)
        return self.peak * min(2 * left, 1)

    def _warming(self, step: int, power: int) -> float:
        return self.warmup_lr + (self.peak - self.warmup_lr) * (step / self.warmup_steps) ** power


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
