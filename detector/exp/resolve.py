"""The one place where settings get the values that the user did not give.

A setting comes from the user, else from a checkpoint, else from the machine, else from the data and the recipe.
"""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from loguru import logger

from detector import devices, distributed
from detector.checkpoint import Checkpoint
from detector.checkpoint.weights import has_backbone, known_classes
from detector.data.seeding import shared_seed
from detector.datasets import Dataset, Index
from detector.datasets.analysis.findings import Finding, depth_finding, scale_finding, symmetry_findings
from detector.datasets.images.cache import reclaim_memory, room_in_ram
from detector.datasets.images.depth import Depths
from detector.datasets.images.store import decoded_bytes
from detector.datasets.spelling import spelled_as
from detector.datasets.tasks import with_task
from detector.errors import CheckpointError, SettingError, some_of
from detector.exp import recipes
from detector.exp.auto_batch import fit_batch_size
from detector.exp.checks import check_settings
from detector.exp.data import classes_of, data_folders
from detector.exp.derived import as_given, carry, derive, fill, frozen, variant
from detector.exp.experiment import Exp
from detector.exp.inheritance import inherit_settings, load_run_data, repeat_command
from detector.exp.reasons import explain
from detector.exp.settings import TYPES, is_given
from detector.exp.start import START_OVER, Start, yolox_epochs_done
from detector.exp.task import FLIPS, task_to_train
from detector.exp.trained import machine_settings
from detector.exp.unlabelled import choose_photos
from detector.models.architectures import OWN_BACKBONES
from detector.standalone import PixelRange
from detector.tasks import Task

_MOST_STEPS = 10**8
"""Every step's size is planned at launch. 300 epochs of COCO at batch 8 are 4.4 million steps."""

_CACHE_SHARE = 0.5
"""How much of the room in RAM a cache may take that nobody asked for."""

_SIZES = ("input_size", "random_size", "bucket_sizes", "test_tile")
"""Whoever gives one of these, or `test_size`, has chosen the scale."""


class Run(NamedTuple):
    """A run's settings, which can no longer change, and the data that they were derived from."""

    exp: Exp
    sources: dict[str, Dataset]
    task: Task
    classes: tuple[str, ...]
    train: dict[str, Index]
    """Each source's training split, labelled with `classes`."""
    yolox_epochs: int | None
    """How far the run of YOLOX's got that this one continues, if it does."""
    given: tuple[str, ...]
    """The settings that the user gave, now or earlier in the run."""
    seen_before: frozenset[str]
    """The digests of the images that the weights it starts from, and its teacher, were trained on."""
    photos: Index | None
    """The unlabelled photos that it trains on."""


def resolve(given: Exp, start: Start, device: torch.device) -> Run:
    """Give every setting of a run its value, on a copy of the experiment. All ranks call this together."""
    exp, resumed, weights = as_given(given), start.resumed, start.weights
    repeat_command(exp, start)
    fill(exp, exp_name=type(exp).__name__.lower())
    inherit_settings(exp, start, device)
    fill(exp, precision=devices.default_precision(device), **machine_settings(device.type))
    fill(exp, task=weights.task.name if weights else "boxes")

    if not exp.sources:
        fill(exp, data_dir=str(*data_folders(exp, ["train", "val"])))
    sources, seen_before = load_run_data(exp, start)
    task = distributed.main_first(lambda: task_to_train(exp, [*sources.values()], resumed or weights))
    sources = {name: with_task(dataset, task) for name, dataset in sources.items()}
    photos = distributed.on_main(partial(choose_photos, exp, sources.values(), resumed))
    if not is_given(exp, "custom_data"):
        from_code = any(dataset.splits["val"].reader for dataset in sources.values())
        derive(exp, custom_data=exp.has_custom_data() or from_code)
    classes = distributed.on_main(lambda: _classes_to_train(sources, resumed))
    distributed.main_first(lambda: _from_classes(exp, classes))
    train = {name: dataset.splits["train"].with_classes(classes) for name, dataset in sources.items()}
    if exp.pixel_range is None:
        _from_depths(exp, [*train.values()], weights)
    train = {name: replace(index, pixel_range=exp.pixel_range) for name, index in train.items()}

    if weights is not None and weights.path is not None:
        fill(exp, started_from=str(weights.path.resolve()))
    if exp.seed is None:
        fill(exp, seed=shared_seed())
    is_timms = exp.backbone not in OWN_BACKBONES
    fill(exp, pretrained_backbone=is_timms and not has_backbone(resumed or weights, exp.backbone))
    yolox_epochs = distributed.on_main(lambda: yolox_epochs_done(start, exp))
    if yolox_epochs is not None and not is_given(exp, "recipe"):
        derive(exp, recipe="yolox")

    if resumed is None and exp.recipe == "auto":
        _from_data(exp, [*train.values()])
    if not task.can_mirror:
        derive(exp, **{name: 0.0 for name in FLIPS if getattr(exp, name)})
    all_images = [*train.values(), *filter(None, [photos])]
    stats = _stats(exp, [*train.values()], all_images, weights)
    if exp.auto_batch and exp.batch_size is None:
        apply_recipe(trial := copy.copy(exp), stats)
        fill(exp, batch_size=fit_batch_size(trial, stats, device, task))
    apply_recipe(exp, stats)
    _from_memory(exp, all_images, [dataset.splits["val"] for dataset in sources.values()])
    if resumed is None:
        logger.info(explain(exp, stats))
    earlier = (
        {name for name in resumed.given if getattr(exp, name) == resumed.settings[name]} if resumed else ()
    )
    chosen = tuple(name for name in TYPES if is_given(exp, name) or name in earlier)
    return Run(
        frozen(exp),
        sources,
        task=task,
        classes=classes,
        train=train,
        yolox_epochs=yolox_epochs,
        given=chosen,
        seen_before=seen_before,
        photos=photos,
    )


