"""Whether a run can go on from a checkpoint, and what has changed since it was written."""

from collections.abc import Mapping

from loguru import logger

from detector import distributed
from detector.checkpoint import Checkpoint
from detector.errors import CheckpointError, SettingError, some_of
from detector.exp import Exp
from detector.exp.inheritance import changes, inherit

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
)
_START_OVER = "To start a new run from its weights, give it with -c and another -expn."


def adopt_settings(exp: Exp, checkpoint: Checkpoint) -> None:
    """Settings left unset keep the values that the run had."""
    if checkpoint.training is None:
        raise CheckpointError(f"{checkpoint.path} holds weights only, so it cannot be resumed. {_START_OVER}")
    if kept := inherit(exp, checkpoint.settings, but=frozenset({"num_classes"})):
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
