"""An experiment's network, built and placed for use."""

import fnmatch
from collections.abc import Collection, Sequence
from pathlib import Path

import cv2
import torch
from loguru import logger

from detector import devices, distributed
from detector.checkpoint import Checkpoint, load_checkpoint
from detector.checkpoint.weights import load_for_fine_tuning
from detector.errors import CheckpointError, SettingError, did_you_mean, some_of
from detector.exp import Exp
from detector.hub import fetch_weights
from detector.models import ARCHITECTURES, YOLOX
from detector.models.timm_backbone import synchronize_batchnorm
from detector.models.yolox import OWN_BACKBONES
from detector.pixels import LEGACY_PIXELS, PixelFormat

PRETRAINED = "pretrained"


def read_checkpoint(ckpt: str | Path, exp: Exp) -> Checkpoint:
    """A file, or "pretrained" for the released weights of the experiment's model."""
    return load_checkpoint(_released(exp) if ckpt == PRETRAINED else ckpt)


def has_backbone(weights: Checkpoint | None, exp: Exp) -> bool:
    """Whether these weights are for the experiment's backbone. YOLOX's can only be for its own two."""
    if weights is None:
        return False
    return exp.backbone in ([weights.settings["backbone"]] if weights.settings else OWN_BACKBONES)


def build_network(exp: Exp, device: torch.device, weights: Checkpoint | None) -> YOLOX:
    """Freshly initialised, and expecting the pixels that `weights` were trained on."""
    model = exp.get_model()
    if not isinstance(model, YOLOX):
        raise SettingError(f"get_model must return a detector.models.YOLOX, not a {type(model).__name__}.")
    if model.head.num_classes != exp.num_classes:
        raise SettingError(
            f"get_model built a head for {model.head.num_classes} classes, but there are {exp.num_classes}. "
            "Pass it self.num_classes."
        )
    if exp.legacy:
        model.pixels = LEGACY_PIXELS
    elif exp.legacy is None and weights is not None and weights.pixels and has_backbone(weights, exp):
        model.pixels = weights.pixels
    if weights is not None and weights.pixels is None and has_backbone(weights, exp):
        _warn_about_pixels(weights, model.pixels)
    return lay_out(model.to(device), exp)


def prepare_to_train(model: YOLOX, exp: Exp, weights: Checkpoint | None, classes: Sequence[str]) -> list[str]:
    """Give the network its starting weights, and decide what learns. Returns the keys that start afresh."""
    if exp.box_prior:
        model.head.initialize_boxes(exp.box_prior)
    if exp.class_prior:
        model.head.initialize_classes(exp.class_prior)
    fresh = list(model.state_dict()) if weights is None else load_for_fine_tuning(model, weights, classes)
    if exp.sync_bn and distributed.world_size() > 1:
        if next(model.parameters()).device.type != "cuda":
            raise SettingError("sync_bn needs GPUs: torch has no SyncBatchNorm for CPUs.")
        synchronize_batchnorm(model)
    _freeze(model, exp.freeze)
    return [key for key in fresh if not (exp.pretrained_backbone and key.startswith("backbone.backbone."))]


def warn_about_frozen(model: YOLOX, fresh: Collection[str]) -> None:
    if stuck := [
        key for key, weight in model.named_parameters() if not weight.requires_grad and key in fresh
    ]:
        logger.warning(f"Frozen, although no checkpoint gave them trained values: {some_of(stuck)}")


def _freeze(model: YOLOX, patterns: Sequence[str]) -> None:
    """BatchNorm's statistics too, by putting the modules in evaluation mode."""
    modules = dict(model.named_modules())
    for pattern in patterns:
        if not (names := fnmatch.filter(modules, pattern)):
            hint = did_you_mean(pattern, modules, cutoff=0.4)
            raise SettingError(f"freeze names {pattern!r}, but the model has no such module.{hint}")
        for name in names:
            modules[name].eval().requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise SettingError("freeze leaves nothing to train.")


def lay_out(model: YOLOX, exp: Exp) -> YOLOX:
    if exp.channels_last:
        model.to(memory_format=torch.channels_last)
    return model


def _released(exp: Exp) -> Path:
    for name, architecture in ARCHITECTURES.items():
        if architecture == (exp.depth, exp.width, exp.depthwise, exp.backbone):
            return fetch_weights(name)
    raise CheckpointError(
        f"No weights were released for {exp.backbone} at depth {exp.depth} and width {exp.width}. "
        + ("Choose a preset, or name a file." if exp.backbone in OWN_BACKBONES else "It needs no -c.")
    )


def _warn_about_pixels(weights: Checkpoint, pixels: PixelFormat) -> None:
    """A YOLOX checkpoint does not state its pixels, but its first BatchNorm has seen their scale."""
    variance = weights.model.get("backbone.backbone.stem.conv.bn.running_var")
    kernel = weights.model.get("backbone.backbone.stem.conv.conv.weight")
    if variance is None or kernel is None or variance.min() == variance.max():
        return
    input_variance = (variance.float() / kernel.float().square().sum((1, 2, 3))).median()
    if input_variance < 20 and pixels.mean is None:
        logger.warning(f"{weights.path} seems to have been trained on normalised pixels. Try legacy=true.")
    elif input_variance > 200 and pixels.mean is not None:
        logger.warning(f"{weights.path} seems to have been trained on 0–255 pixels. Try without legacy.")


def fit_to_machine(exp: Exp, device: torch.device) -> None:
    """Derive the settings that follow from the machine, and apply them."""
    exp.precision = exp.precision or devices.default_precision(device)
    exp.num_threads = exp.num_threads or devices.default_threads(device)
    exp.eval_batch_size = exp.eval_batch_size or (4 if device.type == "cpu" else 32)
    if exp.data_num_workers is None:
        exp.data_num_workers = devices.default_workers(device)
    torch.set_num_threads(exp.num_threads)
    cv2.setNumThreads(0)
    devices.prefer_fast_kernels(device)
    devices.keep_freed_memory()
