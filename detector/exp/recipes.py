"""The recipes: rules for the learning rate, the schedule, the augmentation and whatever else is left unset.

They only choose values, which `resolve.py` then assigns. `docs/recipes.md` gives the rules in words.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.datasets import Index
from detector.datasets.analysis.scale import box_sides
from detector.exp.settings import Settings, is_given
from detector.images import MAX_STRIDE, MIN_SIDE, WINDOW_BYTES, Size

Choices = Iterator[dict[str, Any]]

LONG_RUN_SAMPLES = 5_000_000
"""From this many images seen, about 40 epochs of COCO, `auto` follows recipes that were tuned at that scale."""

_EPOCHS_FOR_500_IMAGES = 100
"""Of a fine-tuning. Fewer images get more epochs, since theirs have fewer steps."""

MIN_BATCH_PER_RANK = 4
"""BatchNorm needs about this many images at a time."""

_SETTLING_STEPS = 50
"""BatchNorm's statistics need about this many steps to forget the mosaics."""

_BRIEF_RUN_STEPS = 2000
"""In so few steps, a fine-tuning gains from a momentum that forgets sooner."""

_SMALL_DATASET_BYTES = 2 * 10**9
"""Most machines can cache this much. A constant, so that no pixel depends on the machine or on `cache`."""

_SMALL_DATASET_IMAGES = 2000
"""Fewer are a small dataset, however large they are."""

_HEAVIEST_CLASS = 4.0
"""So that a few stray labels cannot steer a run."""

_TYPICAL_CLASS_TARGET = 0.6
"""A true class's target is its box's IoU."""


@dataclass(frozen=True)
class DataStats:
    """What a recipe knows beyond the settings."""

    images: int
    world_size: int = 1
    pretrained: bool = False
    """Whether the backbone starts from trained weights."""
    box_side: float = 0.0
    """The median box's side in pixels, as training shows it."""
    classes: int = 1
    known_classes: int = 0
    """How many of the classes the starting weights were trained on."""
    knows_task: bool = True
    """Whether they were trained for the run's task."""
    boxes_per_class: tuple[int, ...] = ()
    image_bytes: int = 0
    """The size of all training images, decoded."""


def median_box_side(exp: Settings, indexes: Collection[Index]) -> float:
    """Return the side of the median box, as a square, in the pixels of a training sample."""
    sides = np.concatenate([box_sides(index, training_fit(exp, index)) for index in indexes])
    return round(float(np.median(sides)), 1) if len(sides) else 0.0


def image_bytes(exp: Settings, indexes: Collection[Index]) -> int:
    """Return the size of all these images, decoded for training at the base size."""
    from detector.datasets.images.store import decoded_bytes  # noqa: PLC0415  Slow, and only a run needs it.

    return sum(decoded_bytes(index, training_fit(exp, index)) for index in indexes)


def choose(exp: Settings, stats: DataStats) -> Choices:
    """Yield values for the training settings. A setting keeps the first that it is offered.

    Later rules read the outcome of earlier ones, so each choice must be applied before the next is asked for.
    """
    if exp.basic_lr_per_img is not None:  # How YOLOX's users state a learning rate, and they mean SGD.
        yield {"optimizer_type": "sgd"}
    if exp.recipe == "auto":
        yield from _implied_by_given_settings(exp)
        yield {"max_epoch": run_length(exp, stats)}
        if is_short(exp, stats):
            yield from _short_run(exp, stats)
        yield from _long_run(exp, stats)
        yield {"mosaic_window": _mosaic_window(exp, stats), "box_voting": True, "antialias": True}
    yield from _published(exp, stats)
    yield {
        "test_size": exp.input_size,
        "random_size": random_size(exp),
        "fixed_size_epochs": fixed_size_epochs(exp),
        "lr": peak_learning_rate(exp, stats),
        "weight_decay": 5e-4 if exp.optimizer_type == "sgd" else 0.05,
    }
    yield {"basic_lr_per_img": exp.lr / exp.batch_size}


def run_length(exp: Settings, stats: DataStats) -> int:
    """Return the number of epochs for a run that is given none: at most the published 300.

    A fine-tuning needs some thousands of steps, and more with more data. Random weights go on gaining for longer.
    """
    published = Settings.max_epoch
    if not stats.pretrained or exp.milestones:
        return published
    enough_steps = _EPOCHS_FOR_500_IMAGES * math.sqrt(500 / stats.images)
    much_to_learn = stats.images / 250
    epochs = max(enough_steps, 40, much_to_learn)
    if exp.pretrained_backbone:  # The neck and the head start from nothing.
        epochs *= 3
    phases = sum(getattr(exp, name) or 0 for name in ("warmup_epochs", "no_aug_epochs", "fixed_size_epochs"))
    return min(max(5 * round(epochs / 5), math.ceil(2 * phases)), published)


