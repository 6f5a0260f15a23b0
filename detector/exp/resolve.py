"""The one place where settings get the values that the user did not give.

A setting comes from the user, else from a checkpoint, else from the machine, else from the recipe. What is derived
stays readable on the `Exp`, but never counts as given: the next run starts by forgetting it.
"""

import copy
import math
import multiprocessing
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from loguru import logger

from detector import devices, distributed
from detector.checkpoint import Checkpoint
from detector.checkpoint.weights import has_backbone
from detector.data.seeding import shared_seed
from detector.datasets import Index
from detector.datasets.analysis.findings import Finding, scale_finding, symmetry_findings
from detector.datasets.images.cache import reclaim_memory, room_in_ram
from detector.datasets.images.store import decoded_bytes
from detector.errors import SettingError, some_of
from detector.evaluation.scores import check_bootstrap
from detector.exp import recipes
from detector.exp.experiment import Exp, call_hook
from detector.exp.settings import (
    TYPES,
    Scope,
    followers,
    in_scope,
    is_given,
    is_unset,
    normalize,
    settings_of,
)
from detector.images import MAX_STRIDE, Size
from detector.models.yolox import OWN_BACKBONES

_MOST_STEPS = 10**8
"""Every step's size is planned at launch. 300 epochs of COCO at batch 8 are 4.4 million steps."""

_CACHE_SHARE = 0.5
"""How much of the room in RAM a cache may take that nobody asked for."""

_SIZES = ("input_size", "random_size", "bucket_sizes", "test_tile")
"""Whoever gives one of these, or `test_size`, has chosen the scale."""

_BEFORE_THEY_EXISTED = {
    "mosaic_window": 0,
    "train_on_crops": False,
    "test_tile": 0,
    "box_voting": False,
    "class_loss_weights": (1.0,),
}
"""What runs did that were stored without these settings."""


def begin_run(exp: Exp) -> None:
    """Take `exp` back to what the user gave, check that, and name the run."""
    forget_derived(exp)
    check_settings(exp)
    fill(exp, exp_name=type(exp).__name__.lower())


def fresh_copy(exp: Exp, **given: Any) -> Exp:
    """Return a checked copy of what the user gave, for work that must leave `exp` as it is."""
    exp = copy.copy(exp)
    forget_derived(exp)
    if given := {name: value for name, value in given.items() if value is not None}:
        exp.update(**given)
    check_settings(exp)
    return exp


def from_resumed_run(exp: Exp, saved: Mapping[str, Any], same_device: bool) -> None:
    """Give the settings that the user left unset the values that the run had."""
    left_out = {"num_classes"} if same_device else {"num_classes", *in_scope(Scope.DEVICE)}
    before = settings_of(exp)
    _inherit(exp, {**_BEFORE_THEY_EXISTED, **saved}, left_out, same_data=True)
    _log_kept(exp, before)


def from_starting_weights(exp: Exp, weights: Checkpoint) -> None:
    """Keep the sizes of the model that a new run starts from; and if `exp` names no model, its network and data."""
    if not weights.settings:
        return
    kept = in_scope(Scope.MODEL)
    if names_a_model(exp):
        kept = kept - in_scope(Scope.FIXED) if has_backbone(weights, exp.backbone) else set()
    else:
        kept |= {"data_dir", "train_on_crowds", *followers("data_dir")} - {"classes"}
    before = settings_of(exp)
    _inherit(exp, weights.settings, left_out=TYPES.keys() - kept)
    _log_kept(exp, before)


def names_a_model(exp: Exp) -> bool:
    """Whether the user has said which network is meant, by a preset, a subclass or the settings."""
    return type(exp) is not Exp or any(is_given(exp, name) for name in ("width", "depth", "backbone"))


def from_trained_model(exp: Exp, saved: Mapping[str, Any], size: Size | None = None) -> None:
    """Derive what inference needs from the settings that a model was saved with, and any input size of its own."""
    _inherit(exp, saved, in_scope(Scope.DEVICE))
    if size is not None:  # An export's size is fixed, so no setting of the experiment outdates its tiles.
        fill(exp, test_size=size, test_tile=saved.get("test_tile"))
    fill(exp, test_size=exp.input_size, test_tile=0)
    fill(exp, precision="fp32", multi_label=False, box_voting=False, pretrained_backbone=False)


def from_machine(exp: Exp, device: torch.device) -> None:
    """Derive precision, threads, workers and the evaluation's batch size."""
    fill(
        exp,
        precision=devices.default_precision(device),
        num_threads=devices.default_threads(device),
        data_num_workers=devices.default_workers(device),
        eval_batch_size=4 if device.type == "cpu" else 32,
    )


