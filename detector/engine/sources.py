"""An experiment's data sets, under one list of classes."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from loguru import logger

from detector import distributed
from detector.datasets import Dataset
from detector.errors import DataError, SettingError, did_you_mean, some_of
from detector.exp import Exp


def load_sources(exp: Exp, splits: Collection[str]) -> dict[str, Dataset]:
    """Each data set by its folder's name, with the splits asked for."""
    if not exp.sources and exp.data_dir is None:
        exp.data_dir = str(distributed.main_first(lambda: exp.find_data(splits)))
    sources: dict[str, Dataset] = {}
    for number, folder in enumerate(map(Path, exp.sources or [exp.data_dir]), 1):
        dataset = distributed.main_first(lambda: exp.get_data(folder, splits))  # noqa: B023
        if missing := [split for split in splits if not len(dataset.splits.get(split, ()))]:
            raise DataError(
                f"{folder} has no {missing[0]} images. Name them with {missing[0]}_ann and {missing[0]}_images."
            )
        sources[f"{folder.name}-{number}" if folder.name in sources else folder.name] = dataset
    return sources


def select_classes(sources: dict[str, Dataset], wanted: tuple[str, ...]) -> dict[str, Dataset]:
    """The same images, with the boxes of other classes left out. Nothing wanted means everything."""
    if not wanted:
        return sources
    known = list(dict.fromkeys(name for dataset in sources.values() for name in dataset.classes))
    if unknown := [name for name in wanted if name not in known]:
        hint = did_you_mean(unknown[0], known) or f" It has {some_of(known, 20)}."
        raise SettingError(f"classes names {unknown[0]!r}, which the data does not have.{hint}")
    selected = {}
    for source, dataset in sources.items():
        classes = tuple(name for name in dict.fromkeys(wanted) if name in dataset.classes)
        if not classes:
            raise SettingError(
                f"{source} has none of the classes {some_of(wanted)}. Leave it out of sources."
            )
        splits = {split: index.with_classes(classes) for split, index in dataset.splits.items()}
        selected[source] = replace(dataset, classes=classes, splits=splits)
    return selected


def join_classes(sources: dict[str, Dataset]) -> tuple[str, ...]:
    """The classes of all sources, joined by name in order of appearance."""
    if len(sources) == 1:
        return next(iter(sources.values())).classes
    classes = tuple(dict.fromkeys(name for dataset in sources.values() for name in dataset.classes))
    for source, dataset in sources.items():
        if lacking := [name for name in classes if name not in dataset.classes]:
            logger.warning(
                f"{source} has no labels for {some_of(lacking, 100)}: where its images show these, they are "
                "taught as background."
            )
    return classes


def check_num_classes(exp: Exp, classes: tuple[str, ...]) -> None:
    if exp.num_classes not in (None, len(classes)):
        raise SettingError(
            f"num_classes is {exp.num_classes}, but the data has {len(classes)} classes: {some_of(classes, 10)}. "
            "Leave num_classes unset to take it from the data."
        )
