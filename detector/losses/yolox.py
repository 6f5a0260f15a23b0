"""YOLOX's loss."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from detector.boxes import iou, to_corners
from detector.losses.simota import MOST_ANCHORS_PER_BOX, compact, simota, take
from detector.models.grid import Grid, decode, encode, split

BOX_WEIGHT = 5.0


class YOLOXLoss(nn.Module):
    """YOLOX's loss on SimOTA's assignments. It is computed in fp32, also under mixed precision."""

    def forward(
        self, raw: Tensor, targets: Tensor, counts: Tensor, grid: Grid, use_l1: bool = False
    ) -> dict[str, Tensor]:
        """Return the scalar terms `iou`, `obj`, `cls` and `l1`, whose sum is the loss.

        The arguments are as for `simota`, but `targets` may have no rows. `l1` is 0 unless `use_l1` is set.
        """
        if targets.shape[1] == 0:
            targets = pad(targets, (0, 0, 0, 1))
        matched = simota(raw, targets, counts, grid)
        positive = matched >= 0

        # Positives are gathered into a fixed number of slots, since a boolean index would ask the host.
        chosen, real, _ = compact(positive, MOST_ANCHORS_PER_BOX * targets.shape[1])
        outputs = take(raw, chosen).float().where(real[..., None], 0)
        truth, anchors = take(targets, take(matched, chosen).clamp(min=0)), grid.anchors[chosen]
        labels, boxes = truth[..., :1].long(), truth[..., 1:]

        predicted_corners, true_corners = to_corners(decode(outputs, anchors)), to_corners(boxes)
        overlap = iou(predicted_corners, true_corners)
        raw_boxes, _, class_logits = split(outputs)
        class_targets = torch.zeros_like(class_logits).scatter_(2, labels, overlap.detach()[..., None])

        box = BOX_WEIGHT * (1 - overlap**2)
        classes = binary_cross_entropy_with_logits(class_logits, class_targets, reduction="none").sum(2)
        l1 = (raw_boxes - encode(boxes, anchors)).abs().sum(2) if use_l1 else torch.zeros_like(box)
        objectness_logits = split(raw)[1][..., 0]
        objectness = binary_cross_entropy_with_logits(
            objectness_logits.float(), positive.float(), reduction="sum"
        )

        positives = real.float().sum().clamp(min=1)
        return {
            "iou": (box * real).sum() / positives,
            "obj": objectness / positives,
            "cls": (classes * real).sum() / positives,
            "l1": (l1 * real).sum() / positives,
        }
