"""Cutting a large image into overlapping tiles, and joining what was detections in them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from detector.boxes import area, iou
from detector.structures import Detections, Size

Window = tuple[int, int, int, int]
"""x1, y1, x2, y2 in the image's pixels."""

_Boxes = NDArray[np.floating]
_Rows = NDArray[np.intp]

_SAME_OBJECT = 0.5
"""The IoU above which two windows are taken to show one object."""
_BORDER = 0.01
"""A box that ends within this share of a tile's side from its border may go on beyond it."""


def windows(size: Size, tile: int | None, overlap: float) -> list[Window]:
    """Return the whole image, for objects larger than a tile, and then evenly spaced tiles that cover it."""
    height, width = size
    if tile is None or tile >= max(size):
        return [(0, 0, width, height)]

    def starts(length: int) -> list[int]:
        spare = max(length - tile, 0)
        steps = math.ceil(spare / max(tile * (1 - overlap), 1))
        return np.linspace(0, spare, steps + 1).round().astype(int).tolist()

    corners = [(x, y) for y in starts(height) for x in starts(width)]
    return [(0, 0, width, height), *((x, y, min(x + tile, width), min(y + tile, height)) for x, y in corners)]


def merge(detections: Sequence[Detections], regions: Sequence[Window]) -> Detections:
    """Merge the detections of each window, given in its own pixels, into one for each object, best first.

    Two boxes are compared only in the region that both their windows show. That matches a piece with its whole,
    or with the next piece, yet leaves a small object alone that lies inside a large one. An object takes the
    best score of its boxes, and the best box that no border cuts, or else the hull of its pieces.
    """
    source = np.repeat(np.arange(len(regions)), [len(each) for each in detections])
    frames = np.array(regions, np.float32)[source]
    boxes = _within(np.concatenate([each.boxes for each in detections]) + frames[:, [0, 1, 0, 1]], frames)
    scores = np.concatenate([each.scores for each in detections])
    labels = np.concatenate([each.labels for each in detections])
    margin = _BORDER * (frames[:, 2:] - frames[:, :2])[:, [0, 1, 0, 1]]
    is_cut = ((abs(boxes - frames) <= margin) & (frames != regions[0])).any(axis=1)

    free, kept = area(boxes) > 0, []
    for best in np.argsort(-scores, kind="stable"):
        if not free[best]:
            continue
        group = _same_object(best, np.flatnonzero(free & (labels == labels[best])), boxes, frames, source)
        free[group] = False
        if len(whole := group[~is_cut[group]]):
            boxes[best] = boxes[whole[scores[whole].argmax()]]
        else:
            boxes[best] = [*boxes[group, :2].min(axis=0), *boxes[group, 2:].max(axis=0)]
        kept.append(best)
    return Detections(boxes, scores, labels)[np.array(kept, int)]


def _same_object(first: int, others: _Rows, boxes: _Boxes, frames: _Boxes, source: _Rows) -> _Rows:
    """Return the boxes that chain to `first`. Each window gives one at most, having had its own NMS."""
    group = [first]
    for member in group:
        near = others[area(_within(boxes[others], boxes[member])) > 0]
        mine, theirs = _within(boxes[member], frames[near]), _within(boxes[near], frames[member])
        agreement = iou(mine, theirs)
        for match in np.argsort(-agreement)[: np.count_nonzero(agreement > _SAME_OBJECT)]:
            if source[near[match]] not in source[group]:
                group.append(near[match])
    return np.array(group)


def _within(boxes: _Boxes, frames: _Boxes) -> _Boxes:
    return np.clip(boxes, frames[..., [0, 1, 0, 1]], frames[..., [2, 3, 2, 3]])
