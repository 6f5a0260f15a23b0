"""Turning a signal, or the clock, into a decision that all ranks take at the same step."""

from typing import NamedTuple

import torch
import torch.distributed as dist

from detector import distributed
from detector.runtime.signals import StopRequests


class Decision(NamedTuple):
    """What all ranks do after a step."""

    signal: int
    """The signal to stop for, or 0."""
    save: bool
    """Whether to write a checkpoint."""


class Vote:
    """The ranks' agreement on a `Decision`. Start it now and read it later, so that a step hides the wait."""

    def __init__(self, requests: StopRequests, save: bool = False) -> None:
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
