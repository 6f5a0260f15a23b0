"""Noticing that a run has stalled, and saying where."""

import faulthandler
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from loguru import logger

from detector.runtime.ownership import may_end_process


class Watchdog:
    """Reports a stage that lasts longer than `minutes`, which may be changed at any time.

    A command or a launched rank is then ended, so that a scheduler can restart it. A library call goes on.
    """

    def __init__(self, minutes: float) -> None:
        self.minutes = minutes
        self._active = False
        self.enter("starting")

    def enter(self, stage: str) -> None:
        """Note progress. `stage` completes the sentence "stalled while ..."."""
        self.stage, self._since = stage, time.monotonic()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch from another thread for as long as the block lasts. Blocks may be nested."""
        if self._active:
            yield
            return
        done, self._active = threading.Event(), True
        self.enter(self.stage)
        threading.Thread(target=self._watch, args=(done,), name="watchdog", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self._active = False

    def _watch(self, done: threading.Event) -> None:
        # Ticks are added up, not read from a clock, so that a suspended job is not taken for stalled.
        since, waited, reported = self._since, 0.0, False
        while not done.wait(tick := min(60 * self.minutes / 10, 1)):
            waited += tick
            if since != self._since:
                since, waited, reported = self._since, 0.0, False
            elif waited >= 60 * self.minutes and not reported:
                self._report()
                reported = True

    def _report(self) -> None:
        ends = may_end_process()
        outcome = "Continue with `resume=True`." if ends else "It is left running."
        logger.error(
            f"Rank {os.environ.get('RANK', 0)} stalled for {self.minutes:g} minutes while {self.stage}. "
            f"If that is expected, raise stall_minutes. {outcome} Its threads were here:"
        )
        faulthandler.dump_traceback(2)
        if ends:
            os._exit(1)  # The main thread is stuck in native code, where no exception would reach it.
