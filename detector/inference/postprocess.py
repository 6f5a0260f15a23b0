"""Thresholding, NMS and the way back to each image's own pixels."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torchvision.ops import batched_nms

from detector.boxes import to_corners
from detector.models.grid import Grid, decode
from detector.structures import Detections

MOST_CANDIDATES = 30_000
"""With `multi_label`, only this many of an image's best go into NMS: an untrained model has a million."""


class Thresholds(NamedTuple):
    confidence: float
    """The least score that is kept."""
    nms: float
    """The IoU above which the weaker of two boxes of a class is dropped."""
    multi_label: bool = False
    """Whether an anchor gives a detection for every class, or only for its best."""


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
    detections, thresholds = [], Thresholds(confidence, nms_threshold, multi_label)
    for outputs, ratio in zip(raw.float(), ratios, strict=True):
        # No score is above its objectness, which rules out most anchors before their classes are read.
        anchors = (outputs[:, 4].sigmoid() >= confidence).nonzero()[:, 0]
        outputs = outputs[anchors]
        table = outputs[:, 4:5].sigmoid() * outputs[:, 5:].sigmoid()
        detections.append(suppress(decode(outputs, grid.anchors[anchors]), table, ratio, thresholds))
    return detections


def suppress(boxes: Tensor, table: Tensor, ratio: float, thresholds: Thresholds) -> Detections:
    """One image's detections, from its decoded boxes and their (boxes, classes) scores."""
    boxes = to_corners(boxes)
    if thresholds.multi_label:
        scores, cells = table.flatten().topk(min(table.numel(), MOST_CANDIDATES))
        boxes, labels = boxes[cells // table.shape[1]], cells % table.shape[1]
    else:
        scores, labels = table.max(dim=1)
    confident = (scores >= thresholds.confidence) & boxes.isfinite().all(dim=1)
    boxes, scores, labels = boxes[confident], scores[confident], labels[confident]
    kept = batched_nms(boxes, scores, labels, thresholds.nms)
    return Detections(*(each[kept].cpu().numpy() for each in (boxes / ratio, scores, labels)))
