"""An experiment: the settings, and the methods to override to bring in custom code.

Each method imports what it builds, so that an experiment is set up and checked without torch.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, runtime_checkable

from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.errors import SettingError, some_of
from detector.exp import recipes
from detector.exp.settings import Settings, followers, override
from detector.images import Size

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import nn

    from detector.data import Augmentation, Transform
    from detector.datasets import Dataset
    from detector.models import DetectionModel
    from detector.reporting.callbacks import Callback

T = TypeVar("T")

_SPLITS = ("train", "val", "test")


@runtime_checkable
class Scheduler(Protocol):
    """What `get_lr_scheduler` returns."""

    def update_lr(self, step: int) -> float:
        """Return the learning rate of this step, counted from 1."""


class Exp(Settings):
    """An experiment. Subclass it, and give settings as class attributes or assign them in `__init__`.

    In a run, `get_data` is called first. By the time the other methods are, every setting has its value.
    """

    def update(self, **settings: Any) -> Self:
        """Check and assign settings, given as values or as the text that one would type.

        `data_dir` or `sources` takes the place of the other, such as one that an experiment file has set.
        """
        if settings.get("data_dir") and self.sources:
            settings = {"sources": (), "source_weights": (), "rank_groups": False} | settings
        elif settings.get("sources") and self.data_dir:
            settings = dict.fromkeys(followers("sources") - {"source_weights"}) | settings
        for name, value in settings.items():
            override(self, name, value)
        return self

    def find_data(self, splits: Collection[str]) -> Path:
        """Return the folder that holds these splits, when neither `data_dir` nor `sources` says."""
        folder = Path(os.environ.get("YOLOX_DATADIR", "datasets"), "COCO").resolve()
        if not folder.is_dir():
            raise SettingError(
                f"No data_dir was given, and there is no {folder}. Add data_dir=FOLDER, or run "
                "`detector download coco`."
            )
        return folder

    def get_data(self, folder: Path, splits: Collection[str]) -> Dataset:
        """Read the dataset in `folder`, which is `data_dir`, or one of `extra_data` or of `sources`."""
        from detector.datasets import load_dataset

        def given(suffix: str) -> dict[str, str]:
            if str(folder) in self.extra_data:  # The explicit paths are data_dir's.
                return {}
            return {split: path for split in _SPLITS if (path := getattr(self, f"{split}_{suffix}"))}

        annotations, image_dirs = given("ann"), given("images")
        return load_dataset(
            folder,
            annotations=annotations,
            image_dirs=image_dirs,
            splits=splits,
            val_fraction=self.val_fraction,
            train_on_crowds=self.train_on_crowds,
            task=self.task or "boxes",
        )

    def has_custom_data(self) -> bool:
        """Whether the settings alone cannot repeat what `get_data` gave."""
        return type(self).get_data is not Exp.get_data

    def get_model(self) -> DetectionModel:
        """Build a freshly initialised network. Outside a run, and with no data named, it has COCO's 80 classes."""
        from detector.models import Architecture, build_model

        if self.data_dir or self.sources:
            self._require("num_classes")
        architecture = Architecture(self.depth, self.width, self.depthwise, self.backbone)
        num_classes = self.num_classes or len(COCO_CLASSES)
        return build_model(architecture, num_classes, self.act, bool(self.pretrained_backbone), self.strides)

    def has_custom_model(self) -> bool:
        """Whether the settings alone cannot rebuild what `get_model` gave."""
        return type(self).get_model is not Exp.get_model

    def get_loss(self) -> nn.Module:
        """Build the loss: a module called as `loss(raw, targets, counts, grid, use_l1)` that gives named terms."""
        from detector.losses.yolox import ClassWeightedLoss, YOLOXLoss

        weights = self.class_loss_weights or ()
        return ClassWeightedLoss(weights) if any(weight != 1 for weight in weights) else YOLOXLoss()

    def get_objective(self, model: DetectionModel) -> nn.Module:
        """Build the module that takes a `Batch`, runs `model`, and gives named loss terms, whose sum is minimised.

        Override it where a loss needs more than the head's output, as distillation does. Parameters and buffers of
        its own are optimised and saved for resuming, and stay out of the moving average and of exports.
        """
        from torch import nn

        from detector.losses import Objective

        return Objective(model, call_hook(self.get_loss, nn.Module))

    def get_augmentation(self) -> Augmentation:
        """Collect the settings of the built-in augmentation. To add one of your own, override `get_transform`."""
        from detector.data import Augmentation

        names = [field.name for field in fields(Augmentation)]
        self._require(*(name for name in names if name != "mixup_flip_prob"), "enable_mixup")
        values = {name: getattr(self, name) for name in names}
        if not self.enable_mixup:
            values["mixup_prob"] = 0.0
        return Augmentation(**values)

    def get_transform(self) -> Transform | None:
        """Return a custom augmentation: a function of a `Sample` and a NumPy generator that gives a `Sample`.

        It runs in the loader's workers, after the built-in augmentation, and may change pixels and boxes. Its draws
        follow from the sample's place in the run, so resuming stays exact. `exps/custom_transform.py` has one.
        """
        return None

    def get_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Build the optimiser. A parameter group's `lr_scale`, if it has one, multiplies the learning rate."""
        import torch

        from detector.models import DetectionModel, Roles
        from detector.optim import build_optimizer

        self._require("optimizer_type", "lr", "weight_decay", "backbone_lr_scale", "class_lr_scale")
        roles = model.roles if isinstance(model, DetectionModel) else Roles()
        scales = {
            **dict.fromkeys(roles.adapter, self.adapter_lr_scale),  # The first that fits a weight counts.
            **dict.fromkeys(roles.branch, self.branch_lr_scale),
            **dict.fromkeys(roles.backbone, self.backbone_lr_scale),
            **dict.fromkeys(roles.classes, self.class_lr_scale),
        }
        muon_dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        return build_optimizer(
            model, self.optimizer_type, self.lr, self.momentum, self.weight_decay, scales, muon_dtype
        )

    def get_lr_scheduler(self, lr: float, iters_per_epoch: int) -> Scheduler:
        """Build the learning-rate schedule, given the peak learning rate `lr`."""
        from detector.optim import LRSchedule

        self._require("scheduler", "warmup_epochs", "no_aug_epochs")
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
        """Draw one multiscale (height, width). Only rank 0 is asked, and ahead of use; `epoch` counts from 0."""
        from detector.data.multiscale import size_in_strides

        least, greatest = recipes.random_size(self)
        return size_in_strides(int(rng.integers(least, greatest + 1)), self.input_size)

    def get_callbacks(self) -> Iterable[Callback]:
        """Return the callbacks that hear of a run's metrics, images and checkpoints."""
        return ()

    def holds_input_size(self, epoch: int) -> bool:
        """Whether this epoch, counted from 0, trains at `input_size` instead of drawn sizes."""
        return epoch >= self.max_epoch - recipes.fixed_size_epochs(self)

    def _require(self, *names: str) -> None:
        if unset := [name for name in names if getattr(self, name) is None]:
            raise SettingError(
                f"Outside a run, which would derive them, these must be set: {some_of(unset, 10)}."
            )


def call_hook(method: Callable[..., T], kind: Any, *arguments: Any) -> T:
    """Call a method that users override, and name it if what it returns is not a `kind`, or one of several."""
    result = method(*arguments)
    if not isinstance(result, kind):
        expected = (kind[0] if isinstance(kind, tuple) else kind).__name__
        found = "None. Is its `return` missing?" if result is None else f"a {type(result).__name__}."
        raise SettingError(f"{getattr(method, '__name__', method)} must return a {expected}, not {found}")
    return result
