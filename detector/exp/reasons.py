"""The lines that open a run's log: what the recipe chose, and why."""

from collections.abc import Iterator

from detector.exp import recipes
from detector.exp.experiment import Exp
from detector.exp.settings import is_given
from detector.models.architectures import OWN_BACKBONES
from detector.text import as_typed

_OPTIMISER = ("optimizer_type", "scheduler")
_AUGMENTATION = ("mosaic_prob", "mosaic_scale", "enable_mixup", "degrees", "no_aug_epochs")


def explain(exp: Exp, stats: recipes.DataStats) -> str:
    """Say why the settings that matter most have their values. Those that the user gave need no reason."""
    lines = [
        f"What recipe={exp.recipe} chose, and why. Any setting can be given; settings.json lists them all."
    ]
    reasons = _of_auto(exp, stats) if exp.recipe == "auto" else _of_yolox()
    for names, reason in (*reasons, (("precision", "data_num_workers", "cache"), "for this machine")):
        chosen = {name: getattr(exp, name) for name in names if not is_given(exp, name)}
        if typed := [f"{name}={as_typed(value)}" for name, value in chosen.items() if value is not None]:
            lines.append(f"  {' '.join(typed)}: {reason}")
    if not stats.pretrained:
        remedy = '`ckpt="pretrained"`' if exp.backbone in OWN_BACKBONES else "pretrained_backbone=true"
        lines.append(
            f"Training from random weights, which takes many images and epochs. To fine-tune, add {remedy}."
        )
    return "\n".join(lines)


def _of_yolox() -> Iterator[tuple[tuple[str, ...], str]]:
    yield ("max_epoch", "batch_size", *_OPTIMISER, "lr"), "YOLOX's published schedule"
    yield _AUGMENTATION, "its augmentation"


def _of_auto(exp: Exp, stats: recipes.DataStats) -> Iterator[tuple[tuple[str, ...], str]]:
    steps = recipes.total_steps(exp, stats)
    if stats.pretrained and not exp.milestones:
        yield ("max_epoch",), f"fine-tuning on {stats.images:,} images takes about {steps:,} steps"
    else:
        yield ("max_epoch",), "the published length"
    room = "the device's memory" if exp.auto_batch else f"{stats.images:,} images"
    yield ("batch_size",), f"for {room}, which makes {steps // exp.max_epoch:,} steps an epoch"
    is_short = recipes.is_short(exp, stats)
    if any(is_given(exp, name) for name in ("basic_lr_per_img", "milestones", "min_lr_ratio")):
        yield _OPTIMISER, "to go with the settings that were given"
    else:
        yield _OPTIMISER, "a short run must learn the most from each step" if is_short else "as tuned on COCO"
    yield ("lr",), _why_this_rate(exp, stats, steps)
    yield (
        _AUGMENTATION,
        "a short run needs many boxes a step, and little distortion" if is_short else "as tuned on COCO",
    )


def _why_this_rate(exp: Exp, stats: recipes.DataStats, steps: int) -> str:
    if exp.optimizer_type != "muon" or is_given(exp, "basic_lr_per_img"):
        return f"for {exp.optimizer_type} at a batch of {exp.batch_size}"
    if not stats.pretrained:
        return f"for {steps:,} steps from random weights"
    weights = "weights" if stats.knows_task else "another task's weights"
    return (
        f"for {steps:,} steps from {weights} that know {stats.known_classes} of the {stats.classes} classes"
    )
