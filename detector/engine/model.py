"""An experiment's network: building it, giving it its starting weights, and fitting it to the machine."""

import fnmatch
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import torch
from loguru import logger
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from detector import devices, distributed
from detector.checkpoint import Checkpoint, load_checkpoint
from detector.checkpoint.weights import has_backbone, load_for_fine_tuning
from detector.errors import CheckpointError, RunError, SettingError, did_you_mean, some_of
from detector.exp import Exp, resolve
from detector.exp.experiment import call_hook
from detector.exp.recipes import MIN_BATCH_PER_RANK, DataStats, largest_input
from detector.hub import fetch_weights
from detector.models import ARCHITECTURES, YOLOX
from detector.models.timm_backbone import synchronize_batchnorm
from detector.models.yolox import OWN_BACKBONES
from detector.pixels import LEGACY_PIXELS, PixelFormat

PRETRAINED = "pretrained"

# Room for gradients of activations, the loss, workspaces and the allocator's slack under multiscale.
_PEAK_OVER_SAVED = 1.6
# The weights, their gradients, two moments, the average, and its fused copy.
_COPIES_OF_THE_WEIGHTS = 6
# Beyond these, a larger batch trains worse rather than faster.
_LARGEST_BATCH, _FEWEST_STEPS_PER_EPOCH = 256, 16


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


def prepare_to_train(
    model: YOLOX, exp: Exp, weights: Checkpoint | None, classes: Sequence[str], resuming: bool
) -> None:
    """Give the network its starting weights, and decide what learns."""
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
    untrained = {
        key for key in fresh if not (exp.pretrained_backbone and key.startswith(f"{YOLOX.BACKBONE}."))
    }
    stuck = [key for key, weight in model.named_parameters() if key in untrained and not weight.requires_grad]
    if stuck and not resuming:
        logger.warning(f"Frozen, although no checkpoint gave them trained values: {some_of(stuck)}")


def _freeze(model: YOLOX, patterns: Sequence[str]) -> None:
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


def fit_batch_size(exp: Exp, stats: DataStats, device: torch.device) -> int:
    """Return the largest global batch that every rank has room for at the largest training size."""
    model, (height, width) = build_network(exp, device, None), largest_input(exp)
    # Two sizes tell what grows with the pixels from what does not.
    small, large = (_saved_for_backward(model, exp, device, side) for side in (64, 128))
    per_image = _PEAK_OVER_SAVED * (large - small) / (2 * (128**2 - 64**2)) * height * width
    fixed = _COPIES_OF_THE_WEIGHTS * sum(parameter.nbytes for parameter in model.parameters())
    free = min(distributed.gather(devices.free_memory(device)))
    at_once = int((free - fixed) // per_image)
    logger.info(
        f"An image at {height}x{width} needs about {per_image / 1e6:,.0f} MB; {free / 1e6:,.0f} MB are free"
    )
    if at_once < 1:
        raise RunError(
            f"Not even one image at {height}x{width} fits in memory. Lower input_size, or use a smaller model."
        )

    parts = stats.world_size * exp.accumulate
    useful = min(max(stats.images // _FEWEST_STEPS_PER_EPOCH, 8), _LARGEST_BATCH)
    at_once = min(at_once, max(useful // parts, MIN_BATCH_PER_RANK))
    return parts * (at_once if at_once < 8 else at_once - at_once % 8)


def _saved_for_backward(model: YOLOX, exp: Exp, device: torch.device, side: int) -> int:
    """Count the bytes that a forward pass over two images keeps. That works on any device."""
    storages: dict[int, int] = {}
    kept = []

    def note(tensor: Tensor) -> None:
        kept.append(tensor.detach())  # Or its address could be reused.
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()

    with saved_tensors_hooks(note, lambda _: torch.empty(0)), devices.autocast(device, exp.precision):
        model(torch.zeros(2, 3, side, side, device=device))
    return sum(storages.values())
