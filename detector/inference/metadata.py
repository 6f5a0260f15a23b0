"""What an exported file says about itself."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from detector import __version__
from detector.data.render import PADDING
from detector.errors import some_of
from detector.images import Size
from detector.inference.postprocess import Thresholds
from detector.pixels import PixelFormat

Form = Literal["raw", "decoded", "nms"]
ExportPrecision = Literal["fp32", "fp16", "int8"]

FORMAT_VERSION = 1
"""Readers pass over entries that they do not know, so only a change of meaning raises it."""

CARRIED_SETTINGS = ("flip_prob", "vflip_prob", "test_tile")
"""The model's settings that prediction follows and that its graph does not show."""

_UNSTATED_SETTINGS = {"flip_prob": 0.0}
"""For a file of ours without any: mirroring could turn one of its classes into another."""

_REQUIRED = ("format_version", "form", "classes", "size", "strides", "pixels", "thresholds")
ENTRIES = (*_REQUIRED, "box_voting", "best_confidence", "settings")
"""Those that are read back. Other tools may add their own to an ONNX file, which need not be JSON."""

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

    def to_metadata(self, precision: ExportPrecision) -> dict[str, Any]:
        """Return the entries to store with the export, as JSON."""
        resizing = {"resize": "bilinear, keeping the aspect ratio", "place": "top-left", "padding": PADDING}
        return {
            "format_version": FORMAT_VERSION,
            "detector_version": __version__,
            "form": self.form,
            "output": _OUTPUTS[self.form],
            "precision": precision,
            "classes": self.classes,
            "size": self.size,
            "strides": self.strides,
            "pixels": asdict(self.pixels),
            "letterbox": resizing,
            "box_voting": bool(self.thresholds and self.thresholds.box_voting),
            "thresholds": self.thresholds and {name: getattr(self.thresholds, name) for name in _THRESHOLDS},
            "best_confidence": self.best_confidence,
            "settings": self.settings,
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        """Read what `to_metadata` wrote. Raise `ValueError` for a later format, or if an entry is missing."""
        if missing := [key for key in _REQUIRED if key not in metadata]:
            raise ValueError(f"its metadata has no {some_of(missing)}.")
        if metadata["format_version"] > FORMAT_VERSION or metadata["form"] not in _OUTPUTS:
            raise ValueError("a later version of detector wrote it")
        pixels, (height, width) = metadata["pixels"], metadata["size"]
        mean, std = (pixels[key] and tuple(pixels[key]) for key in ("mean", "std"))
        return cls(
            metadata["form"],
            tuple(metadata["classes"]),
            (height, width),
            tuple(metadata["strides"]),
            PixelFormat(pixels["channels"], mean, std),
            Thresholds(**metadata["thresholds"], box_voting=metadata.get("box_voting", False)),
            metadata.get("best_confidence"),
            metadata.get("settings", _UNSTATED_SETTINGS),
        )
