"""Turning a signal, or the clock, into a decision that all ranks take at the same step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

from detector import distributed
from detector.runtime.ownership import may_end_process

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class Decision(NamedTuple):
    """What all ranks do after a step."""

    signal: int
    """The signal to stop for, or 0."""
    save: bool
    """Whether to write a checkpoint."""


class StopRequests:
    """Remembers a stop signal in `signal`, so that the work can end at a point of its own choosing."""

    def __init__(self) -> None:
        self.signal = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the stop signals during the block. Only the main thread can."""
        handled = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
        before = {number: signal.signal(number, self._note) for number in handled}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def vote(self, save: bool = False) -> Callable[[], Decision]:
        """Start agreeing now and read the outcome later, so that the step in between hides the wait."""
        if distributed.world_size() == 1:
            return lambda: Decision(self.signal, save)
        wishes = torch.tensor([self.signal, save])
        work = dist.all_reduce(wishes, dist.ReduceOp.MAX, async_op=True)

        def outcome() -> Decision:
            work.wait()
            return Decision(int(wishes[0]), bool(wishes[1]))

        return outcome

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Only Ctrl-C can be insisted on: a scheduler and a launcher may each send the same SIGTERM.
        if self.signal == signal.SIGINT:
            if may_end_process():
                os._exit(128 + signal.SIGINT)
            raise KeyboardInterrupt
        self.signal = number
        if number == signal.SIGINT and distributed.is_main():
            # Not through the logger, whose lock the interrupted code may be holding.
            os.write(2, b"\nFinishing this batch and saving. Press Ctrl-C again to stop at once.\n")
