"""What an exported file says about itself. The runner reads it."""

from dataclasses import asdict
from typing import Any

from detector import __version__
from detector.checkpoint.info import ModelInfo, store_model
from detector.deploy.graph import ExportPrecision, Form
from detector.standalone import FORMAT_VERSION, PADDING

_OUTPUTS = {
    "raw": "(batch, anchors, 5 + classes): x offset, y offset, ln width, ln height in strides, objectness, classes",
    "decoded": "(batch, anchors, 5 + classes): centre x, centre y, width, height in pixels, objectness, classes",
    "nms": "(detections, 7): image in the batch, x1, y1, x2, y2, score, class",
}


def metadata_of(
    info: ModelInfo, strides: tuple[int, ...], form: Form, precision: ExportPrecision
) -> dict[str, Any]:
    """Return the entries to store with an export, as values that JSON holds."""
    options = asdict(info.options)
    return {
        "format_version": FORMAT_VERSION,
        "detector_version": __version__,
        **store_model(info.task, info.classes, info.pixels, info.settings, info.lineage),
        "best_confidence": info.best_confidence,
        "by_class": info.by_class,
        "form": form,
        "output": _OUTPUTS[form],
        **dict(info.task.outputs),
        "precision": precision,
        "strides": strides,
        "letterbox": {
            "resize": "bilinear, keeping the aspect ratio"
            + (", in halvings first" if info.options.antialias else ""),
            "place": "top-left",
            "padding": PADDING,
        },
        "size": options.pop("size"),
        "thresholds": {name: options.pop(name) for name in ("confidence", "nms", "multi_label")},
        "box_voting": options.pop("box_voting"),
        "search": options,
    }
