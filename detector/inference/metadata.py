"""What an exported file says about itself."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from detector import __version__
from detector.data.render import PADDING
from detector.inference.postprocess import Thresholds
from detector.pixels import PixelFormat
from detector.structures import Size

Form = Literal["raw", "decoded", "nms"]

FORMAT_VERSION = 1
"""Readers pass over entries that they do not know, so only a change of meaning raises it."""

CARRIED_SETTINGS = ("flip_prob", "vflip_prob")
"""The model's settings that prediction follows and that its graph does not show."""

_UNSTATED_SETTINGS = {"flip_prob": 0.0}
"""For a file of ours without any: mirroring could turn one of its classes into another."""

_THRESHOLDS = ("confidence", "nms", "multi_label")

_OUTPUTS = {
    "raw": "(batch, anchors, 5 + classes): x offset, y offset, ln width, ln height in strides, objectness, classes",
    "decoded": "(batch, anchors, 5 + classes): centre x, centre y, width, height in pixels, objectness, classes",
    "nms": "(detections, 7): image in the batch, x1, y1, x2, y2, score, class",
}


@dataclass(frozen=True)
class Description:
    """All that a program needs to feed an exported network and to read its output."""

    form: Form
    classes: tuple[str, ...] | None
    """YOLOX's own exports do not name them."""
    size: Size
    strides: tuple[int, ...]
    pixels: PixelFormat
    thresholds: Thresholds | None
    """Built into the `nms` form. For the others, those that the model was exported with."""
    best_confidence: float | None = None
    """The confidence threshold with the best F1 on the validation data, if the weights were validated."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The values of `CARRIED_SETTINGS`."""

    def to_metadata(self) -> dict[str, str]:
        """Return the entries to store in the file. Each value is JSON."""
        resizing = {"resize": "bilinear, keeping the aspect ratio", "place": "top-left", "padding": PADDING}
        entries = {
            "format_version": FORMAT_VERSION,
            "detector_version": __version__,
            "form": self.form,
            "output": _OUTPUTS[self.form],
            "classes": self.classes,
            "size": self.size,
            "strides": self.strides,
            "pixels": asdict(self.pixels),
            "letterbox": resizing,
            "thresholds": self.thresholds and {name: getattr(self.thresholds, name) for name in _THRESHOLDS},
            "best_confidence": self.best_confidence,
            "settings": self.settings,
        }
        return {key: json.dumps(value) for key, value in entries.items()}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        """Read what `to_metadata` wrote. Raise `ValueError` for a later format."""
        version, form, classes, size, strides, pixels, thresholds = (
            json.loads(metadata[key])
            for key in ("format_version", "form", "classes", "size", "strides", "pixels", "thresholds")
        )
        if version > FORMAT_VERSION or form not in _OUTPUTS:
            raise ValueError("a later version of detector wrote it")
        mean, std = (pixels[key] and tuple(pixels[key]) for key in ("mean", "std"))
        pixels = PixelFormat(pixels["channels"], mean, std)
        best = json.loads(metadata.get("best_confidence", "null"))
        settings = json.loads(metadata["settings"]) if "settings" in metadata else _UNSTATED_SETTINGS
        return cls(
            form,
            tuple(classes),
            (size[0], size[1]),
            tuple(strides),
            pixels,
            Thresholds(**thresholds),
            best,
            settings,
        )
