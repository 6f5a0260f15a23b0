"""Reading an experiment's datasets, and telling which images a model has met."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detector import distributed
from detector.checkpoint.info import Lineage
from detector.datasets import Dataset
from detector.datasets.images.digests import image_digests
from detector.datasets.index import join_classes
from detector.datasets.join import join_datasets
from detector.datasets.spelling import spelled_as
from detector.errors import DataError, SettingError, UsageError, did_you_mean, some_of
from detector.exp.derived import inherit
from detector.exp.experiment import Exp, call_hook


def load_sources(
    exp: Exp, splits: Collection[str], read: Callable[[Path], Dataset] | None = None
) -> dict[str, Dataset]:
    """Read each dataset with the splits asked for, and name it after its folder. `read` replaces `read_folder`.

    `extra_data` is joined with `data_dir`, except for the test split, which thus stays the same from round to round.
    """
    read = read or partial(read_folder, exp, splits=splits)
    sources: dict[str, Dataset] = {}
    for number, folder in enumerate(data_folders(exp, splits), 1):
        dataset = read(folder)
        if exp.extra_data and "test" not in splits:
            dataset = join_datasets([dataset, *(read(Path(extra)) for extra in exp.extra_data)], splits)
        sources[f"{folder.name}-{number}" if folder.name in sources else folder.name] = dataset
    return sources


def data_folders(exp: Exp, splits: Collection[str]) -> list[Path]:
    """Return the folder of each dataset, asking the experiment if neither `data_dir` nor `sources` says."""
    if named := [Path(folder) for folder in exp.sources or [exp.data_dir] if folder]:
        return named
    return [Path(distributed.main_first(lambda: call_hook(exp.find_data, (str, os.PathLike), splits)))]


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
        classes = tuple(name for name in dict.fromkeys(chosen) if name in spelled_as(dataset.classes, known))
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
    return join_classes(dataset.classes for dataset in sources.values())


def lineage_of(sources: dict[str, Dataset]) -> Lineage:
    """Return the lineage of a model that is trained on these datasets from random weights."""

    def digests(split: str) -> frozenset[str]:
        return frozenset().union(*(image_digests(dataset.splits[split]) for dataset in sources.values()))

    return Lineage(trained=digests("train"), validated=digests("val"))


def recover_lineage(settings: Mapping[str, Any]) -> Lineage | None:
    """Return the lineage of a model that records none, if the data that its `settings` name is still there."""
    inherit(exp := Exp(), settings, set())
    try:
        sources = {str(folder): exp.get_data(folder, ["train", "val"]) for folder in folders_in(settings)}
    except UsageError:
        return None
    return lineage_of(sources) if sources else None


def folders_in(settings: Mapping[str, Any]) -> tuple[Path, ...]:
    """Return the datasets that a model's saved settings name."""
    named = [*settings.get("sources", ()), settings.get("data_dir"), *settings.get("extra_data", ())]
    return tuple(Path(folder) for folder in named if folder)
