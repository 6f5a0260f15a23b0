"""The training loss on validation images, from the outputs that evaluation computes anyway."""

import math
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from detector import distributed
from detector.datasets.index import Index
from detector.models.grid import Grid


class ValidationLoss:
    """Without the L1 term, which training adds only at the end, so that a run has one curve."""

    def __init__(self, loss: nn.Module) -> None:
        self._loss = loss
        self._batches: list[tuple[Tensor, int]] = []
        # Batches run side by side, and a home-made loss may have state.
        self._one_at_a_time = threading.Lock()

    def add(
        self, index: Index, images: Sequence[int], ratios: Sequence[float], raw: Tensor, grid: Grid
    ) -> None:
        """`raw` is the output for these images of `index`, each scaled by its ratio."""
        rows = [_targets(index, image, ratio) for image, ratio in zip(images, ratios, strict=True)]
        targets = pad_sequence([*rows, torch.zeros(1, 5)], batch_first=True)[:-1]  # At least one row each.
        counts = torch.tensor([len(each) for each in rows])
        with self._one_at_a_time:
            was_training = self._loss.training
            terms = self._loss.eval()(raw, targets.to(raw.device), counts.to(raw.device), grid, False)
            self._loss.train(was_training)
            self._batches.append((torch.stack([*terms.values()]).sum(), int(counts.sum())))

    def mean(self) -> float:
        """Over all ranks. A batch's loss is per positive anchor, so it weighs as much as it has boxes."""
        mine = [(float(loss), max(boxes, 1)) for loss, boxes in self._batches]
        batches = sorted(batch for shard in distributed.gather(mine) for batch in shard)
        return (
            sum(loss * boxes for loss, boxes in batches) / sum(boxes for _, boxes in batches)
            if batches
            else math.nan
        )


def _targets(index: Index, image: int, ratio: float) -> Tensor:
    boxes, labels = index.targets(image)
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    return torch.from_numpy(np.column_stack([labels, ratio * centres, ratio * sides])).float()
