"""How classes relate: a model's to a dataset's by name, and a dataset's to each other by the objects they share."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np

from detector.boxes import iou
from detector.datasets.index import Index
from detector.evaluation.results import Floats, Ints
from detector.standalone import ONE_OBJECT_IOU, Found

_LEAST_SHARED, _LEAST_SHARE = 2, 0.05
"""Two classes share objects if they do so this often, and in this share of the rarer one's boxes. Less is a slip."""


def respelled(names: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """Return `names`, each as `known` spells it if that has it in another letter case. Exact matches come first."""
    exact = set(names) & set(known)
    spelling = {name.casefold(): name for name in known if name not in exact}
    return tuple(name if name in exact else spelling.pop(name.casefold(), name) for name in names)


def class_groups(indexes: Iterable[Index], classes: Sequence[str]) -> tuple[int, ...] | None:
    """Put each class into the first group where none shares objects with it, or return None if one holds them all.

    With boxes that are labelled as a car or a van, and again as red or blue, those are the two groups.
    """
    boxes, shared = np.zeros(len(classes), np.int64), Counter[tuple[int, int]]()
    for index in indexes:
        index = index.with_classes(classes)
        index = index.keep_boxes(~index.crowd)
        boxes += np.bincount(index.labels, minlength=len(classes))
        lower, higher = np.sort(index.labels[coinciding(index)], axis=0).tolist()
        shared.update(zip(higher, lower, strict=True))
    groups = [0] * len(classes)
    taken: list[set[int]] = [set() for _ in classes]
    for (later, earlier), times in sorted(shared.items()):
        if later != earlier and times >= max(_LEAST_SHARED, _LEAST_SHARE * min(boxes[later], boxes[earlier])):
            taken[later].add(groups[earlier])
            groups[later] = next(group for group in count() if group not in taken[later])
    return tuple(groups) if any(groups) else None


def coinciding(index: Index) -> Ints:
    """Return the (2, pairs) rows of the boxes that are one object.

    With each image's boxes in order from the left, a box need only meet those that start within its left part.
    """
    order = np.lexsort((index.boxes[:, 0], index.owners()))
    boxes, owners = index.boxes[order], index.owners()[order]
    shapes = index.task.shapes(index, slice(None))
    objects = Found(index.boxes, index.areas, index.labels, shapes, index.task.geometry)
    reach = boxes[:, 0] + (1 - ONE_OBJECT_IOU) * (boxes[:, 2] - boxes[:, 0])
    pairs, rows, step = [np.empty((2, 0), np.int64)], np.arange(len(order)), 0
    while len(rows):
        step += 1
        rows = rows[rows + step < len(order)]
        rows = rows[(owners[rows] == owners[rows + step]) & (boxes[rows + step, 0] <= reach[rows])]
        same = rows[iou(boxes[rows], boxes[rows + step]) > ONE_OBJECT_IOU]
        # Rotated boxes that cross have much the same upright box, yet NMS leaves both.
        if shapes is not None:
            same = same[_nms_overlaps(objects, order[same], order[same + step]) > ONE_OBJECT_IOU]
        pairs.append(order[[same, same + step]])
    return np.hstack(pairs)


def _nms_overlaps(objects: Found, first: Ints, second: Ints) -> Floats:
    """Return the overlap of each pair of rows, from tables that are small enough to waste little."""
    chunks = np.array_split(np.column_stack([first, second]), 1 + len(first) // 64)
    tables = (objects.geometry.overlaps(*map(objects.select, chunk.T)) for chunk in chunks)
    return np.concatenate([table.diagonal() for table in tables])
