"""Continuing a run that YOLOX began. Its checkpoint has the averaged weights, the momentum and the epoch."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from detector.checkpoint import Checkpoint, load_weights
from detector.engine.resume import Start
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
    ours, moments = state.updater.state_dict(), _moments_by_name(state, checkpoint)
    restored = {number: moments[name] for number, name in enumerate(ours["parameters"]) if name in moments}
    state.updater.load_state_dict(
        ours | {"optimizer": ours["optimizer"] | restored, "ema_updates": timeline.step}
    )
    logger.warning(
        f"Resuming YOLOX's {checkpoint.path} after epoch {epochs}, with{'' if restored else 'out'} its momentum. "
        "It has neither the raw weights nor the data order, so the run goes on from the averaged weights."
    )


def _moments_by_name(state: RunState, checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """The saved optimiser knows its weights only by number, so a grouping must fit in lengths and shapes."""
    weights, saved = checkpoint.model, checkpoint.yolox_run.get("optimizer") or {}
    numbers = [group["params"] for group in saved.get("param_groups", ())]
    keys = _state_keys(state.updater.optimizer)
    for groups in _groupings(state, weights):
        if [*map(len, groups)] != [*map(len, numbers)]:
            continue
        found = {
            name: moments
            for name, number in zip(chain(*groups), chain(*numbers), strict=True)
            if (moments := saved["state"].get(number)) and moments.keys() == keys
        }
        if all(
            isinstance(moments[key], Tensor) and moments[key].shape == weights[name].shape
            for name, moments in found.items()
            for key in keys - {"step"}
        ):
            return found
    return {}


def _groupings(state: RunState, weights: Mapping[str, Tensor]) -> Iterator[list[list[str]]]:
    """The experiment's own, then YOLOX's: norm weights, other weights and biases. All in the state dict's order."""
    names = {parameter: name for name, parameter in state.model.named_parameters()}
    own = [{names.get(each) for each in group["params"]} for group in state.updater.optimizer.param_groups]
    yield [[key for key in weights if key in group] for group in own]
    yield [
        [key for key, tensor in weights.items() if key.endswith(".weight") and tensor.ndim == 1],
        [key for key, tensor in weights.items() if key.endswith(".weight") and tensor.ndim > 1],
        [key for key in weights if key.endswith(".bias")],
    ]


def _state_keys(optimizer: torch.optim.Optimizer) -> set[str]:
    """What it keeps for each weight. Another kind's state is of no use to it."""
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return {"step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * optimizer.defaults["amsgrad"]}
    return {"momentum_buffer"} if isinstance(optimizer, torch.optim.SGD) else set()
