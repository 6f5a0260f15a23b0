"""Why mAP is 0: each suspicion is tried on the detections, and reported only if it explains them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from detector.boxes import iou, to_corners
from detector.datasets.index import Index, to_xywh
from detector.errors import some_of
from detector.evaluation.coco import ignored_boxes
from detector.evaluation.results import Floats, Ints, flatten
from detector.evaluation.scores import NEARLY_ZERO, score
from detector.structures import Detections
from detector.tasks import BOXES

_FEW_STEPS = 1_000
_FEW_STEPS_TO_FINE_TUNE = 200
_IMAGES_TRIED = 200
_MOST_BOXES = 100
_FORMAT = "A results file holds [x, y, width, height] in pixels, from the top-left corner."
_CONVINCING = 0.3
"""The share of confident detections that must land on a ground-truth box for a suspicion to be named."""


@dataclass(frozen=True)
class _Case:
    """One image's ground-truth boxes, and as many of its most confident detections."""

    size: Floats
    """Width, height, width, height: the extent of each coordinate."""
    ground_truth: Floats
    true_labels: Ints
    boxes: Floats
    labels: Ints


def explain_zero_ap(
    index: Index,
    detections: Sequence[Detections],
    *,
    confidence: float | None = None,
    steps: int | None = None,
    pretrained: bool = False,
) -> list[str]:
    """Return the likely causes of an mAP at or near 0, likeliest first; never empty.

    `confidence` is the confidence threshold that the detections passed, and `steps` how long the model has trained:
    from `pretrained` weights, or from scratch.
    """
    if ignored_boxes(index).all():
        return ["The images have no boxes to find, other than crowds and difficult ones. Check the split."]
    results = flatten(index, detections)
    causes = []
    if results.not_finite:
        causes.append(
            f"{results.not_finite:,} detections are NaN or infinite: the model has diverged. "
            "Lower the learning rate, or train without fp16 mixed precision."
        )
    elif len(results):
        causes += _from_shapes(index, detections) or _from_boxes(index, detections)
    elif confidence is None:
        causes.append("There are no detections at all.")
    else:
        causes.append(
            f"No detection reached the confidence threshold of {confidence:g}. "
            "A lower one (test_conf) shows whether the model has begun to learn."
        )
    if steps is not None and not results.not_finite:
        causes.append(_from_training(steps, pretrained))
    return causes or [
        "The detections are not on the ground truth, and no change of format or scale puts them there. "
        "Check that the model has learned such images, and that labels and ids belong to their images."
    ]


def explain_class_order(index: Index, detections: Sequence[Detections], ap: float) -> str | None:
    """Name the order of the classes that fits the detections, if it scores far more than their `ap`.

    It is for a model that does not name its classes, whose labels were taken for positions in `index.classes`.
    """
    matched = Counter(
        pair for case in _cases(index, detections) for pair in _matched_labels(case, case.boxes)
    )
    meant: dict[int, int] = {}
    for (label, true), _ in matched.most_common():
        if label not in meant and true not in meant.values():
            meant[label] = true
    if all(label == true for label, true in meant.items()):
        return None
    # A label that matched nothing keeps its class if that is free, and else takes the next free one.
    labels, guessed = range(len(index.classes)), len(index.classes) - len(meant)
    meant |= {label: label for label in labels if label not in meant and label not in meant.values()}
    free = iter(sorted(set(labels) - set(meant.values())))
    order = np.array([meant[label] if label in meant else next(free) for label in labels])
    reordered = score(index, [replace(found, labels=order[found.labels]) for found in detections]).ap
    if reordered < 1.25 * ap + 0.02:
        return None
    doubt = f" The places of {guessed} classes that it did not find are guesses." if guessed > 1 else ""
    return (
        f"The model does not name its classes, and seems to number them in another order than the data: AP would be "
        f"{reordered:.3f} instead of {ap:.3f}.{doubt} Give `names` as {','.join(index.classes[i] for i in order)}"
    )


def _from_training(steps: int, pretrained: bool) -> str:
    if pretrained and steps < _FEW_STEPS_TO_FINE_TUNE:
        return (
            f"The model has been fine-tuned for only {steps:,} steps, and new classes need hundreds. "
            "Train for longer."
        )
    if not pretrained and steps < _FEW_STEPS:
        return (
            f"The model has trained for only {steps:,} steps, and from scratch it needs thousands. "
            "Train for longer, or start from released weights with `ckpt` pretrained."
        )
    return (
        f"{steps:,} steps are enough to learn something, so the length of the run is not the cause. Check in "
        "first_batch.jpg that the boxes lie on their objects and are not tiny, and that the training loss fell; "
        "if it did, the validation images or their labels differ from the training ones."
    )


