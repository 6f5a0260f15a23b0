"""Which of a YOLOX file's attributes are settings, and what becomes of the others."""

from typing import Any, get_args

from detector.compat.file import YoloxFile
from detector.compat.stock import exp as stock
from detector.errors import did_you_mean
from detector.exp.settings import TYPES
from detector.models.blocks import Activation

SHARED = frozenset(name for name in TYPES if hasattr(stock.Exp, name)) | {"random_size"}
"""The settings that YOLOX has too."""

DATA_PATHS = frozenset({"data_dir", "train_ann", "val_ann", "test_ann"})

_OF_THE_FLAGS = frozenset({"batch_size", "cache", "device", "legacy", "precision"})
_NEVER_CALLED = {
    "preprocess": "batches are rendered at their size",
    "eval": "evaluation is our own",
    "get_trainer": "the step loop is our own",
}


def settings_in(file: YoloxFile) -> dict[str, Any]:
    stated = file.stated()
    names = _yolox_settings(file)
    settings = {n: value for n, value in stated.items() if n in names and not is_its_own(file, n, value)}
    if settings.get("random_size", ()) is None:  # How multiscale was turned off in 2021.
        settings["multiscale_range"] = 0
    if settings.get("data_dir") == "":
        settings["data_dir"] = "."
    if file.overrides("random_resize"):
        settings["fixed_size_epochs"] = 0
    return {"recipe": "yolox", "exp_name": file.path.stem} | settings


def is_its_own(file: YoloxFile, name: str, value: Any) -> bool:
    """Whether this attribute means something to the file's code alone, even if a setting has its name."""
    if name == "scheduler":
        return file.overrides("get_lr_scheduler")
    if name == "act":
        return file.overrides("get_model") and value not in get_args(Activation)
    if name in _yolox_settings(file) | _OF_THE_FLAGS or not hasattr(file.exp, name):
        return False
    return name not in TYPES or name in file.names_read


def warn_about_the_unused(file: YoloxFile) -> None:
    for hook, reason in _NEVER_CALLED.items():
        if hasattr(file.exp, hook):
            file.warn(f"{hook} is never called: {reason}.")
    for name in file.stated():
        if hasattr(stock.Exp, name) or name in _yolox_settings(file) | file.names_read:
            continue
        hint = f" To use our setting, add {name}=VALUE to the command." if name in TYPES else ""
        file.warn(
            f"{name!r} is not one of YOLOX's settings, and none of the experiment's methods reads it."
            + (hint or did_you_mean(name, SHARED, cutoff=0.8))
        )


def _yolox_settings(file: YoloxFile) -> frozenset[str]:
    """The shared settings, and those of multistep where it is in use. Elsewhere, `gamma` may be a focal loss's."""
    in_use = file.exp.scheduler == "multistep" and not file.overrides("get_lr_scheduler")
    return SHARED | {"milestones", "gamma"} if in_use else SHARED
