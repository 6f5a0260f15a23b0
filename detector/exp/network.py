"""An experiment's network: building it, and finding its weights."""

from pathlib import Path

import torch
from loguru import logger

from detector import devices
from detector.checkpoint import Checkpoint, load_checkpoint
from detector.checkpoint.weights import has_backbone, were_normalised
from detector.errors import CheckpointError, SettingError
from detector.exp.experiment import Exp, call_hook
from detector.exp.task import add_branch
from detector.hub import fetch_weights
from detector.models import ARCHITECTURES, DetectionModel
from detector.models.adapter import FoundationYOLOX
from detector.models.architectures import OWN_BACKBONES, STRIDES
from detector.models.foundation import Foundation, read_foundation
from detector.pixels import LEGACY_PIXELS, PixelFormat
from detector.tasks import BOXES, Task
from detector.text import as_typed

PRETRAINED = "pretrained"


def read_checkpoint(ckpt: str | Path, exp: Exp) -> Checkpoint:
    """Read a file, or for "pretrained" the released weights of the experiment's model."""
    return load_checkpoint(_released(exp) if ckpt == PRETRAINED else ckpt)


def build_network(
    exp: Exp, device: torch.device, weights: Checkpoint | None, task: Task = BOXES
) -> DetectionModel:
    """Build a freshly initialised network that expects the pixels that `weights` were trained on."""
    model = call_hook(exp.get_model, DetectionModel)
    if model.num_classes != exp.num_classes:
        raise SettingError(
            f"get_model built a head for {model.num_classes} classes, but there are {exp.num_classes}. "
            "Pass it self.num_classes."
        )
    if tuple(exp.strides) not in (STRIDES, tuple(model.strides)):
        raise SettingError(
            f"strides is {as_typed(exp.strides)}, but get_model built a network with {as_typed(model.strides)}. "
            "Pass self.strides to its neck and its head, or start from a preset."
        )
    foundation = _foundation(exp.foundation, weights) if exp.foundation else None
    if not has_backbone(weights, exp.backbone):
        weights = None
    if exp.legacy:
        model.pixels = LEGACY_PIXELS
    elif exp.legacy is None and weights is not None and weights.pixels:
        model.pixels = weights.pixels
    if weights is not None and weights.pixels is None:
        model.pixels = _recognised_pixels(weights, model.pixels, is_chosen=exp.legacy is not None)
    if foundation is not None:
        model = FoundationYOLOX(model, foundation)
    add_branch(model, task)
    return lay_out(model.to(device), exp)


def _recognised_pixels(weights: Checkpoint, pixels: PixelFormat, is_chosen: bool) -> PixelFormat:
    """Return the pixels for weights that state none. Statistics can mislead, so the user's choice stands."""
    normalised = were_normalised(weights)
    if normalised and pixels.mean is None and not is_chosen:
        logger.info(
            f"{weights.path} was trained on normalised pixels, as YOLOX's were until August 2021, so it gets them. "
            "legacy=false gives it BGR 0–255."
        )
        return LEGACY_PIXELS
    if normalised and pixels.mean is None:
        logger.warning(f"{weights.path} seems to have been trained on normalised pixels. Try without legacy.")
    elif normalised is False and pixels.mean is not None:
        logger.warning(f"{weights.path} seems to have been trained on 0–255 pixels. Try without legacy.")
    return pixels


def uses_channels_last(exp: Exp, device: torch.device) -> bool:
    """Whether weights and batches are channels-last."""
    return exp.channels_last and devices.supports_channels_last(device)


def lay_out(model: DetectionModel, exp: Exp) -> DetectionModel:
    """Give the weights the experiment's memory format."""
    if uses_channels_last(exp, next(model.parameters()).device):
        model.to(memory_format=torch.channels_last)
    return model


def _foundation(name: str, weights: Checkpoint | None) -> Foundation:
    """Take it from a checkpoint that has it, which needs no network and no folder."""
    saved = weights.foundation if weights is not None and weights.settings.get("foundation") == name else None
    return saved if saved is not None and saved.weights is not None else read_foundation(name)


def _released(exp: Exp) -> Path:
    for name, architecture in ARCHITECTURES.items():
        if architecture == (exp.depth, exp.width, exp.depthwise, exp.backbone):
            return fetch_weights(name)
    raise CheckpointError(
        f"No weights were released for {exp.backbone} at depth {exp.depth} and width {exp.width}. "
        + ("Choose a preset, or name a file." if exp.backbone in OWN_BACKBONES else "It needs no `ckpt`.")
    )
