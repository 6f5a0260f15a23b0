"""Reading an experiment's datasets, and telling which images a model has met."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress, product
from pathlib import Path
from typing import Any

from loguru import logger

from detector import distributed
from detector.checkpoint.info import Lineage
from detector.datasets import Dataset, Index
from detector.datasets.analysis.copies import copies_among
from detector.datasets.corrections import among_earlier, corrected
from detector.datasets.holdout import keep_sides, splitting_by, with_fold
from detector.datasets.images.digests import image_digests
from detector.datasets.index import join_classes, join_indexes
from detector.datasets.join import join_datasets
from detector.datasets.leaks import near_duplicate_files, without_copies, without_prelabels
from detector.datasets.spelling import spelled_as
from detector.errors import DataError, SettingError, UsageError, did_you_mean, some_of
from detector.exp.derived import inherit
from detector.exp.experiment import Exp, call_hook
from detector.exp.settings import settings_of


def load_sources(
    exp: Exp, splits: Collection[str], read: Callable[[Path], Dataset] | None = None
) -> dict[str, Dataset]:
    """Read each dataset with the splits asked for, and name it after its folder. `read` replaces `read_folder`.

    `extra_data` is joined with `data_dir`, except for the test split, which thus stays the same from round to round.
    With both train and val, no copy of a scored image is in train, `extra_data` puts no held-out group on both sides,
    and val's near-duplicates of train are noted.
    """
    read = read or partial(read_folder, exp, splits=splits)
    folders = data_folders(exp, splits)
    extras = [] if "test" in splits else _with_new_images(exp, folders)
    datasets, is_run = [*map(read, folders + extras)], {"train", "val"} <= set(splits)
    if is_run and exp.split_by == "group":
        datasets = distributed.main_first(lambda: without_copies(keep_sides(datasets, len(folders))))
    sources: dict[str, Dataset] = {}
    for number, (folder, dataset) in enumerate(zip(folders, datasets, strict=False), 1):
        if extras:
            dataset = join_datasets([dataset, *datasets[len(folders) :]], splits)
        if is_run and dataset.splits["train"].crowd.all():
            raise DataError(
                f"All labelled training images of {folder} are copies of validation or test images. "
                "Give it other images, or no validation split, so that some are held out."
            )
        sources[f"{folder.name}-{number}" if folder.name in sources else folder.name] = dataset
    if not is_run:
        return sources
    return _with_near_duplicates(sources, lambda: [dataset.splits["train"] for dataset in datasets])


def note_near_duplicates(
    exp: Exp, sources: dict[str, Dataset], lineages: Iterable[Lineage | None]
) -> dict[str, Dataset]:
    """Note the scored images that are near-duplicates of what these models were trained on in the same folders."""
    digests = frozenset().union(*(lineage.trained for lineage in lineages if lineage))
    return _with_near_duplicates(sources, partial(_trained_images, exp, digests)) if digests else sources


def copies_of_trained(
    sources: dict[str, Dataset], settings: Mapping[str, Any], lineage: Lineage
) -> frozenset[str]:
    """Return the digests of the validation images that a model was trained on before they were saved anew.

    Only the pictures can tell, so the data that its `settings` name must still be there.
    """
    known, found = lineage.trained | lineage.validated, set[str]()
    splits = (dataset.splits["val"] for dataset in sources.values())
    unknown = [index.select([digest not in known for digest in image_digests(index)]) for index in splits]
    if not any(map(len, unknown)):
        return frozenset()
    inherit(exp := Exp(), settings, set())
    for trained, index in product(_trained_images(exp, lineage.trained), unknown):
        found.update(compress(image_digests(index), copies_among(index, trained)))
    return frozenset(found)


def _trained_images(exp: Exp, digests: frozenset[str]) -> list[Index]:
    """Return the training images with these digests in each of the experiment's folders that can be read."""
    indexes = []
    for folder in folders_in(settings_of(exp)):
        with suppress(UsageError):
            if train := _get_data(exp, folder, ["train"]).splits.get("train"):
                indexes.append(train.select([digest in digests for digest in image_digests(train)]))
    return indexes


def _with_near_duplicates(
    sources: dict[str, Dataset], trained: Callable[[], list[Index]]
) -> dict[str, Dataset]:
    """Rank 0 looks for all."""

    def find() -> dict[str, frozenset[str]]:
        indexes = trained()
        return {name: near_duplicate_files(dataset, indexes) for name, dataset in sources.items()}

    found = distributed.on_main(find)
    return {name: replace(dataset, near_duplicates=found[name]) for name, dataset in sources.items()}


def data_folders(exp: Exp, splits: Collection[str]) -> list[Path]:
    """Return the folder of each dataset, asking the experiment if neither `data_dir` nor `sources` says."""
    if named := [Path(folder) for folder in exp.sources or [exp.data_dir] if folder]:
        return named
    return [Path(distributed.main_first(lambda: call_hook(exp.find_data, (str, os.PathLike), splits)))]


