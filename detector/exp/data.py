"""From an experiment's datasets, under one list of classes, to the loader of its training batches."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from loguru import logger

from detector import distributed
from detector.checkpoint import Checkpoint
from detector.checkpoint.weights import has_backbone, known_classes
from detector.datasets import Dataset, Index
from detector.datasets.join import join_datasets
from detector.errors import DataError, SettingError, did_you_mean, some_of
from detector.exp import Exp, resolve
from detector.exp.auto_batch import fit_batch_size
from detector.exp.experiment import call_hook
from detector.exp.recipes import (
    MIN_BATCH_PER_RANK,
    DataStats,
    boxes_per_class,
    image_bytes,
    median_box_side,
)


def load_sources(
    exp: Exp, splits: Collection[str], read: Callable[[Path], Dataset] | None = None
) -> dict[str, Dataset]:
    """Read each dataset with the splits asked for, and name it after its folder. `read` replaces `read_folder`.

    `extra_data` is joined with `data_dir`, except for the test split, which thus stays the same from round to round.
    """
    read = read or partial(read_folder, exp, splits=splits)
    sources: dict[str, Dataset] = {}
    for number, folder in enumerate(resolve.data_folders(exp, splits), 1):
        dataset = read(folder)
        if exp.extra_data and "test" not in splits:
            dataset = join_datasets([dataset, *(read(Path(extra)) for extra in exp.extra_data)], splits)
        sources[f"{folder.name}-{number}" if folder.name in sources else folder.name] = dataset
    return sources


def read_folder(exp: Exp, folder: Path, splits: Collection[str]) -> Dataset:
    """Read one folder through `Exp.get_data`, on every rank. Each of the splits must have images."""
    dataset: Dataset = distributed.main_first(partial(call_hook, exp.get_data, Dataset, folder, splits))
    if missing := [split for split in splits if not len(dataset.splits.get(split, ()))]:
        split = missing[0]
        if split == "all":
            raise DataError(f"The experiment cannot read {folder} whole. Score train, val or test.")
        raise DataError(f"{folder} has no {split} images. Name them with {split}_ann and {split}_images.")
    return dataset


def select_classes(sources: dict[str, Dataset], chosen: tuple[str, ...]) -> dict[str, Dataset]:
    """Leave out the boxes of all classes but the chosen ones, if any are chosen. The images stay."""
    if not chosen:
        return sources
    known = classes_of(sources)
    if unknown := [name for name in chosen if name not in known]:
        hint = did_you_mean(unknown[0], known) or f" It has {some_of(known, 20)}."
        raise SettingError(f"classes names {unknown[0]!r}, which the data does not have.{hint}")
    selected = {}
    for source, dataset in sources.items():
        classes = tuple(name for name in dict.fromkeys(chosen) if name in dataset.classes)
        if not classes:
            raise SettingError(
                f"{source} has none of the classes {some_of(chosen)}. Leave it out of sources."
            )
        splits = {split: index.with_classes(classes) for split, index in dataset.splits.items()}
        for split, index in splits.items():
            if index.crowd.all() and not dataset.splits[split].crowd.all():
                raise DataError(
                    f"The {split} split of {source} has no boxes of {some_of(classes)}. Choose other classes."
                )
        selected[source] = replace(dataset, classes=classes, splits=splits)
    return selected


def classes_of(sources: dict[str, Dataset]) -> tuple[str, ...]:
    """Return the classes of all sources, joined by name in order of appearance."""
    if len(sources) == 1:
        return next(iter(sources.values())).classes
    return tuple(dict.fromkeys(name for dataset in sources.values() for name in dataset.classes))


def join_classes(sources: dict[str, Dataset]) -> tuple[str, ...]:
    """Return the classes to train on, and warn about sources that do not label them all."""
    classes = classes_of(sources)
    for source, dataset in sources.items():
        if lacking := [name for name in classes if name not in dataset.classes]:
            logger.warning(
                f"{source} has no labels for {some_of(lacking, 100)}: where its images show these, they are "
                "taught as background."
            )
    return classes


def resolve_for_data(
    exp: Exp,
    device: torch.device,
    train: Sequence[Index],
    val: Sequence[Index],
    weights: Checkpoint | None,
    resuming: bool,
) -> None:
    """Derive the settings that follow from the data: scale, flips, the recipe's choices and the cache."""
    classes = train[0].classes
    if not resuming:
        resolve.from_data(exp, train)
    stats = DataStats(
        images=sum(map(len, train)),
        world_size=distributed.world_size(),
        pretrained=has_backbone(weights, exp.backbone) or exp.pretrained_backbone,
        box_side=median_box_side(exp, train),
        classes=len(classes),
        known_classes=len(known_classes(weights, classes)),
        boxes_per_class=boxes_per_class(train),
        image_bytes=image_bytes(exp, train),
    )
    resolve.from_recipe(exp, stats, partial(fit_batch_size, stats=stats, device=device))
    resolve.from_memory(exp, train, val)
    at_once = exp.batch_size // (exp.accumulate * (1 if exp.sync_bn else stats.world_size))
    if at_once < min(MIN_BATCH_PER_RANK, exp.batch_size):
        logger.warning(
            f"BatchNorm sees only {at_once} images at a time, which can harm accuracy. Raise batch_size."
        )
