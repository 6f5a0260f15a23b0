"""An experiment's network: building it, and finding its weights."""

from pathlib import Path

import torch

from detector import devices
from detector.checkpoint import Checkpoint, load_checkpoint
from detector.checkpoint.weights import has_backbone, warn_about_pixels
from detector.errors import CheckpointError, SettingError
from detector.exp.experiment import Exp, call_hook
from detector.hub import fetch_weights
from detector.models import ARCHITECTURES, DetectionModel
from detector.models.yolox import OWN_BACKBONES
from detector.pixels import LEGACY_PIXELS

PRETRAINED = "pretrained"


def read_checkpoint(ckpt: str | Path, exp: Exp) -> Checkpoint:
    """Read a file, or for "pretrained" the released weights of the experiment's model."""
    return load_checkpoint(_released(exp) if ckpt == PRETRAINED else ckpt)


def build_network(exp: Exp, device: torch.device, weights: Checkpoint | None) -> DetectionModel:
    """Build a freshly initialised network that expects the pixels that `weights` were trained on."""
    model = call_hook(exp.get_model, DetectionModel)
    if model.num_classes != exp.num_classes:
        raise SettingError(
            f"get_model built a head for {model.num_classes} classes, but there are {exp.num_classes}. "
            "Pass it self.num_classes."
        )
    if not has_backbone(weights, exp.backbone):
        weights = None
    if exp.legacy:
        model.pixels = LEGACY_PIXELS
    elif exp.legacy is None and weights is not None and weights.pixels:
        model.pixels = weights.pixels
    if weights is not None and weights.pixels is None:
        warn_about_pixels(weights, model.pixels)
    return lay_out(model.to(device), exp)


def uses_channels_last(exp: Exp, device: torch.device) -> bool:
    """Whether weights and batches are channels-last."""
    return exp.channels_last and devices.supports_channels_last(device)


def lay_out(model: DetectionModel, exp: Exp) -> DetectionModel:
    """Give the weights the experiment's memory format."""
    if uses_channels_last(exp, next(model.parameters()).device):
        model.to(memory_format=torch.channels_last)
    return model


def _released(exp: Exp) -> Path:
    for name, architecture in ARCHITECTURES.items():
        if architecture == (exp.depth, exp.width, exp.depthwise, exp.backbone):
            return fetch_weights(name)
    raise CheckpointError(
        f"No weights were released for {exp.backbone} at depth {exp.depth} and width {exp.width}. "
        + ("Choose a preset, or name a file." if exp.backbone in OWN_BACKBONES else "It needs no `ckpt`.")
    )
