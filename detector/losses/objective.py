"""The default objective: what a training step minimises."""

import torch
from torch import Tensor, nn

from detector.devices import pad_to_capacity
from detector.models import DetectionModel
from detector.structures import Batch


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

    def loss_terms(self, raw: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Apply the loss, outside autocast, to the model's raw output for `batch`."""
        targets, grid = pad_to_capacity(batch.targets), self.model.grid(batch.images)
        pseudo = {}
        if batch.certainty is not None:
            pseudo["certainty"] = pad_to_capacity(batch.certainty[..., None])[..., 0]
        with torch.autocast(raw.device.type, enabled=False):
            return self.loss(raw, targets, batch.counts, grid, batch.final_phase, **pseudo)
