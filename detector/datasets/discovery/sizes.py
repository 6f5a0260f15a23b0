"""Bringing labels in line with images that were resized or turned, by what their sizes and boxes show."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from detector.datasets.discovery.draft import Draft
from detector.datasets.images.decode import Header
from detector.datasets.images.store import same_shape
from detector.datasets.index import Index
from detector.datasets.problems import Kind
from detector.images import Size

_SLACK = 1.02
_MANY_BOXES = 20
_TELLING_SHARE = 0.2


def settle_sizes(draft: Draft, headers: Mapping[int, Header]) -> dict[int, str]:
    """Give the images whose stated size is not that of their turned file their true size, in place.

    Images with the same stated and true sizes have been through the same program, and are judged together.
    Returns what is wrong with those whose boxes cannot be placed.
    """
    index, groups, faults = draft.index, defaultdict[tuple[Size, Size], list[int]](list), {}
    for i, header in headers.items():
        height, width = index.sizes[i].tolist()
        stated, real, stored = (height, width), header.turned_size, (header.height, header.width)
        if not (height and width):
            index.sizes[i] = real
            continue
        if stated == stored or (same_shape(stated, stored) and not same_shape(stated, real)):
            index.apply_exif[i], real = False, stored
        if stated != real:
            groups[stated, real].append(i)
    for (stated, real), images in groups.items():
        sizes = f"stated {stated[1]} × {stated[0]}, really {real[1]} × {real[0]}"
        resized = _resized(draft, images, stated, real) if same_shape(stated, real) else set()
        is_reshaped = not (same_shape(stated, real) or draft.normalized) and (
            _fit_only(index, images, stated, real)
            or (stated != real[::-1] and _fill_only(index, images, stated, real))
        )
        for i in images:
            if is_reshaped and index.rows(i).start < index.rows(i).stop:
                faults[i] = (
                    f"{index.files[i]} was cropped, stretched or turned after it was labelled ({sizes})"
                )
                continue
            if i in resized and not draft.normalized:
                _scale(index, index.rows(i), np.divide(real, stated)[::-1])
            index.sizes[i] = real
            draft.note(
                Kind.RESIZED_IMAGE if i in resized else Kind.WRONG_SIZE, i, f"{index.files[i]}: {sizes}"
            )
    return faults


def settle_orientations(draft: Draft, headers: Mapping[int, Header]) -> None:
    """Let the boxes say, in place, whether the images with an EXIF orientation were labelled as stored or as turned.

    One tool drew them all, so where the boxes that tell agree, that holds for the images whose boxes fit either way.
    A few that disagree with the rest merely overhang.
    """
    index, evidence = draft.index, {}
    for i, header in headers.items():
        fits_turned, fits_stored = (
            _fit(index, i, header.turned_size),
            _fit(index, i, (header.height, header.width)),
        )
        if fits_turned != fits_stored and not draft.normalized:
            evidence[i] = fits_turned
    presumed = {i: bool(index.apply_exif[i]) for i in headers}
    votes = Counter((presumed[i], is_turned) for i, is_turned in evidence.items())
    for i, header in headers.items():
        agree, disagree = votes[presumed[i], presumed[i]], votes[presumed[i], not presumed[i]]
        disagrees = evidence.get(i, presumed[i]) != presumed[i] and disagree >= _TELLING_SHARE * agree
        if disagrees or (disagree and not agree):
            index.apply_exif[i] = not presumed[i]
            index.sizes[i] = (header.height, header.width) if presumed[i] else header.turned_size
        if not (presumed[i] and index.apply_exif[i]):
            kind = Kind.TURNED_IMAGE if index.apply_exif[i] else Kind.UNTURNED_IMAGE
            draft.note(kind, i, f"{index.files[i]}: orientation {header.orientation}")


def _scale(index: Index, rows: slice, scale: NDArray[np.float64]) -> None:
    """Scale these objects, in place, by one factor across and one down."""
    index.boxes[rows] *= np.tile(scale, 2)
    index.areas[rows] *= scale.prod()
    if index.keypoints is not None:
        index.keypoints[rows, :, :2] *= scale
    if (outlines := index.outlines) is not None:
        start, stop = outlines.ring_offsets[outlines.offsets[[rows.start, rows.stop]]]
        outlines.points[start:stop] *= scale


def _resized(draft: Draft, images: Sequence[int], stated: Size, real: Size) -> set[int]:
    """Return those images of one shape whose boxes are for the stated size, and not for the real one."""
    index = draft.index
    if draft.normalized:
        return set(images)
    if _fill_only(index, images, real, stated):  # They have been scaled already.
        return set()
    as_written = {i for i in images if _fit(index, i, real) and not _fit(index, i, stated)}
    labelled = np.count_nonzero(index.offsets[1:][images] > index.offsets[:-1][images])
    return set() if 2 * len(as_written) > labelled else set(images) - as_written


def _fill_only(index: Index, images: Sequence[int], size: Size, other: Size) -> bool:
    """Tell whether many boxes all end just where one size does, which those for a much larger `other` would not."""
    boxes = np.unique(np.concatenate([index.boxes[index.rows(i)] for i in images]), axis=0)
    reach = (boxes[:, :1:-1] / size).max(initial=0)
    return bool(len(boxes) >= _MANY_BOXES and np.divide(size, other).min() <= 0.75 and 0.9 <= reach <= _SLACK)


def _fit_only(index: Index, images: Sequence[int], size: Size, other: Size) -> bool:
    """Tell whether the boxes of a telling share of these images fit one size and not the other."""
    telling = sum(_fit(index, i, size) and not _fit(index, i, other) for i in images)
    return telling >= _TELLING_SHARE * len(images)


def _fit(index: Index, i: int, size: Size) -> bool:
    return not (index.boxes[index.rows(i), :1:-1] > np.multiply(size, _SLACK)).any()
