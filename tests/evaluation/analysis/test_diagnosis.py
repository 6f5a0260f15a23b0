"""Each mistake is made on purpose, and must be the one that is named."""

import numpy as np
import pytest

from detector.datasets.index import Index, Record
from detector.evaluation import explain_zero_ap, score
from detector.evaluation.analysis.diagnosis import explain_class_order
from detector.structures import Detections


@pytest.fixture(scope="module")
def index():
    random = np.random.default_rng(0)
    records = []
    for _ in range(30):
        size = random.integers(600, 2000, 2)
        corners = random.uniform(0.2, 0.8, (3, 2)) * size[::-1]
        boxes = np.hstack([corners, corners + random.uniform(40, 90, (3, 2))])
        records.append(Record("a.jpg", tuple(size), boxes, random.integers(0, 3, 3)))
    return Index.from_records(["cat", "dog", "eel"], records)


def detect(index, move=lambda boxes, extent: boxes, shift=0, keep=3):
    """The true boxes, changed by `move`, which is also given each coordinate's extent."""
    return [
        Detections(
            move(index.boxes[index.rows(i)], np.tile(index.sizes[i, ::-1], 2))[:keep],
            np.full(keep, 0.9),
            (index.labels[index.rows(i)][:keep] + shift) % 3,
        )
        for i in range(len(index))
    ]


def centres(boxes):
    return boxes + np.tile(boxes[:, 2:] - boxes[:, :2], 2) / 2


MISTAKES = {
    "written as corners": lambda boxes, _: np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
    "from their centres": lambda boxes, _: centres(boxes),
    "are fractions": lambda boxes, extent: boxes / extent,
    "YOLO's centres": lambda boxes, extent: centres(boxes) / extent,
    "x and y swapped": lambda boxes, _: boxes[:, [1, 0, 3, 2]],
    "scaled by about 0.5": lambda boxes, _: boxes / 2,
    "network input of about 416": lambda boxes, extent: boxes * 416 / extent.max(),
    "NaN or infinite": lambda boxes, _: boxes * np.nan,
    "no change of format or scale": lambda boxes, extent: (extent - boxes)[:, [2, 3, 0, 1]],
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_misplaced_boxes(index, cause):
    detections = detect(index, MISTAKES[cause])
    assert score(index, detections).ap < 0.01
    (explanation,) = explain_zero_ap(index, detections)
    assert cause in explanation


def test_right_places_with_wrong_classes(index):
    (explanation,) = explain_zero_ap(index, detect(index, shift=1))
    assert "'cat' as 'dog'" in explanation
    assert "'eel' as 'cat'" in explanation


def test_the_threshold_and_a_short_run_are_blamed(index):
    threshold, short = explain_zero_ap(index, detect(index, keep=0), confidence=0.01, steps=40)
    assert "threshold of 0.01" in threshold
    assert "only 40 steps" in short


@pytest.mark.parametrize(
    ("steps", "pretrained", "longer", "released"),
    [(40, False, True, True), (500, False, True, True), (50_000, False, False, False),
     (40, True, True, False), (500, True, False, False)],
)  # fmt: skip
def test_advice_fits_the_run(index, steps, pretrained, longer, released):
    advice = " ".join(explain_zero_ap(index, detect(index, keep=0), steps=steps, pretrained=pretrained))
    assert ("Train for longer" in advice) == longer
    assert ("released weights" in advice) == released
    assert ("first_batch.jpg" in advice) != longer


def test_a_split_without_boxes(index):
    empty = index.keep_boxes(np.zeros(len(index.boxes), bool))
    (explanation,) = explain_zero_ap(empty, detect(index))
    assert "no boxes to find" in explanation


def test_another_class_order_is_named_only_where_it_helps(index):
    def advice(detections):
        return explain_class_order(index, detections, score(index, detections).ap)

    assert advice(detect(index, shift=1)).endswith("1.000 instead of 0.000. Give `names` as eel,cat,dog")
    assert advice(detect(index)) is None
    assert advice(detect(index, keep=0)) is None
    assert advice(detect(index, lambda boxes, extent: boxes + 200, shift=1)) is None
