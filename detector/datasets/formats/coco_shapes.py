"""The `segmentation` and `keypoints` of COCO's annotations, each read in a pass of its own if it is wanted."""

import json
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from detector.datasets.formats.poses import on_one_skeleton
from detector.datasets.parsing import read_bytes, read_json
from detector.errors import DataError
from detector.images import Size
from detector.polygons import Points, Polygons
from detector.ragged import offsets_of, owners_of
from detector.tasks import Mask, Skeleton
from detector.tasks.rotated import are_rectangles

_CHUNK = 2**14
_MAX_MASK_PIXELS = 2**30
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, msgspec.ValidationError)


def values_of(file: Path, key: str) -> Iterator[Any]:
    """Yield each annotation's value for a key, or None.

    They are decoded one by one: as Python's lists, all of COCO's polygons would take two gigabytes.
    """

    def annotations(value_type: Any, default: Any) -> Any:
        annotation: Any = msgspec.defstruct("Annotation", [(key, value_type, default)], gc=False)
        return msgspec.defstruct("Document", [("annotations", list[annotation] | None, None)])

    try:
        document = msgspec.json.decode(read_bytes(file), type=annotations(msgspec.Raw, msgspec.Raw(b"null")))
    except (ValueError, RecursionError, msgspec.MsgspecError):  # Another encoding, or Python's NaN.
        document = read_json(file, annotations(Any, None), "COCO")
    for annotation in document.annotations or ():
        yield _decoded(value) if isinstance(value := getattr(annotation, key), msgspec.Raw) else value


