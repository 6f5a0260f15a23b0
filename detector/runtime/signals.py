"""Turning a signal, or the clock, into a decision that all ranks take at the same step."""

import os
import signal
import threading
from collections.abc import Iterator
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

    def start_vote(self, save: bool = False) -> "Vote":
        """Start agreeing now and read the result later, so that the step in between hides the wait."""
        return Vote(self, save)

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


def stop_requested() -> bool:
    """Tell whether the `StopRequests` that is listening, if any, has had a signal. It is for code that waits long."""
    listener = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return isinstance(listener, StopRequests) and listener.signal != 0


class Vote:
    """The ranks' agreement on a `Decision`, while it is under way."""

    def __init__(self, requests: StopRequests, save: bool) -> None:
        self._requests, self._save, self._work = requests, save, None
        if distributed.world_size() > 1:
            self._wishes = torch.tensor([requests.signal, save])
            self._work = dist.all_reduce(self._wishes, dist.ReduceOp.MAX, async_op=True)

    def result(self) -> Decision:
        """Wait for the other ranks. A lone one also counts a signal that has come since the start."""
        if self._work is None:
            return Decision(self._requests.signal, self._save)
        self._work.wait()
        return Decision(int(self._wishes[0]), bool(self._wishes[1]))