def data_folders(exp: Exp, splits: Collection[str]) -> list[Path]:
    """Return the folder of each dataset, asking the experiment if neither `data_dir` nor `sources` says."""
    if exp.sources:
        return [*map(Path, exp.sources)]
    folder = exp.data_dir or distributed.main_first(
        lambda: call_hook(exp.find_data, (str, os.PathLike), splits)
    )
    fill(exp, data_dir=str(folder))
    return [Path(folder)]


def from_classes(exp: Exp, classes: Sequence[str]) -> None:
    """Derive `num_classes`, or refuse one that disagrees with these."""
    if exp.num_classes not in (None, len(classes)):
        raise SettingError(
            f"num_classes is {exp.num_classes}, but the data has {len(classes)} classes: {some_of(classes, 10)}. "
            "Leave num_classes unset to take it from the data."
        )
    fill(exp, num_classes=len(classes))


def from_starting_point(
    exp: Exp, weights: Checkpoint | None, resumed: Checkpoint | None, continues_yolox: bool
) -> None:
    """Derive the seed, where the run began, whether a timm backbone is downloaded, and a YOLOX run's recipe."""
    if weights is not None and weights.path is not None:
        fill(exp, started_from=str(weights.path.resolve()))
    if exp.seed is None:
        fill(exp, seed=shared_seed())
    is_timms = exp.backbone not in OWN_BACKBONES
    fill(exp, pretrained_backbone=is_timms and not has_backbone(resumed or weights, exp.backbone))
    if continues_yolox and not is_given(exp, "recipe"):
        _derive(exp, recipe="yolox")


def from_data(exp: Exp, indexes: Sequence[Index]) -> None:
    """Derive the scale and the flips that suit the training data, and say why. A resumed run has its own."""
    if exp.recipe != "auto":
        return
    has_a_size = any(is_given(exp, name) for name in _SIZES)
    may_crop = not has_a_size if exp.train_on_crops is None else exp.train_on_crops
    may_scale = may_crop and exp.test_size is None

    def look() -> list[Finding]:
        scale = [scale_finding(indexes, exp.input_size)] if may_scale else []
        return [*scale, *symmetry_findings(indexes)]

    for finding in distributed.on_main(look):
        if unset := {name: value for name, value in finding.settings.items() if not is_given(exp, name)}:
            _derive(exp, **unset)
            logger.info(str(finding))


def from_recipe(exp: Exp, stats: recipes.DataStats, fit_batch: Callable[[Exp], int] | None = None) -> None:
    """Derive every training setting that is still unset, and check the whole.

    `fit_batch` serves `auto_batch`: given a trial copy of the settings, it returns the largest batch that fits.
    """
    if fit_batch is not None and exp.auto_batch and exp.batch_size is None:
        from_recipe(trial := copy.copy(exp), stats)
        fill(exp, batch_size=fit_batch(trial))
    for choices in recipes.choose(exp, stats):
        fill(exp, **choices)
    check_settings(exp, stats.world_size)
    if (steps := recipes.total_steps(exp, stats)) > _MOST_STEPS:
        raise SettingError(f"max_epoch is {exp.max_epoch:,}, which makes {steps:,} steps. Lower it.")


def from_memory(exp: Exp, train: Collection[Index], val: Collection[Index]) -> None:
    """Derive `cache`: RAM, if all the decoded images fit with room to spare. It changes no pixel."""

    def fits() -> bool:
        reclaim_memory()
        needed = sum(decoded_bytes(index, recipes.largest_fit(exp, index)) for index in train)
        needed += sum(decoded_bytes(index, exp.test_size, fitted=True) for index in val)
        return needed <= _CACHE_SHARE * room_in_ram()

    from_files = all(index.reader is None for index in (*train, *val))
    # One rank decides for all, since the others would see the room that its cache has begun to take.
    if exp.cache is None and from_files and distributed.on_main(fits):
        fill(exp, cache="ram")


def rescheduled(exp: Exp, epochs: int, shrink: float) -> Exp:
    """Return a copy for a run of `epochs`, whose phases are `shrink` times as long as they were set."""
    exp = copy.copy(exp)
    _derive(
        exp,
        max_epoch=epochs,
        warmup_epochs=exp.warmup_epochs * shrink,
        milestones=tuple(epoch * shrink for epoch in exp.milestones),
        fixed_size_epochs=math.ceil(exp.fixed_size_epochs * shrink),
        no_aug_epochs=max(round(exp.no_aug_epochs * shrink), min(exp.no_aug_epochs, epochs - 1, 1)),
    )
    return exp


def changes(exp: Exp, saved: Mapping[str, Any]) -> dict[str, str]:
    """Return the run's settings that differ from the saved ones, each as "name: old -> new"."""
    of_the_machine = in_scope(Scope.MACHINE)
    return {
        name: f"{name}: {saved[name]!r} -> {value!r}"
        for name, value in settings_of(exp).items()
        if name in saved and name not in of_the_machine and value != saved[name]
    }


def fill(exp: Exp, **values: Any) -> None:
    """Derive those of these settings that are still unset."""
    _derive(exp, **{name: value for name, value in values.items() if is_unset(exp, name)})


