"""The default objective: what a training step minimises."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from detector.errors import SettingError
from detector.models import DetectionModel, Grid
from detector.structures import Batch

_LEAST_CAPACITY = 16


class Objective(nn.Module):
    """Run the model on a `Batch`, and give the loss's named terms. Subclass it to add terms of your own.

    The trainer calls it under autocast, with the images on the device and in the model's pixel format.
    """

    def __init__(self, model: DetectionModel, loss: nn.Module) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return each term of the loss as a scalar."""
        return self.loss_terms(self.model(batch.images), batch)

    def loss_terms(self, raw: Any, batch: Batch) -> dict[str, Tensor]:
        """Apply the loss, outside autocast, to the model's raw output for `batch`."""
        return apply_loss(self.loss, self.model, raw, batch, self.model.grid(batch.images))


def apply_loss(
    loss: nn.Module, model: DetectionModel, raw: Any, batch: Batch, grid: Grid
) -> dict[str, Tensor]:
    """Call a loss with only those of its optional arguments that the batch needs, so a custom one may lack the rest."""
    more: dict[str, Any] = {}
    if batch.certainty is not None:
        more["certainty"] = batch.certainty
    with torch.autocast(batch.targets.device.type, enabled=False):
        if model.branch is not None:
            outputs = tuple(output.float() for output in raw)
            raw = outputs[0]
            if batch.shapes is not None:
                more["shapes"] = model.branch.loss(outputs, batch.shapes, grid)
        return loss(raw, batch.targets, batch.counts, grid, batch.final_phase, **more)


def pad_to_capacity(batch: Batch) -> Batch:
    """Pad the objects with zeros to a power of two, so that a run meets few shapes. MPS keeps a graph for each."""
    most = batch.targets.shape[1]
    missing = max(1 << (most - 1).bit_length(), _LEAST_CAPACITY) - most
    padded: dict[str, Any] = {
        name: pad(rows, (0, 0) * (rows.ndim - 2) + (0, missing))
        for name in ("targets", "certainty", "shapes")
        if (rows := getattr(batch, name)) is not None
    }
    return replace(batch, **padded)


def require_argument(objective: nn.Module, name: str, setting: str) -> None:
    """Refuse custom code that would pass over an optional argument of the loss, which a setting needs."""
    if not isinstance(objective, Objective):
        raise SettingError(
            f"{setting} needs get_objective to give a subclass of Objective, whose loss_terms passes `{name}` on."
        )
    parameters = inspect.signature(objective.loss.forward).parameters
    if name not in parameters:
        raise SettingError(
            f"{setting} needs a loss that takes `{name}`. Give {type(objective.loss).__name__}.forward the argument "
            f"`{name}=None`, as docs/extending.md describes it."
        )
