"""Scores of rotated boxes, keypoints and masks."""

from dataclasses import replace

import numpy as np
import pytest

from detector.datasets.index import to_xywh
from detector.evaluation import explain_zero_ap, score
from detector.evaluation.analysis.analyze import NOTHING, Analysis
from detector.evaluation.analysis.bootstrap import weighted_ap
from detector.evaluation.analysis.matching import Matcher
from detector.evaluation.classes import class_groups
from detector.evaluation.results import flatten
from detector.structures import Detections
from detector.tasks import BOXES, Mask
from tests.evaluation.shapes import SKELETON, TASKS, as_coco, by_pycocotools, detected, labelled, random_scene

both_scorers = pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
each_task = pytest.mark.parametrize("task", TASKS)

SLANTED, CROSSED, ASIDE = (
    [100, 100, 120, 20, np.pi / 4],
    [100, 100, 120, 20, -np.pi / 4],
    [210, 200, 40, 30, 0.3],
)


@both_scorers
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("task", "kind"), [("keypoints", "keypoints"), ("masks", "segm")])
def test_every_metric_equals_that_of_pycocotools(task, kind, seed, scorer):
    index, detections = random_scene(task, seed)
    results = [
        {"image_id": image, "category_id": int(label), "score": confidence}
        | (
            {"segmentation": shape.to_rle()}
            if kind == "segm"
            else {"keypoints": [*shape.ravel()], "bbox": [*box]}
        )
        for image, found in enumerate(detections)
        for box, confidence, label, shape in zip(
            to_xywh(found.boxes), found.scores, found.labels, found.shapes, strict=True
        )
    ]
    expected = by_pycocotools(as_coco(index), results, kind, SKELETON.sigmas)
    assert 0 < expected[0] < 1
    assert score(index, detections, scorer=scorer).stats == pytest.approx(expected, abs=1e-12)


@both_scorers
def test_rotated_boxes_that_stand_upright_score_as_boxes_do(scorer):
    index, detections = random_scene("rotated", 0)
    upright = np.array([1, 1, 1, 1, 0])
    images = [
        (index.task.shapes(index, rows) * upright, index.labels[rows], {"crowd": index.crowd[rows]})
        for rows in map(index.rows, range(len(index)))
    ]
    index = labelled("rotated", *images)
    detections = [
        detected("rotated", each.rotated * upright, each.scores, each.labels) for each in detections
    ]
    expected = score(index.for_task(BOXES), detections).stats
    assert 0 < expected[0] < 1
    assert score(index, detections, scorer=scorer).stats == pytest.approx(expected, abs=1e-12)


@each_task
@both_scorers
def test_a_wrong_shape_in_the_right_box_counts_only_as_a_box(task, scorer):
    scores = score(labelled(task, ([SLANTED], 0, {})), [detected(task, [CROSSED])], scorer=scorer, voc=True)
    assert scores.ap == 0
    assert scores.box_ap == pytest.approx(1)
    assert scores.voc_all_point.mean == 1
    assert "VOC all-point (boxes)" in scores.table()
    assert "Box AP: 1.0000" in scores.table()
    assert scores.task.ap_name in scores.table()


@each_task
def test_the_box_ap_is_what_boxes_alone_score(task):
    index, detections = random_scene(task, 1)
    boxes = score(index.for_task(BOXES), detections)
    assert score(index, detections).box_ap == boxes.ap == boxes.box_ap


@both_scorers
@pytest.mark.parametrize("task", ["keypoints", "masks"])
@pytest.mark.parametrize(
    "found", [[SLANTED], [np.add(ASIDE, [4, 0, 0, 0, 0]), SLANTED]], ids=["missed", "found"]
)
def test_an_object_with_only_a_box_is_ignored(task, found, scorer):
    whole = labelled(task, ([SLANTED, ASIDE], 0, {}))
    if task == "masks":
        index = replace(whole, outlines=whole.outlines.keep_rings(np.array([True, False])))
    else:
        index = replace(whole, keypoints=whole.keypoints * [[[1]], [[0]]])
    assert score(index, [detected(task, found)], scorer=scorer).ap == pytest.approx(1)


@pytest.mark.parametrize(("objects", "cap"), [(20, 20), (21, 100)])
def test_the_cap_for_keypoints_rises_if_the_labels_need_it(objects, cap):
    rotated = [[12 * i + 6, 50, 10, 8, 0] for i in range(objects)]
    scores = score(labelled("keypoints", (rotated, 0, {})), [detected("keypoints", rotated)])
    assert scores.max_detections == cap
    assert scores.ap == pytest.approx(1)


@each_task
@both_scorers
def test_no_detections_score_zero(task, scorer):
    nothing = Detections(np.empty((0, 4)), np.empty(0), np.empty(0, int))
    assert score(labelled(task, ([SLANTED], 0, {})), [nothing], scorer=scorer).ap == 0


@pytest.mark.parametrize("task", ["rotated", "keypoints"])
def test_shapes_that_are_not_finite_are_left_out(task):
    found = detected(task, [ASIDE, SLANTED])
    found.shapes[0] = np.nan
    assert score(labelled(task, ([SLANTED], 0, {})), [found]).ap == pytest.approx(1)


def test_detections_that_do_not_fit_the_task_are_refused():
    index, found = labelled("masks", ([SLANTED], 0, {})), detected("masks", [SLANTED])
    with pytest.raises(ValueError, match="task=masks"):
        score(index, [replace(found, masks=None)])
    with pytest.raises(ValueError, match=r"\(240, 260\).*\(8, 8\)"):
        score(index, [replace(found, masks=np.array([Mask.from_array(np.ones((8, 8)))]))])


@each_task
def test_precision_recall_and_errors_go_by_the_shapes(task):
    index = labelled(task, ([SLANTED, ASIDE], 0, {}))
    analysis = Analysis(index, [detected(task, [CROSSED, ASIDE])], 100)
    assert analysis.confusion() == {(0, 0): 1, (NOTHING, 0): 1, (0, NOTHING): 1}


@each_task
def test_the_interval_is_around_the_ap_of_the_task(task):
    index, detections = random_scene(task, 2)
    scores, weights = score(index, detections), np.ones((1, len(index)), np.uint16)
    matcher = Matcher(index, flatten(index, detections), scores.max_detections)
    assert weighted_ap(matcher, weights) == pytest.approx([scores.ap])


@each_task
def test_an_ap_of_0_with_good_boxes_is_put_down_to_the_shapes(task):
    [cause] = explain_zero_ap(labelled(task, ([SLANTED], 0, {})), [detected(task, [CROSSED])])
    assert f"task={task}" in cause


@pytest.mark.parametrize(("other", "groups"), [(CROSSED, None), (SLANTED, (0, 1))])
def test_classes_share_objects_only_if_their_rotated_boxes_coincide(other, groups):
    index = labelled("rotated", *[([SLANTED, other], [0, 1], {})] * 3)
    assert class_groups([index], index.classes) == groups
