"""Why an AP is 0: each suspicion is tried on the detections, and reported only if it explains them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from detector.datasets.index import Index, to_xywh
from detector.errors import some_of
from detector.evaluation.results import Floats, Rows, counted, flatten, pairwise_iou
from detector.structures import Detections

_FEW_STEPS = 1_000
_IMAGES_TRIED = 200
_MOST_BOXES = 100
_CONVINCING = 0.3
"""The share of confident detections that must land on a true box for a suspicion to be named."""


@dataclass(frozen=True)
class _Case:
    """One image's true boxes, and as many of its most confident detections."""

    size: Floats
    """Width, height, width, height: the extent of each coordinate."""
    truth: Floats
    true_labels: Rows
    boxes: Floats
    labels: Rows


_Repair = Callable[[_Case], Floats]


def explain_zero_ap(
    index: Index,
    detections: Sequence[Detections],
    *,
    confidence: float | None = None,
    steps: int | None = None,
) -> list[str]:
    """The likeliest causes of an AP at or near 0, likeliest first; never empty.

    `confidence` is the threshold that the detections passed, and `steps` how long the model has trained.
    """
    if not counted(index).any():
        return ["The images have no boxes to find, other than crowds and difficult ones. Check the split."]
    found = flatten(index, detections)
    causes = []
    if found.not_finite:
        causes.append(
            f"{found.not_finite:,} detections are NaN or infinite: the model has diverged. "
            "Lower the learning rate, or train without fp16."
        )
    elif len(found):
        causes += _from_boxes(index, detections)
    elif confidence is None:
        causes.append("There are no detections at all.")
    else:
        causes.append(
            f"No detection reached the confidence threshold of {confidence:g}. "
            "A lower one (test_conf, --conf) shows whether the model has begun to learn."
        )
    if steps is not None and steps < _FEW_STEPS:
        causes.append(
            f"The model has trained for only {steps:,} steps, and from scratch it needs thousands. "
            "Train for longer, or start from released weights with -c pretrained."
        )
    return causes or [
        "The detections are not where the true boxes are, and no change of format or scale puts them there. "
        "Check that the model has learned such images, and that labels and ids belong to their images."
    ]


def _from_boxes(index: Index, detections: Sequence[Detections]) -> list[str]:
    cases = list(_cases(index, detections))
    if not cases:
        return ["Every detection is in an image without boxes. Check that the image ids are this split's."]
    as_given = _landings(cases, lambda case: case.boxes)
    enough = _CONVINCING * sum(len(case.boxes) for case in cases)
    if len(as_given) >= enough:
        return _wrong_classes(as_given, index.classes)
    landed = {cause: len(_landings(cases, repair)) for cause, repair in _suspicions(cases).items()}
    best = max(landed, key=landed.__getitem__)
    return [best] if landed[best] >= max(enough, 2 * len(as_given)) else []


def _cases(index: Index, detections: Sequence[Detections]) -> Iterator[_Case]:
    usable = np.flatnonzero((np.diff(index.offsets) > 0) & [len(each) > 0 for each in detections])
    for i in usable[:: len(usable) // _IMAGES_TRIED + 1]:
        found, truth = detections[i], index.rows(i)
        best = np.argsort(-found.scores)[: min(truth.stop - truth.start, _MOST_BOXES)]
        best = best[np.isfinite(found.boxes[best]).all(axis=1)]
        if len(best):
            size = np.tile(index.sizes[i, ::-1], 2).astype(np.float64)
            boxes, labels = found.boxes[best].astype(np.float64), found.labels[best].astype(np.int64)
            yield _Case(size, index.boxes[truth], index.labels[truth].astype(np.int64), boxes, labels)


def _landings(cases: list[_Case], repair: _Repair) -> list[tuple[int, int]]:
    """The detected and the true class of each detection that, once repaired, lies on a true box."""
    pairs: list[tuple[int, int]] = []
    for case in cases:
        overlap = pairwise_iou(repair(case), case.truth)
        landed = overlap.max(axis=1) >= 0.5
        true_labels = case.true_labels[overlap.argmax(axis=1)]
        pairs += zip(case.labels[landed].tolist(), true_labels[landed].tolist(), strict=True)
    return pairs


def _wrong_classes(landings: list[tuple[int, int]], classes: Sequence[str]) -> list[str]:
    wrong = Counter(pair for pair in landings if pair[0] != pair[1])
    if wrong.total() <= len(landings) / 2:
        return [
            "The most confident detections are mostly right, but there are too few of them. "
            "Check that every image has its detections, and lower the confidence threshold."
        ]
    examples = some_of(
        (f"{classes[true]!r} as {classes[seen]!r}" for (seen, true), _ in wrong.most_common()), 3
    )
    return [
        f"The boxes are in the right places but have the wrong classes: {examples}. "
        "Check that the model and the data number their classes in the same order, from the same start."
    ]


def _suspicions(cases: list[_Case]) -> dict[str, _Repair]:
    """Common mistakes, each with the change that would undo it."""

    def from_centres(case: _Case) -> Floats:
        return case.boxes - np.tile(to_xywh(case.boxes)[:, 2:], 2) / 2

    def typical(ratio: Callable[[_Case], float]) -> float:
        return float(np.median([ratio(case) for case in cases]))

    def scale(case: _Case) -> float:
        return float(max(np.abs(case.boxes).mean(), 1e-9) / max(np.abs(case.truth).mean(), 1e-9))

    factor, side = typical(scale), typical(lambda case: scale(case) * case.size.max())
    expected = "A results file holds [x, y, width, height] in pixels, from the top-left corner."
    return {
        f"The boxes were written as corners, [x1, y1, x2, y2]. {expected}": lambda case: to_xywh(case.boxes),
        f"The boxes were written from their centres. {expected}": from_centres,
        f"The boxes are fractions of the image's size. {expected}": lambda case: case.boxes * case.size,
        f"The boxes are YOLO's centres and sizes, as fractions of the image's size. {expected}": (
            lambda case: from_centres(case) * case.size
        ),
        f"The boxes have x and y swapped. {expected}": lambda case: case.boxes[:, [1, 0, 3, 2]],
        f"The boxes are scaled by about {factor:.2g}. Give them in the pixels of the labelled image.": (
            lambda case: case.boxes / factor
        ),
        f"The boxes are sized for a network input of about {side:.0f}. Scale them back to each image.": (
            lambda case: case.boxes * case.size.max() / max(side, 1e-9)
        ),
    }
