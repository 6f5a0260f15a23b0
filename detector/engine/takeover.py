"""Continuing a run that YOLOX began. Its checkpoint has the averaged weights, the momentum and the epoch."""

from collections.abc import Mapping
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from detector.checkpoint import load_weights
from detector.engine.resuming import Start
from detector.engine.state import RunState
from detector.errors import CheckpointError
from detector.exp import Exp


def epochs_done(start: Start, exp: Exp) -> int | None:
    """Where the run stood, or None if its checkpoint only provides the weights for a new one."""
    checkpoint = start.weights
    if checkpoint is None or not start.takes_over:
        return None
    done = checkpoint.yolox_run.get("start_epoch") if start.epoch is None else start.epoch - 1
    if checkpoint.num_classes != exp.num_classes:
        obstacle = f"it has {checkpoint.num_classes} classes, and the data has {exp.num_classes}"
    elif done is None:
        obstacle = "it does not state its epoch (give the next one with -e)"
    elif done >= exp.max_epoch:
        obstacle = f"it has done {done} epochs, and max_epoch is {exp.max_epoch}"
    else:
        return int(done)
    if start.in_folder or start.epoch is not None:
        raise CheckpointError(f"{checkpoint.path} cannot be resumed: {obstacle}.")
    logger.info(f"Starting from the beginning with the weights of {checkpoint.path}, since {obstacle}.")
    return None


def take_over(state: RunState, start: Start, epochs: int) -> None:
    checkpoint, timeline = start.weights, state.timeline
    assert checkpoint is not None
    load_weights(state.model, checkpoint)
    timeline.step = timeline.evaluated_step = timeline.best_step = epochs * timeline.steps_per_epoch
    if start.in_folder:  # Where the weights with that AP are too.
        timeline.best_ap = float(checkpoint.yolox_run.get("best_ap") or 0) or None
    if state.ema is not None:
        state.ema.updates.fill_(timeline.step)
    saved = _momentum_by_name(checkpoint.model, checkpoint.yolox_run.get("optimizer") or {})
    restored = False
    for name, parameter in state.model.named_parameters():
        if name in saved and "momentum_buffer" in state.updater.optimizer.state.get(parameter, ()):
            state.updater.optimizer.state[parameter]["momentum_buffer"].copy_(saved[name])
            restored = True
    logger.warning(
        f"Resuming YOLOX's {checkpoint.path} after epoch {epochs}, with{'' if restored else 'out'} its momentum. "
        "It has neither the raw weights nor the data order, so the run goes on from the averaged weights."
    )


def _momentum_by_name(weights: Mapping[str, Tensor], optimizer: Mapping[str, Any]) -> dict[str, Tensor]:
    """YOLOX's groups are norm weights, other weights and biases, each in the state dict's order.

    An optimiser that was built otherwise gives nothing, since its numbers cannot be matched to names.
    """
    groups = [
        [key for key, tensor in weights.items() if key.endswith(".weight") and tensor.ndim == 1],
        [key for key, tensor in weights.items() if key.endswith(".weight") and tensor.ndim > 1],
        [key for key in weights if key.endswith(".bias")],
    ]
    numbers = [group["params"] for group in optimizer.get("param_groups", ())]
    if [*map(len, numbers)] != [*map(len, groups)]:
        return {}
    momenta = {
        name: optimizer["state"].get(number, {}).get("momentum_buffer")
        for names, own_numbers in zip(groups, numbers, strict=True)
        for name, number in zip(names, own_numbers, strict=True)
    }
    found = {name: momentum for name, momentum in momenta.items() if isinstance(momentum, torch.Tensor)}
    return found if all(momentum.shape == weights[name].shape for name, momentum in found.items()) else {}
