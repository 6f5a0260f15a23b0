"""Ending a run that has stalled, and saying where."""

import faulthandler
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from loguru import logger


class Watchdog:
    def __init__(self, minutes: float) -> None:
        self.minutes = minutes
        self._active = False
        self.enter("starting")

    def enter(self, stage: str) -> None:
        """Note progress. `stage` completes the sentence "stalled while ..."."""
        self.stage, self._since = stage, time.monotonic()

    @contextmanager
    def watching(self) -> Iterator[None]:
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
        limit = 60 * self.minutes
        tick = min(limit / 10, 5)
        # Ticks are counted rather than time, so that a job that was suspended is not taken for stalled.
        since, ticks = self._since, 0
        while not done.wait(tick):
            since, ticks = self._since, ticks + 1 if since == self._since else 0
            if ticks * tick >= limit:
                logger.error(
                    f"Rank {os.environ.get('RANK', 0)} stalled for {self.minutes:g} minutes while {self.stage}. "
                    "If that is expected, raise stall_minutes. Continue with --resume. Its threads were here:"
                )
                faulthandler.dump_traceback(2)
                # The main thread is stuck in native code, where no exception would reach it.
                os._exit(1)