def _from_shapes(index: Index, detections: Sequence[Detections]) -> list[str]:
    task = index.task
    if task == BOXES or (box_ap := score(index.for_task(BOXES), detections).ap) < NEARLY_ZERO:
        return []
    return [
        f"The boxes have an AP of {box_ap:.3f}, but the shapes of task={task.name} do not fit the labels'. A model "
        f'learns them after its boxes. In a results file, "{task.result_key}" must be {task.result_form}.'
    ]


def _from_boxes(index: Index, detections: Sequence[Detections]) -> list[str]:
    cases = list(_cases(index, detections))
    if not cases:
        return ["Every detection is in an image without boxes. Check that the image ids are this split's."]
    as_given = [pair for case in cases for pair in _matched_labels(case, case.boxes)]
    enough = _CONVINCING * sum(len(case.boxes) for case in cases)
    if len(as_given) >= enough:
        return _wrong_classes(as_given, index.classes)
    scales = [max(abs(case.boxes).mean(), 1e-9) / max(abs(case.ground_truth).mean(), 1e-9) for case in cases]
    scale, side = np.median(scales), np.median(np.multiply(scales, [case.size.max() for case in cases]))
    matched = Counter[str]()
    for case in cases:
        for cause, boxes in _repairs(case, float(scale), float(side)).items():
            matched[cause] += len(_matched_labels(case, boxes))
    [(best, count)] = matched.most_common(1)
    return [best] if count >= max(enough, 2 * len(as_given)) else []


def _cases(index: Index, detections: Sequence[Detections]) -> Iterator[_Case]:
    usable = np.flatnonzero((np.diff(index.offsets) > 0) & [len(each) > 0 for each in detections])
    for i in usable[:: len(usable) // _IMAGES_TRIED + 1]:
        found, own = detections[i], index.rows(i)
        best = np.argsort(-found.scores)[: min(own.stop - own.start, _MOST_BOXES)]
        best = best[np.isfinite(found.boxes[best]).all(axis=1)]
        if len(best):
            size = np.tile(index.sizes[i, ::-1], 2).astype(np.float64)
            boxes, labels = found.boxes[best].astype(np.float64), found.labels[best].astype(np.int64)
            yield _Case(size, index.boxes[own], index.labels[own].astype(np.int64), boxes, labels)


def _matched_labels(case: _Case, boxes: Floats) -> list[tuple[int, int]]:
    """Return the detected and true class of each detection that, placed at `boxes`, lies on the ground truth."""
    overlap = iou(boxes[:, None], case.ground_truth)
    matched, true_labels = overlap.max(axis=1) >= 0.5, case.true_labels[overlap.argmax(axis=1)]
    return list(zip(case.labels[matched].tolist(), true_labels[matched].tolist(), strict=True))


def _wrong_classes(matched: list[tuple[int, int]], classes: Sequence[str]) -> list[str]:
    wrong = Counter(pair for pair in matched if pair[0] != pair[1])
    if wrong.total() <= len(matched) / 2:
        return [
            "The most confident detections are mostly right, but there are too few of them. "
            "Check that every image has its detections, and lower the confidence threshold."
        ]
    examples = (f"{classes[true]!r} as {classes[seen]!r}" for (seen, true), _ in wrong.most_common())
    return [
        f"The boxes are in the right places but have the wrong classes: {some_of(examples, 3)}. "
        "Check that the model and the data number their classes in the same order, from the same start."
    ]


def _repairs(case: _Case, scale: float, side: float) -> dict[str, Floats]:
    """Return common mistakes, each with the boxes that undoing it gives.

    `scale` is the typical ratio of detected to true coordinates, and `side` the input size that would explain it.
    """
    boxes, size = case.boxes, case.size
    centred, from_input = to_corners(to_xywh(boxes)), boxes * size.max() / max(side, 1e-9)
    return {
        f"The boxes were written as corners, [x1, y1, x2, y2]. {_FORMAT}": to_xywh(boxes),
        f"The boxes were written from their centres. {_FORMAT}": centred,
        f"The boxes are fractions of the image's size. {_FORMAT}": boxes * size,
        f"The boxes are YOLO's centres and sizes, as fractions of the image's size. {_FORMAT}": centred
        * size,
        f"The boxes have x and y swapped. {_FORMAT}": boxes[:, [1, 0, 3, 2]],
        f"The boxes are scaled by about {scale:.2g}. Give them in the labelled image's pixels.": boxes
        / scale,
        f"The boxes fit a network input of about {side:.0f}. Scale them back to each image.": from_input,
    }
