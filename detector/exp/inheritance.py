"""Taking unset settings from a checkpoint, and naming those that differ from it."""

from collections.abc import Collection, Mapping
from typing import Any

from detector.exp.parse import TYPES, is_set, settings_of
from detector.exp.settings import Settings

OF_THE_MACHINE = frozenset(
    {
        "exp_name",
        "output_dir",
        "device",
        "data_num_workers",
        "worker_start_method",
        "cache",
        "dist_backend",
        "pretrained_backbone",
        "report",
    }
)
"""They change no result, and belong to where a run is started rather than to the run."""

OF_THE_DEVICE = frozenset({"precision", "num_threads", "eval_batch_size"})
"""They change the last bits of results, and are kept as long as the kind of device is."""

_DATA_PATHS = ("train_ann", "val_ann", "test_ann", "train_images", "val_images", "test_images")

# Changing a key makes the saved values of its followers obsolete.
_FOLLOWERS = {
    "data_dir": (*_DATA_PATHS, "sources", "source_weights", "rank_groups", "classes"),
    "sources": (*_DATA_PATHS, "data_dir", "source_weights"),
    "input_size": ("test_size", "random_size"),
    "multiscale_range": ("random_size",),
    "buckets": ("bucket_sizes",),
    "basic_lr_per_img": ("lr",),
    "lr": ("basic_lr_per_img",),
}


def inherit(
    exp: Settings, saved: Mapping[str, Any], but: Collection[str] = (), same_data: bool = False
) -> list[str]:
    """Give unset settings their saved values. Returns those that this moves away from a stated default.

    With `same_data`, another `data_dir` is taken for the same data set in a new place.
    """
    changed = [name for name in _FOLLOWERS if is_set(exp, name) and getattr(exp, name) != saved.get(name)]
    if same_data and "data_dir" in changed and saved.get("data_dir"):
        changed.remove("data_dir")
    left_out = OF_THE_MACHINE.union(but, *(_FOLLOWERS[name] for name in changed))
    names = [name for name in TYPES if name in saved and name not in left_out and not is_set(exp, name)]
    surprising = [name for name in names if getattr(exp, name) not in (None, saved[name])]
    for name in names:
        setattr(exp, name, saved[name])
    return surprising


def changes(exp: Settings, saved: Mapping[str, Any]) -> dict[str, str]:
    """The settings that differ from the saved ones, each as "name: old -> new"."""
    return {
        name: f"{name}: {saved[name]!r} -> {value!r}"
        for name, value in settings_of(exp).items()
        if name in saved and name not in OF_THE_MACHINE and value != saved[name]
    }
