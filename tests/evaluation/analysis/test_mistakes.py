import numpy as np
import pytest

from detector.datasets.index import Index, Record
from detector.evaluation.analysis.mistakes import find_mistakes
from detector.structures import Detections
from detector.tasks import Skeleton, task_named
from tests.evaluation.scenes import NOWHERE, A, B, found, one_image

CAT, DOG = 0, 1
NEAR_A, LOOSE_A, WIDE_A, LARGE = [2, 0, 52, 50], [0, 0, 50, 90], [0, 0, 150, 50], [200, 200, 500, 500]


def mistakes(index, *detections, **options):
    findings, _ = find_mistakes(index, [found(*detections)], **options)
    return [(each.kind, each.box) for each in findings]


@pytest.mark.parametrize(
    ("boxes", "labels", "detections", "expected"),
    [
        pytest.param([A], CAT, [(NEAR_A, CAT, 0.9), (A, DOG, 0.2)], [], id="right"),
        pytest.param([A], CAT, [(A, DOG, 0.5), (A, CAT, 0.4)], [], id="the model wavers"),
        pytest.param([A], CAT, [(A, DOG, 0.9), (A, CAT, 0.02)], [("class", 0)], id="class"),
        pytest.param([], CAT, [(A, DOG, 0.9), (NEAR_A, CAT, 0.6)], [("missing", None)], id="missing, once"),
        pytest.param([A, B], CAT, [(A, CAT, 0.9)], [("spurious", 1)], id="spurious"),
        pytest.param([A], CAT, [], [("spurious", 0)], id="no detections"),
        pytest.param([NEAR_A, A], CAT, [(A, CAT, 0.9)], [("repeated", 0)], id="repeated"),
        pytest.param([A, A], [DOG, CAT], [(A, CAT, 0.9)], [("repeated", 0)], id="repeated as another class"),
        pytest.param([LOOSE_A], CAT, [(A, CAT, 0.9)], [("loose", 0)], id="loose"),
        pytest.param([WIDE_A], CAT, [(A, CAT, 0.9)], [("loose", 0)], id="too loose to match"),
        pytest.param([LARGE], CAT, [(LARGE, CAT, 0.9), (NOWHERE, CAT, 0.9)], [], id="a part of it"),
        pytest.param(
            [LARGE], CAT, [(LARGE, CAT, 0.9), (NOWHERE, DOG, 0.9)], [("missing", None)], id="in front"
        ),
    ],
)
def test_each_mistake_is_listed_once_with_its_kind(boxes, labels, detections, expected):
    assert mistakes(one_image(boxes, labels), *detections) == expected


def test_what_is_ignored_or_unknown_to_the_model_is_not_doubted():
    index = one_image([A, B, LARGE], [DOG, CAT, CAT], crowd=[0, 0, 1], difficult=[0, 1, 0])
    assert mistakes(index, (NOWHERE, CAT, 0.9), known=np.array([True, False])) == []


def test_classes_that_share_their_objects_are_neither_repeats_nor_rivals():
    index = one_image([A, A, B, B, LARGE], [CAT, DOG, CAT, DOG, CAT])
    detections = [(box, label, 0.9) for box in (A, B, LARGE) for label in (CAT, DOG)]
    assert mistakes(index, *detections) == [("missing", None)]


def test_boxes_of_a_size_that_the_model_always_misses_are_its_own_weakness():
    tiny = [0, 0, 5, 5]
    index = Index.from_records(["cat"], [Record("a.jpg", (500, 500), [tiny, LARGE], CAT)] * 80)
    findings, _ = find_mistakes(index, [found((LARGE, CAT, 0.9))] * 79 + [found()])
    assert [(each.kind, each.box) for each in findings] == [("spurious", 159)]


def test_misplaced_points_in_the_right_box_are_a_loose_label():
    skeleton, points = Skeleton.of(["head", "tail"]), np.array([[[5.0, 5, 2], [45, 45, 2]]])
    detected = Detections(np.array([A], float), np.array([0.9]), np.array([CAT]), keypoints=points)
    records = [Record("a.jpg", (500, 500), [A], CAT, keypoints=each) for each in (points, points[:, ::-1])]
    index = Index.from_records(["cat"], records, skeleton=skeleton).for_task(
        task_named("keypoints", skeleton)
    )
    findings, _ = find_mistakes(index, [detected] * 2)
    assert [(each.kind, each.box) for each in findings] == [("loose", 1)]
