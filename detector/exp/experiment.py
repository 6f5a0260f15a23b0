"""An experiment: the settings, and the few methods that build things from them."""

import os
from collections.abc import Collection, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import nn

from detector.data import Augmentation
from detector.data.multiscale import size_in_strides
from detector.datasets import Dataset, load_dataset
from detector.errors import SettingError
from detector.exp import recipes
from detector.exp.parse import override
from detector.exp.settings import Settings
from detector.losses import YOLOXLoss
from detector.models import YOLOX, build_model
from detector.models.yolox import Architecture
from detector.optim import LRSchedule, build_optimizer
from detector.reporting.callbacks import Callback
from detector.structures import Size

_SPLITS = ("train", "val", "test")


class Scheduler(Protocol):
    def update_lr(self, step: int) -> float: ...


class Exp(Settings):
    """Subclass it, and give settings as class attributes or assign them in `__init__`.

    In a run, `get_data` is called first. By the time the other methods are, every setting has its value.
    """

    def update(self, **settings: Any) -> Self:
        """Set and check settings, given as values or as the text that one would type."""
        for name, value in settings.items():
            override(self, name, value)
        return self

    def find_data(self, splits: Collection[str]) -> Path:
        """Where these splits are, when neither `data_dir` nor `sources` says."""
        folder = Path(os.environ.get("YOLOX_DATADIR", "datasets"), "COCO").resolve()
        if not folder.is_dir():
            raise SettingError(
                f"No data_dir was given, and there is no {folder}. Add data_dir=FOLDER, or run "
                "`detector download coco`."
            )
        return folder

    def get_data(self, folder: Path, splits: Collection[str]) -> Dataset:
        """The data set in `folder`, which is `data_dir` or one of the `sources`."""

        def given(suffix: str) -> dict[str, str]:
            return {split: path for split in _SPLITS if (path := getattr(self, f"{split}_{suffix}"))}

        return load_dataset(
            folder,
            annotations=given("ann"),
            image_dirs=given("images"),
            splits=splits,
            val_fraction=self.val_fraction,
        )

    def get_model(self) -> YOLOX:
        architecture = Architecture(self.depth, self.width, self.depthwise, self.backbone)
        return build_model(architecture, self.num_classes, self.act, bool(self.pretrained_backbone))

    def has_custom_model(self) -> bool:
        """Whether the settings alone cannot rebuild what `get_model` gave."""
        return type(self).get_model is not Exp.get_model

    def get_loss(self) -> nn.Module:
        """Called as `loss(raw, targets, counts, grid, use_l1)`; gives named terms, whose sum is minimised."""
        return YOLOXLoss()

    def get_augmentation(self) -> Augmentation:
        values = {field.name: getattr(self, field.name) for field in fields(Augmentation)}
        values["mixup_prob"] *= self.enable_mixup
        return Augmentation(**values)

    def get_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        scales = {"backbone.backbone": self.backbone_lr_scale, "head.cls_preds": self.class_lr_scale}
        return build_optimizer(model, self.optimizer_type, self.lr, self.momentum, self.weight_decay, scales)

    def get_lr_scheduler(self, lr: float, iters_per_epoch: int) -> Scheduler:
        return LRSchedule(
            self.scheduler,
            lr,
            total_steps=self.max_epoch * iters_per_epoch,
            warmup_steps=self.warmup_epochs * iters_per_epoch,
            final_steps=self.no_aug_epochs * iters_per_epoch,
            warmup_lr=self.warmup_lr,
            min_lr_ratio=self.min_lr_ratio,
            milestones=[epoch * iters_per_epoch for epoch in self.milestones],
            gamma=self.gamma,
        )

    def get_random_size(self, epoch: int, rng: np.random.Generator) -> Size:
        """One multiscale draw. Only rank 0 is asked, and ahead of use; `epoch` counts from 0."""
        least, greatest = recipes.random_size(self)
        return size_in_strides(int(rng.integers(least, greatest + 1)), self.input_size)

    def get_callbacks(self) -> Iterable[Callback]:
        """They hear of a run's metrics, pictures and checkpoints."""
        return ()

    def holds_input_size(self, epoch: int) -> bool:
        """Whether this epoch trains at `input_size` instead of drawn sizes."""
        return epoch >= self.max_epoch - recipes.fixed_size_epochs(self)
