"""From a decoded output to detections: the confidence threshold, non-maximum suppression (NMS), and box voting.

This is the work of the runner's `postprocess` in torch, for where NumPy cannot go: a GPU, and the graph of an export.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from detector import standalone
from detector.boxes import iou, to_corners
from detector.images import Size
from detector.models.grid import split
from detector.standalone import (
    FARTHEST,
    MAX_CANDIDATES,
    PAIRS_AT_A_TIME,
    VOTING_IOU,
    Found,
    Geometry,
    InferenceOptions,
)


def postprocess(decoded: Tensor, options: InferenceOptions) -> Found:
    """Turn one image's (anchors, 5 + classes) decoded output into detections, best first, in the input's pixels."""
    boxes, objectness, _ = split(decoded)
    # No score is above its objectness, which rules out most anchors before their classes are read.
    likely = (objectness[:, 0] >= options.least_confidence) & boxes.isfinite().all(dim=1)
    _, boxes, scores, labels = candidates(decoded[likely][None], options)
    if options.multi_label and len(scores) > MAX_CANDIDATES:
        scores, best = scores.topk(MAX_CANDIDATES)
        boxes, labels = boxes[best], labels[best]
    kept = batched_nms(boxes, scores, labels, options.nms)
    if options.box_voting and len(kept):
        parts = kept.split(max(PAIRS_AT_A_TIME // len(boxes), 1))
        final = torch.cat([vote(part, boxes, scores, labels) for part in parts])
    else:
        final = boxes[kept]
    return Found(final.cpu().numpy(), scores[kept].cpu().numpy(), labels[kept].cpu().numpy())


def postprocess_shapes(
    outputs: Sequence[Tensor], options: InferenceOptions, geometry: Geometry, size: Size
) -> Found:
    """Do the same for one image's outputs of another task. The runner does that, on the few anchors that may pass."""
    decoded, shapes, *maps = outputs
    likely = split(decoded)[1][:, 0] >= options.least_confidence
    arrays = [each.cpu().numpy() for each in (decoded[likely], shapes[likely], *maps)]
    return standalone.postprocess(arrays, options, geometry, size)


def vote(kept: Tensor, boxes: Tensor, scores: Tensor, groups: Tensor) -> Tensor:
    """Return the (k, 4) boxes of the `kept` rows, each as the mean of the candidates of its group that overlap it.

    A candidate weighs its score × that IoU. Neighbouring anchors err differently, so their mean is tighter than the
    best of them, which is all that NMS leaves.
    """
    boxes = boxes.clamp(-FARTHEST, FARTHEST)  # An infinite box would spoil the sums even with no weight.
    own = boxes[kept]
    overlap = iou(own[:, None], boxes[None])
    votes = (overlap > VOTING_IOU) & (groups[kept][:, None] == groups[None])
    weights = votes * overlap * scores[None]
    # Not a matmul, which a GPU may run in TF32: its 10 bits would move a coordinate by a pixel.
    shifts = [(weights * (boxes[None, :, side] - own[:, side, None])).sum(dim=1) for side in range(4)]
    total = weights.sum(dim=1, keepdim=True).clamp(min=1e-12)  # With no weight at all, a box stays.
    return own + torch.stack(shifts, dim=1) / total


def candidates(decoded: Tensor, options: InferenceOptions) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the image, corner box, score and class of all that passes the lowest confidence threshold in a batch.

    A score is objectness × class probability.
    """
    boxes, objectness, classes = split(decoded)
    scores = objectness * classes
    if options.multi_label:
        image, anchor, label = (scores >= options.least_confidence).nonzero().unbind(1)
    else:
        best, labels = scores.max(dim=2)
        image, anchor = (best >= options.least_confidence).nonzero().unbind(1)
        label = labels[image, anchor]
    return image, to_corners(boxes[image, anchor]), scores[image, anchor, label], label
