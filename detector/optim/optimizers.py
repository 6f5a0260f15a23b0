"""The two optimisers, fused so that a step is a few kernels and can be skipped on the device."""

from typing import Literal

import torch
from torch import nn

OptimizerType = Literal["sgd", "adamw"]


def build_optimizer(
    model: nn.Module, kind: OptimizerType, lr: float, momentum: float, weight_decay: float
) -> torch.optim.Optimizer:
    """Nesterov SGD or AdamW (`momentum` is its first beta). Biases and norms are not decayed."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if kind == "adamw":
        return torch.optim.AdamW(groups, lr, betas=(momentum, 0.999), fused=True)
    return torch.optim.SGD(groups, lr, momentum, nesterov=momentum > 0, fused=True)
