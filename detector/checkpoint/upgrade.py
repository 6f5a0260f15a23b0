"""Bringing a checkpoint's content from each older format to the next. No other code knows of older ones."""

from typing import Any

FORMAT_VERSION = 2


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a checkpoint of ours in the present format."""
    for step in (_from_format_1,)[content["format_version"] - 1 :]:
        content = step(content)
    return content


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Two releases wrote format 1. What the first one left out gets the value that says what it did."""
    settings = {
        "mosaic_window": 0,
        "split_by": "name",
        "train_on_crops": False,
        "test_tile": 0,
        "box_voting": False,
        "class_loss_weights": (1.0,),
    }
    content = {"confidence": None, "fingerprints": {}, **content, "task": "boxes", "lineage": None}
    content["settings"] = content["settings"] and settings | content["settings"]
    if content["training"]:
        training = content["training"] = {"objective": {}, "baseline": {}, **content["training"]}
        training["updater"] = {"rescaled": 0, **training["updater"]}
        content["fingerprints"] = training.pop("data")
    return content | {"format_version": 2}
