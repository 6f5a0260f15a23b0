"""True boxes and detections to analyse."""

import numpy as np

from detector.datasets.index import Index, Record
from detector.structures import Detections

A, B, C, NOWHERE = [0, 0, 50, 50], [100, 0, 150, 50], [200, 0, 250, 50], [300, 300, 350, 350]


def one_image(boxes, labels=0, classes=("cat", "dog"), path="a.jpg", **flags):
    return Index.from_records(classes, [Record(path, (500, 500), boxes, labels, **flags)])


def found(*detections):
    """From (box, label, score)."""
    boxes, labels, scores = zip(*detections, strict=True) if detections else ((), (), ())
    return Detections(np.array(boxes, float).reshape(-1, 4), np.array(scores, float), np.array(labels, int))


def random_scene(seed, images=30, classes=3, flagged=0.15, tied=True):
    """Overlapping boxes, shuffled ids, empty images and every kind of error. `flagged` are crowds or difficult."""
    random, records, detections = np.random.default_rng(seed), [], []
    for image_id in random.permutation(images).tolist():
        count = random.integers(0, 8)
        corners = random.integers(0, 150, (count, 2))
        boxes = np.hstack([corners, corners + random.integers(20, 100, (count, 2))])
        labels, (crowd, difficult) = random.integers(0, classes, count), random.random((2, count)) < flagged
        records.append(Record(f"{image_id}.jpg", (250, 250), boxes, labels, image_id, crowd, difficult))
        rows = random.integers(0, max(count, 1), 2 * count)
        shifts = random.normal(0, random.choice([1, 4, 30], (len(rows), 1)), (len(rows), 2))
        scores = random.integers(1, 10, len(rows)) / 10 if tied else random.random(len(rows))
        seen = np.where(random.random(len(rows)) < 0.8, labels[rows], random.integers(0, classes, len(rows)))
        detections.append(Detections(boxes[rows] + np.tile(shifts, 2), scores, seen))
    return Index.from_records([f"class {label}" for label in range(classes)], records), detections
