"""Keypoints from the tools in which each is a shape of its own, which must be matched with its object."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detector.tasks import Skeleton

HIDDEN, VISIBLE = 1, 2
"""COCO's visibilities of a point that is labelled."""


class Point(NamedTuple):
    """A named point in an image."""

    name: str
    x: float
    y: float
    visibility: int = VISIBLE
    group: Hashable = None
    """What ties it to a box."""


Pose = Mapping[str, Point]
"""One object's points by their names."""


def match_points(
    points: Sequence[Point], boxes: NDArray[np.float64], groups: Mapping[Hashable, int | None]
) -> tuple[dict[int, Pose], list[str]]:
    """Give an image's points to its (n, 4) boxes: each to that of its group, or else to the only one that holds it.

    Returns the points of each box that has any, and why each of the others has no box.
    """
    claims, reasons = defaultdict[tuple[int, str], list[Point]](list), []
    for point in points:
        place = np.array([point.x, point.y])
        holders = np.flatnonzero(((boxes[:, :2] <= place) & (place <= boxes[:, 2:])).all(axis=1)).tolist()
        owners = [groups[point.group]] if point.group in groups else holders
        if not point.name:
            reasons.append("a point has no name")
        elif len(owners) != 1:
            reasons.append(f"{point.name!r} lies in {len(owners) or 'no'} boxes")
        elif (owner := owners[0]) is None:
            reasons.append(f"the box of {point.name!r} has no class")
        else:
            claims[owner, point.name].append(point)
    poses = defaultdict[int, dict[str, Point]](dict)
    for (box, name), found in claims.items():
        if len(found := [point for point in found if point.group in groups] or found) == 1:
            poses[box][name] = found[0]
        others = len(claims[box, name]) - (name in poses.get(box, ()))
        reasons += [f"one box would have {name!r} more than once"] * others
    return dict(poses), reasons


def skeleton_of(poses: Sequence[Pose]) -> Skeleton:
    """Return the names in use: numbers in their order, and others as the most complete object has them."""
    names = [*dict.fromkeys(name for pose in sorted(poses, key=len, reverse=True) for name in pose)]
    return Skeleton.of(
        sorted(names, key=lambda name: (len(name), name)) if "".join(names).isdecimal() else names
    )


def pack_poses(poses: Sequence[Pose], skeleton: Skeleton) -> NDArray[np.float64]:
    """Return the (objects, points, 3) keypoints."""
    keypoints = np.zeros((len(poses), len(skeleton), 3))
    place = {name: i for i, name in enumerate(skeleton.names)}
    for row, pose in zip(keypoints, poses, strict=True):
        for name, point in pose.items():
            row[place[name]] = point.x, point.y, point.visibility
    return keypoints
