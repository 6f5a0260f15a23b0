"""Active learning: choosing the images that are most worth labelling.

Ranking by the single most uncertain box picks odd images with little in them. So uncertainty is summed over an
image's boxes, and then spread over the classes and over scenes that look different.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from detector.datasets.analysis.near_duplicates import Signature, are_near_duplicates, signature
from detector.inference.frames import Prediction
from detector.inference.inputs import Input
from detector.structures import Detections

SELECTION_CONFIDENCE = 0.05
"""The confidence threshold to detect at: the objects that a model nearly misses score far below the usual one."""


def select_inputs(predictions: Iterable[Prediction], count: int) -> list[Input]:
    """Return the inputs that hold the `count` images most worth labelling, best first.

    Videos are narrowed to the chosen frames. No pixels are kept, so these are read again to be written.
    """
    places, detections, signatures = [], [], []
    for prediction in predictions:
        places.append((prediction.source, prediction.number))
        detections.append(prediction.detections)
        signatures.append(signature(prediction.image))
    chosen = select(detections, signatures, count)
    if len(chosen) < min(count, len(places)):
        logger.warning(
            f"Selected only {len(chosen):,} of {len(places):,} images: the rest are near-duplicates."
        )
    else:
        logger.info(f"Selected {len(chosen):,} of {len(places):,} images.")
    frames: dict[Input, set[int]] = defaultdict(set)
    for source, number in (places[position] for position in chosen):
        frames[source].add(number or 0)
    return [replace(source, frames=frozenset(numbers)) for source, numbers in frames.items()]


def select(detections: Sequence[Detections], signatures: Sequence[Signature], count: int) -> list[int]:
    """Return the positions of the `count` images most worth labelling, best first.

    Each image has its detections down to `SELECTION_CONFIDENCE`, and its `near_duplicates.signature`. No two of
    the chosen are near-duplicates, so there may be fewer than `count`.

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
    covered = np.zeros(labels.max(initial=0) + 1)
    likeness, available = np.zeros(len(looks)), np.ones(len(looks), np.bool_)
    while len(chosen) < count and available.any():
        gains = np.bincount(owners, np.log1p(uncertainty / (1 + covered[labels])), minlength=len(looks))
        # The small constant lets likeness decide among images in which nothing was detected.
        best = int(np.where(available, (gains + 1e-9) * (1 - likeness), -np.inf).argmax())
        chosen.append(best)
        covered[labels[owners == best]] += uncertainty[owners == best]
        likeness = np.maximum(likeness, looks @ looks[best])
        available &= ~are_near_duplicates(looks, looks[best])
        available[best] = False
    return chosen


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
