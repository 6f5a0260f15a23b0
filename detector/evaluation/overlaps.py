"""How detections overlap the ground truth, and how large they are, by the task of the index."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from detector.datasets.index import Index
from detector.evaluation.results import DetectionTable, Floats, Ints
from detector.tasks.base import Truth

_TRUE_SHAPES: WeakKeyDictionary[Index, dict[int, Any]] = WeakKeyDictionary()
"""By image. Filling polygons takes longer than matching them, and a run scores one index after every epoch."""


def overlaps(index: Index, image: int, results: DetectionTable, rows: Ints) -> Floats:
    """Return the overlaps of the detections in these `rows` with all the objects of their `image`."""
    own, known = index.rows(image), _TRUE_SHAPES.setdefault(index, {})
    if image not in known:
        height, width = index.sizes[image].tolist()
        known[image] = index.task.truth(index, own, (height, width))
    truth = Truth(index.boxes[own], known[image], index.areas[own], index.crowd[own])
    shapes = None if results.shapes is None else results.shapes[rows]
    with np.errstate(over="ignore", invalid="ignore"):  # A diverged model's shapes may have any size.
        return index.task.overlaps(results.boxes[rows], shapes, truth)


def detected_areas(index: Index, results: DetectionTable) -> Floats:
    """Return the area of each detection."""
    if not len(results):
        return np.empty(0)
    with np.errstate(over="ignore", invalid="ignore"):
        return index.task.areas(results.boxes, results.shapes).astype(np.float64)
