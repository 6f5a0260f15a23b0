"""Giving a network its starting weights, and deciding what learns."""

import fnmatch
from collections.abc import Sequence

from loguru import logger

from detector import distributed
from detector.checkpoint import Checkpoint
from detector.checkpoint.weights import load_for_fine_tuning
from detector.errors import SettingError, did_you_mean, some_of
from detector.exp.resolve import Run
from detector.models import DetectionModel
from detector.models.base import is_within
from detector.models.levels import check_strides
from detector.models.timm_backbone import synchronize_batchnorm


def prepare_to_train(model: DetectionModel, run: Run, weights: Checkpoint | None, resuming: bool) -> None:
    """Give the network its starting weights, and decide what learns."""
    exp = run.exp
    check_strides(model, exp.input_size)
    model.initialize(exp.box_prior, exp.class_prior)
    fresh = (
        list(model.state_dict())
        if weights is None
        else load_for_fine_tuning(model, weights, run.classes, run.task, exp.strides)
    )
    if exp.sync_bn and distributed.world_size() > 1:
        if next(model.parameters()).device.type != "cuda":
            raise SettingError("sync_bn needs GPUs: torch has no SyncBatchNorm for CPUs.")
        synchronize_batchnorm(model)
    _freeze(model, exp.freeze)
    untrained = {
        key for key in fresh if not (exp.pretrained_backbone and is_within(key, model.roles.backbone))
    }
    stuck = [key for key, weight in model.named_parameters() if key in untrained and not weight.requires_grad]
    if stuck and not resuming:
        logger.warning(f"Frozen, although no checkpoint gave them trained values: {some_of(stuck)}")


def _freeze(model: DetectionModel, patterns: Sequence[str]) -> None:
    """Freeze these modules' weights, and their BatchNorm statistics by putting them in evaluation mode."""
    modules = dict(model.named_modules())
    for pattern in patterns:
        if not (names := fnmatch.filter(modules, pattern)):
            hint = did_you_mean(pattern, modules, cutoff=0.4)
            raise SettingError(f"freeze names {pattern!r}, but the model has no such module.{hint}")
        for name in names:
            modules[name].eval().requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise SettingError("freeze leaves nothing to train.")
