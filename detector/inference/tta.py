"""Test-time augmentation (TTA): detecting in several views of an image, and fusing the boxes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, cast

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.ops import nms

from detector.boxes import iou
from detector.data.render import letterbox
from detector.images import Image, Size, snap_to_stride
from detector.structures import Detections

Flip = Literal["horizontal", "vertical"]

TTA_CONFIDENCE = 0.01
"""The confidence threshold of each view, unless a lower one is asked for: weak boxes count in the mean score."""

_SCALE_STEP = 1.2
_AXES = {"horizontal": 0, "vertical": 1}  # In a box's (x, y).
_IOU_ROWS = 512
"""How many boxes are compared with all others at a time. An untrained model has tens of thousands."""


class View(NamedTuple):
    """One way of showing an image to the network."""

    size: Size
    """What the image is fitted into."""
    canvas: Size
    """The network's input, which is no smaller."""
    flip: Flip | None = None

    def __str__(self) -> str:
        return "{}×{}".format(*self.size) + (f" with a {self.flip} flip" if self.flip else "")

    def render(self, image: Image) -> Image:
        """Flip and letterbox an image. The padding stays at the right and bottom, as in training."""
        if self.flip:
            image = cast(Image, cv2.flip(image, 1 - _AXES[self.flip]))
        return letterbox(image, self.size, self.canvas)

    def unflip(self, found: Detections, image_size: Size) -> Detections:
        """Move boxes from the flipped image's pixels to the original's."""
        if not self.flip:
            return found
        axis, boxes = _AXES[self.flip], found.boxes.copy()
        boxes[:, [axis, axis + 2]] = image_size[1 - axis] - boxes[:, [axis + 2, axis]]
        return replace(found, boxes=boxes)


def tta_views(size: Size, flips: Sequence[Flip], resizable: bool) -> list[View]:
    """Return the plain view and up to two more, which take one of `flips` each.

    They are 1.2 and 1.44 times as large. A network that is not `resizable` takes no larger input, so there they
    are of the same size and 1.2 times smaller.
    """
    if resizable:
        sizes = [_enlarged(size, _SCALE_STEP**power) for power in range(3)]
    else:
        sizes = [size, size, (round(size[0] / _SCALE_STEP), round(size[1] / _SCALE_STEP))]
    pairs = zip(sizes, [None, *flips, None, None], strict=False)
    return list(dict.fromkeys(View(each, each if resizable else size, flip) for each, flip in pairs))


def fuse(views: Sequence[Detections], threshold: float) -> Detections:
    """Fuse the detections of an image's views into one for each object, best first.

    NMS at the IoU `threshold` picks a box for each object, and every other box joins the one of its class that
    it overlaps most. An object's box is the mean of its boxes, weighted by score. Its score is the mean of each
    view's best, with 0 for a view that missed it.
    """
    view = np.repeat(np.arange(len(views)), [len(each) for each in views])
    boxes = np.concatenate([each.boxes for each in views])
    scores = np.concatenate([each.scores for each in views])
    labels = np.concatenate([each.labels for each in views])
    leaders, objects = np.unique(_leaders(boxes, scores, labels, threshold), return_inverse=True)

    weights = scores.astype(np.float64) + 1e-12  # A score can be 0.
    weights /= np.bincount(objects, weights)[objects]
    means = np.zeros((len(leaders), 4))
    np.add.at(means, objects, weights[:, None] * boxes)
    best = np.zeros((len(leaders), len(views)), scores.dtype)
    np.maximum.at(best, (objects, view), scores)
    fused = Detections(means.astype(boxes.dtype), best.mean(axis=1), labels[leaders])
    return fused[np.argsort(-fused.scores, kind="stable")]


def _leaders(
    boxes: NDArray[np.floating], scores: NDArray[np.floating], labels: NDArray[np.integer], threshold: float
) -> NDArray[np.intp]:
    """Return, for each box, the row of the box that it overlaps most among those of its class that NMS keeps."""
    leaders = np.zeros(len(boxes), np.intp)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        kept = rows[nms(torch.from_numpy(boxes[rows]), torch.from_numpy(scores[rows]), threshold).numpy()]
        for some in np.split(rows, range(_IOU_ROWS, len(rows), _IOU_ROWS)):
            leaders[some] = kept[iou(boxes[some, None], boxes[kept]).argmax(axis=1)]
    return leaders


def _enlarged(size: Size, factor: float) -> Size:
    return snap_to_stride(size[0] * factor), snap_to_stride(size[1] * factor)
