"""Bringing a checkpoint's content from each older format to the next. No other code knows of older ones."""

from typing import Any

from detector.privacy import without_secrets

FORMAT_VERSION = 2


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a checkpoint of ours in the present format."""
    for step in (_from_format_1,)[content["format_version"] - 1 :]:
        content = step(content)
    return content


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Two releases wrote format 1. What the first one left out gets the value that says what it did."""
    settings = {
        "task": "boxes",
        "strides": (8, 16, 32),
        "mosaic_window": 0,
        "split_by": "name",
        "replace_labels": False,
        "train_on_crops": False,
        "test_tile": 0,
        "box_voting": False,
        "antialias": False,
        "class_loss_weights": (1.0,),
        "mixup_flip_prob": 0.5,
        "pixel_range": "each",
    }
    content = {"confidence": None, "fingerprints": {}, **content, "task": "boxes", "lineage": None}
    content |= {"skeleton": None, "paths_id": None}
    content["settings"] = content["settings"] and settings | content["settings"]
    content["settings"] = {name: without_secrets(name, value) for name, value in content["settings"].items()}
    if isinstance(content["settings"].get("strides"), list):  # An experiment's own attribute, then.
        content["settings"]["strides"] = tuple(content["settings"]["strides"])
    if content["training"]:
        training = content["training"] = {"objective": {}, "baseline": {}, "typed": [], **content["training"]}
        training["updater"] = {"rescaled": 0, **training["updater"]}
        content["fingerprints"] = training.pop("data")
    content |= {"by_class": None, "class_groups": None, "given": _surely_given(content["settings"])}
    return content | {"format_version": 2}


def _surely_given(settings: dict[str, Any]) -> tuple[str, ...]:
    """Format 1 does not say what the user gave, but a value that differs from a fixed default shows it.

    A ban on flips or on hue shifts may have been derived instead. It counts too, since losing one is the greater harm.
    """
    defaults: dict[str, Any] = {
        **dict.fromkeys(("train_ann", "val_ann", "test_ann", "train_images", "val_images", "test_images")),
        **dict.fromkeys(("blur_prob", "noise_prob", "re_prob", "repeat_threshold"), 0),
        **dict.fromkeys(("extra_data", "classes"), ()),
        "flip_prob": 0.5,
        "hsv_prob": 1.0,
        "hsv_strength": (5.0, 30.0, 30.0),
        "translate": 0.1,
        "nmsthre": 0.65,
        "test_conf": 0.01,
        "max_detections": 100,
        "input_size": (416, 416) if settings.get("width", 1) < 0.5 else (640, 640),
    }
    if not settings.get("train_on_crops"):
        defaults |= {"test_size": settings.get("input_size"), "test_tile": 0}
    return tuple(name for name, default in defaults.items() if settings.get(name, default) != default)
