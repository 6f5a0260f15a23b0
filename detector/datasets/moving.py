"""An index's labels on another copy of their images: turned as their EXIF says, or resized."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detector.datasets.images.content import open_file
from detector.datasets.index import Index
from detector.polygons import Polygons


def turned(index: Index) -> Index:
    """Move the labels that were drawn on an image as stored to the turned image, which labelling tools show."""
    if index.apply_exif.all():
        return index
    orientations = np.ones(len(index), np.int64)
    for i in np.flatnonzero(~index.apply_exif).tolist():
        orientations[i] = open_file(index, i).header.orientation
    transposed = (orientations >= 5)[:, None]
    reversed_axes = np.column_stack([np.isin(orientations, each) for each in ((2, 3, 6, 7), (3, 4, 7, 8))])
    sizes, owners = np.where(transposed, index.sizes[:, ::-1], index.sizes), index.owners()
    is_mirrored = np.isin(orientations, (2, 4, 5, 7))[owners]

    def moved(points: NDArray[np.float64], images: NDArray[np.int64]) -> NDArray[np.float64]:
        points = np.where(transposed[images], points[..., ::-1], points)
        return np.where(reversed_axes[images], sizes[images, ::-1] - points, points)

    boxes = np.sort(moved(index.boxes.reshape(-1, 2, 2), owners[:, None]), axis=1).reshape(-1, 4)
    if (outlines := index.outlines) is not None:
        outlines = replace(outlines, points=moved(outlines.points, owners[outlines.owners()]))
        steps = np.where(is_mirrored, -1, 1).tolist()  # A mirror makes parts run as holes do.
        outlines = Polygons.pack([ring[::step] for ring in outlines.rings(i)] for i, step in enumerate(steps))
    if (keypoints := index.keypoints) is not None:
        places = moved(keypoints[..., :2], owners[:, None]) * (keypoints[..., 2:] > 0)
        keypoints = np.concatenate([places, keypoints[..., 2:]], axis=2)
        if index.skeleton and index.skeleton.flips:
            keypoints[is_mirrored] = keypoints[is_mirrored][:, index.skeleton.flips]
    upright = np.ones(len(index), np.bool_)
    return replace(
        index, boxes=boxes, outlines=outlines, keypoints=keypoints, sizes=sizes, apply_exif=upright
    )


def resized(index: Index, sizes: NDArray[np.int32]) -> Index:
    """Stretch the labels to images of these (images, 2) heights and widths."""
    scales = (sizes / index.sizes)[index.owners(), ::-1]
    outlines, keypoints = index.outlines, index.keypoints
    if outlines is not None:
        outlines = replace(outlines, points=outlines.points * scales[outlines.owners()])
    if keypoints is not None:
        keypoints = np.concatenate([keypoints[..., :2] * scales[:, None], keypoints[..., 2:]], axis=2)
    boxes, areas = index.boxes * np.tile(scales, 2), index.areas * scales.prod(axis=1)
    return replace(index, sizes=sizes, boxes=boxes, areas=areas, outlines=outlines, keypoints=keypoints)
