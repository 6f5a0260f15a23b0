"""What an exported file computes, and all else that a format's writer is told."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from detector.choices import ExportPrecision, Form
from detector.deploy.quantize import Layer
from detector.inference.postprocess import candidates, vote
from detector.models import YOLOX, DetectionModel, Grid
from detector.models.branch import Outputs
from detector.models.grid import activate
from detector.standalone import ONE_OBJECT_IOU, InferenceOptions


def has_raw_form(model: DetectionModel) -> bool:
    """Whether its output is decoded as YOLOX's is, which is all that a reader of the `raw` form knows."""
    return model.branch is None and all(
        getattr(getattr(model, name), "__func__", None) is getattr(YOLOX, name) for name in ("decode", "grid")
    )


class Deployed(nn.Module):
    """A network with as much of its post-processing as the form holds, for inputs of one size."""

    anchors: Tensor
    decoys: Tensor
    thresholds: Tensor
    class_groups: Tensor

    def __init__(self, model: DetectionModel, form: Form, options: InferenceOptions) -> None:
        super().__init__()
        self.model, self.form, self.options, self.side = model, form, options, float(max(options.size))
        grid, far = model.grid(torch.empty(0, 3, *options.size)), -2 * self.side
        self.levels, self.dtype = grid.levels, torch.float32
        self.register_buffer("anchors", grid.anchors)
        self.register_buffer("decoys", torch.tensor([[x, far, x + 1, far + 1, 2] for x in (0, 2)]))
        if form == "nms":
            self.register_buffer("thresholds", torch.tensor(options.class_confidence or [0.0]).float())
            self.register_buffer("class_groups", torch.tensor(options.class_groups or [0]))

    def in_fp16(self) -> Self:
        """Return a copy whose network is fp16. Input, decoding and NMS stay fp32: a box's area would overflow."""
        half = copy.deepcopy(self)
        half.model.half()
        half.dtype = torch.float16
        return half

    @property
    def grid(self) -> Grid:
        """The anchors of its inputs."""
        return Grid(self.levels, self.anchors)

    def forward(self, images: Tensor) -> Tensor | Outputs:
        outputs = self.outputs(images)
        return outputs if outputs[1:] else outputs[0]

    def outputs(self, images: Tensor) -> Outputs:
        """Return the output of the form, and then those of the task's shapes."""
        is_half = self.dtype != torch.float32
        raw = self.model(images.to(self.dtype) if is_half else images)
        if is_half and self.model.branch is None:
            raw = raw.float()
        if self.form == "raw":
            return (activate(raw),)
        outputs = self.model.outputs(raw, self.grid)
        return (self._suppress(outputs[0]),) if self.form == "nms" else outputs

    def _suppress(self, decoded: Tensor) -> Tensor:
        """Do what the runner's `postprocess` does, then give each object its class and apply the thresholds."""
        options = self.options
        image, boxes, scores, label = candidates(decoded, options)
        kept = self._nms(boxes, scores, label, image, options.nms)
        groups = image * decoded.shape[2] + label
        final = vote(kept, boxes, scores, groups) if options.box_voting else boxes[kept]
        image, scores, label = image[kept], scores[kept], label[kept]
        rows = torch.cat([image[:, None].float(), final, scores[:, None], label[:, None].float()], dim=1)
        if options.agnostic is None:
            groups = self.class_groups[label] if options.class_groups else torch.zeros_like(label)
            kept = self._nms(final, scores, groups, image, max(options.nms, ONE_OBJECT_IOU))
            rows, scores, label = rows[kept], scores[kept], label[kept]
        if options.class_confidence:
            rows = rows[(scores >= self.thresholds[label]).nonzero()[:, 0]]
        return rows

    def _nms(self, boxes: Tensor, scores: Tensor, group: Tensor, image: Tensor, threshold: float) -> Tensor:
        """Run NMS within each group of each image in one call, since a graph cannot loop over them."""
        # Groups move apart sideways and images downwards, which keeps the shifts small enough for fp32.
        shift = torch.stack([group, image, group, image], dim=1).float() * (3 * self.side)
        apart = boxes.clamp(-self.side, 2 * self.side) + shift
        # Traced, torchvision's NMS asserts that it keeps two boxes or more. Two decoys lead, and are dropped.
        all_boxes, all_scores = torch.cat([self.decoys[:, :4], apart]), torch.cat([self.decoys[:, 4], scores])
        return nms(all_boxes, all_scores, threshold)[2:] - 2


@dataclass(frozen=True)
class Job:
    """What a format's writer is to write."""

    module: Deployed
    example: Tensor
    """An input to trace it on."""
    dynamic: bool
    """Whether it takes any batch size."""
    precision: ExportPrecision
    int8_plan: list[Layer]
    metadata: dict[str, Any]
    further_outputs: tuple[str, ...]
    """The names of those after the first."""
    onnx_options: dict[str, Any]
    """Those of `opset`, `input_name`, `output_name` and `symmetric` that were given."""
