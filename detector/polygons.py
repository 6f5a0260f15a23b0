"""The outlines of many objects, packed into three arrays and worked on together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from detector.ragged import Offsets, gather, offsets_of, owners_of, span

Points = NDArray[np.float64]
"""(n, 2): x and y. Pixel centres lie at halves."""

NO_AREA = 1e-6
_ON_EDGE = 1e-4


@dataclass(frozen=True, eq=False)
class Polygons:
    """Each object's closed rings, of which it may have none.

    A point is inside where the rings wind around it. So an object's parts all run one way, and its holes the other.
    That holds polygons, rotated boxes and masks of pixels alike, and each without loss.
    """

    points: Points
    ring_offsets: Offsets
    """(rings + 1,), into `points`."""
    offsets: Offsets
    """(objects + 1,), into the rings."""

    @classmethod
    def pack(cls, objects: Iterable[Sequence[ArrayLike]]) -> Self:
        """Pack each object's rings, given as (points, 2) or flat, to run as they do."""
        each = [[np.asarray(ring, np.float64).reshape(-1, 2) for ring in rings] for rings in objects]
        rings = [ring for own in each for ring in own]
        points = np.concatenate([np.empty((0, 2)), *rings])
        return cls(points, offsets_of([*map(len, rings)]), offsets_of([*map(len, each)]))

    @classmethod
    def none(cls, objects: int) -> Self:
        """Return so many objects without a ring."""
        return cls(np.empty((0, 2)), np.zeros(1, np.int64), np.zeros(objects + 1, np.int64))

    @classmethod
    def of_corners(cls, corners: NDArray[np.floating]) -> Self:
        """Return one ring for each of (n, 4, 2) corners."""
        offsets = np.arange(len(corners) + 1)
        return cls(corners.reshape(-1, 2).astype(np.float64), 4 * offsets, offsets)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Return the objects of one part or more, in order."""
        ring_offsets, offsets = (
            offsets_of(np.concatenate([np.diff(getattr(part, name)) for part in parts]))
            for name in ("ring_offsets", "offsets")
        )
        return cls(np.concatenate([part.points for part in parts]), ring_offsets, offsets)

    @property
    def shape(self) -> tuple[int]:
        """That of a column with a row for each object."""
        return (len(self),)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, which: Any) -> Self:
        """Select objects by a slice, a mask or their positions."""
        is_slice = isinstance(which, slice)
        rows = np.arange(*which.indices(len(self))) if is_slice else np.arange(len(self))[which]
        rings, offsets = gather(self.offsets, rows)
        points, ring_offsets = gather(self.ring_offsets, rings)
        return type(self)(self.points[points], ring_offsets, offsets)

    def rings(self, i: int) -> list[Points]:
        """Return the rings of object `i`."""
        own = span(self.offsets, i)
        return [self.points[a:b] for a, b in pairwise(self.ring_offsets[own.start : own.stop + 1].tolist())]

    def counts(self) -> NDArray[np.int64]:
        """Return how many points each object has."""
        return np.diff(self.ring_offsets[self.offsets])

    def owners(self) -> NDArray[np.int64]:
        """Return the object of every point."""
        return owners_of(self.ring_offsets[self.offsets])

    def bounds(self) -> NDArray[np.float64]:
        """Return the (objects, 4) corner boxes around them, which are zeros where there is no ring."""
        bounds, drawn = np.zeros((len(self), 4)), self.counts() > 0
        starts = self.ring_offsets[self.offsets[:-1][drawn]]
        bounds[drawn] = np.hstack([each.reduceat(self.points, starts) for each in (np.minimum, np.maximum)])
        return bounds

    def areas(self) -> NDArray[np.float64]:
        """Return each object's area: that of its parts, which are taken not to overlap, less its holes."""
        return np.fabs(np.bincount(owners_of(self.offsets), self.ring_areas(), len(self)))

    def ring_areas(self) -> NDArray[np.float64]:
        """Return each ring's area, which is positive if it runs clockwise."""
        (x, y), following = self.points.T, self._following()
        with np.errstate(over="ignore", invalid="ignore"):  # Unchecked points may hold anything.
            trapezoids = (x - x[following]) * (y + y[following])
        del following  # At COCO's size, each of these arrays takes 200 MB.
        return np.bincount(owners_of(self.ring_offsets), trapezoids, len(self.ring_offsets) - 1) / 2

    def clockwise(self, holes: NDArray[np.bool_] | bool = False) -> Self:
        """Return them with every ring as a part, for files in which the direction means nothing, but these `holes`."""
        places, rings = np.arange(len(self.points)), owners_of(self.ring_offsets)
        backwards = (self.ring_offsets[:-1] + self.ring_offsets[1:] - 1)[rings] - places
        is_reversed = (self.ring_areas() < 0) != holes
        return replace(self, points=self.points[np.where(is_reversed[rings], backwards, places)])

    def keep_rings(self, kept: NDArray[np.bool_]) -> Self:
        """Return the same objects with only the rings in the (rings,) mask."""
        if kept.all():
            return self
        points, ring_offsets = gather(self.ring_offsets, np.flatnonzero(kept))
        return type(self)(self.points[points], ring_offsets, offsets_of(kept)[self.offsets])

    def clipped(self, bounds: NDArray[Any]) -> Self:
        """Cut them to one corner box, or to one each, by Sutherland and Hodgman's method. Empty rings are dropped."""
        bounds, result = np.broadcast_to(bounds, (len(self), 4)), self
        for side, inwards in enumerate((1, 1, -1, -1)):
            points = result.points
            depth = inwards * (points[:, side % 2] - bounds[:, side].repeat(result.counts()))
            if (inside := depth >= 0).all():
                continue
            following = result._following()
            crosses = inside != inside[following]
            share = depth / np.where(crosses, depth - depth[following], 1)
            crossings = points + share[:, None] * (points[following] - points)
            kept = np.column_stack([inside, crosses])
            ring_offsets = offsets_of(inside + crosses.astype(np.int64))[result.ring_offsets]
            result = type(self)(np.stack([points, crossings], axis=1)[kept], ring_offsets, self.offsets)
        return self if result is self else result.keep_rings(abs(result.ring_areas()) > NO_AREA)

    def bounds_within(self, bounds: NDArray[Any]) -> NDArray[np.float64]:
        """Return the `bounds` of outlines that were `clipped` to these corner boxes.

        Where one went around a corner outside it, a ring now runs to that corner and back, which encloses nothing.
        """
        owners = self.owners()
        own = np.broadcast_to(bounds, (len(self), 4))[owners]
        at_first, at_last = (abs(self.points - side) < _ON_EDGE for side in (own[:, :2], own[:, 2:]))
        on_edge = at_first | at_last
        if not len(in_corner := np.flatnonzero(on_edge[:, 0] & on_edge[:, 1])):
            return self.bounds()
        following = self._following()
        steps = (self.points[following] - self.points) @ (1, 1j)
        ways_out = steps / abs(steps).clip(_ON_EDGE)
        turns = ways_out.copy()
        turns[following] += ways_out  # The way in and the way out cancel where a ring turns back.
        corners = 4 * owners[in_corner] + at_last[in_corner] @ (1, 2)
        in_all = np.zeros(4 * len(self), complex)
        np.add.at(in_all, corners, turns[in_corner])
        kept = np.ones(len(owners), np.bool_)
        kept[in_corner] = abs(in_all[corners]) > _ON_EDGE
        return type(self)(self.points[kept], offsets_of(kept)[self.ring_offsets], self.offsets).bounds()

    def rasterize(self, height: int, width: int) -> NDArray[np.bool_]:
        """Return (objects, height, width) masks of the pixels whose centres are inside."""
        (x, y), following = self.points.T, self._following()
        first, last = np.ceil(np.sort([y, y[following]], axis=0) - 0.5).clip(0, height).astype(np.int64)
        edges = owners_of(packed := offsets_of(last - first))
        rows = np.arange(len(edges)) + (first - packed[:-1])[edges]
        across, down = (self.points[following] - self.points)[edges].T
        columns = np.ceil(x[edges] + (rows + 0.5 - y[edges]) * across / down - 0.5).clip(0, width)
        winding = np.zeros((len(self), height, width + 1), np.int8)
        np.add.at(
            winding, (self.owners()[edges], rows, columns.astype(np.int64)), np.sign(down).astype(np.int8)
        )
        return winding.cumsum(axis=2, dtype=np.int8)[..., :width] != 0

    def _following(self) -> NDArray[np.int64]:
        """Return the place of the next point on each point's ring."""
        following, starts, ends = (
            np.arange(1, len(self.points) + 1),
            self.ring_offsets[:-1],
            self.ring_offsets[1:],
        )
        following[ends[ends > starts] - 1] = starts[ends > starts]
        return following


def trace(mask: NDArray[Any], left: float = 0, top: float = 0) -> list[Points]:
    """Return the rings along the edges of a mask's pixels, which `rasterize` turns into that very mask.

    Parts run clockwise. `left` and `top` place the mask in its image.
    """
    x, y, width, height = cv2.boundingRect(pixels := np.ascontiguousarray(mask != 0).view(np.uint8))
    if not width:
        return []
    # OpenCV follows the centres of the outermost pixels. At twice the size, each of those tells an edge.
    doubled = pixels[y : y + height, x : x + width].repeat(2, axis=0).repeat(2, axis=1)
    contours, _ = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    rings = ((contour[::-1, 0] + 1) // 2 + np.array([x + left, y + top], np.float64) for contour in contours)
    return sorted(
        (ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)] for ring in rings), key=len, reverse=True
    )
