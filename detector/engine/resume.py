"""Where a run starts: from nothing, from weights, from a checkpoint of ours, or from a run that YOLOX began."""

from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from detector import distributed
from detector.checkpoint import Checkpoint, load_weights
from detector.checkpoint.format import BEST, LATEST, checkpoint_in
from detector.engine.run_dir import RunDir
from detector.engine.state import RunState
from detector.errors import CheckpointError, SettingError
from detector.exp import Exp
from detector.exp.network import PRETRAINED, read_checkpoint
from detector.exp.settings import Scope, in_scope, settings_of
from detector.exp.start import START_OVER, Start


def starting_point(
    exp: Exp, run_dir: RunDir, ckpt: str | Path | None, resume: bool, restarted: bool, epoch: int | None
) -> Start:
    """Find what the run starts from. `restarted` means that torchrun has started its ranks again."""
    if ckpt is not None and ckpt != PRETRAINED:
        ckpt = checkpoint_in(Path(ckpt), LATEST if resume else BEST)
    # Naming one of the run's own checkpoints goes back to it. Any other only serves until the run has its own.
    goes_back = resume and not restarted and ckpt is not None and Path(ckpt).resolve().parent == run_dir.path
    found = run_dir.find_resumable() if (resume or restarted) and not goes_back else None
    in_run_dir = goes_back or found is not None
    if found is None and ckpt is not None:
        found = read_checkpoint(ckpt, exp)
    if found is not None and (in_run_dir or (resume and ckpt != PRETRAINED)):
        if not found.settings:
            return Start(weights=found, continues_yolox=True, in_run_dir=in_run_dir, epoch=epoch)
        if in_run_dir and not found.training:
            raise CheckpointError(f"{found.path} holds weights only, so it cannot be resumed. {START_OVER}")
        if found.training:
            logger.info(f"Resuming {found.path} after step {found.step}")
            if epoch is not None:
                logger.warning(
                    "`start_epoch` has no effect: it is for YOLOX's checkpoints, and ours know their exact step."
                )
            return Start(resumed=found)
    if epoch is not None:
        raise SettingError(
            "`start_epoch` is the epoch at which a YOLOX checkpoint goes on. Give one as `ckpt`, with `resume=True`."
        )
    if resume:
        weights = ", with `ckpt`" if found else ""
        logger.info(f"There is no checkpoint in {run_dir.path} yet: starting from the beginning{weights}.")
    return Start(weights=found)


def check_same_run(exp: Exp, checkpoint: Checkpoint, data: Mapping[str, str]) -> list[str]:
    """Refuse what cannot change, and name what has. Return the names of the changed settings."""
    training = checkpoint.training
    assert training is not None
    saved = checkpoint.settings
    changed = {
        name: f"{name}: {saved[name]!r} -> {value!r}"
        for name, value in settings_of(exp).items()
        if name in saved.keys() - in_scope(Scope.MACHINE) and value != saved[name]
    }
    if fixed := [change for name, change in changed.items() if name in in_scope(Scope.FIXED)]:
        advice = " accumulate saves memory without changing the batch." if "batch_size" in changed else ""
        raise SettingError(
            f"{checkpoint.path} cannot be resumed with {'; '.join(fixed)}.{advice} {START_OVER}"
        )
    if "max_epoch" in changed:
        _check_new_length(exp, checkpoint, training["timeline"])
    if training["world_size"] != distributed.world_size():
        ranks = f"The run had {training['world_size']} ranks, and now has {distributed.world_size()}"
        if exp.rank_groups:
            raise SettingError(f"{ranks}. With rank_groups it resumes only at the same world size.")
        logger.info(f"{ranks}: its batches are the same, but BatchNorm sees other shares of them.")
    if changed:
        logger.warning("Settings changed since the checkpoint: " + "; ".join(changed.values()))
    if moved := [
        split for split, fingerprint in data.items() if fingerprint not in checkpoint.fingerprints.values()
    ]:
        logger.warning(
            f"The data has changed since the checkpoint ({', '.join(moved)}: other images or labels). "
            "The run goes on with it, and keeps its number of steps in an epoch."
        )
    return list(changed)


def _check_new_length(exp: Exp, checkpoint: Checkpoint, schedule: Mapping[str, Any]) -> None:
    if exp.max_epoch * schedule["steps_per_epoch"] < checkpoint.step:
        raise SettingError(f"{checkpoint.path} is already past epoch {exp.max_epoch}. Raise max_epoch.")
    was_fitted = schedule["shrink"] < 1 and exp.time_budget == checkpoint.settings["time_budget"]
    if was_fitted and exp.max_epoch > checkpoint.settings["max_epoch"]:
        raise SettingError(
            f"The run is limited by its time_budget of {exp.time_budget:g} minutes, not by max_epoch. "
            "Raise the budget, or set it to 0."
        )
    logger.info(
        f"Settings that were derived for the first length are kept, such as lr={exp.lr:g} and "
        f"no_aug_epochs={exp.no_aug_epochs}. Give any that should change."
    )


def resume_yolox(state: RunState, checkpoint: Checkpoint, epochs: int) -> None:
    """Continue a run that YOLOX began. Its checkpoint has the averaged weights, the momentum and the epoch."""
    schedule = state.schedule
    load_weights(state.model, checkpoint)
    schedule.step = schedule.evaluated_step = schedule.best_step = epochs * schedule.steps_per_epoch
    ours, moments = state.updater.state_dict(), _moments_by_name(state, checkpoint)
    restored = {number: moments[name] for number, name in enumerate(ours["parameters"]) if name in moments}
    state.updater.load_state_dict(
        ours | {"optimizer": ours["optimizer"] | restored, "ema_updates": schedule.step}
    )
    logger.warning(
        f"Resuming YOLOX's {checkpoint.path} after epoch {epochs}, {'with' if restored else 'without'} its momentum. "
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
    """Yield the experiment's own groups, then YOLOX's (norms, other weights, biases), in the state dict's order."""
    names = {parameter: name for name, parameter in state.model.named_parameters()}
    own = [{names.get(each) for each in group["params"]} for group in state.updater.optimizer.param_groups]
    yield [[key for key in weights if key in group] for group in own]
    yield [
        [key for key, tensor in weights.items() if key.endswith(".weight") and tensor.ndim == 1],
        [key for key, tensor in weights.items() if key.endswith(".weight") and tensor.ndim > 1],
        [key for key in weights if key.endswith(".bias")],
    ]


def _state_keys(optimizer: torch.optim.Optimizer) -> set[str]:
    """Return what it keeps for each weight. Another kind's state is of no use to it."""
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        keys = {"step", "exp_avg", "exp_avg_sq"}
        return keys | {"max_exp_avg_sq"} if optimizer.defaults["amsgrad"] else keys
    return {"momentum_buffer"} if isinstance(optimizer, torch.optim.SGD) else set()
