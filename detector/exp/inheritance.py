"""What a run takes over from the checkpoint of ours that it resumes, or whose weights it starts from."""

from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from loguru import logger

from detector import distributed
from detector.checkpoint import Checkpoint
from detector.checkpoint.info import Lineage
from detector.checkpoint.weights import has_backbone, known_classes
from detector.data import Augmentation
from detector.datasets import Dataset
from detector.datasets.images.digests import image_digests
from detector.errors import CheckpointError, DataError
from detector.exp.data import copies_of_trained, load_sources, recover_lineage, select_classes
from detector.exp.derived import carry, derive, fill, inherit
from detector.exp.experiment import Exp
from detector.exp.settings import TYPES, Scope, followers, in_scope, is_given, settings_of
from detector.exp.start import Start
from detector.privacy import HIDDEN
from detector.text import as_typed

_SIZES = {"multiscale_range", "random_size", *in_scope(Scope.MODEL) - in_scope(Scope.FIXED)}
_LASTING = {
    *(field.name for field in fields(Augmentation)),
    *("enable_mixup", "re_prob", "re_mode", "re_count", "repeat_threshold", "buckets", "bucket_sizes"),
    *("flip_idx", "nmsthre", "multi_label", "box_voting", "antialias"),
    *in_scope(Scope.SCORING) - followers("data_dir") - {"data_dir", "recipe", "custom_data"},
}
"""Choices about the data and the model's use. The schedule and the optimiser are each run's own."""


def names_a_model(exp: Exp) -> bool:
    """Whether the user has said which network is meant, by a preset, a subclass or the settings."""
    return type(exp) is not Exp or any(is_given(exp, name) for name in ("width", "depth", "backbone"))


def repeat_command(exp: Exp, start: Start) -> None:
    """Let what was typed earlier in a run win over its experiment file again. Secrets were not kept."""
    if start.resumed is None or exp._typed is None:
        return
    saved, now = start.resumed.settings, settings_of(exp)
    obsolete = in_scope(Scope.MACHINE).union(exp._typed, *map(followers, exp._typed))
    earlier = set(start.saved("typed", ())) & saved.keys() & now.keys() - obsolete
    from_the_file = {name for name in earlier if name not in TYPES or is_given(exp, name)}
    kept = {name: saved[name] for name in sorted(from_the_file) if HIDDEN not in str(saved[name])}
    if again := {name: value for name, value in kept.items() if value != now[name]}:
        exp.update(**again)
        logger.info("As typed before: " + " ".join(f"{name}={as_typed(again[name])}" for name in again))
    exp._typed |= earlier


def inherit_settings(exp: Exp, start: Start, device: torch.device) -> None:
    """A resumed run keeps all its settings. A new one keeps the weights' sizes and what their user chose."""
    checkpoint, before = start.resumed or start.weights, settings_of(exp)
    if checkpoint is None or not checkpoint.settings:
        return
    saved = checkpoint.settings
    if checkpoint.custom_model and not names_a_model(exp):
        raise CheckpointError(
            f"{checkpoint.path} is of a custom model. Give the experiment that builds it, with `exp`."
        )
    # Weights that have left their run's folder and their machine no longer know their paths.
    if checkpoint.paths_id and not (names_a_model(exp) or exp.data_dir or exp.sources):
        raise CheckpointError(no_data_message(checkpoint.path))
    if start.resumed:
        kept = TYPES.keys() - {"num_classes"} - (set() if start.began_on(device) else in_scope(Scope.DEVICE))
        inherit(exp, saved, TYPES.keys() - kept, same_data=True)
    else:
        kept = _kept_by_a_new_run(exp, checkpoint)
        inherit(exp, saved, TYPES.keys() - kept)
        carry(
            exp, {name for name in kept.intersection(checkpoint.given) if getattr(exp, name) == saved[name]}
        )
    if "test_size" in kept:
        _keep_scale(exp, checkpoint)
    has_its_data = (exp.data_dir, exp.sources) == (saved.get("data_dir"), saved.get("sources"))
    if has_its_data and (saved.get("started_from") or not start.resumed):
        _keep_extra_data(exp, saved.get("extra_data", ()))
    if (has_its_data or start.resumed) and saved.get("custom_data"):
        require_get_data(exp, checkpoint.path)
    changed = [name for name, value in before.items() if value != getattr(exp, name)]
    if taken := [name for name in changed if before[name] is not None or is_given(exp, name)]:
        logger.info(
            "Kept from the checkpoint: " + ", ".join(f"{name}={getattr(exp, name)!r}" for name in taken)
        )


