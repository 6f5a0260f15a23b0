"""Active learning: choosing the images that are most worth labelling.

Ranking by the single most uncertain box picks odd images with little in them. So uncertainty is summed over an
image's boxes, and then spread over the classes and over scenes that look different.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import cv2
import numpy as np
from loguru import logger
from numpy.typing import NDArray

from detector.checkpoint.info import Lineage
from detector.datasets.analysis.near_duplicates import Signature, are_near_duplicates, signature
from detector.datasets.images.digests import digest_of
from detector.errors import DataError
from detector.images import Image
from detector.inference.frames import Prediction
from detector.inference.inputs import Input
from detector.inference.prelabels import file_content
from detector.structures import Detections

SELECTION_CONFIDENCE = 0.05
"""The confidence threshold to detect at: the objects that a model nearly misses score far below the usual one."""

_THUMBNAIL, _SURE_CHANGE = 96, 8
"""Where one pixel of a thumbnail differs by so many grey levels, something has come, gone or moved."""


def select_inputs(
    predictions: Iterable[Prediction], count: int, lineage: Lineage | None = None
) -> list[Input]:
    """Return the inputs that hold the `count` images most worth labelling, best first.

    Those in the model's `lineage` have labels already. Videos are narrowed to the chosen frames. No pixels are kept,
    so these are read again to be written.
    """
    digests = lineage.trained | lineage.validated if lineage else frozenset()
    places, detections, signatures, thumbnails, known = [], [], [], [], []
    for position, prediction in enumerate(predictions):
        places.append((prediction.source, prediction.number))
        detections.append(prediction.detections)
        signatures.append(signature(prediction.image))
        thumbnails.append(_thumbnail(prediction.image))
        if digests and digest_of(file_content(prediction)) in digests:
            known.append(position)
    chosen = select(detections, signatures, count, thumbnails, known)
    if known and not chosen:
        raise DataError("The model was trained or validated on all these images. Give --select new ones.")
    if known:
        logger.info(f"Skipped {len(known):,} images that the model was trained or validated on.")
    why = ": the rest are near-duplicates" if len(chosen) < min(count, len(places) - len(known)) else ""
    logger.info(f"Selected {'only ' if why else ''}{len(chosen):,} of {len(places):,} images{why}.")
    frames: dict[Input, set[int]] = defaultdict(set)
    for source, number in (places[position] for position in chosen):
        frames[source].add(number or 0)
    return [replace(source, frames=frozenset(numbers)) for source, numbers in frames.items()]


def select(
    detections: Sequence[Detections],
    signatures: Sequence[Signature],
    count: int,
    thumbnails: Sequence[Image] = (),
    known: Sequence[int] = (),
) -> list[int]:
    """Return the positions of the `count` images most worth labelling, best first, none of them `known`.

    Each image has its detections down to `SELECTION_CONFIDENCE`, and its `near_duplicates.signature`. New scenes
    come first. Then come near-duplicates of the chosen and the known in whose `thumbnails` something has changed, as
    in a fixed camera's frames. Mere copies are left out, so there may be fewer than `count`.

    Each step takes the image that adds most to the sum over classes of log(1 + the uncertainty chosen so far):
    mAP weighs all classes alike, and a class gains less from each further example. That gain shrinks with the
    image's likeness to those already chosen.
    """
    if not detections:
        return []
    per_image = [class_uncertainty(found) for found in detections]
    labels, uncertainty = (np.concatenate(column) for column in zip(*per_image, strict=True))
    owners = np.repeat(np.arange(len(per_image)), [len(classes) for classes, _ in per_image])
    looks = np.stack(signatures)

    chosen: list[int] = []
    covered, likeness = np.zeros(labels.max(initial=0) + 1), np.zeros(len(looks))
    taken, taken_looks = list(known), looks[list(known)]

    def is_new(image: int, of_any_scene: bool) -> bool:
        alike = np.flatnonzero(are_near_duplicates(taken_looks, looks[image]))
        if not of_any_scene:
            return not len(alike)
        return all(_has_changed(thumbnails[image], thumbnails[taken[other]]) for other in alike)

    for of_any_scene in (False, True) if thumbnails else (False,):
        available = np.ones(len(looks), np.bool_)
        available[taken] = False
        while len(chosen) < count and available.any():
            gains = np.bincount(owners, np.log1p(uncertainty / (1 + covered[labels])), minlength=len(looks))
            # The small constant lets likeness decide among images in which nothing was detected.
            ranked = np.argsort(-(gains + 1e-9) * (1 - likeness), kind="stable")
            for best in ranked[available[ranked]].tolist():
                available[best] = False
                if is_new(best, of_any_scene):
                    chosen.append(best)
                    taken, taken_looks = [*taken, best], np.vstack([taken_looks, looks[best]])
                    covered[labels[owners == best]] += uncertainty[owners == best]
                    likeness = np.maximum(likeness, looks @ looks[best])
                    break
    return chosen


def _thumbnail(image: Image) -> Image:
    """It is blurred, so that resampling and compression leave no trace."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    small = cv2.resize(grey, (_THUMBNAIL, _THUMBNAIL), interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.GaussianBlur(small, (3, 3), 0))


def _has_changed(first: Image, second: Image) -> bool:
    """Whether two thumbnails differ anywhere by more than brightness and contrast.

    A small object leaves only a faint mark. It counts if it stands out from the noise, which is everywhere.
    """
    one, other = first - first.mean(), second - second.mean()
    change = abs(one - other * one.std() / max(other.std(), 1e-6))
    return bool(change.max() > _SURE_CHANGE or change.max() > 2 + 2 * np.quantile(change, 0.99))


def class_uncertainty(found: Detections) -> tuple[NDArray[np.integer], NDArray[np.float64]]:
    """Return the (k,) classes detected in an image, and the (k,) uncertainty about each.

    That is the root of the summed binary entropy of its scores: the objects of one crowd are much alike, so
    fifty of them teach less than fifty in separate images.
    """
    found = found[found.scores >= SELECTION_CONFIDENCE]
    scores = found.scores.astype(np.float64).clip(max=1 - 1e-9)
    entropy = -scores * np.log2(scores) - (1 - scores) * np.log2(1 - scores)
    classes, positions = np.unique(found.labels, return_inverse=True)
    return classes, np.sqrt(np.bincount(positions, entropy))