def peak_learning_rate(exp: Settings, stats: DataStats) -> float:
    """Return the learning rate at the end of the warm-up. `optim/schedules.py` gives each step's from it."""
    if exp.basic_lr_per_img is not None:
        return exp.basic_lr_per_img * exp.batch_size
    if exp.optimizer_type == "sgd":
        return 0.01 / 64 * exp.batch_size
    if exp.optimizer_type == "adamw":
        # 0.004 was tuned for long runs at a batch of 256. Short ones need it at any batch.
        scale = 1 if is_short(exp, stats) else math.sqrt(exp.batch_size / 256)
        return (0.001 if stats.pretrained else 0.004) * scale
    # Muon's steps have a fixed size, so more of them, or wider layers, call for smaller ones.
    steps = total_steps(exp, stats)
    damping = min(1000 / steps, 1) ** 0.25 * min(0.25 / exp.width, 1) ** 0.5
    if not stats.pretrained:
        return 0.012 * damping
    if stats.knows_task and stats.known_classes > stats.classes / 2:  # There is more to forget than to learn.
        return 0.0005 * damping
    lr_boost = min(max(500 / steps, 1) ** 0.5, 2)  # Very few steps must go as far.
    return 0.001 * damping * lr_boost


def class_weights(counts: Sequence[int]) -> tuple[float, ...]:
    """Weigh each class by the inverse square root of its boxes, since mAP counts rare classes as much as common ones.

    Before the cap, the average box weighs 1, so the objects keep their weight against the background.
    """
    boxes = np.maximum(counts or [1], 1)
    weights = boxes**-0.5 / np.average(boxes**-0.5, weights=boxes)
    return tuple(weights.clip(0.01, _HEAVIEST_CLASS).round(2).tolist())


def boxes_per_class(indexes: Collection[Index]) -> tuple[int, ...]:
    """Count the boxes of each class in indexes that share their classes, without crowds."""
    counts = [np.bincount(index.labels[~index.crowd], minlength=len(index.classes)) for index in indexes]
    return tuple(np.sum(counts, axis=0).tolist())


