"""An outline with several parts or holes as one ring, for formats that have no more: joined by seams without width."""

from collections.abc import Sequence

import cv2
import numpy as np

from detector.polygons import Points, Polygons

_CANDIDATES = 256
"""A seam is the shortest among so many points a ring, or some more."""


def seamed(rings: Sequence[Points]) -> Points:
    """Return one ring that fills what these do. It goes out to each further ring, around it, and the same way back."""
    whole, *others = rings
    for ring in others:
        steps = [max(len(each) // _CANDIDATES, 1) for each in (whole, ring)]
        gaps = np.linalg.norm(whole[:: steps[0], None] - ring[:: steps[1]], axis=2)
        i, j = np.multiply(np.unravel_index(gaps.argmin(), gaps.shape), steps).tolist()
        whole = np.concatenate([whole[: i + 1], ring[j:], ring[: j + 1], whole[i:]])
    return whole


def unseamed(objects: Sequence[Sequence[float]]) -> Polygons:
    """Return the parts and holes of objects that are each one flat ring, which may run either way, or empty."""
    loops = [_loops(ring) for ring in objects]
    holes = [is_hole for own in loops for is_hole in _holes(own)]
    return Polygons.pack(loops).clockwise(holes=np.array(holes, np.bool_))


def _loops(ring: Sequence[float]) -> list[Points]:
    """Cut a ring wherever it comes back to a point. A seam leaves a loop of two points, which is none."""
    points = [*zip(ring[::2], ring[1::2], strict=True)]
    loops, path = [], dict.fromkeys(points)
    if len(path) < len(points):
        path = {}
        for point in points:
            if point in path:
                loop = []
                while point in path:
                    loop.append(path.popitem()[0])
                loops.append(loop[::-1])
            path[point] = None
    return [np.array(loop) for loop in ([*path], *loops) if len(loop) > 2]


def _holes(loops: Sequence[Points]) -> list[bool]:
    """Tell which loops lie within an odd number of others. Their direction cannot, since converters reverse some."""
    if len(loops) < 2:
        return [False] * len(loops)
    bounds = Polygons.pack([loop] for loop in loops).bounds()
    may_lie_in = ((bounds[:, None] - bounds) * (1, 1, -1, -1) >= 0).all(axis=2) & ~np.eye(
        len(loops), dtype=bool
    )
    depths = np.zeros(len(loops), np.int64)
    for inner, outer in np.argwhere(may_lie_in).tolist():
        contour = loops[outer].astype(np.float32)
        sides = (
            cv2.pointPolygonTest(contour, point, False) for point in loops[inner].astype(np.float32).tolist()
        )
        depths[inner] += next(filter(None, sides), 0) > 0  # The points that they share tell nothing.
    return (depths % 2 == 1).tolist()
