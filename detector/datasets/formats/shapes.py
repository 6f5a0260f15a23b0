"""The upright boxes around the other shapes that people draw. Angles are in radians."""

import math
from collections.abc import Sequence

Corners = list[float]
"""x1, y1, x2, y2."""


def around_points(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    """Return the box around a polygon. It is not finite if any point is not."""
    if not xs or not ys or not math.isfinite(sum(xs) + sum(ys)):
        return [math.nan] * 4
    return [min(xs), min(ys), max(xs), max(ys)]


def around_centre(x: float, y: float, width: float, height: float) -> Corners:
    """Return the corners of a box that is given by its centre and size."""
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def around_rotated(corners: Sequence[float], angle: float) -> Corners:
    """Return the box around one that is rotated about its centre."""
    if not angle:
        return list(corners)
    x1, y1, x2, y2 = corners
    cos, sin = map(abs, cos_sin(angle))
    width, height = abs(x2 - x1), abs(y2 - y1)
    return around_centre((x1 + x2) / 2, (y1 + y2) / 2, width * cos + height * sin, width * sin + height * cos)


def around_ellipse(x: float, y: float, x_radius: float, y_radius: float, angle: float = 0.0) -> Corners:
    """Return the box around an ellipse that is rotated about its centre."""
    cos, sin = cos_sin(angle)
    across, down = math.hypot(x_radius * cos, y_radius * sin), math.hypot(x_radius * sin, y_radius * cos)
    return around_centre(x, y, 2 * across, 2 * down)


def cos_sin(angle: float) -> tuple[float, float]:
    """Return an angle's cosine and sine, which are NaN where `math` would raise."""
    return (math.cos(angle), math.sin(angle)) if math.isfinite(angle) else (math.nan, math.nan)