def no_data_message(model: object) -> str:
    """Say what to give for a model whose data cannot be found."""
    return (
        f"{model} holds no paths, and this machine has no record of where its data is. Add data_dir=FOLDER."
    )


def require_get_data(exp: Exp, model: object) -> None:
    """Refuse to read the data of a model that had a `get_data` of its own with the built-in one."""
    if type(exp).get_data is Exp.get_data and (exp.custom_data or not is_given(exp, "custom_data")):
        raise CheckpointError(
            f"{model} read its data with a get_data of its own, so its splits and labels may not be the folder's. "
            "Give that experiment with `exp`, or add custom_data=false to take the folder as it is."
        )


def load_run_data(exp: Exp, start: Start) -> tuple[dict[str, Dataset], frozenset[str]]:
    """Read a run's data, without the validation images that its starting weights or their ancestors were trained on.

    They would make those weights the best for good. Also return the digests of all that the weights were trained on.
    """
    sources = select_classes(load_sources(exp, ["train", "val"]), exp.classes)
    if (parent := start.resumed or start.weights) is None:
        return sources, frozenset()
    lineage = distributed.on_main(lambda: parent.lineage or recover_lineage(parent.settings))
    own_rule = parent.settings.get("split_by", exp.split_by)
    may_keep_rule = own_rule != exp.split_by and not is_given(exp, "split_by")
    if lineage is None:
        if may_keep_rule and _may_be_its_hold_out(parent, sources):
            logger.info(
                f"{parent.path} may have been trained on this data, so its split_by={own_rule} stays."
            )
            derive(exp, split_by=own_rule)
            return load_run_data(exp, start)
        return sources, frozenset()
    if parent.paths_id and "extra_data" in parent.given and not is_given(exp, "extra_data"):
        _check_is_other_data(parent, lineage, sources)
    if start.resumed:  # It goes on with the images that it has been validated on.
        seen = lineage.trained - lineage.validated
    else:
        seen = lineage.trained | distributed.on_main(
            lambda: copies_of_trained(sources, parent.settings, lineage)
        )
    fair = {name: without_validation_images(dataset, seen) for name, dataset in sources.items()}
    if may_keep_rule and _lose_their_hold_outs(sources, fair):
        logger.info(
            f"{parent.path} was trained on most of what a new run would hold out, so its split_by={own_rule} stays."
        )
        derive(exp, split_by=own_rule)
        return load_run_data(exp, start)
    check_what_is_left(sources, fair, parent.path)
    return fair, lineage.trained | seen


def check_what_is_left(sources: dict[str, Dataset], fair: dict[str, Dataset], model: object) -> None:
    """Say how many validation images are scored without those that `model` was trained on. Refuse if none is."""
    for name, dataset in sources.items():
        whole, rest = dataset.splits["val"], fair[name].splits["val"]
        if len(rest) < len(whole) and rest.crowd.all():
            raise DataError(
                f"{model} was trained on all the labelled validation images of {name}, so they cannot tell "
                "whether training improves it. Name images that are new to it with val_ann and val_images, go back "
                "to the split that it had, or use other weights."
            )
        if len(rest) < len(whole):
            logger.info(
                f"{model} was trained on {len(whole) - len(rest):,} of the {len(whole):,} validation images "
                f"of {name}, so only the other {len(rest):,} are scored."
            )


def _lose_their_hold_outs(sources: dict[str, Dataset], fair: dict[str, Dataset]) -> bool:
    """Whether no folder keeps half of the images that it holds out."""
    before, after = (
        [len(part.splits["val"]) for data in each.values() for part in data.parts or [data] if part.held_out]
        for each in (sources, fair)
    )
    return any(before) and all(2 * rest < whole for whole, rest in zip(before, after, strict=True) if whole)


