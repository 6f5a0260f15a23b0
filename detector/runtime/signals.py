"""Catching a stop signal, so that the work ends with its files whole."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from detector.runtime.ownership import may_end_process

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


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

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Only Ctrl-C can be insisted on: a scheduler and a launcher may each send the same SIGTERM.
        if self.signal == signal.SIGINT:
            if may_end_process():
                os._exit(128 + signal.SIGINT)
            raise KeyboardInterrupt
        self.signal = number
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            # Not through the logger, whose lock the interrupted code may be holding.
            os.write(2, b"\nFinishing this batch and saving. Press Ctrl-C again to stop at once.\n")


def stop_requested() -> bool:
    """Tell whether the `StopRequests` that is listening, if any, has had a signal. It is for code that waits long."""
    listener = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return isinstance(listener, StopRequests) and listener.signal != 0
