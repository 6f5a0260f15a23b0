"""What a run starts from, as far as its settings depend on that."""

from dataclasses import dataclass
from typing import Any

import torch
from loguru import logger

from detector import devices
from detector.checkpoint import Checkpoint
from detector.errors import CheckpointError
from detector.exp.experiment import Exp
from detector.tasks import Task

START_OVER = (
    "To start a new run from its weights, give it as `ckpt`, with another exp_name and without `resume=True`."
)


@dataclass(frozen=True)
class Start:
    """One of our checkpoints to resume, or else weights to start from, or neither."""

    resumed: Checkpoint | None = None
    weights: Checkpoint | None = None
    continues_yolox: bool = False
    """The weights are YOLOX's, and their run is to go on if it can."""
    in_run_dir: bool = False
    """That run is the one in this run's folder."""
    epoch: int | None = None
    """Its next epoch, according to the user."""

    @property
    def is_fresh(self) -> bool:
        """Whether a new run begins, in place of any that its folder holds."""
        return self.resumed is None and not self.in_run_dir

    def saved(self, key: str, default: Any) -> Any:
        """Return a part of the resumed run's training state."""
        return self.resumed.training[key] if self.resumed and self.resumed.training else default

    def has_task(self, task: Task) -> bool:
        """Whether the starting weights were trained for this task."""
        return self.weights is not None and self.weights.task.name == task.name

    def began_on(self, device: torch.device) -> bool:
        """Whether the resumed run was on this kind of device, or on one like it that had only fp32."""
        return self.saved("device", None) in (devices.kind(device), f"{device.type} fp32")


def yolox_epochs_done(start: Start, exp: Exp) -> int | None:
    """Return how far YOLOX's run got, or None if its checkpoint only provides the weights for a new one."""
    checkpoint = start.weights
    if checkpoint is None or not start.continues_yolox:
        return None
    done = checkpoint.yolox_run.get("start_epoch") if start.epoch is None else start.epoch - 1
    if checkpoint.num_classes != exp.num_classes:
        obstacle = f"it has {checkpoint.num_classes} classes, and the data has {exp.num_classes}"
    elif exp.task != checkpoint.task.name:
        obstacle = f"it finds only boxes, and the task is {exp.task}"
    elif done is None:
        obstacle = "it does not state its epoch (give the next one as `start_epoch`)"
    elif done >= exp.max_epoch:
        obstacle = f"it has done {done} epochs, and max_epoch is {exp.max_epoch}"
    else:
        return int(done)
    if start.in_run_dir or start.epoch is not None:
        raise CheckpointError(f"{checkpoint.path} cannot be resumed: {obstacle}.")
    logger.info(f"Starting from the beginning with the weights of {checkpoint.path}, since {obstacle}.")
    return None
