"""The exponential moving average of a model, which is what gets evaluated and deployed."""

import copy
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


class ModelEMA(Generic[Model]):
    """Keep the exponential moving average of all of a model's floating-point state, as the copy `model`.

    After u updates, the decay is `decay` × (1 − exp(−u / `ramp`)).
    """

    def __init__(self, model: Model, decay: float = 0.9998, ramp: float = 2000) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.decay, self.ramp = decay, ramp
        self._live, self._averages = _floating_state(model), _floating_state(self.model)
        self.updates = torch.zeros((), dtype=torch.long, device=self._live[0].device)

    @torch.no_grad()
    def update(self, accepted: Tensor | bool = True) -> None:
        """Move towards the live model, unless the flag on the device says that its step was skipped."""
        self.updates += accepted
        share = (1 + self.decay * torch.expm1(-self.updates / self.ramp)) * accepted
        moves = torch._foreach_sub(self._live, self._averages)
        torch._foreach_mul_(moves, share)
        torch._foreach_add_(self._averages, moves)


def _floating_state(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
