"""YOLOX's loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from detector.boxes import iou, to_corners
from detector.losses.simota import MOST_ANCHORS_PER_BOX, compact, simota
from detector.models.branch import Positives, ShapeLoss
from detector.models.grid import Grid, decode, encode, split, take
from detector.objects import split_targets

BOX_WEIGHT = 5.0


class YOLOXLoss(nn.Module):
    """YOLOX's loss on SimOTA's assignments. It is computed in fp32, also under mixed precision."""

    def forward(
        self,
        raw: Tensor,
        targets: Tensor,
        counts: Tensor,
        grid: Grid,
        use_l1: bool = False,
        certainty: Tensor | None = None,
        shapes: ShapeLoss | None = None,
    ) -> dict[str, Tensor]:
        """Return the scalar terms `iou`, `obj`, `cls` and `l1`, whose sum is the loss.

        The arguments are as for `simota`, but `targets` may have no rows. `l1` is 0 unless `use_l1` is set.
        Pseudo-labels have a (batch, boxes) `certainty`, which is their objectness target and the weight of their
        other terms. The anchors of a box with 0 learn nothing. `shapes` adds the terms of a task other than boxes.
        """
        if targets.shape[1] == 0:
            targets = pad(targets, (0, 0, 0, 1))
        by = None
        if shapes is not None:
            targets, by = shapes.box_targets(targets), shapes.overlap
        matched = simota(raw, targets, counts, grid, by)
        positive = matched >= 0

        # Positives are gathered into a fixed number of slots, since a boolean index would ask the host.
        chosen, real, _ = compact(positive, MOST_ANCHORS_PER_BOX * targets.shape[1])
        outputs = take(raw, chosen).float().where(real[..., None], 0)
        objects = take(matched, chosen).clamp(min=0)
        true_classes, boxes = split_targets(take(targets, objects))
        labels, anchors = true_classes[..., None].long(), grid.anchors[chosen]

        if by is None:
            overlap = iou(to_corners(decode(outputs, anchors)), to_corners(boxes))
        else:
            overlap = by.of(take(by.predicted, chosen), take(by.true, objects))
        raw_boxes, _, class_logits = split(outputs)
        class_targets = torch.zeros_like(class_logits).scatter_(2, labels, overlap.detach()[..., None])

        box = BOX_WEIGHT * (1 - overlap**2)
        classes = binary_cross_entropy_with_logits(class_logits, class_targets, reduction="none").sum(2)
        l1 = (raw_boxes - encode(boxes, anchors)).abs().sum(2) if use_l1 else torch.zeros_like(box)

        weights, anchor_weights = real.float(), None
        positives = weights.sum().clamp(min=1)
        if (by_class := self._weights_of(labels[..., 0])) is not None:
            weights = weights * by_class
            anchor_weights = positive.logical_not().float().scatter_add_(1, chosen, weights)
        is_object = positive.float()
        if certainty is not None:
            is_object = is_object * take(certainty, matched.clamp(min=0))
            taught = (~positive | (is_object > 0)).float()
            anchor_weights = taught if anchor_weights is None else anchor_weights * taught
            weights, positives = weights * take(is_object, chosen), is_object.sum().clamp(min=1)
        objectness = binary_cross_entropy_with_logits(
            split(raw)[1][..., 0].float(), is_object, anchor_weights, reduction="sum"
        )
        terms = {
            "iou": (box * weights).sum() / positives,
            "obj": objectness / positives,
            "cls": (classes * weights).sum() / positives,
            "l1": (l1 * weights).sum() / positives,
        }
        if shapes is not None:
            terms |= shapes.terms(Positives(chosen, objects, boxes, weights / positives, real.sum(1)))
        return terms

    def _weights_of(self, labels: Tensor) -> Tensor | None:
        """Return the weight of each of these labels, or None if all classes weigh alike."""
        return None


class ClassWeightedLoss(YOLOXLoss):
    """YOLOX's loss, in which all that a positive anchor adds is multiplied by the weight of its class."""

    weights: Tensor

    def __init__(self, weights: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32), persistent=False)

    def _weights_of(self, labels: Tensor) -> Tensor:
        return self.weights[labels]
