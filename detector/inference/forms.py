"""What an exported file computes, and what it says about itself."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from detector import __version__
from detector.boxes import to_corners
from detector.data.render import PADDING
from detector.inference.postprocess import Thresholds
from detector.models import YOLOX
from detector.models.grid import Grid, decode
from detector.pixels import PixelFormat
from detector.structures import Size

Form = Literal["raw", "decoded", "nms"]

FORMAT_VERSION = 1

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

    def to_metadata(self) -> dict[str, str]:
        """Each value is JSON."""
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
            "thresholds": self.thresholds and self.thresholds._asdict(),
        }
        return {key: json.dumps(value) for key, value in entries.items()}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        version, form, classes, size, strides, pixels, thresholds = (
            json.loads(metadata[key])
            for key in ("format_version", "form", "classes", "size", "strides", "pixels", "thresholds")
        )
        if version > FORMAT_VERSION or form not in _OUTPUTS:
            raise ValueError("a later version of detector wrote it")
        mean, std = (pixels[key] and tuple(pixels[key]) for key in ("mean", "std"))
        pixels = PixelFormat(pixels["channels"], mean, std)
        return cls(form, tuple(classes), (size[0], size[1]), tuple(strides), pixels, Thresholds(**thresholds))


class Deployed(nn.Module):
    """A network with as much of its post-processing as the form holds, for inputs of one size."""

    anchors: Tensor
    decoys: Tensor

    def __init__(self, model: YOLOX, form: Form, size: Size, thresholds: Thresholds) -> None:
        super().__init__()
        self.model, self.form, self.thresholds, self.side = model, form, thresholds, float(max(size))
        self.register_buffer("anchors", Grid.of(size, model.head.strides, torch.device("cpu")).anchors)
        far = -2 * self.side
        self.register_buffer("decoys", torch.tensor([[x, far, x + 1, far + 1, 2] for x in (0, 2)]))

    def forward(self, images: Tensor) -> Tensor:
        raw = self.model(images)
        boxes = raw[..., :4] if self.form == "raw" else decode(raw, self.anchors)
        scores = raw[..., 4:].sigmoid()
        if self.form == "nms":
            return self._suppress(to_corners(boxes), scores[..., :1] * scores[..., 1:])
        return torch.cat([boxes, scores], dim=2)

    def _suppress(self, boxes: Tensor, table: Tensor) -> Tensor:
        """`postprocess` for a whole batch in one call of NMS, since a graph cannot loop over images."""
        confidence, overlap, multi_label = self.thresholds
        if multi_label:
            image, anchor, label = (table >= confidence).nonzero().unbind(1)
        else:
            best, labels = table.max(dim=2)
            image, anchor = (best >= confidence).nonzero().unbind(1)
            label = labels[image, anchor]
        found, scores = boxes[image, anchor], table[image, anchor, label]
        # Classes move apart sideways and images downwards, which keeps the shifts small enough for fp32.
        shift = torch.stack([label, image, label, image], dim=1).float() * (3 * self.side)
        apart = found.clamp(-self.side, 2 * self.side) + shift
        # Traced, torchvision's NMS asserts that it keeps two boxes or more. Two decoys lead, and are dropped.
        kept = (
            nms(torch.cat([self.decoys[:, :4], apart]), torch.cat([self.decoys[:, 4], scores]), overlap)[2:]
            - 2
        )
        columns = image[:, None].float(), found, scores[:, None], label[:, None].float()
        return torch.cat(columns, dim=1)[kept]
