"""One training step, as a function of tensors: forward, backward, update, moving average and meter.

It reads no value on the host, and changes what outlives it only in place. So once the first step has made the
optimiser's state, all steps with inputs of one shape and phase run the same operators on the same state.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple, Self

import torch
from torch import Tensor

from detector.engine.compiling import compile_units
from detector.engine.forward import across_ranks
from detector.engine.state import RunState
from detector.losses.objective import pad_to_capacity
from detector.optim.updater import lr_tensor
from detector.structures import Batch


class StepInputs(NamedTuple):
    """All that differs from step to step, on the device and in a few shapes."""

    batches: Sequence[Batch]
    """The labelled batch, and then the batch of photos if there is one."""
    lr: Tensor
    source: Tensor
    """Which dataset of a mix the labelled batch comes from."""

    @classmethod
    def of(cls, batches: Sequence[Batch], lr: float) -> Self:
        device = batches[0].images.device
        source = torch.full((1,), batches[0].source, device=device)
        return cls([pad_to_capacity(batch) for batch in batches], lr_tensor(lr, device), source)


class TrainStep:
    """Advance a run's weights, optimiser, moving average and meter. All ranks call it together."""

    def __init__(self, state: RunState) -> None:
        self._updater, self._meter, self._accumulate = state.updater, state.meter, state.exp.accumulate
        self._forward = across_ranks(state.exp, state.model, state.objective)
        if state.exp.compile and not state.schedule.finished:
            compile_units(state)

    def __call__(self, inputs: StepInputs) -> None:
        self._updater.begin()
        loss = self._meter.add(self._backward(inputs.batches), inputs.source)
        self._updater.finish(loss, inputs.lr)

    def _backward(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Accumulate the batches' gradient part by part, and return the mean of their loss terms."""
        chunks = [chunk for batch in batches for chunk in batch.chunk(self._accumulate)]
        parts, means = len(chunks), dict[str, Tensor]()
        defer_averaging: Callable[[], nullcontext[None]] = getattr(self._forward, "no_sync", nullcontext)
        for part, chunk in enumerate(chunks, 1):
            with defer_averaging() if part < parts else nullcontext():
                terms = self._forward(chunk)
                self._updater.backward(torch.stack([*terms.values()]).sum() / parts)
            means = {name: means.get(name, 0) + term.detach() / parts for name, term in terms.items()}
        return means
