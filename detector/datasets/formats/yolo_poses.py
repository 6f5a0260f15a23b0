"""The keypoints that follow the box in the rows of YOLO's pose labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from detector.datasets.formats.poses import on_one_skeleton
from detector.errors import DataError
from detector.tasks import Skeleton

_MAX_POINTS = 10_000
_MAX_SHARE = 4
"""A coordinate beyond so many times the image's side is in pixels."""


class PoseRow(NamedTuple):
    """The numbers after an object's box, which may be none, and its file and line."""

    values: list[float]
    where: str


class _Stated(msgspec.Struct):
    kpt_shape: tuple[int, int] | None = None
    flip_idx: list[int] | None = None
    kpt_names: dict[str, list[str]] | list[str] = []
    kpt_edges: list[tuple[int, int]] = []


@dataclass(frozen=True)
class Pose:
    """What a `data.yaml` says of keypoints, as it is written: it is checked only when they are wanted."""

    file: str
    settings: Mapping[str, Any]

    @classmethod
    def among(cls, file: str, settings: Mapping[str, Any]) -> Self:
        """Keep those of a file's settings that are about keypoints."""
        return cls(file, {key: settings[key] for key in _Stated.__struct_fields__ if settings.get(key)})

    @property
    def is_stated(self) -> bool:
        """Whether it says that rows are poses."""
        return "kpt_shape" in self.settings

    def keypoints(
        self, rows: Sequence[PoseRow], labels: NDArray[np.int32], classes: Sequence[str]
    ) -> tuple[NDArray[np.float64], Skeleton]:
        """Return the rows' (rows, points, 3) keypoints and their skeleton. A point at (0, 0) or below is unlabelled."""
        try:
            stated = msgspec.convert(self.settings, _Stated, strict=False)
        except msgspec.ValidationError as error:
            raise DataError(f"{self.file}: {error}. Correct it.") from None
        count, numbers = stated.kpt_shape or _shape_of(rows)
        if not (0 < count <= _MAX_POINTS and numbers in (2, 3)):
            raise DataError(f"{self.file}: kpt_shape should be the number of keypoints and then 2 or 3.")
        source = f"kpt_shape in {self.file} asks for" if stated.kpt_shape else "most rows have"
        written = np.zeros((len(rows), count, 3))
        written[..., 2] = 2
        for i, (values, where) in enumerate(rows):
            if len(values) not in (0, count * numbers):
                raise DataError(
                    f"{where} has {len(values)} numbers after its box, but {source} {count} keypoints of "
                    f"{numbers} numbers each. Write zeros for a point that is not labelled."
                )
            if values:
                written[i, :, :numbers] = np.reshape(values, (count, numbers))
        positions = written[..., :2]
        written[(positions == 0).all(axis=2) | (positions < 0).any(axis=2) | (written[..., 2] == 0)] = 0
        if (in_pixels := (np.isfinite(positions) & (positions > _MAX_SHARE)).any(axis=(1, 2))).any():
            raise DataError(
                f"{rows[int(in_pixels.argmax())].where} looks like pixels in its keypoints, where YOLO expects shares "
                "of the image, 0 to 1. Divide by the image's width and height."
            )
        return on_one_skeleton(self._skeletons(stated, count, classes), labels, written, self.file)

    def _skeletons(self, stated: _Stated, count: int, classes: Sequence[str]) -> list[Skeleton]:
        """Return each class's skeleton. One that `kpt_names` leaves out has the names of the first that it has."""
        by_class = stated.kpt_names if isinstance(stated.kpt_names, dict) else {"": stated.kpt_names}
        usual, skeletons = next(iter(by_class.values()), []), []
        for label, name in enumerate(classes):
            names = by_class.get(str(label)) or by_class.get(name) or usual
            if len(names) not in (0, count):
                raise DataError(
                    f"{self.file}: kpt_names has {len(names)} names for {count} keypoints. Correct it."
                )
            try:
                skeletons.append(Skeleton.of(names or count, stated.kpt_edges, stated.flip_idx))
            except DataError as error:
                raise DataError(f"{self.file}: {error}") from None
        return skeletons


def _shape_of(rows: Sequence[PoseRow]) -> tuple[int, int]:
    """Return the `kpt_shape` that most rows have. Where every third number is 0, 1 or 2, it is a visibility."""
    [(length, _)] = Counter(len(row.values) for row in rows if row.values).most_common(1)
    flags = {flag for row in rows if len(row.values) == length for flag in row.values[2::3]}
    numbers = 3 if length % 2 or (length % 3 == 0 and flags <= {0, 1, 2}) else 2
    return max(length // numbers, 1), numbers


def pose_settings(skeleton: Skeleton, classes: int) -> dict[str, Any]:
    """Return the entries of a `data.yaml` for this skeleton. `kpt_edges` is ours, and other programs ignore it."""
    settings = {
        "kpt_shape": [len(skeleton), 3],
        "flip_idx": [*(skeleton.flips or ())],
        "kpt_names": {label: [*skeleton.names] for label in range(classes) if skeleton.is_named},
        "kpt_edges": [[*edge] for edge in skeleton.edges],
    }
    return {key: value for key, value in settings.items() if value}
