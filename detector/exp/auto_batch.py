"""The largest batch that fits in the device's memory."""

import torch
from loguru import logger
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from detector import devices, distributed
from detector.errors import RunError
from detector.exp.experiment import Exp
from detector.exp.network import build_network
from detector.exp.recipes import MIN_BATCH_PER_RANK, DataStats, largest_input
from detector.models import DetectionModel
from detector.tasks import Task

# Room for gradients of activations, the loss, workspaces and the allocator's slack under multiscale.
_PEAK_OVER_SAVED = 1.6

# The weights, their gradients, two moments, the average, and its fused copy.
_COPIES_OF_THE_WEIGHTS = 6

# Beyond these, a larger batch trains worse rather than faster.
_LARGEST_BATCH, _FEWEST_STEPS_PER_EPOCH = 256, 16


def fit_batch_size(exp: Exp, stats: DataStats, device: torch.device, task: Task) -> int:
    """Return the largest global batch that every rank has room for at the largest training size."""
    model, (height, width) = build_network(exp, device, None, task), largest_input(exp)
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


def _saved_for_backward(model: DetectionModel, exp: Exp, device: torch.device, side: int) -> int:
    """Count the bytes that a forward pass over two images keeps. That works on any device."""
    storages: dict[int, int] = {}
    kept = []

    def note(tensor: Tensor) -> None:
        kept.append(tensor.detach())  # Or its address could be reused.
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()

    with saved_tensors_hooks(note, lambda _: torch.empty(0)), devices.autocast(device, exp.precision):
        model(torch.zeros(2, 3, side, side, device=device))
    return sum(storages.values())
