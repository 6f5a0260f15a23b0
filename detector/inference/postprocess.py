"""Thresholding, NMS and the way back to each image's own pixels."""

from collections.abc import Sequence

from torch import Tensor
from torchvision.ops import batched_nms

from detector.boxes import to_corners
from detector.models.grid import Grid, decode
from detector.structures import Detections

MOST_CANDIDATES = 30_000
"""With `multi_label`, only this many of an image's best go into NMS: an untrained model has a million."""


def postprocess(
    raw: Tensor,
    grid: Grid,
    ratios: Sequence[float],
    confidence: float,
    nms_threshold: float,
    multi_label: bool = False,
) -> list[Detections]:
    """Each anchor's best class, or all of them, scored objectness × class, after NMS within each class.

    `ratios` say by how much each image was scaled on its way in.
    """
    detections = []
    for outputs, ratio in zip(raw.float(), ratios, strict=True):
        # No score is above its objectness, which rules out most anchors before their classes are read.
        anchors = (outputs[:, 4].sigmoid() >= confidence).nonzero()[:, 0]
        outputs = outputs[anchors]
        boxes = to_corners(decode(outputs, grid.anchors[anchors]))
        table = outputs[:, 4:5].sigmoid() * outputs[:, 5:].sigmoid()
        if multi_label:
            scores, cells = table.flatten().topk(min(table.numel(), MOST_CANDIDATES))
            boxes, labels = boxes[cells // table.shape[1]], cells % table.shape[1]
        else:
            scores, labels = table.max(dim=1)
        confident = (scores >= confidence) & boxes.isfinite().all(dim=1)
        boxes, scores, labels = boxes[confident], scores[confident], labels[confident]
        kept = batched_nms(boxes, scores, labels, nms_threshold)
        detections.append(Detections(*(each[kept].cpu().numpy() for each in (boxes / ratio, scores, labels))))
    return detections
