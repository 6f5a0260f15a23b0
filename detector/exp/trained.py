"""The settings with which a trained model is run or scored. Unlike a run's, they are resolved without torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detector import resources
from detector.exp.derived import as_given, fill, inherit
from detector.exp.experiment import Exp
from detector.exp.settings import SPLIT_PATHS, Scope, in_scope


def resolve_for_model(given: Exp, saved: Mapping[str, Any], device_type: str) -> Exp:
    """Return a copy of the experiment for running or scoring a trained model, whose settings are `saved`."""
    exp = as_given(given)
    inherit(exp, saved, in_scope(Scope.DEVICE))
    for name in SPLIT_PATHS:  # A relative one holds in any folder that has it.
        if exp.data_dir and (path := saved.get(name)) and not Path(path).is_absolute():
            found = any(Path(exp.data_dir, inner, path).exists() for inner in ("", "annotations", "images"))
            fill(exp, **{name: path if found else None})
    # Its tiles give objects the scale that it was trained at, so another input size does not turn them off.
    fill(exp, test_size=exp.input_size, test_tile=saved.get("test_tile") or 0)
    fill(
        exp, precision="fp32", multi_label=False, box_voting=False, antialias=False, pretrained_backbone=False
    )
    fill(exp, pixel_range="each")
    fill(exp, **machine_settings(device_type))
    return exp


def machine_settings(device_type: str) -> dict[str, int]:
    """Return the settings that follow from this machine's cores, and from computing on "cpu", "cuda" or "mps"."""
    return {
        "num_threads": resources.default_threads(device_type),
        "data_num_workers": resources.default_workers(device_type),
        "eval_batch_size": 4 if device_type == "cpu" else 32,
    }