def _decoded(raw: msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(raw)
    except (msgspec.MsgspecError, UnicodeError):  # A number out of range, or a string that is not UTF-8.
        return json.loads(bytes(raw).decode(errors="replace"))


def read_outlines(
    file: Path, sizes: NDArray[np.int32], wanted: NDArray[np.bool_]
) -> tuple[Polygons, list[int]]:
    """Return the outlines of the `wanted` annotations, none for the others, and the positions of malformed ones.

    `sizes` holds the height and width of each one's image, or zeros.
    """
    rows, parts, malformed = enumerate(values_of(file, "segmentation")), [Polygons.none(0)], []
    while chunk := [*islice(rows, _CHUNK)]:
        objects, traced = [], []
        for i, segmentation in chunk:
            rings = []
            if segmentation and wanted[i]:
                try:
                    rings = _rings(segmentation, sizes[i])
                except _MALFORMED:
                    malformed.append(i)
            objects.append(rings)
            traced += [isinstance(segmentation, dict)] * len(rings)
        outlines = Polygons.pack(objects)
        parts.append(outlines.clockwise(holes=np.array(traced, np.bool_) & (outlines.ring_areas() < 0)))
    return Polygons.join(parts), malformed


def _rings(segmentation: Any, size: NDArray[np.int32]) -> list[Points]:
    if isinstance(segmentation, dict):
        height, width = map(int, segmentation["size"])
        if height * width > _MAX_MASK_PIXELS or (size.all() and [height, width] != size.tolist()):
            raise ValueError("The mask is not of its image's size.")
        counts = msgspec.convert(segmentation["counts"], str | list[int], strict=False)
        return Mask.from_rle({"size": [height, width], "counts": counts}).to_polygons()
    # Some tools write one polygon without the list around it, flat or as pairs.
    is_one = not isinstance(segmentation[0], list) or all(len(part) == 2 for part in segmentation)
    polygons = [segmentation] if is_one else segmentation
    return [np.array(polygon, np.float64).reshape(-1, 2) for polygon in polygons if polygon]


def segmentation_of(outline: Polygons, size: Size, is_crowd: bool) -> list[list[float]] | dict[str, Any]:
    """Return one object's `segmentation`: run-length coded where polygons could not hold it or are not expected."""
    rings = outline.rings(0)
    has_holes = len(set(np.sign(outline.ring_areas()).tolist()) - {0}) > 1
    is_pixels = not (outline.points % 1).any() and all(
        (ring == np.roll(ring, 1, axis=0)).any(axis=1).all() for ring in rings
    )
    if rings and (is_crowd or has_holes or (is_pixels and not are_rectangles(outline)[0])):
        return Mask.from_rings(rings, size).to_rle()
    return [ring.ravel().round(6).tolist() for ring in rings]


def declared_skeleton(names: Any, edges: Any, flips: Any, where: str) -> Skeleton | None:
    """Return the skeleton that a category declares, if any. COCO counts from 1 in the pairs of its `skeleton`."""
    if not names:
        return None
    pairs: list[tuple[int, int]] = []
    with suppress(msgspec.ValidationError):  # They are only drawn.
        pairs = msgspec.convert(edges, list[tuple[int, int]], strict=False)
    first = int(all(map(all, pairs)))  # Some tools count from 0.
    try:
        return Skeleton.of(
            [*map(str, msgspec.convert(names, list[str | int]))],
            [(a - first, b - first) for a, b in pairs],
            msgspec.convert(flips, list[int] | None),
        )
    except msgspec.ValidationError:
        raise DataError(
            f"{where}: keypoints should be a list of names, and flip_idx one of numbers."
        ) from None
    except DataError as error:
        raise DataError(f"{where}: {error}") from None


def read_keypoints(
    file: Path, declared: Sequence[Skeleton | None], labels: NDArray[np.int32]
) -> tuple[NDArray[np.float64], Skeleton] | tuple[None, None]:
    """Return the annotations' keypoints and their skeleton, if the file has any.

    The points of a class that has `declared` none are numbered.
    """
    skeletons, values, counts = list(declared), array("d"), np.zeros(len(labels), np.int64)
    for i, written in enumerate(values_of(file, "keypoints")):
        if not written:
            continue
        try:
            numbers = np.array(written, np.float64).ravel()
        except _MALFORMED:
            raise DataError(
                f"{file}: the keypoints of annotations[{i}] are not numbers. Correct them."
            ) from None
        if not numbers.any():
            continue
        skeleton = skeletons[labels[i]] = skeletons[labels[i]] or Skeleton.of(max(len(numbers) // 3, 1))
        if len(numbers) != 3 * len(skeleton):
            raise DataError(
                f"{file}: the keypoints of annotations[{i}] are {len(numbers)} numbers, but its class has "
                f"{skeleton}. Write x, y and visibility for each, and 0, 0, 0 for one that is not labelled."
            )
        values.frombytes(numbers.tobytes())
        counts[i] = len(skeleton)
    if not any(skeletons):
        return None, None
    padded = np.zeros((len(labels), max(map(len, filter(None, skeletons))), 3))
    owners = owners_of(offsets := offsets_of(counts))
    padded[owners, np.arange(len(owners)) - offsets[owners]] = np.frombuffer(values).reshape(-1, 3)
    return on_one_skeleton(skeletons, labels, padded, str(file))


def skeleton_fields(skeleton: Skeleton) -> dict[str, Any]:
    """Return a category's entries for its keypoints. `flip_idx` is not COCO's, and is added only if it says more."""
    fields = {"keypoints": skeleton.names, "skeleton": [[a + 1, b + 1] for a, b in skeleton.edges]}
    is_implied = skeleton.flips == Skeleton.of(skeleton.names).flips
    return fields if is_implied else fields | {"flip_idx": skeleton.flips}


def keypoint_fields(points: NDArray[np.float64]) -> dict[str, Any]:
    """Return an annotation's entries for its (points, 3) keypoints."""
    rows = [(x, y, int(seen)) if seen else (0, 0, 0) for x, y, seen in points.round(6).tolist()]
    return {
        "keypoints": [value for row in rows for value in row],
        "num_keypoints": int(np.count_nonzero(points[:, 2])),
    }
