"""The values of settings that are left unset. `docs/recipes.md` gives the rules in words."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from detector.exp.settings import Settings
from detector.structures import MAX_STRIDE, MIN_SIDE

YOLOX_LR_PER_IMAGE = 0.01 / 64


@dataclass(frozen=True)
class Situation:
    """What a recipe knows beyond the settings."""

    images: int
    world_size: int = 1
    pretrained: bool = False
    classes: int = 80
    box_side: float = 0.0
    """The typical box's side at `input_size`."""


def apply_recipe(exp: Settings, situation: Situation) -> None:
    """Give a value to every training setting that has none."""

    def default(**values: Any) -> None:
        for name, value in values.items():
            if getattr(exp, name) is None:
                setattr(exp, name, value)

    (_published if exp.recipe == "yolox" else _ours)(exp, situation, default)
    default(
        lr=(exp.basic_lr_per_img or 0) * exp.batch_size,
        test_size=exp.input_size,
        random_size=random_size(exp),
        fixed_size_epochs=fixed_size_epochs(exp),
    )
    default(basic_lr_per_img=exp.lr / exp.batch_size)


def random_size(exp: Settings) -> tuple[int, int]:
    """The range of training heights, in strides. Unless given, it scales with `input_size`."""
    if exp.random_size is not None:
        return exp.random_size
    strides = exp.input_size[0] // MAX_STRIDE
    if exp.multiscale_range is not None:
        below = above = exp.multiscale_range
    elif exp.recipe == "yolox" and _is_small(exp):
        below, above = round(strides * 3 / 13), round(strides * 7 / 13)  # 320–640 around 416
    else:
        below = above = round(strides / 4)  # 480–800 around 640
    return max(strides - below, MIN_SIDE // MAX_STRIDE), strides + above


def fixed_size_epochs(exp: Settings) -> int:
    if exp.fixed_size_epochs is not None:
        return exp.fixed_size_epochs
    return min(10, math.ceil(exp.max_epoch / 30), exp.max_epoch - 1)


def _published(exp: Settings, situation: Situation, default: Callable[..., None]) -> None:
    """YOLOX's recipe. Its warm-up and final phase shrink only where a run is too short for them."""
    default(batch_size=_divisible(64, exp, situation), optimizer_type="sgd")
    _optimizer_defaults(exp, situation, default)
    default(
        warmup_epochs=min(5.0, exp.max_epoch / 10),
        no_aug_epochs=min(15, round(exp.max_epoch / 5)),
        max_grad_norm=0.0,
        box_prior=0.0,
        class_prior=0.01,
        class_lr_scale=1.0,
        bn_momentum=0.03,
        multi_label=False,
        ema_images=exp.batch_size / (1 - 0.9998),
        ema_ramp=2000.0,
        multiscale_interval=10,
        mosaic_prob=0.5 if _is_small(exp) and exp.depthwise else 1.0,
        mosaic_scale=(0.5, 1.5) if _is_small(exp) else (0.1, 2.0),
        mosaic_pivot="corner",
        degrees=10.0,
        shear=2.0,
        min_visibility=0.0,
        enable_mixup=not _is_small(exp),
        eval_interval=10,
    )


def _ours(exp: Settings, situation: Situation, default: Callable[..., None]) -> None:
    # A rate per image is how YOLOX's users state one for SGD; it would be far too high for AdamW.
    default(optimizer_type="muon" if exp.basic_lr_per_img is None else "sgd")
    default(
        batch_size=_divisible(min(max(2 ** int(math.log2(situation.images / 128)), 8), 64), exp, situation)
    )
    _optimizer_defaults(exp, situation, default)
    steps = exp.max_epoch * math.ceil(situation.images / exp.batch_size)
    default(
        warmup_epochs=min(5.0, exp.max_epoch / 20),
        no_aug_epochs=min(20, round(exp.max_epoch / 4)),
        max_grad_norm=0.0,
        box_prior=situation.box_side,
        class_prior=0.01,
        class_lr_scale=1.0,
        bn_momentum=0.1,
        multi_label=False,
        ema_images=min(640_000.0, max(steps / 20, 1) * exp.batch_size),
        ema_ramp=min(2000.0, max(steps / 20, 1)),
        multiscale_interval=10,
        mosaic_prob=0.5 if _is_small(exp) and exp.depthwise else 1.0,
        mosaic_scale=(0.5, 1.5),
        mosaic_pivot="centre",
        degrees=0.0,
        shear=0.0,
        min_visibility=0.2,
        enable_mixup=False,
        eval_interval=min(10, math.ceil(exp.max_epoch / 10)),
    )


def _optimizer_defaults(exp: Settings, situation: Situation, default: Callable[..., None]) -> None:
    is_sgd = exp.optimizer_type == "sgd"
    default(weight_decay=5e-4 if is_sgd else 0.05)
    if exp.basic_lr_per_img is None:
        default(
            lr=YOLOX_LR_PER_IMAGE * exp.batch_size if is_sgd else 0.001 if situation.pretrained else 0.004
        )


def _is_small(exp: Settings) -> bool:
    """Nano and tiny, which strong augmentation harms."""
    return exp.width < 0.5


def _divisible(batch_size: int, exp: Settings, situation: Situation) -> int:
    parts = situation.world_size * exp.accumulate
    return math.ceil(batch_size / parts) * parts
