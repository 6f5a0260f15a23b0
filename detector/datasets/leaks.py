"""Keeping what is scored apart from what is trained on, across all the folders of a run."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from detector.datasets.analysis.copies import copies_among
from detector.datasets.analysis.groups import find_groups
from detector.datasets.analysis.near_duplicates import find_near_duplicates
from detector.datasets.holdout import LARGEST_GROUP
from detector.datasets.images.digests import image_digests
from detector.datasets.index import Dataset, Index
from detector.datasets.unchanged import PRELABELS, unchanged_prelabels
from detector.errors import DataError, some_of


def without_copies(folders: Sequence[Dataset]) -> list[Dataset]:
    """Take out of each folder's training split the copies of any folder's validation or test images."""
    kept = []
    for dataset in folders:
        train = dataset.splits["train"]
        copies = np.zeros(len(train), np.bool_)
        for other in folders:
            copies |= copies_among(train, other.splits["val"])
            if test := other.splits.get("test", other.reserved):
                tested = copies_among(train, test)
                # A test split that repeats its own training split is none.
                copies |= tested & (other is not dataset or 2 * tested.sum() <= len(train))
        if copies.any():
            logger.info(
                f"{dataset.root}: {copies.sum():,} of {len(train):,} training images are copies of validation or "
                f"test images, and are not trained on: {some_of(train.select(copies).files, 3)}"
            )
            dataset = replace(dataset, splits=dataset.splits | {"train": train.select(~copies)})
        kept.append(dataset)
    return kept


def without_known_photos(photos: Index, datasets: Collection[Dataset]) -> Index:
    """Return the unlabelled photos that are new to these datasets, each once, and say what became of the others.

    A labelled image only rules out its copies. One that is scored rules out its whole group too: its near-duplicates,
    its edited versions, and the frames of its clip.
    """
    folders = [folder for dataset in datasets for folder in dataset.parts or [dataset]]
    splits = [(name, index) for folder in folders for name, index in folder.splits.items()]
    scored = [index for name, index in splits if name != "train"]
    scored += [folder.reserved for folder in folders if folder.reserved]
    labelled = np.any([copies_among(photos, index) for name, index in splits if name == "train"], axis=0)
    repeated = np.ones(len(photos), np.bool_)
    repeated[np.unique(image_digests(photos), return_index=True)[1]] = False
    reasons = {
        "are labelled": labelled,
        "are validation or test images, or like them": _grouped_with(photos, scored),
        "repeat another": repeated,
    }
    kept, left_out = np.ones(len(photos), np.bool_), []
    for reason, found in reasons.items():
        if count := (found & kept).sum():
            left_out.append(f"{count:,} that {reason}")
        kept &= ~found
    logger.info(
        f"Unlabelled photos: {kept.sum():,}" + (f". Left out: {'; '.join(left_out)}" if left_out else "")
    )
    return photos.select(kept)


def _grouped_with(index: Index, others: Sequence[Index]) -> NDArray[np.bool_]:
    """Return which images of `index` are in one group with an image of the `others`."""
    by_path = (replace(each, names=each.files) for each in (index, *others))  # Photos have no other name.
    groups = find_groups(*by_path, largest=LARGEST_GROUP).groups
    return np.isin(groups[: len(index)], groups[len(index) :])


def near_duplicate_files(dataset: Dataset, trained: Sequence[Index]) -> frozenset[str]:
    """Return the dataset's scored images that are near-duplicates of the `trained` ones."""
    scored = {split: index for split, index in dataset.splits.items() if split != "train"}
    return frozenset(pair.file for index in trained for pair in find_near_duplicates(index, scored))


def without_prelabels(dataset: Dataset, may_be_empty: bool) -> Dataset:
    """Take the images whose pre-labels nobody has changed out of the splits that are scored."""
    splits = dict(dataset.splits)
    for split, index in dataset.splits.items():
        if split != "train" and (unchanged := unchanged_prelabels(index)).any():
            logger.info(
                f"{dataset.root}: {unchanged.sum():,} images with unchanged pre-labels are not scored."
            )
            splits[split] = index.select(~unchanged)
        if not len(splits[split]) and (len(index) or dataset.held_out) and not may_be_empty:
            raise DataError(
                f"{dataset.root} has only pre-labels that nobody has changed, which cannot score a model. Correct "
                f"them, or give the folder as extra_data. If they are right as they are, delete the "
                f"{PRELABELS} in the folder that they were first written to."
            )
    return replace(dataset, splits=splits)
