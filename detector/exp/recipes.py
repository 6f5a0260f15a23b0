"""The values of settings that are left unset. `docs/recipes.md` gives the rules in words."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from detector.datasets.index import Index, box_areas
from detector.exp.parse import is_set
from detector.exp.settings import Settings
from detector.structures import MAX_STRIDE, MIN_SIDE, Size

LONG_RUN_SAMPLES = 5_000_000
"""From this many images seen, about 40 epochs of COCO, `auto` follows recipes that were tuned at that scale."""

FEWEST_AT_ONCE = 4
"""BatchNorm needs about this many images on each rank."""

_SETTLING_STEPS = 50
"""BatchNorm's statistics need about this many steps to forget the mosaics."""

_TYPICAL_CLASS_TARGET = 0.6
"""A true class's target is its box's IoU."""


@dataclass(frozen=True)
class DataStats:
    """What a recipe knows beyond the settings."""

    images: int
    world_size: int = 1
    pretrained: bool = False
    box_side: float = 0.0
    """The typical box's side at `input_size`."""
    classes: int = 1
    known_classes: bool = False
    """The starting weights were trained on all of them, so there is more to forget than to learn."""

    @classmethod
    def of(cls, indexes: Collection[Index], input_size: Size, world_size: int, pretrained: bool) -> Self:
        sides = np.concatenate(
            [
                np.sqrt(box_areas(each.boxes)) * (input_size / each.sizes).min(axis=1)[each.owners()]
                for each in indexes
            ]
        )
        box_side = round(float(np.median(sides)), 1) if len(sides) else 0.0
        return cls(
            sum(map(len, indexes)),
            world_size,
            pretrained,
            box_side,
            max(len(each.classes) for each in indexes),
        )


def apply_recipe(exp: Settings, stats: DataStats) -> None:
    """Give a value to every training setting that has none. Whichever rule gives one first stands."""
    if exp.basic_lr_per_img is not None:  # How YOLOX's users state a rate, and they mean SGD.
        _fill(exp, optimizer_type="sgd")
    if exp.recipe == "auto":
        _follow_given_settings(exp)
        if _is_short(exp, stats):
            _short_run(exp, stats)
        _long_run(exp, stats)
    _published(exp, stats)
    _fill(
        exp, test_size=exp.input_size, random_size=random_size(exp), fixed_size_epochs=fixed_size_epochs(exp)
    )
    _fill(exp, lr=_peak_rate(exp, stats), weight_decay=5e-4 if exp.optimizer_type == "sgd" else 0.05)
    _fill(exp, basic_lr_per_img=exp.lr / exp.batch_size)


def random_size(exp: Settings) -> tuple[int, int]:
    """The range of training heights, in strides. Unless given, it scales with `input_size`."""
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
    if exp.fixed_size_epochs is not None:
        return exp.fixed_size_epochs
    return min(10, math.ceil(exp.max_epoch / 30), exp.max_epoch - 1)


def _follow_given_settings(exp: Settings) -> None:
    """Whoever tunes a feature means to use it."""
    if exp.milestones:
        _fill(exp, scheduler="multistep")
    if is_set(exp, "min_lr_ratio"):
        _fill(exp, scheduler="yoloxwarmcos")
    if is_set(exp, "mixup_prob") or is_set(exp, "mixup_scale"):
        _fill(exp, enable_mixup=True)


