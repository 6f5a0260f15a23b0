"""Stands in for `yolox.utils`."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import get_args

import torch
from torch import nn

from detector import distributed
from detector.compat.stock.arguments import stock_arguments
from detector.errors import SettingError
from detector.optim.schedules import LRSchedule, ScheduleName

get_rank, get_world_size, is_main_process = distributed.rank, distributed.world_size, distributed.is_main


def get_local_rank() -> int:
    """Return this process's rank on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def wait_for_the_master(local_rank: int | None = None) -> AbstractContextManager[None]:
    """Return a context that does nothing: rank 0 already builds its data before the others begin."""
    return nullcontext()


def freeze_module(module: nn.Module, name: str | None = None) -> nn.Module:
    """Freeze the weights and statistics of a module, or of the parts whose names contain `name`."""
    parts = [part for path, part in module.named_modules() if name is None or name in path]
    weights = [weight for path, weight in module.named_parameters() if name is None or name in path]
    if not parts and not weights:
        raise SettingError(f"freeze_module finds nothing called {name!r}.")
    for part in parts:
        part.eval()
    for weight in weights:
        weight.requires_grad_(False)
    return module


def replace_module(
    module: nn.Module,
    replaced_module_type: type[nn.Module],
    new_module_type: type[nn.Module],
    replace_func: Callable[[type[nn.Module], type[nn.Module]], nn.Module] | None = None,
) -> nn.Module:
    """Replace each part of one type by a new one of another, or by what `replace_func` makes of the two types."""
    if isinstance(module, replaced_module_type):
        return replace_func(replaced_module_type, new_module_type) if replace_func else new_module_type()
    for name, part in list(module.named_children()):
        setattr(module, name, replace_module(part, replaced_module_type, new_module_type, replace_func))
    return module


def mkdir(path: str | Path) -> None:
    """Create a folder and its parents, unless it exists."""
    Path(path).mkdir(parents=True, exist_ok=True)


def time_synchronized() -> float:
    """Return the time in seconds, once the GPU has finished its work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()


@stock_arguments
class LRScheduler:
    """Our learning rate schedules, with lengths in epochs as YOLOX gives them."""

    def __init__(
        self,
        name: ScheduleName,
        lr: float,
        iters_per_epoch: int,
        total_epochs: int,
        *,
        warmup_epochs: float = 0,
        warmup_lr_start: float | None = None,
        no_aug_epochs: int = 0,
        min_lr_ratio: float = 0.2,
        milestones: Sequence[float] = (),
        gamma: float = 0.1,
    ) -> None:
        if name not in get_args(ScheduleName):
            raise SettingError(f"LRScheduler has no {name!r}, only {', '.join(get_args(ScheduleName))}.")
        if name == "multistep" and not milestones:
            raise SettingError("LRScheduler needs milestones for multistep.")
        if warmup_lr_start is None:
            warmup_lr_start = 1e-6 if name == "warmcos" else 0
        self.lr, self.iters_per_epoch, self.total_epochs = lr, iters_per_epoch, total_epochs
        self.total_iters = total_epochs * iters_per_epoch
        self.lr_func = LRSchedule(
            name,
            lr,
            total_steps=self.total_iters,
            warmup_steps=warmup_epochs * iters_per_epoch,
            final_steps=no_aug_epochs * iters_per_epoch,
            warmup_lr=warmup_lr_start,
            min_lr_ratio=min_lr_ratio,
            milestones=[epoch * iters_per_epoch for epoch in milestones],
            gamma=gamma,
        ).update_lr

    def update_lr(self, iters: int) -> float:
        """Return the learning rate at this step."""
        return self.lr_func(iters)
