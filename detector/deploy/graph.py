"""What an exported file computes."""

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from detector.boxes import to_corners
from detector.inference.metadata import Form
from detector.inference.postprocess import Thresholds
from detector.models import YOLOX
from detector.models.grid import Grid, decode
from detector.structures import Size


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