def without_validation_images(dataset: Dataset, digests: frozenset[str], split: str = "val") -> Dataset:
    """Return the dataset without the scored images that have these digests. All ranks call this together."""
    if not digests:
        return dataset
    index = dataset.splits[name := dataset.scored_split(split)]
    keep = distributed.on_main(lambda: np.array([each not in digests for each in image_digests(index)], bool))
    if keep.all():
        return dataset
    parts = tuple(without_validation_images(part, digests, split) for part in dataset.parts)
    return replace(dataset, splits=dataset.splits | {name: index.select(keep)}, parts=parts)


def _may_be_its_hold_out(parent: Checkpoint, sources: dict[str, Dataset]) -> bool:
    """Whether images are held out of a folder that has all the classes of these weights."""
    held_out = (data for data in sources.values() if data.held_out)
    return any(len(known_classes(parent, data.classes)) == len(parent.classes or ()) for data in held_out)


def _check_is_other_data(parent: Checkpoint, lineage: Lineage, sources: dict[str, Dataset]) -> None:
    """Refuse to go on with a model's own data without its `extra_data`, which it would forget."""
    splits = (dataset.splits["val"] for dataset in sources.values())
    if distributed.on_main(lambda: any(lineage.validated.intersection(image_digests(i)) for i in splits)):
        raise CheckpointError(
            f"{parent.path} was trained on this data and on extra_data, and this machine has no record of where "
            "that is. Give extra_data=FOLDER, or extra_data=none to let it forget those images."
        )


def _kept_by_a_new_run(exp: Exp, checkpoint: Checkpoint) -> set[str]:
    """One that names no model has the weights' network and data too. `auto` as a value asks for a fresh choice."""
    saved, of_the_data = checkpoint.settings, followers("data_dir")
    kept, lasting = set(), set(_LASTING)
    if not names_a_model(exp):
        kept = in_scope(Scope.MODEL) | {"data_dir", "train_on_crowds", *of_the_data} - {"classes"}
    elif has_backbone(checkpoint, exp.backbone):
        kept = in_scope(Scope.MODEL) - in_scope(Scope.FIXED)
    if kept:
        lasting |= _SIZES
        kept.add("strides")
        if "foundation" not in vars(exp):  # The other weights have come to rely on it.
            kept.add("foundation")
    if not names_a_model(exp) or exp.data_dir == saved.get("data_dir") is not None:
        adds_folders = not set(exp.extra_data) <= set(saved.get("extra_data", ()))  # And perhaps classes.
        lasting |= of_the_data - {"classes"} if adds_folders else of_the_data
    return kept | {name for name in lasting.intersection(checkpoint.given) if name not in vars(exp)}


def _keep_scale(exp: Exp, checkpoint: Checkpoint) -> None:
    """With crops, another `input_size` only changes their size. And a `test_size` that was given stays."""
    saved = checkpoint.settings
    had_crops = saved.get("train_on_crops")
    if had_crops:
        fill(exp, train_on_crops=True)
    if exp.test_size is None and (exp.train_on_crops if had_crops else "test_size" in checkpoint.given):
        fill(exp, test_size=saved["test_size"], test_tile=saved["test_tile"])
        carry(exp, {"test_size", "test_tile"}.intersection(checkpoint.given))


def _keep_extra_data(exp: Exp, earlier: tuple[str, ...]) -> None:
    """Folders are added after those of earlier rounds, whose order decides between corrections."""
    left_out = [folder for folder in earlier if folder not in exp.extra_data] if exp.extra_data else []
    for folder in left_out:
        if not Path(folder).exists():
            logger.warning(f"The weights were also trained on {folder}, which is no longer there.")
    if found := [folder for folder in left_out if Path(folder).exists()]:
        kept = [folder for folder in earlier if folder in (*found, *exp.extra_data)]
        derive(exp, extra_data=tuple(dict.fromkeys([*kept, *exp.extra_data])))
        carry(exp, {"extra_data"})
