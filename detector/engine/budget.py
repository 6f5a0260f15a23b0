"""Fitting a run's schedule into the time that it has been given."""

import time

from loguru import logger

from detector import distributed
from detector.engine.schedule import Schedule

_EARLY_ESTIMATES_AFTER_STEPS = frozenset(10 * 2**doublings for doublings in range(12))
_EVALUATION_OVER_TRAINING = 0.5
"""The time to evaluate an image over the time to train on one, generously."""


class TimeBudget:
    """Measures the pace, evaluations and checkpoints included, often at first and then after each epoch."""

    def __init__(self, timeline: Schedule, validation_batches: float) -> None:
        self._timeline, self._validation_batches = timeline, validation_batches
        self._start = time.monotonic() - timeline.seconds
        self._first: tuple[int, float] | None = None

    def after_step(self) -> bool:
        """Whether the plan has changed. All ranks go by rank 0's clock."""
        timeline = self._timeline
        timeline.seconds = time.monotonic() - self._start
        # The first step starts workers and warms up kernels, so the pace is measured from its end.
        self._first = self._first or (timeline.step, timeline.seconds)
        steps = timeline.step - self._first[0]
        if (
            not steps
            or timeline.finished
            or not (timeline.ends_epoch() or steps in _EARLY_ESTIMATES_AFTER_STEPS)
        ):
            return False
        timeline.seconds, pace = distributed.broadcast(
            (timeline.seconds, (timeline.seconds - self._first[1]) / steps)
        )
        # Early steps are slow while kernels are tuned, so they alone never cut a run to one epoch.
        least = timeline.epoch + (timeline.step < timeline.steps_per_epoch / 4)
        changed = timeline.fit_into_budget(
            pace, pace * self._validation_batches * _EVALUATION_OVER_TRAINING, least
        )
        if changed:
            logger.info(f"To fit the time budget, the run is now planned for {timeline.epochs} epochs.")
        return changed
