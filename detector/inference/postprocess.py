"""From a decoded output to detections: the confidence threshold, non-maximum suppression (NMS), and box voting."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

from detector.boxes import iou, to_corners
from detector.models.grid import split
from detector.structures import Detections

MAX_CANDIDATES = 30_000
"""With `multi_label`, only this many of an image's best go into NMS: an untrained model has a million."""
VOTING_IOU = 0.8
"""The IoU with a detection above which a candidate votes on its box."""

_PAIRS_AT_A_TIME = 2**20
_FARTHEST = 1e6


class Thresholds(NamedTuple):
    """What decides which boxes become detections."""

    confidence: float
    """The least score that is kept."""
    nms: float
    """The IoU above which the weaker of two boxes of a class is dropped."""
    multi_label: bool = False
    """Whether an anchor gives a detection for every class, or only for its best."""
    box_voting: bool = False
    """Whether a box that NMS keeps is averaged with the candidates around it."""

    @property
    def settings(self) -> dict[str, float | bool]:
        """All but the confidence, which evaluation and prediction choose apart, under the names of settings."""
        return {"nmsthre": self.nms, "multi_label": self.multi_label, "box_voting": self.box_voting}


def postprocess(decoded: Tensor, thresholds: Thresholds) -> Detections:
    """Turn one image's (anchors, 5 + classes) decoded output into detections, best first, in the input's pixels."""
    boxes, objectness, _ = split(decoded)
    # No score is above its objectness, which rules out most anchors before their classes are read.
    likely = (objectness[:, 0] >= thresholds.confidence) & boxes.isfinite().all(dim=1)
    _, boxes, scores, labels = candidates(decoded[likely][None], thresholds)
    if thresholds.multi_label and len(scores) > MAX_CANDIDATES:
        scores, best = scores.topk(MAX_CANDIDATES)
        boxes, labels = boxes[best], labels[best]
    kept = batched_nms(boxes, scores, labels, thresholds.nms)
    if thresholds.box_voting and len(kept):
        parts = kept.split(max(_PAIRS_AT_A_TIME // len(boxes), 1))
        final = torch.cat([vote(part, boxes, scores, labels) for part in parts])
    else:
        final = boxes[kept]
    return Detections(final.cpu().numpy(), scores[kept].cpu().numpy(), labels[kept].cpu().numpy())


def vote(kept: Tensor, boxes: Tensor, scores: Tensor, groups: Tensor) -> Tensor:
    """Return the (k, 4) boxes of the `kept` rows, each as the mean of the candidates of its group that overlap it.

    A candidate weighs its score × that IoU. Neighbouring anchors err differently, so their mean is tighter than the
    best of them, which is all that NMS leaves.
    """
    boxes = boxes.clamp(-_FARTHEST, _FARTHEST)  # An infinite box would spoil the sums even with no weight.
    own = boxes[kept]
    overlap = iou(own[:, None], boxes[None])
    votes = (overlap > VOTING_IOU) & (groups[kept][:, None] == groups[None])
    weights = votes * overlap * scores[None]
    total = weights.sum(dim=1, keepdim=True)
    return own + (weights @ boxes - total * own) / total.clamp(min=1e-12)  # With no weight at all, it stays.


def suppress_across_classes(found: Detections, threshold: float) -> Detections:
    """Apply class-agnostic NMS: drop each box whose IoU with a better one of any class is above `threshold`."""
    return found[nms(torch.from_numpy(found.boxes), torch.from_numpy(found.scores), threshold).numpy()]


def candidates(decoded: Tensor, thresholds: Thresholds) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the image, corner box, score and class of all that passes the confidence threshold in a batch.

    A score is objectness × class probability.
    """
    boxes, objectness, classes = split(decoded)
    scores = objectness * classes
    if thresholds.multi_label:
        image, anchor, label = (scores >= thresholds.confidence).nonzero().unbind(1)
    else:
        best, labels = scores.max(dim=2)
        image, anchor = (best >= thresholds.confidence).nonzero().unbind(1)
        label = labels[image, anchor]
    return image, to_corners(boxes[image, anchor]), scores[image, anchor, label], label
