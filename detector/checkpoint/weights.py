"""Getting a checkpoint's weights into a model, and saying what did not fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from loguru import logger
from torch import Tensor, nn

from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.checkpoint.format import Checkpoint
from detector.errors import CheckpointError, some_of
from detector.models.adapter import FoundationYOLOX
from detector.models.architectures import OWN_BACKBONES, STRIDES
from detector.models.base import DetectionModel, is_within
from detector.models.head import YOLOXHead
from detector.models.levels import can_move_levels, layers_of, move_levels
from detector.tasks import BOXES, Task
from detector.text import as_typed

_LEAST_SHARE_TO_FINE_TUNE = 0.25
_STEMS = ("backbone.backbone.stem.conv", "backbone.backbone.stem.0")
"""The first layer of CSPDarknet, and of Darknet-53."""


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Copy the checkpoint's weights into the model. Raise `CheckpointError` unless every one of them fits."""
    if difference := _other_foundation(model, checkpoint):
        raise CheckpointError(
            f"{difference}. Give foundation as it was in training, or start a new run from these weights."
        )
    unused = [f"{key} (not in the model)" for key in checkpoint.model.keys() - model.state_dict().keys()]
    if problems := [*_misfits(model.state_dict(), checkpoint).values(), *sorted(unused)]:
        raise _wrong_model(checkpoint, problems)
    model.load_state_dict(checkpoint.model, strict=False)


def load_for_fine_tuning(
    model: DetectionModel,
    checkpoint: Checkpoint,
    classes: Sequence[str],
    task: Task = BOXES,
    strides: Sequence[int] = STRIDES,
) -> list[str]:
    """Copy the weights that fit, and the rows of the classes known by name. Return the keys that are not whole."""
    anew: tuple[str, ...] = ()
    if difference := _other_foundation(model, checkpoint):  # An adapter fits one transformer alone.
        if checkpoint.foundation is not None:
            logger.info(f"{difference}, so what it learnt from that one is dropped.")
        anew += FoundationYOLOX.roles.adapter
    if task.name != checkpoint.task.name:
        logger.info(
            f"The weights are for task={checkpoint.task.name}, and serve task={task.name} with their boxes."
        )
        anew += model.roles.branch
    saved = tuple(checkpoint.settings.get("strides", STRIDES))
    if saved != tuple(strides) and can_move_levels(checkpoint.model, saved, model):
        checkpoint = replace(checkpoint, model=move_levels(checkpoint.model, saved, strides))
        anew += layers_of({*saved} ^ {*strides})
        logger.info(
            f"The weights are for strides={as_typed(saved)}. Each level keeps its own, and a new one starts as a "
            "faint copy of its neighbour."
        )
    state = _without(model.state_dict(), anew)
    checkpoint = replace(checkpoint, model=_without(checkpoint.model, anew))
    misfits = _misfits(state, checkpoint)
    class_keys = (
        [] if _same_classes(checkpoint, classes) else [k for k in state if is_within(k, model.roles.classes)]
    )
    fitting = {
        key: checkpoint.model[key] for key in state.keys() & checkpoint.model.keys() - {*misfits, *class_keys}
    }
    if sum(map(Tensor.numel, fitting.values())) < _LEAST_SHARE_TO_FINE_TUNE * sum(
        map(Tensor.numel, state.values())
    ):
        raise _wrong_model(checkpoint, list(misfits.values()))
    model.load_state_dict(fitting, strict=False)
    if model.branch is not None and task.name != checkpoint.task.name:
        model.branch.start_from(cast(YOLOXHead, model.head))
    logger.info(f"Loaded {len(fitting)} of {len(state)} tensors from {checkpoint.path}")

    if misfits := {key: reason for key, reason in misfits.items() if key not in class_keys}:
        logger.warning(f"Not loaded, so trained from scratch: {some_of(misfits.values(), 6)}")
    if unused := [key for key in checkpoint.model if key not in state]:
        logger.warning(f"Not loaded, because the model has no place for them: {some_of(unused)}")
    if not class_keys:
        return list(misfits)

    if known := _carry_over_classes({key: state[key] for key in class_keys}, checkpoint, classes):
        logger.info(f"Classes that keep their weights, matched by name: {some_of(known, 10)}")
    if new := [name for name in classes if name not in known]:
        logger.info(f"New classes, which the model has yet to learn: {some_of(new, 10)}")
    kept = {name.casefold() for name in known}
    if dropped := [name for name in checkpoint.classes or () if name.casefold() not in kept]:
        logger.warning(
            f"Classes that are dropped, so the model will no longer detect them: {some_of(dropped, 10)}"
        )
    return [*misfits, *class_keys] if new else list(misfits)


