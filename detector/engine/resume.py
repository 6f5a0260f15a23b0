"""Whether a run can go on from a checkpoint, and what has changed since it was written."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from detector import devices, distributed
from detector.checkpoint import Checkpoint
from detector.engine.model import PRETRAINED, read_checkpoint
from detector.engine.run_dir import RunDir
from detector.errors import CheckpointError, SettingError, some_of
from detector.exp import Exp
from detector.exp.inheritance import OF_THE_DEVICE, changes, inherit

# They shape the weights, the optimiser's state or the meaning of a step.
_FIXED_FOR_A_RUN = (
    "depth",
    "width",
    "depthwise",
    "backbone",
    "act",
    "legacy",
    "optimizer_type",
    "recipe",
    "batch_size",
    "freeze",
)
_OF_THE_LENGTH = ("lr", "no_aug_epochs", "random_size", "ema_images", "eval_interval")
_START_OVER = "To start a new run from its weights, give it with -c, another -expn and no --resume."


@dataclass(frozen=True)
class Start:
    """One of our checkpoints to resume, or else weights to start from, or neither."""

    resumed: Checkpoint | None = None
    weights: Checkpoint | None = None
    takes_over: bool = False
    """The weights are YOLOX's, and their run is to go on if it can."""
    in_folder: bool = False
    """That run is the one in this run's folder."""
    epoch: int | None = None
    """Its next epoch, according to the user."""


def starting_point(
    exp: Exp, folder: RunDir, ckpt: str | Path | None, resume: bool, restarted: bool, epoch: int | None
) -> Start:
    # Naming one of the run's own checkpoints goes back to it. Any other only serves until the run has its own.
    goes_back = resume and not restarted and ckpt is not None and Path(ckpt).resolve().parent == folder.path
    found = folder.find_resumable() if (resume or restarted) and not goes_back else None
    in_folder = goes_back or found is not None
    if found is None and ckpt is not None:
        found = read_checkpoint(ckpt, exp)
    if found is not None and (in_folder or (resume and ckpt != PRETRAINED)):
        if not found.settings:
            return Start(weights=found, takes_over=True, in_folder=in_folder, epoch=epoch)
        if in_folder or found.training:
            logger.info(f"Resuming {found.path} after step {found.step}")
            if epoch is not None:
                logger.warning(
                    "-e has no effect: it is for YOLOX's checkpoints, and ours know their exact step."
                )
            return Start(resumed=found)
    if epoch is not None:
        raise SettingError(
            "-e names the epoch at which a YOLOX checkpoint goes on. Give one with -c and --resume."
        )
    if resume:
        weights = ", with -c" if found else ""
        logger.info(f"There is no checkpoint in {folder.path} yet: starting from the beginning{weights}.")
    return Start(weights=found)


def adopt_settings(exp: Exp, checkpoint: Checkpoint, device: torch.device) -> None:
    """Settings left unset keep the values that the run had."""
    if checkpoint.training is None:
        raise CheckpointError(f"{checkpoint.path} holds weights only, so it cannot be resumed. {_START_OVER}")
    moved = checkpoint.training["device"] != devices.kind(device)
    if kept := inherit(
        exp, checkpoint.settings, but={"num_classes", *(OF_THE_DEVICE if moved else ())}, same_data=True
    ):
        logger.info(
            "Kept from the checkpoint: " + ", ".join(f"{name}={getattr(exp, name)!r}" for name in kept)
        )


def check_same_run(
    exp: Exp, checkpoint: Checkpoint, classes: tuple[str, ...], data: Mapping[str, str]
) -> list[str]:
    """Refuse what cannot change, and name what has. Returns the names of the changed settings."""
    training = checkpoint.training
    assert training is not None
    changed = changes(exp, checkpoint.settings)
    if fixed := [changed[name] for name in _FIXED_FOR_A_RUN if name in changed]:
        advice = " accumulate saves memory without changing the batch." * ("batch_size" in changed)
        raise SettingError(
            f"{checkpoint.path} cannot be resumed with {'; '.join(fixed)}.{advice} {_START_OVER}"
        )
    if classes != checkpoint.classes:
        raise CheckpointError(
            f"{checkpoint.path} was trained on the classes {some_of(checkpoint.classes or (), 10)}, but the data "
            f"now has {some_of(classes, 10)}. {_START_OVER}"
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
        split for split, fingerprint in data.items() if fingerprint not in training["data"].values()
    ]:
        logger.warning(
            f"The data has changed since the checkpoint ({', '.join(moved)}: other images or labels). "
            "The run goes on with it, and keeps its number of steps in an epoch."
        )
    return list(changed)


def _check_new_length(exp: Exp, checkpoint: Checkpoint, timeline: Mapping[str, Any]) -> None:
    if exp.max_epoch * timeline["steps_per_epoch"] < checkpoint.step:
        raise SettingError(f"{checkpoint.path} is already past epoch {exp.max_epoch}. Raise max_epoch.")
    was_fitted = timeline["shrink"] < 1 and exp.time_budget == checkpoint.settings["time_budget"]
    if was_fitted and exp.max_epoch > checkpoint.settings["max_epoch"]:
        raise SettingError(
            f"The run is limited by its time_budget of {exp.time_budget:g} minutes, not by max_epoch. "
            "Raise the budget, or set it to 0."
        )
    kept = ", ".join(f"{name}={getattr(exp, name)!r}" for name in _OF_THE_LENGTH)
    logger.info(f"These are not derived again for the new length, so give any that should change: {kept}")
