"""Cutting a large image into overlapping tiles, and joining what was detected in them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from detector.boxes import area, iou, to_centres
from detector.images import Size
from detector.structures import Detections

Region = tuple[int, int, int, int]
"""x1, y1, x2, y2 in the image's pixels."""

_Boxes = NDArray[np.floating]
_Rows = NDArray[np.intp]

_SAME_OBJECT = 0.5
"""The IoU above which two windows are taken to show one object."""
_BORDER = 0.01
"""A box that ends within this share of a tile's side from its border may go on beyond it."""


def windows(size: Size, tile: int | None, overlap: float) -> list[Region]:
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


def merge(detections: Sequence[Detections], regions: Sequence[Region], agnostic: bool = False) -> Detections:
    """Merge the detections of each window, given in its own pixels, into one for each object, best first.

    Two boxes are compared only in the region that both their windows show. That matches a piece with its whole,
    or with the next piece, yet leaves a small object alone that lies inside a large one. An object takes the
    best score of its boxes, and the best box that no border cuts, or else the hull of its pieces. With
    `agnostic`, boxes of different classes can be one object too.
    """
    source = np.repeat(np.arange(len(regions)), [len(each) for each in detections])
    frames = np.array(regions, np.float32)[source]
    boxes = _within(np.concatenate([each.boxes for each in detections]) + frames[:, [0, 1, 0, 1]], frames)
    scores = np.concatenate([each.scores for each in detections])
    labels = np.concatenate([each.labels for each in detections])
    margin = _BORDER * (frames[:, 2:] - frames[:, :2])[:, [0, 1, 0, 1]]
    is_cut = ((abs(boxes - frames) <= margin) & (frames != regions[0])).any(axis=1)

    matches = _matches(boxes, np.zeros_like(labels) if agnostic else labels, source, regions)
    free, kept = area(boxes) > 0, []
    for best in np.argsort(-scores, kind="stable").tolist():
        if not free[best]:
            continue
        kept.append(best)
        group = _same_object(best, matches, free, source)
        free[group] = False
        if len(whole := group[~is_cut[group]]):
            boxes[best] = boxes[whole[scores[whole].argmax()]]
        else:
            boxes[best] = [*boxes[group, :2].min(axis=0), *boxes[group, 2:].max(axis=0)]
    return Detections(boxes, scores, labels)[np.array(kept, int)]


def _matches(
    boxes: _Boxes, labels: NDArray[np.integer], source: _Rows, regions: Sequence[Region]
) -> dict[int, list[int]]:
    """Return, for each box, those of other windows that may show its object, the most alike first."""
    rows = np.split(np.arange(len(boxes)), np.searchsorted(source, range(1, len(regions))))
    frames = np.array(regions, np.float32)
    pairs: list[tuple[float, int, int]] = []
    for first, frame in enumerate(frames):
        shared = _within(frames[:first], frame)
        for second in np.flatnonzero(area(shared) > 0):
            mine, theirs = (_within(boxes[rows[window]], shared[second]) for window in (first, second))
            i, j = _neighbours(mine, theirs)
            agreement, i, j = iou(mine[i], theirs[j]), rows[first][i], rows[second][j]
            same = (agreement > _SAME_OBJECT) & (labels[i] == labels[j])
            pairs += zip((-agreement[same]).tolist(), i[same].tolist(), j[same].tolist(), strict=True)
    matches = defaultdict(list)
    for _, one, other in sorted(pairs):
        matches[one].append(other)
        matches[other].append(one)
    return matches


def _neighbours(mine: _Boxes, theirs: _Boxes) -> tuple[_Rows, _Rows]:
    """Return the rows of the pairs in which my box spans the centre x of theirs, as any IoU above 0.5 needs."""
    visible = np.flatnonzero(area(theirs) > 0)
    centres = to_centres(theirs)[:, 0]
    order = visible[centres[visible].argsort()]
    starts, stops = np.searchsorted(centres[order], mine[:, [0, 2]].T)
    counts = np.where(area(mine) > 0, stops - starts, 0)
    places = np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)
    return np.repeat(np.arange(len(mine)), counts), order[places]


def _same_object(first: int, matches: dict[int, list[int]], free: NDArray[np.bool_], source: _Rows) -> _Rows:
    """Return the free boxes that chain to `first`. Each window gives one at most, having had its own NMS."""
    group, seen = [first], {source[first]}
    for member in group:
        for match in matches.get(member, ()):
            if free[match] and source[match] not in seen:
                group.append(match)
                seen.add(source[match])
    return np.array(group)


def _within(boxes: _Boxes, frames: _Boxes) -> _Boxes:
    return np.clip(boxes, frames[..., [0, 1, 0, 1]], frames[..., [2, 3, 2, 3]])
