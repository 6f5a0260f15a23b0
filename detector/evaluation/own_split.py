"""Scoring a model on its own data as its run did, or not at all, and never on what it was trained on."""

from collections.abc import Callable, Sequence
from pathlib import Path

from loguru import logger

from detector import distributed
from detector.checkpoint.info import Lineage, ModelInfo
from detector.datasets import Dataset, Index
from detector.datasets.images.digests import image_digests
from detector.errors import DataError
from detector.exp import Exp
from detector.exp.data import read_whole
from detector.exp.derived import variant
from detector.exp.inheritance import require_get_data, without_validation_images
from detector.exp.settings import is_given


def check_own_folder(exp: Exp, models: Sequence[ModelInfo], folder: Path) -> None:
    """Ask for the experiment of a model that read this folder with a `get_data` of its own."""
    for model in models:
        if model.settings.get("custom_data") and folder.resolve() in map(Path.resolve, model.folders):
            require_get_data(exp, "The model")


def with_own_fold(exp: Exp, models: Sequence[ModelInfo], folder: Path) -> Exp:
    """Another `data_dir` has no folds, unless it is a model's own data in a new place."""
    for model in [] if exp.fold or is_given(exp, "fold") else models[::-1]:
        if (fold := model.settings.get("fold")) and model.lineage:
            splits = distributed.main_first(lambda: read_whole(exp, folder)).splits.values()
            if 2 * len(model.lineage.trained.difference(*map(_digests, splits))) < len(model.lineage.trained):
                return variant(exp, fold=tuple(fold))
    return exp


def as_validated(
    dataset: Dataset, exp: Exp, models: Sequence[ModelInfo], read_train: Callable[[], Dataset]
) -> Dataset:
    """Know a model's own data by its images, wherever it lies, in a dataset of one split.

    A run's validation images lose those that it or an ancestor was trained on, as they did in the run.
    """
    [(split, index)] = dataset.splits.items()
    if not any(model.lineage and model.lineage.trained for model in models):
        return dataset
    digests = _digests(index)
    for model in models:
        if (lineage := model.lineage) is None:
            continue
        if model.settings.get("custom_data") and digests & (lineage.trained | lineage.validated):
            require_get_data(exp, "The model")
        seen = digests & (lineage.trained - lineage.validated)
        rest = digests - seen
        may_be_empty = dataset.held_out and exp.extra_data
        if split != "val" or not seen or not rest <= lineage.validated or not (rest or may_be_empty):
            continue
        # Another hold-out of its folder, as after renaming, is not the run's.
        if dataset.held_out and (
            is_given(exp, "val_fraction") or _digests(read_train().splits["train"]) & lineage.validated
        ):
            continue
        logger.info(f"Leaving out {len(seen):,} validation images that a model was trained on.")
        dataset, digests = without_validation_images(dataset, seen), rest
    return dataset


def _digests(index: Index) -> frozenset[str]:
    return distributed.on_main(lambda: frozenset(image_digests(index)))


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
