"""What an exported file computes."""

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from detector.inference.metadata import Form
from detector.inference.postprocess import Thresholds, candidates
from detector.models import YOLOX, Grid
from detector.models.grid import activate
from detector.structures import Size


class Deployed(nn.Module):
    """A network with as much of its post-processing as the form holds, for inputs of one size."""

    anchors: Tensor
    decoys: Tensor

    def __init__(self, model: YOLOX, form: Form, size: Size, thresholds: Thresholds) -> None:
        super().__init__()
        self.model, self.form, self.thresholds, self.side = model, form, thresholds, float(max(size))
        grid, far = Grid.of(size, model.strides, torch.device("cpu")), -2 * self.side
        self.levels = grid.levels
        self.register_buffer("anchors", grid.anchors)
        self.register_buffer("decoys", torch.tensor([[x, far, x + 1, far + 1, 2] for x in (0, 2)]))

    def forward(self, images: Tensor) -> Tensor:
        raw = self.model(images)
        if self.form == "raw":
            return activate(raw)
        decoded = self.model.decode(raw, Grid(self.levels, self.anchors))
        return self._suppress(decoded) if self.form == "nms" else decoded

    def _suppress(self, decoded: Tensor) -> Tensor:
        """Run NMS over a whole batch in one call, since a graph cannot loop over images."""
        image, boxes, scores, label = candidates(decoded, self.thresholds)
        # Classes move apart sideways and images downwards, which keeps the shifts small enough for fp32.
        shift = torch.stack([label, image, label, image], dim=1).float() * (3 * self.side)
        apart = boxes.clamp(-self.side, 2 * self.side) + shift
        # Traced, torchvision's NMS asserts that it keeps two boxes or more. Two decoys lead, and are dropped.
        all_boxes, all_scores = torch.cat([self.decoys[:, :4], apart]), torch.cat([self.decoys[:, 4], scores])
        kept = nms(all_boxes, all_scores, self.thresholds.nms)[2:] - 2
        columns = image[:, None].float(), boxes, scores[:, None], label[:, None].float()
        return torch.cat(columns, dim=1)[kept]
