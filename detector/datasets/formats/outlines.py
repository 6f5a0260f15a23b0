"""Between the shapes that labelling tools draw and an object's rings. Angles are in radians, clockwise on screen."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from detector.datasets.formats.seams import seamed, unseamed
from detector.datasets.formats.shapes import cos_sin
from detector.images import Size
from detector.polygons import Points, Polygons
from detector.standalone import rotated_from_corners
from detector.tasks.rotated import are_rectangles

Rings = list[Points]
"""One object's outline, as `Polygons` has it."""

_AROUND = np.linspace(0, 2 * np.pi, 64, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_AROUND), np.sin(_AROUND)])
"""It lacks a sixth of a percent of a true circle's area."""
_SIMPLIFIED_BY = 0.004
"""How far a simplified ring may stray, as a share of its object's longer side, if that is more than a pixel."""


def polygon(points: ArrayLike) -> Rings:
    """Return a polygon that was drawn in either direction. Too few points, or infinite ones, outline nothing."""
    flat = np.ravel(points)
    return unseamed([flat.tolist()]).rings(0) if np.isfinite(flat).all() else []


def rectangle(x: float, y: float, width: float, height: float, angle: float, pivot: float = 0.5) -> Rings:
    """Return a rectangle that is rotated about x, y. That is its centre, or with a `pivot` of 0 its first corner."""
    return _placed(np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) - pivot, x, y, width, height, angle)


def ellipse(x: float, y: float, x_radius: float, y_radius: float, angle: float = 0.0) -> Rings:
    """Return a polygon for an ellipse that is rotated about its centre."""
    return _placed(_CIRCLE, x, y, x_radius, y_radius, angle)


def _placed(unit: Points, x: float, y: float, across: float, down: float, angle: float) -> Rings:
    cos, sin = cos_sin(angle)
    with np.errstate(over="ignore", invalid="ignore"):  # Unchecked numbers may hold anything.
        ring = (unit * (across, down)) @ np.array([(cos, sin), (-sin, cos)]) + (x, y)
    return Polygons.pack([[ring]]).clockwise().rings(0)


def as_rotated(rings: Rings) -> list[float] | None:
    """Return the centre, sides and angle of an outline that is one rectangle, turned by 45 degrees at most."""
    if not are_rectangles(Polygons.pack([rings]))[0]:
        return None
    x, y, width, height, angle = rotated_from_corners(rings[0][None])[0].tolist()
    quarters = round(angle / (np.pi / 2))
    return [x, y, *((height, width) if quarters else (width, height)), round(angle - quarters * np.pi / 2, 9)]


def is_polygon(rings: Rings) -> bool:
    """Tell whether an outline is one ring that somebody drew, and not several or the edges of a mask's pixels."""
    if len(rings) != 1:
        return False
    steps = rings[0] - np.roll(rings[0], 1, axis=0)
    return bool(len(steps) <= 4 or (rings[0] % 1).any() or steps.all(axis=1).any())


def as_pixels(rings: Rings, size: Size) -> tuple[int, int, NDArray[np.bool_]]:
    """Return the first column and row that an outline covers in its image, and its pixels from there to the last."""
    outline = Polygons.pack([rings])
    bounds = np.ceil(outline.bounds()[0].clip(0, [*size[::-1]] * 2) - 0.5)
    left, top, right, bottom = bounds.astype(int).tolist()
    return (
        left,
        top,
        replace(outline, points=outline.points - (left, top)).rasterize(bottom - top, right - left)[0],
    )


def without_holes(rings: Rings) -> Rings:
    """Return a ring for each part, which goes around its holes too by way of seams."""
    areas = Polygons.pack([rings]).ring_areas()
    if areas.sum() < 0:
        rings, areas = [ring[::-1] for ring in rings], -areas
    parts = [[rings[i]] for i in np.argsort(areas) if areas[i] >= 0]
    for hole in (ring for ring, area in zip(rings, areas, strict=True) if area < 0):
        next((part for part in parts if _holds(part[0], hole)), parts[-1]).append(hole)
    return [seamed(part) for part in parts[::-1]]


def _holds(part: Points, hole: Points) -> bool:
    return bool((part.min(axis=0) <= hole.min(axis=0)).all() and (hole.max(axis=0) <= part.max(axis=0)).all())


def simplified(rings: Sequence[Points]) -> Rings:
    """Return a mask's rings with few enough points to edit by hand. Specks and pinholes vanish."""
    if not rings:
        return []
    tolerance = max(1.0, _SIMPLIFIED_BY * np.ptp(np.concatenate(rings), axis=0).max())
    fewer = (cv2.approxPolyDP(ring.astype(np.float32), tolerance, closed=True)[:, 0] for ring in rings)
    kept = [ring.astype(np.float64) for ring in fewer if len(ring) >= 3]
    return kept if Polygons.pack([kept]).ring_areas().sum() > 0 else list(rings)
