"""An experiment's network, built and placed for use."""

from pathlib import Path

import torch
from loguru import logger

from detector import distributed
from detector.checkpoint import Checkpoint, load_checkpoint
from detector.datasets.download import fetch_weights
from detector.errors import CheckpointError, SettingError
from detector.exp import Exp
from detector.models import ARCHITECTURES, YOLOX
from detector.pixels import LEGACY_PIXELS, PixelFormat

PRETRAINED = "pretrained"


def open_checkpoint(ckpt: str | Path, exp: Exp) -> Checkpoint:
    """A file, or "pretrained" for the released weights of the experiment's model. Only rank 0 needs the file."""
    return distributed.on_main(lambda: load_checkpoint(_released(exp) if ckpt == PRETRAINED else ckpt))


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
    elif exp.legacy is None and weights is not None and weights.pixels is not None:
        model.pixels = weights.pixels
    if weights is not None and weights.pixels is None:
        _warn_about_pixels(weights, model.pixels)
    return lay_out(model.to(device), exp)


def lay_out(model: YOLOX, exp: Exp) -> YOLOX:
    if exp.channels_last:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def _released(exp: Exp) -> Path:
    for name, architecture in ARCHITECTURES.items():
        if architecture == (exp.depth, exp.width, exp.depthwise, exp.backbone):
            return fetch_weights(name)
    raise CheckpointError(
        f"No weights were released for depth {exp.depth} and width {exp.width}. Choose a preset, or name a file."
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
