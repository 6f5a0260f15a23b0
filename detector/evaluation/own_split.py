"""Scoring a model on its own data as its run did, or not at all, and never on what it was trained on."""

from collections.abc import Sequence
from pathlib import Path

from loguru import logger

from detector import distributed
from detector.checkpoint.info import Lineage, ModelInfo
from detector.datasets import Dataset
from detector.datasets.images.digests import image_digests
from detector.errors import DataError
from detector.exp import Exp
from detector.exp.inheritance import require_get_data, without_validation_images
from detector.exp.settings import is_given


def check_own_folder(exp: Exp, models: Sequence[ModelInfo], folder: Path) -> None:
    """Ask for the experiment of a model that read this folder with a `get_data` of its own."""
    for model in models:
        if model.settings.get("custom_data") and folder.resolve() in map(Path.resolve, model.folders):
            require_get_data(exp, "The model")


def as_validated(dataset: Dataset, exp: Exp, models: Sequence[ModelInfo]) -> Dataset:
    """Know a model's own data by its images, wherever it lies, in a dataset of one split.

    A run's validation images lose those that an ancestor was trained on, as they did in the run.
    """
    [(split, index)] = dataset.splits.items()
    if not any(model.lineage and model.lineage.trained for model in models):
        return dataset
    digests = distributed.on_main(lambda: frozenset(image_digests(index)))
    for model in models:
        if (lineage := model.lineage) is None:
            continue
        if model.settings.get("custom_data") and digests & (lineage.trained | lineage.validated):
            require_get_data(exp, "The model")
        seen = digests & (lineage.trained - lineage.validated)
        rest = digests - seen
        is_its_split = rest <= lineage.validated
        if dataset.held_out:  # Another hold-out of its folder, as after renaming, is not the run's.
            is_its_split = rest == lineage.validated and not is_given(exp, "val_fraction")
        if split == "val" and is_its_split and seen and rest:
            logger.info(f"Leaving out {len(seen):,} validation images that a model was trained on.")
            dataset, digests = without_validation_images(dataset, seen), rest
    return dataset


def without_trained_images(name: str, dataset: Dataset, split: str, models: Sequence[ModelInfo]) -> Dataset:
    """Leave out the images that all these models were trained on, unless their runs were validated on them too.

    A split without boxes stays whole, since its detections are for someone else to score.
    """
    lineages = [model.lineage or Lineage() for model in models]
    seen = frozenset.intersection(*(lineage.trained - lineage.validated for lineage in lineages))
    if (whole := dataset.splits[dataset.scored_split(split)]).crowd.all():
        return dataset
    fair = without_validation_images(dataset, seen, split)
    if (rest := fair.splits[fair.scored_split(split)]).crowd.all():
        raise DataError(
            f"The model was trained on all the labelled {split} images of {name}. Give it other data, or "
            '`split="all"` to score them all the same.'
        )
    if len(rest) < len(whole):
        logger.info(
            f"Leaving out {len(whole) - len(rest):,} {split} images of {name} that a model was trained on."
        )
    return fair
