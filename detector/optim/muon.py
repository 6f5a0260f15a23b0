"""Muon (Jordan et al., 2024): momentum, with each weight matrix's update made orthogonal."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

UPDATE_SIZE = 0.4
"""The root mean square of an update, as a multiple of the learning rate, which lets one rate serve Muon and AdamW."""

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


class Muon(torch.optim.AdamW):
    """Groups marked `orthogonal` get Muon's step, and the others AdamW's.

    torch's own Muon takes no convolutions, and cannot skip a step on the device as a fused optimiser does.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            # Layers of one shape are handled as one batch.
            alike = defaultdict(list)
            for parameter in group["params"] if group.get("orthogonal") else ():
                if parameter.grad is not None:
                    alike[parameter.shape].append(parameter)
            for parameters in alike.values():
                self._step_together(parameters, group)
        super().step(closure)

    def _step_together(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter].update(
                    step=parameter.new_zeros(()), momentum=torch.zeros_like(parameter)
                )
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        accepted = getattr(self, "found_inf", parameters[0].new_zeros(())) == 0
        beta = group["betas"][0]

        gradient, before = (
            torch.stack([p.grad for p in parameters if p.grad is not None]),
            torch.stack(momenta),
        )
        momentum = gradient.lerp(before, beta).where(accepted, before)
        direction = orthogonalize(gradient.lerp(momentum, beta).flatten(2))
        weights = torch.stack(parameters)
        update = UPDATE_SIZE * math.sqrt(max(direction.shape[1:])) * direction.reshape(weights.shape)
        moved = weights - group["lr"] * (update + group["weight_decay"] * weights)
        torch._foreach_copy_(momenta + parameters, [*momentum, *moved.where(accepted, weights)])
        for parameter in parameters:
            parameter.grad = None  # So that AdamW passes over it.


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return (batch, rows, columns) matrices with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