def were_normalised(weights: Checkpoint) -> bool | None:
    """Tell whether weights were trained on normalised pixels or on 0–255, if their first BatchNorm shows it.

    Its statistics are those of the first convolution's output, so they give away the input's.
    """
    state = weights.model
    stem = next(
        (stem for stem in _STEMS if {f"{stem}.conv.weight", f"{stem}.bn.running_var"} <= {*state}), ""
    )
    if not stem or (variances := state[f"{stem}.bn.running_var"].float()).min() == variances.max():
        return None
    kernels = state[f"{stem}.conv.weight"].float().flatten(1)
    variance = (variances / kernels.square().sum(1)).median()
    gains = kernels.sum(1)
    mean = (gains @ state[f"{stem}.bn.running_mean"].float() / (gains @ gains)).abs()
    if variance < 20 and mean < 5:  # Flat 0–255 images have as little variance, but not that mean.
        return True
    return False if variance > 200 else None


def has_backbone(checkpoint: Checkpoint | None, backbone: str) -> bool:
    """Whether there are weights for this backbone. YOLOX's checkpoints can only be for its own two."""
    if checkpoint is None:
        return False
    return backbone in ([checkpoint.settings["backbone"]] if checkpoint.settings else OWN_BACKBONES)


def known_classes(checkpoint: Checkpoint | None, classes: Sequence[str]) -> list[str]:
    """Return those of these classes that the checkpoint was trained on, going by their names."""
    return [] if checkpoint is None else [classes[row] for row in _saved_rows(checkpoint, classes)]


def _same_classes(checkpoint: Checkpoint, classes: Sequence[str]) -> bool:
    """Without names, as many classes are taken for the same, unless they are COCO's in another order."""
    if checkpoint.classes is not None:
        return checkpoint.classes == tuple(classes)
    rows = _saved_rows(checkpoint, classes)
    reordered = len(rows) > len(classes) / 2 and any(row != saved for row, saved in rows.items())
    return checkpoint.num_classes == len(classes) and not reordered


def _saved_rows(checkpoint: Checkpoint, classes: Sequence[str]) -> dict[int, int]:
    """Return the checkpoint's row for each of the rows that it knows by name."""
    saved = checkpoint.classes or (COCO_CLASSES if checkpoint.num_classes == len(COCO_CLASSES) else ())
    saved_row = {name.casefold(): row for row, name in enumerate(saved)}
    return {
        row: saved_row[name.casefold()] for row, name in enumerate(classes) if name.casefold() in saved_row
    }


def _carry_over_classes(
    layers: Mapping[str, Tensor], checkpoint: Checkpoint, classes: Sequence[str]
) -> list[str]:
    rows = _saved_rows(checkpoint, classes)
    if any(
        key not in checkpoint.model or checkpoint.model[key].shape[1:] != t.shape[1:]
        for key, t in layers.items()
    ):
        return []
    for key, tensor in layers.items():
        tensor[list(rows)] = checkpoint.model[key][list(rows.values())].to(tensor)
    return [classes[row] for row in rows]


def _other_foundation(model: nn.Module, checkpoint: Checkpoint) -> str | None:
    """Say how the model's foundation differs from the checkpoint's. It is known by its weights, wherever they lie."""
    saved, own = checkpoint.foundation, getattr(model, "foundation", None)
    if (saved and saved.digest) == (own and own.digest):
        return None
    then, now = (f"{each.name} (SHA-256 {each.digest[:8]})" if each else "none" for each in (saved, own))
    return f"{checkpoint.path} was trained with the foundation {then}, and this model has {now}"


def _without(state: Mapping[str, Tensor], modules: tuple[str, ...]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in state.items() if not is_within(key, modules)}


def _misfits(state: Mapping[str, Tensor], checkpoint: Checkpoint) -> dict[str, str]:
    """Return the model's keys that the checkpoint cannot fill, each with the reason."""
    misfits = {}
    for key, tensor in state.items():
        saved = checkpoint.model.get(key)
        if saved is None and not key.endswith("num_batches_tracked"):
            misfits[key] = f"{key} (not in the checkpoint)"
        elif saved is not None and saved.shape != tensor.shape:
            misfits[key] = f"{key} (saved {list(saved.shape)}, needed {list(tensor.shape)})"
    return misfits


def _wrong_model(checkpoint: Checkpoint, problems: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint.path} is for another network: {some_of(problems, 2)}. "
        "Name the model that it was trained as, with `exp`."
    )
