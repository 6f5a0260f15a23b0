"""The points that a model finds on each object."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from detector.errors import DataError, some_of

_COCO = {"nose": 0.26, "eye": 0.25, "ear": 0.35, "shoulder": 0.79, "elbow": 0.72, "wrist": 0.62}
_COCO |= {"hip": 1.07, "knee": 0.87, "ankle": 0.89}
"""Ten times the sigmas that COCO measured among its labellers."""
_COCO_NAMES = ("nose", *(f"{side}_{part}" for part in list(_COCO)[1:] for side in ("left", "right")))
_COCO_FLIPS = (0, *(point + step for point in range(1, 17, 2) for step in (1, 0)))
_USUAL_SIGMA = 0.1

_WORD = re.compile(r"left|right|Left|Right|[A-Z]+(?![a-z])|[A-Z]?(?:(?!left|right)[a-z])+|\d+|[^\W_]")
_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l", "左": "右", "右": "左"}


@dataclass(frozen=True)
class Skeleton:
    """The names of an object's keypoints, and what else is known of them."""

    names: tuple[str, ...]
    """Points that have none are numbered from 0."""
    edges: tuple[tuple[int, int], ...] = ()
    """The pairs of points that are drawn with a line between them."""
    flips: tuple[int, ...] | None = None
    """The point that each becomes in a mirror, or None if that is not known."""
    sigmas: tuple[float, ...] = ()
    """How far each point may be off in OKS, as a share of the object's size."""

    @classmethod
    def of(
        cls,
        names: int | Sequence[str],
        edges: Sequence[Sequence[int]] = (),
        flips: Sequence[int] | None = None,
    ) -> Self:
        """Return the skeleton with these names, or so many points. The names stand in for `flips` where they can.

        COCO's 17 points are known by their names or their `flips`. Raises `DataError` if the parts do not fit.
        """
        names = _numbered(names) if isinstance(names, int) else tuple(names)
        flips, points = None if flips is None else tuple(flips), range(len(names))
        if len(set(names)) < len(names):
            raise DataError(f"Two keypoints have one name, among {some_of(names, 20)}. Give each its own.")
        if flips is not None and not (
            sorted(flips) == [*points] and all(flips[flips[i]] == i for i in points)
        ):
            raise DataError(
                f"flip_idx is {[*flips]}, but must give each of the {len(names)} keypoints, from 0, the one that it "
                "trades places with in a mirror, or itself."
            )
        if flips == _COCO_FLIPS and names == _numbered(len(names)):
            names = _COCO_NAMES
        words = [tuple(word.lower() for word in _WORD.findall(name)) for name in names]
        parts = ["".join(word for word in each if word not in _SIDES) for each in words]
        is_cocos = sorted(parts) == sorted(name.rpartition("_")[2] for name in _COCO_NAMES)
        return cls(
            names,
            edges=tuple((a, b) for a, b in edges if a in points and b in points),
            flips=flips or _mirrored(words),
            sigmas=tuple(_COCO[part] / 10 if is_cocos else _USUAL_SIGMA for part in parts),
        )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Read its fields as a file holds them. JSON has turned their tuples into lists."""
        edges, flips = tuple((a, b) for a, b in stored["edges"]), stored["flips"] and tuple(stored["flips"])
        return cls(tuple(stored["names"]), edges, flips, tuple(stored["sigmas"]))

    @classmethod
    def join(cls, skeletons: Sequence[Self]) -> Self:
        """Return the points of all, matched by name, in order of appearance."""
        named = [each for each in skeletons if each.is_named] or skeletons[:1]
        names = [*dict.fromkeys(name for each in named for name in each.names)]
        edges, flips = dict[tuple[int, int], None](), dict[int, int]()
        for each in skeletons:
            places = each.places_in(names)
            edges |= {(places[a], places[b]): None for a, b in each.edges}
            flips |= {places[a]: places[b] for a, b in enumerate(each.flips or ())}
        is_known = all(flips.get(flips.get(i, -1)) == i for i in range(len(names)))
        return cls.of(names, [*edges], [flips[i] for i in range(len(names))] if is_known else None)

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        return f"{len(self)} keypoints" + (f" ({some_of(self.names, 5)})" if self.is_named else "")

    @property
    def is_named(self) -> bool:
        """Whether its points have names, and not just numbers."""
        return self.names != _numbered(len(self))

    def places_in(self, names: Sequence[str]) -> list[int]:
        """Return where each point is among `names`: by name or, if either side has none, in the same place."""
        if self.is_named and tuple(names) != _numbered(len(names)):
            if set(self.names) <= set(names):
                return [names.index(name) for name in self.names]
        elif len(names) == len(self):
            return [*range(len(self))]
        raise DataError(f"The {self} are not those of the skeleton with {Skeleton(tuple(names))}.")

    def with_settings(self, flip_idx: Sequence[int], sigmas: Sequence[float]) -> Self:
        """Return it with the settings `flip_idx` and `keypoint_sigmas`, where they are given."""
        if len(sigmas) not in (0, 1, len(self)):
            raise DataError(f"keypoint_sigmas needs a value for each of the {self}, or just one for all.")
        flipped = self.of(self.names, self.edges, flip_idx) if flip_idx else self
        # It may show them to be COCO's.
        usual = self.sigmas if flipped.names == self.names else flipped.sigmas
        return replace(flipped, sigmas=(tuple(sigmas) * len(self))[: len(self)] or usual)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _mirrored(names: list[tuple[str, ...]]) -> tuple[int, ...] | None:
    """Pair the names that differ by their side. Without a pair nothing says that the points have no sides."""
    others = [tuple(_SIDES.get(word, word) for word in words) for words in names]
    if others == names or sorted(others) != sorted(set(names)):
        return None
    return tuple(map(names.index, others))
