"""Boxes of all images as flat columns, the form in which the scorers work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detector.datasets.index import Index
from detector.structures import Detections

Floats = NDArray[np.float64]
Rows = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Found:
    """Every detection, with the position of its image in the index."""

    images: Rows
    boxes: Floats
    scores: Floats
    labels: Rows
    not_finite: int
    """How many were left out because a coordinate or the score is NaN or infinite."""

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, rows: Rows) -> Found:
        return Found(
            self.images[rows], self.boxes[rows], self.scores[rows], self.labels[rows], self.not_finite
        )


def flatten(index: Index, detections: Sequence[Detections]) -> Found:
    if len(detections) != len(index):
        raise ValueError(f"Expected detections for each of {len(index):,} images, found {len(detections):,}.")
    images = np.repeat(np.arange(len(index)), [len(each) for each in detections])
    boxes = np.concatenate([np.empty((0, 4)), *(each.boxes for each in detections if len(each))])
    scores = np.concatenate([np.empty(0), *(each.scores for each in detections)])
    labels = np.concatenate([np.empty(0), *(each.labels for each in detections)]).astype(np.int64)
    if len(strays := labels[(labels < 0) | (labels >= len(index.classes))]):
        raise ValueError(f"Expected labels from 0 to {len(index.classes) - 1}, found {strays[0]}.")
    finite = np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
    return Found(images[finite], boxes[finite], scores[finite], labels[finite], int((~finite).sum()))


def counted(index: Index) -> Mask:
    """The true boxes that a model is expected to find."""
    return ~(index.crowd | index.difficult)


def groups(keys: Rows) -> Iterator[tuple[int, Rows]]:
    """Each distinct key with the rows that hold it, in their order."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts)[1:], strict=True)


def pairwise_iou(first: Floats, second: Floats) -> Floats:
    """(len(first), len(second)) for corner boxes."""
    ax1, ay1, ax2, ay2 = first.T[:, :, None]
    bx1, by1, bx2, by2 = second.T
    width = (np.minimum(ax2, bx2) - np.maximum(ax1, bx1)).clip(min=0)
    height = (np.minimum(ay2, by2) - np.maximum(ay1, by1)).clip(min=0)
    overlap = width * height
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - overlap
    return np.divide(overlap, union, out=np.zeros_like(overlap), where=overlap > 0)
