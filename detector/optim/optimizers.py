"""The optimisers, fused so that a step is a few kernels and can be skipped on the device."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import nn

from detector.choices import OptimizerType
from detector.models.base import DetectionModel, is_within
from detector.optim.muon import Muon


def build_optimizer(
    model: nn.Module,
    kind: OptimizerType,
    lr: float,
    momentum: float,
    weight_decay: float,
    lr_scales: Mapping[str, float] | None = None,
    muon_dtype: torch.dtype = torch.float32,
) -> torch.optim.Optimizer:
    """Build Nesterov SGD, AdamW (`momentum` is its first beta) or Muon. Biases and norms are not decayed.

    `lr_scales` gives modules, by name, a multiple of the learning rate. It is left in their groups as `lr_scale`.
    `muon_dtype` is the type in which Muon makes updates orthogonal. Weights and momenta keep their own.
    """
    members = defaultdict(list)
    outputs = tuple(
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        if isinstance(module, DetectionModel)
        for name in module.roles.outputs
    )
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_matrix = parameter.ndim > 1
            # Muon is for hidden layers that mix channels: not for depthwise filters or output layers.
            is_hidden = is_matrix and min(parameter.shape[:2]) > 1 and not is_within(name, outputs)
            orthogonal = kind == "muon" and is_hidden
            scale = next((x for module, x in (lr_scales or {}).items() if name.startswith(f"{module}.")), 1.0)
            members[is_matrix, orthogonal, scale].append(parameter)
    groups = [
        {
            "params": parameters,
            "weight_decay": weight_decay if is_matrix else 0.0,
            "orthogonal": orthogonal,
            "dtype": muon_dtype,
            "lr_scale": scale,
        }
        for (is_matrix, orthogonal, scale), parameters in members.items()
    ]
    if kind == "sgd":
        return torch.optim.SGD(groups, lr, momentum, nesterov=momentum > 0, fused=True)
    return (Muon if kind == "muon" else torch.optim.AdamW)(groups, lr, betas=(momentum, 0.999), fused=True)