def _short_run(exp: Settings, stats: DataStats) -> None:
    """Few steps: learn the most from each, with mosaics for many boxes a step, but nothing that distorts them."""
    _fill(exp, batch_size=_batch_size(exp, stats, most=64))
    steps = _steps(exp, stats)
    averaged_steps = max(steps / 20, 1)
    final_epochs = math.ceil(max(exp.max_epoch / 10, _SETTLING_STEPS * exp.max_epoch / steps))
    strides = exp.input_size[0] // MAX_STRIDE
    if exp.random_size is None:
        varies = exp.max_epoch >= 50 or exp.multiscale_interval or exp.fixed_size_epochs is not None
        _fill(exp, multiscale_range=round(strides / 6) if varies else 0)
    _fill(
        exp,
        optimizer_type="muon",
        warmup_epochs=min(5.0, exp.max_epoch / 20),
        no_aug_epochs=min(20, final_epochs, exp.max_epoch // 2),
        scheduler="warmcos",
        ema_images=averaged_steps * exp.batch_size,
        ema_ramp=averaged_steps,
        box_prior=stats.box_side,
        mosaic_prob=1.0,
        mosaic_scale=(0.5, 1.5),
        degrees=0.0,
        shear=0.0,
        enable_mixup=False,
        eval_interval=min(10, math.ceil(exp.max_epoch / 10)),
    )
    if stats.pretrained:  # Keep what the backbone knows, and teach the new classes quickly.
        class_prior = _TYPICAL_CLASS_TARGET / stats.classes
        class_lr_scale = 1.0 if stats.known_classes else 5.0
        _fill(exp, backbone_lr_scale=0.3, class_lr_scale=class_lr_scale, class_prior=class_prior)


def _long_run(exp: Settings, stats: DataStats) -> None:
    """MMYOLO's changes to the published recipe."""
    _fill(
        exp,
        optimizer_type="adamw",
        batch_size=_batch_size(exp, stats, most=256),
        no_aug_epochs=min(20, round(exp.max_epoch / 5)),
        ema_images=640_000.0,
        multiscale_interval=1,
        mosaic_pivot="centre",
        min_visibility=0.2,
        multi_label=True,
    )


def _published(exp: Settings, stats: DataStats) -> None:
    """YOLOX's recipe. Its warm-up and final phase shrink only where a run is too short for them."""
    _fill(exp, batch_size=_divisible(64, exp, stats))
    _fill(
        exp,
        optimizer_type="sgd",
        warmup_epochs=min(5.0, exp.max_epoch / 10),
        no_aug_epochs=min(15, round(exp.max_epoch / 5)),
        ema_images=5000.0 * exp.batch_size,  # A decay of 0.9998.
        ema_ramp=2000.0,
        scheduler="yoloxwarmcos",
        backbone_lr_scale=1.0,
        class_lr_scale=1.0,
        box_prior=0.0,
        class_prior=0.0,
        multiscale_interval=10,
        mosaic_prob=0.5 if _is_small(exp) and exp.depthwise else 1.0,
        mosaic_scale=(0.5, 1.5) if _is_small(exp) else (0.1, 2.0),
        mosaic_pivot="corner",
        degrees=10.0,
        shear=2.0,
        min_visibility=0.0,
        enable_mixup=not _is_small(exp),
        multi_label=False,
        eval_interval=10,
    )


def _peak_rate(exp: Settings, stats: DataStats) -> float:
    if exp.basic_lr_per_img is not None:
        return exp.basic_lr_per_img * exp.batch_size
    if exp.optimizer_type == "sgd":
        return 0.01 / 64 * exp.batch_size
    if exp.optimizer_type == "adamw":
        # 0.004 was tuned for long runs at a batch of 256. Short ones need it at any batch.
        scale = 1 if _is_short(exp, stats) else math.sqrt(exp.batch_size / 256)
        return (0.001 if stats.pretrained else 0.004) * scale
    # Muon's steps have a fixed size, so more of them, or wider layers, call for smaller ones.
    steps = _steps(exp, stats)
    damping = min(1000 / steps, 1) ** 0.25 * min(0.25 / exp.width, 1) ** 0.5
    if not stats.pretrained:
        return 0.012 * damping
    if stats.known_classes:
        return 0.0005 * damping
    lr_boost = min(max(500 / steps, 1) ** 0.5, 2)  # Very few steps must go as far.
    return 0.001 * damping * lr_boost


def _steps(exp: Settings, stats: DataStats) -> int:
    return exp.max_epoch * math.ceil(stats.images / exp.batch_size)


def _fill(exp: Settings, **values: Any) -> None:
    for name, value in values.items():
        if getattr(exp, name) is None:
            setattr(exp, name, value)


def _is_short(exp: Settings, stats: DataStats) -> bool:
    return stats.images * exp.max_epoch < LONG_RUN_SAMPLES


def _is_small(exp: Settings) -> bool:
    """Nano and tiny, which strong augmentation harms."""
    return exp.width < 0.5


def _batch_size(exp: Settings, stats: DataStats, most: int) -> int:
    """A power of two that leaves at least 128 steps in an epoch: from 8, and 4 to 32 on a rank at a time."""
    wanted = 2 ** int(math.log2(max(stats.images / 128, 8)))
    parts = stats.world_size * exp.accumulate
    return _divisible(max(min(wanted, most, 32 * parts), FEWEST_AT_ONCE * parts), exp, stats)


def _divisible(batch_size: int, exp: Settings, stats: DataStats) -> int:
    parts = stats.world_size * exp.accumulate
    return math.ceil(batch_size / parts) * parts
