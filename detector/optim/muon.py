"""Muon (Jordan et al., 2024): momentum, with each weight matrix's update made orthogonal."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

UPDATE_SIZE = 0.4
"""The root mean square of an update, as a multiple of the learning rate, which lets one rate serve Muon and AdamW."""

_Quintic = tuple[float, float, float]
"""The (a, b, c) of a Newton–Schulz iteration, which takes each singular value s to a s + b s³ + c s⁵."""

_ROUNDS: tuple[tuple[_Quintic, ...], ...] = (
    ((5.8112, -12.7310, 7.5443), (3.5174, -2.7765, 0.5908)),
    ((3.3107, -2.3507, 0.4513), (2.2284, -1.5104, 0.3395)),
)
"""Four iterations that take singular values from 0.006–1 to 0.8–1.13, about as well as Muon's usual five do.

As in Polar Express (Amsel et al., 2025), each is a minimax fit of a constant to the range that the one before leaves.
Those ranges are widened by up to a fifth, for bf16's errors. Each round starts from a fresh Gram matrix, since
rounding gives one small negative eigenvalues, which every iteration enlarges.
"""


class Muon(torch.optim.AdamW):
    """Groups marked `orthogonal` get Muon's step, computed in their `dtype`, and the others AdamW's.

    torch's own Muon takes no convolutions, and cannot skip a step on the device as a fused optimiser does.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        groups = [group for group in self.param_groups if group.get("orthogonal") and _with_gradients(group)]
        if groups:
            directions = [direction for group in groups for direction in self._advance_momentum(group)]
            updates = iter(_updates(directions, groups[0].get("dtype", torch.float32)))
            for group in groups:
                parameters = _with_gradients(group)
                weights = [_as_matrix(parameter, parameter) for parameter in parameters]
                self._descend(weights, [next(updates) for _ in weights], group["lr"], group["weight_decay"])
                for parameter in parameters:
                    parameter.grad = None  # So that AdamW passes over it.
        super().step(closure)

    def _advance_momentum(self, group: dict[str, Any]) -> Sequence[Tensor]:
        """Average the gradients into the momenta, and return Nesterov's directions as matrices."""
        parameters, beta = _with_gradients(group), group["betas"][0]
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter].update(
                    step=parameter.new_zeros(()), momentum=torch.zeros_like(parameter)
                )
        gradients = [_as_matrix(parameter.grad, parameter) for parameter in parameters]
        momenta = [_as_matrix(self.state[parameter]["momentum"], parameter) for parameter in parameters]
        self._descend(momenta, gradients, 1 - beta, decay=1, maximize=True)  # m += (1 - beta) × (g - m)
        return torch._foreach_lerp(gradients, momenta, beta)

    def _descend(
        self,
        tensors: list[Tensor],
        slopes: list[Tensor],
        lr: float | Tensor,
        decay: float,
        maximize: bool = False,
    ) -> None:
        """Subtract lr × (slope + decay × tensor) from each tensor, in one kernel that obeys a skipped step."""
        sgd(
            tensors,
            slopes,
            [None] * len(tensors),
            fused=True,
            found_inf=getattr(self, "found_inf", None),
            lr=lr,
            weight_decay=decay,
            maximize=maximize,
            momentum=0,
            dampening=0,
            nesterov=False,
        )


def orthogonalize(batches: Sequence[Tensor]) -> list[Tensor]:
    """Return each (batch, rows, columns) of matrices with the same singular vectors, and singular values near 1."""
    tall = [batch.shape[1] > batch.shape[2] for batch in batches]
    wide = [batch.mT if is_tall else batch for batch, is_tall in zip(batches, tall, strict=True)]
    heights = {batch.shape[1] for batch in wide}
    done = {height: iter(_newton_schulz([x for x in wide if x.shape[1] == height])) for height in heights}
    wide = [next(done[batch.shape[1]]) for batch in wide]
    return [batch.mT if is_tall else batch for batch, is_tall in zip(wide, tall, strict=True)]


def _newton_schulz(batches: list[Tensor]) -> list[Tensor]:
    """Orthogonalize batches of wide matrices of one height.

    An iteration multiplies X by a polynomial of its Gram matrix X Xᵀ. That is small and square whatever the width of
    X, so all of the batches iterate as one.
    """
    counts = [len(batch) for batch in batches]
    for number, quintics in enumerate(_ROUNDS):
        # On macOS 14, bmm(out=) into slices of one tensor writes nothing.
        gram = torch.cat([torch.bmm(batch, batch.mT) for batch in batches])
        if number == 0:
            # The norm of X Xᵀ bounds the squared singular values more tightly than its trace does.
            bound = torch.linalg.matrix_norm(gram, keepdim=True) + 1e-14
            factor = _iterate(gram.div_(bound), quintics).div_(bound.sqrt())
        else:
            factor = _iterate(gram, quintics)
        batches = [part @ batch for batch, part in zip(batches, factor.split(counts), strict=True)]
    return batches


def _iterate(gram: Tensor, quintics: Sequence[_Quintic]) -> Tensor:
    """Return the matrices by which these iterations multiply X, given X Xᵀ."""
    (a, b, c), *later = quintics
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return _iterate(factor @ gram @ factor, later) @ factor if later else factor


def _updates(directions: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Orthogonalize matrices of any shapes in `dtype`, and scale them to `UPDATE_SIZE`."""
    alike = defaultdict(list)
    for direction in directions:
        alike[direction.shape].append(direction)
    packed = [direction for members in alike.values() for direction in members]
    shapes = [(len(members), *shape) for shape, members in alike.items()]
    batches = orthogonalize(_repack(packed, shapes, dtype))
    torch._foreach_mul_(batches, [UPDATE_SIZE * math.sqrt(max(shape)) for shape in alike])
    updates = dict(zip(alike, map(iter, _repack(batches, shapes, directions[0].dtype)), strict=True))
    return [next(updates[direction.shape]) for direction in directions]


def _repack(tensors: list[Tensor], shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> list[Tensor]:
    """Return the tensors' values, end to end, in other shapes and another dtype. It takes two kernels in all."""
    values = torch.cat([tensor.flatten() for tensor in tensors]).to(dtype)
    parts = values.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _as_matrix(tensor: Tensor, parameter: Tensor) -> Tensor:
    """View a parameter, its gradient or its momentum as (outputs, inputs), with the inputs in memory's order."""
    return (tensor if parameter.is_contiguous() else tensor.movedim(1, -1)).view(len(tensor), -1)


def _with_gradients(group: dict[str, Any]) -> list[Any]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]