def random_size(exp: Settings) -> tuple[int, int]:
    """Return the range of training heights, in strides. Unless given, it scales with `input_size`."""
    if exp.random_size is not None:
        return exp.random_size
    strides = exp.input_size[0] // MAX_STRIDE
    if exp.multiscale_range is not None:
        below = above = exp.multiscale_range
    elif _is_small(exp):
        below, above = round(strides * 3 / 13), round(strides * 7 / 13)  # 320–640 around 416
    else:
        below = above = round(strides / 4)  # 480–800 around 640
    return max(strides - below, MIN_SIDE // MAX_STRIDE), strides + above


def fixed_size_epochs(exp: Settings) -> int:
    """Return how many final epochs train at `input_size`."""
    if exp.fixed_size_epochs is not None:
        return exp.fixed_size_epochs
    return min(10, math.ceil(exp.max_epoch / 30), exp.max_epoch - 1)


def largest_input(exp: Settings) -> Size:
    """Return the largest training size."""
    heights, widths = zip(exp.input_size, *exp.bucket_sizes, strict=True)
    return _grown(exp, (max(heights), max(widths)))


def largest_fit(exp: Settings, index: Index) -> Size:
    """Return the largest size that training fits these images into, which decides how far photos are reduced."""
    return _grown(exp, training_fit(exp, index)) if exp.train_on_crops else largest_input(exp)


def training_fit(exp: Settings, index: Index) -> Size:
    """Return the size that training fits these images into at the base size. A crop shows a part of that."""
    if not exp.train_on_crops:
        return exp.input_size
    test_size = exp.test_size or exp.input_size
    if not exp.test_tile:
        return test_size
    height, width = np.maximum(index.sizes.max(axis=0) * min(test_size) / exp.test_tile, test_size).round()
    return int(height), int(width)


def total_steps(exp: Settings, stats: DataStats) -> int:
    """Return the number of optimiser steps in `max_epoch` epochs."""
    return exp.max_epoch * math.ceil(stats.images / exp.batch_size)


def _grown(exp: Settings, size: Size) -> Size:
    growth = max(exp.random_size[1] * MAX_STRIDE / exp.input_size[0], 1)
    return round(growth * size[0]), round(growth * size[1])


def _implied_by_given_settings(exp: Settings) -> Choices:
    """Whoever tunes a feature means to use it."""
    if exp.milestones:
        yield {"scheduler": "multistep"}
    if is_given(exp, "min_lr_ratio"):
        yield {"scheduler": "yoloxwarmcos"}
    if is_given(exp, "mixup_prob") or is_given(exp, "mixup_scale"):
        yield {"enable_mixup": True}


def _short_run(exp: Settings, stats: DataStats) -> Choices:
    """Few steps: learn the most from each, with mosaics for many boxes a step, but nothing that distorts them."""
    yield {"batch_size": _batch_size(exp, stats, most=64)}
    steps = total_steps(exp, stats)
    averaged_steps = max(steps / 20, 1)
    final_epochs = math.ceil(max(exp.max_epoch / 10, _SETTLING_STEPS * exp.max_epoch / steps))
    if exp.random_size is None:
        varies = exp.max_epoch >= 50 or exp.multiscale_interval or exp.fixed_size_epochs is not None
        yield {"multiscale_range": round(exp.input_size[0] // MAX_STRIDE / 6) if varies else 0}
    yield {
        "optimizer_type": "muon",
        "warmup_epochs": min(5.0, exp.max_epoch / 20),
        "no_aug_epochs": min(20, final_epochs, exp.max_epoch // 2),
        "scheduler": "wsd",
        "ema_images": float(averaged_steps * exp.batch_size),
        "ema_ramp": float(averaged_steps),
        "box_prior": stats.box_side,
        "class_loss_weights": class_weights(stats.boxes_per_class),
        "mosaic_prob": 1.0,
        "mosaic_scale": (0.5, 1.5),
        "degrees": 0.0,
        "shear": 0.0,
        "enable_mixup": False,
        "eval_interval": min(10, math.ceil(exp.max_epoch / 10)),
    }
    if stats.pretrained:  # Keep what the backbone knows, and teach the new classes quickly.
        yield {
            "backbone_lr_scale": 0.3,
            "adapter_lr_scale": 3.0,
            "branch_lr_scale": 3.0,
            "class_lr_scale": 1.0 if stats.known_classes == stats.classes else 5.0,
            "class_prior": _TYPICAL_CLASS_TARGET / stats.classes,
        }
        if exp.optimizer_type == "muon" and steps < _BRIEF_RUN_STEPS:
            yield {"momentum": 0.8}


def _long_run(exp: Settings, stats: DataStats) -> Choices:
    """MMYOLO's changes to the published recipe."""
    yield {
        "optimizer_type": "adamw",
        "batch_size": _batch_size(exp, stats, most=256),
        "no_aug_epochs": min(20, round(exp.max_epoch / 5)),
        "ema_images": 640_000.0,
        "multiscale_interval": 1,
        "mosaic_pivot": "centre",
        "min_visibility": 0.2,
        "multi_label": True,
    }


def _published(exp: Settings, stats: DataStats) -> Choices:
    """YOLOX's recipe. Its warm-up and final phase shrink only where a run is too short for them."""
    yield {"batch_size": _divisible(64, exp, stats)}
    yield {
        "optimizer_type": "sgd",
        "warmup_epochs": min(5.0, exp.max_epoch / 10),
        "no_aug_epochs": min(15, round(exp.max_epoch / 5)),
        "ema_images": 5000.0 * exp.batch_size,  # A decay of 0.9998.
        "ema_ramp": 2000.0,
        "scheduler": "yoloxwarmcos",
        "backbone_lr_scale": 1.0,
        "class_lr_scale": 1.0,
        "adapter_lr_scale": 1.0,
        "branch_lr_scale": 1.0,
        "class_loss_weights": (1.0,),
        "box_prior": 0.0,
        "class_prior": 0.0,
        "multiscale_interval": 10,
        "mosaic_prob": 0.5 if _is_small(exp) and exp.depthwise else 1.0,
        "mosaic_scale": (0.5, 1.5) if _is_small(exp) else (0.1, 2.0),
        "mosaic_pivot": "corner",
        "mosaic_window": 0,
        "train_on_crops": False,
        "test_tile": 0,
        "degrees": 10.0,
        "shear": 2.0,
        "min_visibility": 0.0,
        "enable_mixup": not _is_small(exp),
        "multi_label": False,
        "box_voting": False,
        "antialias": False,
        "eval_interval": 10,
    }


def _mosaic_window(exp: Settings, stats: DataStats) -> int:
    """Shared partners save decodes, but consecutive steps then see the same images, which costs a small dataset AP."""
    if stats.image_bytes <= _SMALL_DATASET_BYTES or stats.images < _SMALL_DATASET_IMAGES:
        return 0
    if exp.batch_size >= 16:  # Within a batch if that fits, so that one worker has them all.
        return 16
    return 32 if 32 * stats.image_bytes / stats.images <= WINDOW_BYTES else max(exp.batch_size, 4)


def is_short(exp: Settings, stats: DataStats) -> bool:
    """Whether `auto` follows its rules for few steps."""
    return stats.images * exp.max_epoch < LONG_RUN_SAMPLES


def _is_small(exp: Settings) -> bool:
    """Nano and tiny, which strong augmentation harms."""
    return exp.width < 0.5


def _batch_size(exp: Settings, stats: DataStats, most: int) -> int:
    """A power of two that leaves at least 128 steps in an epoch: from 8, and 4 to 32 on a rank at a time."""
    preferred = 2 ** int(math.log2(max(stats.images / 128, 8)))
    parts = stats.world_size * exp.accumulate
    return _divisible(max(min(preferred, most, 32 * parts), MIN_BATCH_PER_RANK * parts), exp, stats)


def _divisible(batch_size: int, exp: Settings, stats: DataStats) -> int:
    parts = stats.world_size * exp.accumulate
    return math.ceil(batch_size / parts) * parts