def read_folder(exp: Exp, folder: Path, splits: Collection[str]) -> Dataset:
    """Read one folder through `Exp.get_data`, on every rank. Each of the splits must have images."""
    dataset = distributed.main_first(partial(_get_data, exp, folder, splits))
    missing = [split for split in splits if not len(dataset.splits.get(split, ()))]
    # Pre-labels alone hold nothing out, and a small folder need not reach every fold.
    if missing and not (missing == ["val"] and dataset.held_out) and not dataset.fold:
        split = missing[0]
        if split == "all":
            raise DataError(f"The experiment cannot read {folder} whole. Score train, val or test.")
        raise DataError(f"{folder} has no {split} images. Name them with {split}_ann and {split}_images.")
    if exp.extra_data and exp.replace_labels:
        dataset = distributed.main_first(partial(_with_corrections, exp, folder, dataset))
    return distributed.main_first(partial(without_prelabels, dataset, str(folder) in exp.extra_data))


def read_whole(exp: Exp, folder: Path) -> Dataset:
    """Read all of a folder's images as they are labelled there."""
    with splitting_by("name"):
        if type(exp).get_data is not Exp.get_data:  # It need not know the split "all".
            with suppress(DataError):
                return call_hook(exp.get_data, Dataset, folder, ["train", "val"])
        return call_hook(exp.get_data, Dataset, folder, ["all"])


def _get_data(exp: Exp, folder: Path, splits: Collection[str]) -> Dataset:
    """A fold is cut from whatever `get_data` gives, so it works with a custom one too."""
    if not exp.fold or {"train", "val"}.isdisjoint(splits):
        with splitting_by(exp.split_by):
            return call_hook(exp.get_data, Dataset, folder, splits)
    with splitting_by("name"):  # Its hold-out leaves no frame out.
        dataset = call_hook(exp.get_data, Dataset, folder, [*dict.fromkeys(["train", "val", *splits])])
    dataset = replace(dataset, splits={"val": dataset.splits["train"].select([])} | dataset.splits)
    with splitting_by(exp.split_by):
        dataset = with_fold(dataset, exp.fold, may_be_empty=str(folder) in exp.extra_data)
    return replace(dataset, splits={name: index for name, index in dataset.splits.items() if name in splits})


def _every_image(exp: Exp, folder: Path) -> Index:
    dataset = read_whole(exp, folder)
    indexes = [*dataset.splits.values()]
    return join_indexes(indexes + ([dataset.reserved.for_task(indexes[0].task)] if dataset.reserved else []))


def _with_new_images(exp: Exp, folders: list[Path]) -> list[Path]:
    """Return the folders of `extra_data` that are more than corrections, and say what these correct."""
    extras = [*map(Path, exp.extra_data)]
    if not extras or not exp.replace_labels:
        return extras

    def count() -> list[tuple[int, int]]:
        wholes = [_every_image(exp, folder) for folder in folders + extras]
        added = range(len(folders), len(wholes))
        return [(int(among_earlier(wholes[i], wholes[:i]).sum()), len(wholes[i])) for i in added]

    counts = dict(zip(extras, distributed.on_main(count), strict=True))
    for folder, (known, images) in counts.items():
        if known:
            logger.info(
                f"{folder}: {known:,} of {images:,} images are in earlier folders too. They stay in their splits "
                "there, and take these labels of this folder's classes, unless they are unchanged pre-labels."
            )
    return [folder for folder, (known, images) in counts.items() if known < images]


def _with_corrections(exp: Exp, folder: Path, dataset: Dataset) -> Dataset:
    """Leave out the images that belong to an earlier folder, and take the labels that later ones have of the rest."""
    earlier, later = [], [*map(Path, exp.extra_data)]
    if folder in later:
        position = later.index(folder)
        earlier = [_every_image(exp, each) for each in data_folders(exp, ["train", "val"]) + later[:position]]
        later = later[position + 1 :]
    own = {name: index.select(~among_earlier(index, earlier)) for name, index in dataset.splits.items()}
    dataset = replace(dataset, splits=own)
    if later:
        whole = _every_image(exp, folder)
        for each in later:
            dataset = corrected(dataset, whole, _every_image(exp, each), exp.task or "boxes")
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
        sources = {str(folder): _get_data(exp, folder, ["train", "val"]) for folder in folders_in(settings)}
    except UsageError:
        return None
    return lineage_of(sources) if sources else None


def folders_in(settings: Mapping[str, Any]) -> tuple[Path, ...]:
    """Return the datasets that a model's saved settings name."""
    named = [*settings.get("sources", ()), settings.get("data_dir"), *settings.get("extra_data", ())]
    return tuple(Path(folder) for folder in named if folder)
