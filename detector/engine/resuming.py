"""Whether a run can go on from a checkpoint, and what has changed since it was written."""

from collections.abc import Mapping
from pathlib import Path

import torch
from loguru import logger

from detector import devices, distributed
from detector.checkpoint import Checkpoint
from detector.engine.network import read_checkpoint
from detector.engine.run_folder import RunFolder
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
_START_OVER = "To start a new run from its weights, give it with -c, another -expn and no --resume."


def starting_point(
    exp: Exp, folder: RunFolder, ckpt: str | Path | None, resume: bool, overwrite: bool, launch_id: str
) -> tuple[Checkpoint | None, Checkpoint | None]:
    """The checkpoint to resume, or else the weights to start from."""
    restarted = folder.was_started_by(launch_id)
    if not (resume or restarted or overwrite):
        folder.check_unused()
    # Naming one of the run's own checkpoints goes back to it. Any other only serves until the run has its own.
    goes_back = resume and not restarted and ckpt is not None and Path(ckpt).resolve().parent == folder.path
    start = folder.find_resumable() if (resume or restarted) and not goes_back else None
    if start is None and ckpt is not None:
        start = read_checkpoint(ckpt, exp)
        if not (goes_back or (resume and start.training)):
            if resume:
                logger.info(
                    f"There is no checkpoint in {folder.path} yet: starting from the beginning, with -c."
                )
            return None, start
    if start is not None:
        logger.info(f"Resuming {start.path} after step {start.step}")
    elif resume:
        logger.info(f"There is no checkpoint in {folder.path} yet: starting from the beginning.")
    return start, None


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
    if exp.max_epoch * training["timeline"]["steps_per_epoch"] < checkpoint.step:
        raise SettingError(f"{checkpoint.path} is already past epoch {exp.max_epoch}. Raise max_epoch.")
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
