"""Thresholding, NMS and the way back to each image's own pixels."""

from collections.abc import Sequence

from torch import Tensor
from torchvision.ops import batched_nms

from detector.boxes import to_corners
from detector.models.grid import Grid, decode
from detector.structures import Detections


def postprocess(
    raw: Tensor, grid: Grid, ratios: Sequence[float], confidence: float, nms_threshold: float
) -> list[Detections]:
    """Each anchor's best class, scored objectness × class, after NMS within each class.

    `ratios` say by how much each image was scaled on its way in.
    """
    raw = raw.float()
    best, labels = raw[..., 5:].max(dim=2)
    scores = raw[..., 4].sigmoid() * best.sigmoid()
    boxes = to_corners(decode(raw, grid.anchors))
    confident = (scores >= confidence) & boxes.isfinite().all(dim=2)
    detections = []
    for image, ratio in enumerate(ratios):
        anchors = confident[image].nonzero()[:, 0]
        found = boxes[image, anchors], scores[image, anchors], labels[image, anchors]
        kept = batched_nms(*found, nms_threshold)
        kept_boxes, kept_scores, kept_labels = (values[kept].cpu().numpy() for values in found)
        detections.append(Detections(kept_boxes / ratio, kept_scores, kept_labels))
    return detections
