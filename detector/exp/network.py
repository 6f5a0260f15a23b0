"""An experiment's network: building it, giving it its starting weights, and fitting it to the machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import torch
from loguru import logger

from detector import devices
from detector.checkpoint import Checkpoint, load_checkpoint
from detector.checkpoint.weights import has_backbone
from detector.errors import CheckpointError, SettingError
from detector.exp import Exp, resolve
from detector.exp.experiment import call_hook
from detector.hub import fetch_weights
from detector.models import ARCHITECTURES, YOLOX
from detector.models.yolox import OWN_BACKBONES
from detector.pixels import LEGACY_PIXELS, PixelFormat

PRETRAINED = "pretrained"


@contextmanager
def use_machine(exp: Exp, device: torch.device) -> Iterator[None]:
    """Resolve the machine's settings, and tune this process for them. torch's threads are given back afterwards."""
    resolve.from_machine(exp, device)
    threads = torch.get_num_threads()
    torch.set_num_threads(exp.num_threads)
    cv2.setNumThreads(0)
    devices.prefer_fast_kernels(device)
    devices.keep_freed_memory()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def read_checkpoint(ckpt: str | Path, exp: Exp) -> Checkpoint:
    """Read a file, or for "pretrained" the released weights of the experiment's model."""
    return load_checkpoint(_released(exp) if ckpt == PRETRAINED else ckpt)


def build_network(exp: Exp, device: torch.device, weights: Checkpoint | None) -> YOLOX:
    """Build a freshly initialised network that expects the pixels that `weights` were trained on."""
    model = call_hook(exp.get_model, YOLOX)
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
        _warn_about_pixels(weights, model.pixels)
    return lay_out(model.to(device), exp)


def uses_channels_last(exp: Exp, device: torch.device) -> bool:
    """Whether weights and batches are channels-last."""
    return exp.channels_last and devices.supports_channels_last(device)


def lay_out(model: YOLOX, exp: Exp) -> YOLOX:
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


def _warn_about_pixels(weights: Checkpoint, pixels: PixelFormat) -> None:
    """A YOLOX checkpoint does not state its pixels, but its first BatchNorm has seen their scale."""
    variance = weights.model.get(f"{YOLOX.STEM}.bn.running_var")
    kernel = weights.model.get(f"{YOLOX.STEM}.conv.weight")
    if variance is None or kernel is None or variance.min() == variance.max():
        return
    input_variance = (variance.float() / kernel.float().square().sum((1, 2, 3))).median()
    if input_variance < 20 and pixels.mean is None:
        logger.warning(f"{weights.path} seems to have been trained on normalised pixels. Try legacy=true.")
    elif input_variance > 200 and pixels.mean is not None:
        logger.warning(f"{weights.path} seems to have been trained on 0–255 pixels. Try without legacy.")
