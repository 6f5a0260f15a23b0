"""What the step loop keeps count of between two log lines."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from detector import distributed
from detector.errors import DataError, RunError, some_of
from detector.structures import Batch


class LossMeter:
    """Means of the loss terms for each source. They stay on the device until they are read."""

    def __init__(self, sources: Sequence[str], device: torch.device) -> None:
        self._sources, self._device = list(sources), device
        self._terms: list[str] = []
        self._sums: Tensor | None = None

    def share(self, terms: dict[str, Tensor], source: int) -> Tensor:
        """(sources, terms + 1): this step's terms and a count, averaged over the ranks."""
        self._terms = list(terms)
        table = torch.zeros(len(self._sources), len(terms) + 1, device=self._device)
        table[source] = torch.stack([*terms.values(), table.new_ones(())])
        return distributed.average(table)

    def add(self, table: Tensor, accepted: Tensor) -> None:
        table = table.where(accepted, 0)
        self._sums = table if self._sums is None else self._sums + table

    def read(self) -> dict[str, Any]:
        """The means since the last reading. They are NaN if every step was skipped."""
        assert self._sums is not None
        sums, self._sums = self._sums.cpu().double(), None

        def means(row: Tensor) -> dict[str, float]:
            values = (row[:-1] / row[-1]).tolist()
            return {"loss": sum(values)} | {
                f"{name}_loss": v for name, v in zip(self._terms, values, strict=True)
            }

        each = {name: means(row) for name, row in zip(self._sources, sums, strict=True) if row[-1] > 0}
        return means(sums.sum(0)) | ({"sources": each} if len(self._sources) > 1 else {})

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["sums"] is not None and len(state["sums"]) == len(self._sources):
            self._sums = state["sums"].to(self._device)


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


class BatchTroubles:
    """Unreadable images and skipped steps: reported when few, and the end of the run when many."""

    def __init__(self, most_unreadable: int, longest_streak: int) -> None:
        self._most_unreadable, self._longest_streak = most_unreadable, longest_streak
        self._last_files: tuple[str, ...] = ()
        self._unreadable: set[str] = set()
        self._unreported: set[str] = set()
        self._skipped = 0

    def note(self, batch: Batch) -> None:
        self._last_files = batch.files
        self._unreported.update(batch.unreadable)

    def check(self, step: int, skipped: int, streak: int) -> None:
        """All ranks call this together."""
        for problem in sorted(set().union(*distributed.gather(self._unreported)) - self._unreadable):
            logger.warning(f"Another image stands in for an unreadable one. {problem}")
            self._unreadable.add(problem)
        self._unreported.clear()
        if len(self._unreadable) > self._most_unreadable:
            raise DataError(
                f"{len(self._unreadable)} training images cannot be read, which is more than max_unreadable "
                f"allows. Restore them, or raise it. One of them: {min(self._unreadable)}"
            )
        if skipped > self._skipped:
            logger.warning(f"Steps skipped so far because the loss or a gradient was not finite: {skipped}")
            self._skipped = skipped
        if streak >= self._longest_streak:
            files = dict.fromkeys(file for rank in distributed.gather(self._last_files) for file in rank)
            raise RunError(
                f"The loss or its gradient was not finite for {streak} steps in a row, up to step {step}. The "
                "weights are as they were before those. Lower lr, set max_grad_norm, or use precision=bf16 or "
                f"fp32. The last batch showed: {some_of(files, 64)}"
            )