def run_folder(exp: Exp) -> Path:
    """Return the folder that an experiment trains into."""
    return Path(exp.output_dir, exp.exp_name or type(exp).__name__.lower()).resolve()


def apply_recipe(exp: Exp, stats: recipes.DataStats) -> None:
    """Derive every training setting that is still unset, and check the whole."""
    for choices in recipes.choose(exp, stats):
        fill(exp, **choices)
    check_settings(exp, stats.world_size)
    if (steps := recipes.total_steps(exp, stats)) > _MOST_STEPS:
        raise SettingError(f"max_epoch is {exp.max_epoch:,}, which makes {steps:,} steps. Lower it.")


def rescheduled(exp: Exp, epochs: int, shrink: float) -> Exp:
    """Return a copy for a run of `epochs`, whose phases are `shrink` times as long as they were set."""
    return variant(
        exp,
        max_epoch=epochs,
        warmup_epochs=exp.warmup_epochs * shrink,
        milestones=tuple(epoch * shrink for epoch in exp.milestones),
        fixed_size_epochs=math.ceil(exp.fixed_size_epochs * shrink),
        no_aug_epochs=max(round(exp.no_aug_epochs * shrink), min(exp.no_aug_epochs, epochs - 1, 1)),
    )


def _classes_to_train(sources: dict[str, Dataset], resumed: Checkpoint | None) -> tuple[str, ...]:
    """Return the sources' classes. A resumed run keeps its own order of them."""
    classes = classes_of(sources)
    for source, dataset in sources.items():
        if lacking := [name for name in classes if name not in spelled_as(dataset.classes, classes)]:
            logger.warning(
                f"{source} has no labels for {some_of(lacking, 100)}: where its images show these, they are "
                "taught as background."
            )
    own = classes if resumed is None else resumed.classes or ()
    if resumed is not None and sorted(own) != sorted(classes):
        raise CheckpointError(
            f"{resumed.path} was trained on the classes {some_of(own, 10)}, but the data now has "
            f"{some_of(classes, 10)}. {START_OVER}"
        )
    return own


def _from_classes(exp: Exp, classes: Sequence[str]) -> None:
    """Derive `num_classes`, or refuse one that disagrees with these."""
    if exp.num_classes not in (None, len(classes)):
        raise SettingError(
            f"num_classes is {exp.num_classes}, but the data has {len(classes)} classes: {some_of(classes, 10)}. "
            "Leave num_classes unset to take it from the data."
        )
    fill(exp, num_classes=len(classes))


def _from_depths(exp: Exp, train: Sequence[Index], weights: Checkpoint | None) -> None:
    """Derive `pixel_range`. The weights' own stays if it fits or, if it was given, unless it hides the data."""
    depths = distributed.on_main(lambda: Depths.measure(train))
    earlier: PixelRange = weights.settings.get("pixel_range", "each") if weights else "each"
    if weights and "pixel_range" in weights.given and not depths.is_hidden_by(earlier):
        derive(exp, pixel_range=earlier)
        carry(exp, {"pixel_range"})
        return
    derive(exp, pixel_range=depths.choose(earlier))
    if len(depths):
        logger.info(str(depth_finding(depths, earlier)))


def _from_data(exp: Exp, train: Sequence[Index]) -> None:
    """Derive the scale and the flips that suit the training data, and say why."""
    has_a_size = any(is_given(exp, name) for name in _SIZES)
    may_crop = exp.train_on_crops or not (has_a_size or is_given(exp, "train_on_crops"))
    # The starting weights' scale was derived from their own data, so it gives way.
    chooses_scale = may_crop and not is_given(exp, "test_size")
    if chooses_scale:
        plain = {"train_on_crops": False, "test_size": exp.input_size, "test_tile": 0}
        derive(exp, **{name: value for name, value in plain.items() if not is_given(exp, name)})

    def look() -> list[Finding]:
        scale = [scale_finding(train, exp.input_size)] if chooses_scale else []
        return [*scale, *symmetry_findings(train)]

    for finding in distributed.on_main(look):
        if unset := {name: value for name, value in finding.settings.items() if not is_given(exp, name)}:
            derive(exp, **unset)
            logger.info(str(finding))


def _stats(
    exp: Exp, train: Sequence[Index], all_images: Sequence[Index], weights: Checkpoint | None
) -> recipes.DataStats:
    return recipes.DataStats(
        images=sum(map(len, train)),
        world_size=distributed.world_size(),
        pretrained=has_backbone(weights, exp.backbone) or exp.pretrained_backbone,
        box_side=recipes.median_box_side(exp, train),
        classes=exp.num_classes,
        known_classes=len(known_classes(weights, train[0].classes)),
        knows_task=weights is not None and weights.task.name == exp.task,
        boxes_per_class=recipes.boxes_per_class(train),
        image_bytes=recipes.image_bytes(exp, all_images),
    )


def _from_memory(exp: Exp, train: Collection[Index], val: Collection[Index]) -> None:
    """Derive `cache`: RAM, if all the decoded images fit with room to spare. It changes no pixel."""

    def fits() -> bool:
        reclaim_memory()
        needed = sum(decoded_bytes(index, recipes.largest_fit(exp, index)) for index in train)
        needed += sum(decoded_bytes(index, exp.test_size, fitted=True) for index in val)
        return needed <= _CACHE_SHARE * room_in_ram()

    is_cacheable = all(index.is_cacheable for index in (*train, *val))
    # One rank decides for all, since the others would see the room that its cache has begun to take.
    if exp.cache is None and is_cacheable and distributed.on_main(fits):
        fill(exp, cache="ram")
