"""The network and its loss as one module, which can be compiled and spread over the ranks."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.parallel import DistributedDataParallel

from detector import distributed
from detector.devices import Precision, autocast
from detector.models import YOLOX
from detector.structures import MIN_SIDE

# Compiled code builds SimOTA's table of overlaps whole, so more crowded batches run uncompiled.
_MOST_BOXES_COMPILED = 512


class Objective(nn.Module):
    """From a batch to its loss terms."""

    def __init__(self, model: YOLOX, loss: nn.Module, precision: Precision, compiled: bool = False) -> None:
        super().__init__()
        self.model, self.loss, self.precision = model, loss, precision
        self._compiled = torch.compile(self._terms) if compiled else None

    def forward(
        self,
        images: Tensor,
        targets: Tensor | None = None,
        counts: Tensor | None = None,
        use_l1: bool = False,
    ) -> dict[str, Tensor]:
        """Without labels, a stand-in term that merely depends on every weight."""
        if targets is None or counts is None:
            return {"idle": self.model(images).sum()}
        if self._compiled is None or targets.shape[1] > _MOST_BOXES_COMPILED:
            return self._terms(images, targets, counts, use_l1)
        # One graph then serves every size and number of boxes. torch would specialise on a length of 1.
        targets = pad(targets, (0, 0, 0, 1))
        for tensor, axis in ((images, 2), (images, 3), (targets, 1)):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
        return self._compiled(images, targets, counts, use_l1)

    def _terms(self, images: Tensor, targets: Tensor, counts: Tensor, use_l1: bool) -> dict[str, Tensor]:
        with autocast(images.device, self.precision):
            raw = self.model(images)
        return self.loss(raw, targets, counts, self.model.grid(images), use_l1)


def across_ranks(objective: Objective, device: torch.device) -> nn.Module:
    """The same module, with its gradients averaged over the ranks."""
    if distributed.world_size() == 1:
        return objective
    # DDP would wait for ever for the gradient of a weight that nothing uses.
    _idle_pass(objective, device)
    for parameter in objective.parameters():
        parameter.requires_grad_(parameter.grad is not None)
    objective.zero_grad()

    # The updater keeps the buffers equal. The switch for DDP's own broadcast of them was renamed.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    parallel = DistributedDataParallel(objective, gradient_as_bucket_view=True, **options)
    # DDP regroups its gradients after the first pass, which changes the order of the sums. With that over,
    # a resumed run's first step is computed like any other step.
    _idle_pass(parallel, device)
    return parallel


def _idle_pass(objective: nn.Module, device: torch.device) -> None:
    """Forward and backward, leaving BatchNorm's statistics as they were."""
    modes = {module: module.training for module in objective.modules()}
    objective.eval()(torch.zeros(1, 3, MIN_SIDE, MIN_SIDE, device=device))["idle"].backward()
    for module, training in modes.items():
        module.training = training
