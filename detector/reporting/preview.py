"""Contact sheets: a training batch with its labels, and a few images with what a model found in them."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from detector.boxes import to_corners
from detector.datasets.images.store import ImageStore
from detector.drawing import class_colour, class_marks, contact_sheet
from detector.images import Image
from detector.models.grid import Grid
from detector.objects import split_targets
from detector.pixels import PixelFormat
from detector.standalone import fitted_size
from detector.structures import Batch, Detections
from detector.tasks import BOXES, Task

MOST_IN_A_BATCH, PREDICTED_IMAGES = 16, 8
SHOWN_CONFIDENCE = 0.25

_TILE, _COLUMNS = (416, 416), 4


def batch_sheet(
    batch: Batch,
    pixels: PixelFormat,
    classes: Sequence[str],
    assigned: tuple[Tensor, Grid] | None = None,
    task: Task = BOXES,
) -> Image:
    """Draw a batch's first images with their labels, side by side.

    `batch` is the network's input, in the format `pixels`. `assigned` is SimOTA's (batch, anchors) result and its grid.
    """
    images = pixels.restore(batch.images[:MOST_IN_A_BATCH]).permute(0, 2, 3, 1).cpu().numpy()
    tiles = []
    for number, image in enumerate(images):
        real = number, slice(int(batch.counts[number]))
        labels, centred = split_targets(batch.targets[real].cpu())
        boxes = to_corners(centred).numpy()
        shapes = None if batch.shapes is None else task.from_targets(boxes, batch.shapes[real].cpu().numpy())
        tile = task.draw(image, boxes, shapes, *class_marks(labels, classes))
        if assigned is not None:
            _mark_anchors(tile, assigned[0][number].cpu(), assigned[1], labels)
        tiles.append(tile)
    return contact_sheet(tiles, _COLUMNS)


def prediction_sheet(store: ImageStore, detections: Sequence[Detections]) -> Image:
    """Draw the detections in a few images, the same ones every time, so that one can watch the model learn."""
    index, tiles = store.index, []
    for image in np.unique(np.linspace(0, len(index) - 1, PREDICTED_IMAGES).astype(int)).tolist():
        found, size = detections[image], index.sizes[image]
        height, width = fitted_size(size.tolist(), _TILE)
        small = cv2.resize(store.read(image), (width, height), interpolation=cv2.INTER_AREA).astype(np.uint8)
        shown = found[found.scores >= SHOWN_CONFIDENCE]
        scale, marks = (
            np.divide((width, height), size[::-1]),
            class_marks(shown.labels, index.classes, shown.scores),
        )
        shapes = shown.task.scaled(shown.shapes, scale)
        tiles.append(shown.task.draw(small, shown.boxes * np.tile(scale, 2), shapes, *marks))
    return contact_sheet(tiles, _COLUMNS)


def _mark_anchors(tile: Image, matched: Tensor, grid: Grid, labels: Tensor) -> None:
    """A dot on each positive anchor, in its box's colour, and larger on coarser levels."""
    positive = matched >= 0
    marks = torch.column_stack([grid.anchors.cpu()[positive], labels[matched[positive]]]).long()
    for column, row, stride, label in marks.flip(0).tolist():
        centre, radius = (round((column + 0.5) * stride), round((row + 0.5) * stride)), 1 + stride // 8
        cv2.circle(tile, centre, radius + 1, (0, 0, 0), cv2.FILLED, cv2.LINE_AA)
        cv2.circle(tile, centre, radius, class_colour(label), cv2.FILLED, cv2.LINE_AA)