def forget_derived(exp: Exp) -> None:
    """Unset all that was derived for an earlier run."""
    for name, was_none in vars(exp).pop("_derived", {}).items():
        vars(exp).pop(name, None)
        if was_none:
            vars(exp)[name] = None


def _derive(exp: Exp, **values: Any) -> None:
    vars(exp).update(values, _derived={name: name in vars(exp) for name in values} | dict(exp._derived))


def _inherit(exp: Exp, saved: Mapping[str, Any], left_out: set[str], same_data: bool = False) -> None:
    """With `same_data`, another `data_dir` is taken for the same dataset in a new place."""
    changed = {name for name in TYPES if is_given(exp, name) and getattr(exp, name) != saved.get(name)}
    if same_data and saved.get("data_dir"):
        changed.discard("data_dir")
    left_out = left_out.union(in_scope(Scope.MACHINE), *map(followers, changed))
    _derive(exp, **{n: saved[n] for n in TYPES.keys() & saved.keys() - left_out if not is_given(exp, n)})


def _log_kept(exp: Exp, before: Mapping[str, Any]) -> None:
    if kept := [name for name, value in before.items() if value not in (None, getattr(exp, name))]:
        logger.info(
            "Kept from the checkpoint: " + ", ".join(f"{name}={getattr(exp, name)!r}" for name in kept)
        )


def check_settings(exp: Exp, world_size: int = 1) -> None:
    """Refuse settings that are wrong alone or together. Those still unset are passed over."""
    normalize(exp)
    check_bootstrap(exp.bootstrap)
    name, parts = exp.exp_name or "run", world_size * exp.accumulate
    tallest = MAX_STRIDE * recipes.random_size(exp)[1]
    conflicts = [
        (
            PureWindowsPath(name).anchor
            or ".." in PureWindowsPath(name).parts
            or not PurePosixPath(name).parts,
            f"exp_name is {name!r}, but must name a folder inside output_dir. Set output_dir to write elsewhere.",
        ),
        (
            (exp.no_aug_epochs or 0) > exp.max_epoch,
            f"no_aug_epochs ({exp.no_aug_epochs}) is more than max_epoch ({exp.max_epoch}). Lower it.",
        ),
        (
            tallest > max(4096, 4 * exp.input_size[0]),
            f"random_size and multiscale_range count strides of 32, so images would be {tallest:,} pixels high.",
        ),
        (
            (exp.batch_size or parts) % parts,
            f"batch_size ({exp.batch_size}) is shared among {world_size} ranks × {exp.accumulate} accumulated "
            f"parts, so it must be a multiple of {parts}.",
        ),
        (
            exp.scheduler == "multistep" and not exp.milestones,
            "scheduler=multistep needs milestones, in epochs.",
        ),
        (
            exp.pretrained_backbone and exp.backbone in OWN_BACKBONES,
            "pretrained_backbone is for timm's models. Give `pretrained` as `ckpt` instead.",
        ),
        (
            0 < (exp.test_tile or 0) < MAX_STRIDE,
            f"test_tile is {exp.test_tile}, but must be at least {MAX_STRIDE} pixels, or 0 for no tiles.",
        ),
        (
            exp.class_loss_weights not in (None, (1,))
            and exp.num_classes not in (None, len(exp.class_loss_weights)),
            f"class_loss_weights needs a value for each of the {exp.num_classes} classes, or just 1 for all alike.",
        ),
        (exp.sources and exp.data_dir, "Give data_dir or sources, not both."),
        (
            exp.sources and exp.extra_data,
            "extra_data joins folders with data_dir. Add them to sources instead.",
        ),
        (
            len({exp.data_dir, *exp.extra_data}) <= len(exp.extra_data),
            "A folder stands twice in data_dir and extra_data. Give each once.",
        ),
        (
            exp.sources and (exp.train_ann or exp.val_ann or exp.train_images or exp.val_images),
            "The *_ann and *_images settings apply to data_dir, not to sources.",
        ),
        (
            exp.source_weights and len(exp.source_weights) != len(exp.sources),
            f"There are {len(exp.source_weights)} source_weights for {len(exp.sources)} sources.",
        ),
        (
            exp.rank_groups and exp.buckets == "aspect",
            "Rank groups train at one size on all ranks, so they cannot be combined with buckets=aspect.",
        ),
        (exp.rank_groups and len(exp.sources) < 2, "rank_groups needs two sources or more."),
        (exp.bucket_sizes and exp.buckets != "aspect", "bucket_sizes needs buckets=aspect."),
        (
            exp.worker_start_method not in (None, *multiprocessing.get_all_start_methods()),
            f"This system cannot start workers by {exp.worker_start_method}. Use worker_start_method=spawn.",
        ),
    ]
    for found, message in conflicts:
        if found:
            raise SettingError(message)
