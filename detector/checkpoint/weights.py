"""Getting a checkpoint's weights into a model, and saying what did not fit."""

from collections.abc import Sequence

from loguru import logger
from torch import nn

from detector.checkpoint.format import Checkpoint
from detector.errors import CheckpointError, some_of

_CLASS_LAYERS = "head.cls_preds."
_LEAST_SHARE_TO_FINE_TUNE = 0.25


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """All of them, or an error."""
    unused = [f"{key} (not in the model)" for key in checkpoint.model.keys() - model.state_dict().keys()]
    if problems := [*_misfits(model, checkpoint).values(), *sorted(unused)]:
        raise _wrong_model(checkpoint, problems)
    model.load_state_dict(checkpoint.model, strict=False)


def load_for_fine_tuning(model: nn.Module, checkpoint: Checkpoint, classes: Sequence[str]) -> None:
    """Those that fit. The class layers start afresh if the checkpoint is for other classes."""
    state, misfits = model.state_dict(), _misfits(model, checkpoint)
    if checkpoint.classes not in (None, tuple(classes)):
        misfits = {
            key: f"{key} (for other classes)" for key in state if key.startswith(_CLASS_LAYERS)
        } | misfits
    fitting = {key: tensor for key, tensor in checkpoint.model.items() if key in state and key not in misfits}
    share = sum(tensor.numel() for tensor in fitting.values()) / sum(
        tensor.numel() for tensor in state.values()
    )
    if share < _LEAST_SHARE_TO_FINE_TUNE:
        raise _wrong_model(checkpoint, list(misfits.values()))
    model.load_state_dict(fitting, strict=False)
    logger.info(f"Loaded {len(fitting)} of {len(state)} tensors from {checkpoint.path}")
    if misfits:
        logger.warning(f"Not loaded, so trained from scratch: {some_of(misfits.values(), 6)}")
    if unused := [key for key in checkpoint.model if key not in state]:
        logger.warning(f"Not loaded, because the model has no place for them: {some_of(unused)}")


def _misfits(model: nn.Module, checkpoint: Checkpoint) -> dict[str, str]:
    """The model's keys that the checkpoint cannot fill, each with the reason."""
    misfits = {}
    for key, tensor in model.state_dict().items():
        saved = checkpoint.model.get(key)
        if saved is None and not key.endswith("num_batches_tracked"):
            misfits[key] = f"{key} (not in the checkpoint)"
        elif saved is not None and saved.shape != tensor.shape:
            misfits[key] = f"{key} (saved {list(saved.shape)}, needed {list(tensor.shape)})"
    return misfits


def _wrong_model(checkpoint: Checkpoint, problems: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint.path} is for another network: {some_of(problems, 2)}. "
        "Name the model that it was trained as, with -n or -f."
    )
