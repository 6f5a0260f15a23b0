"""A file's own optimiser, schedule and sizes, fitted to our step loop. Call these while the file is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from detector.compat.file import YoloxFile, running
from detector.compat.stock.loaders import DataLoader
from detector.data.transform import seeded_global_generators
from detector.errors import SettingError
from detector.exp.experiment import Scheduler
from detector.images import Size

_CAN_FUSE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def optimizer_of(file: YoloxFile, model: nn.Module, batch_size: int) -> torch.optim.Optimizer:
    file.forget("optimizer")
    vars(file.exp)["model"] = model
    optimizer = file.exp.get_optimizer(batch_size)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise SettingError(f"get_optimizer must give a torch optimiser, not a {type(optimizer).__name__}.")
    groups = optimizer.param_groups
    if len({float(group["lr"]) for group in groups}) > 1:
        file.warn("the groups' own rates give way to the schedule's, as in YOLOX. Give a group an lr_scale.")
    # The same update, but one that can be skipped without waiting for the device.
    if type(optimizer) in _CAN_FUSE and all(g["fused"] is None and g["foreach"] is None for g in groups):
        for group in groups:
            group["fused"] = True
    return optimizer


def scheduler_of(file: YoloxFile, lr: float, iters_per_epoch: int) -> Scheduler:
    scheduler = file.exp.get_lr_scheduler(lr, iters_per_epoch)
    if not hasattr(scheduler, "update_lr"):
        raise SettingError(
            f"get_lr_scheduler must give an object with update_lr(step), not a {type(scheduler).__name__}."
        )
    return _Blamed(scheduler, file.path)


@dataclass(frozen=True)
class _Blamed:
    scheduler: Scheduler
    path: Path

    def update_lr(self, step: int) -> float:
        with running(self.path):
            return float(self.scheduler.update_lr(step))


def size_from(file: YoloxFile, epoch: int, rng: np.random.Generator) -> Size:
    """We broadcast the sizes ourselves, so the hook is asked as the only rank."""
    loader: Any = DataLoader.__new__(DataLoader)
    with seeded_global_generators(int(rng.integers(2**32))), _on_the_host():
        size = file.exp.random_resize(loader, epoch, 0, False)
    return loader.input_dim if size is None else size


@contextmanager
def _on_the_host() -> Iterator[None]:
    """Files pass the size through `tensor.cuda()` for NCCL's sake, which fails without a GPU and waits with one."""
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
    try:
        yield
    finally:
        del torch.Tensor.cuda  # The inherited one shows again.
