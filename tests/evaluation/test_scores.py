"""Scores for cases small enough to work out on paper."""

import json
import subprocess
import sys

import numpy as np
import pytest

from detector.datasets.index import Index, Record
from detector.errors import SettingError
from detector.evaluation import score, warn_about_cap
from detector.structures import Detections
from tests.evaluation.scenes import NOWHERE, A, B, one_image

both_scorers = pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])


def ranked(*boxes, labels=0):
    """Detections in falling order of confidence."""
    scores = np.linspace(0.9, 0.1, len(boxes))
    return Detections(np.array(boxes, np.float32).reshape(-1, 4), scores, np.full(len(boxes), labels))


@both_scorers
def test_a_false_positive_between_two_true_ones(scorer):
    # Precision is 1 up to a recall of 1/2 (51 of COCO's 101 levels, 6 of VOC's 11) and 2/3 beyond.
    scores = score(one_image([A, B]), [ranked(A, NOWHERE, B)], scorer=scorer, voc=True)
    ap = (51 + 50 * 2 / 3) / 101
    assert scores.stats == pytest.approx([ap, ap, ap, -1, ap, -1, 0.5, 1, 1, -1, 1, -1])
    assert scores.per_class == {"cat": pytest.approx(ap), "dog": None}
    assert scores.per_class_ar == {"cat": 1, "dog": None}
    assert scores.voc_11_point.mean == pytest.approx((6 + 5 * 2 / 3) / 11)
    assert scores.voc_all_point.per_class == {"cat": pytest.approx((1 + 2 / 3) / 2), "dog": None}


@both_scorers
def test_a_loose_box_counts_at_the_thresholds_that_it_passes(scorer):
    scores = score(one_image([[0, 0, 100, 100]]), [ranked([0, 0, 100, 62])], scorer=scorer)
    assert scores.stats[:3] == pytest.approx([0.3, 1, 0])


@both_scorers
def test_no_detections_score_zero_in_silence(scorer, capfd):
    scores = score(one_image([A]), [ranked()], scorer=scorer, voc=True)
    assert scores.ap == 0
    assert scores.ap50 == 0
    assert scores.voc_all_point.mean == 0
    assert capfd.readouterr() == ("", "")


@both_scorers
def test_no_ground_truth_leaves_every_metric_undefined(scorer):
    scores = score(one_image([]), [ranked(A)], scorer=scorer, voc=True)
    assert scores.stats == (-1,) * 12
    assert scores.voc_11_point.mean is None


@both_scorers
@pytest.mark.parametrize("ids", [[0, 1], ["b", "a"], [2**70, -3], [7, 7], [1, "1"]])
def test_perfect_detections_score_one_whatever_the_ids(scorer, ids):
    records = [Record("a.jpg", (500, 500), [A], [0], ids[0]), Record("b.jpg", (500, 500), [B], [1], ids[1])]
    index = Index.from_records(["cat", "dog"], records, category_ids=[0, 2**40])
    assert score(index, [ranked(A), ranked(B, labels=1)], scorer=scorer).ap == pytest.approx(1)
    assert score(index, [ranked(B, labels=1), ranked(A)], scorer=scorer).ap == 0


@both_scorers
@pytest.mark.parametrize("found", [[A], [B, A]], ids=["missed", "found"])
def test_a_difficult_box_is_ignored(scorer, found):
    scores = score(one_image([A, B], difficult=[False, True]), [ranked(*found)], scorer=scorer, voc=True)
    assert scores.ap == pytest.approx(1)
    assert scores.voc_11_point.mean == pytest.approx(1)
    assert scores.voc_all_point.mean == pytest.approx(1)


@both_scorers
@pytest.mark.parametrize(("flag", "ap"), [("crowd", 1), ("difficult", 0.5)])
def test_only_inside_a_crowd_is_a_stray_detection_ignored(scorer, flag, ap):
    index = one_image([A, [200, 200, 500, 500]], **{flag: [False, True]})
    assert score(index, [ranked(NOWHERE, A)], scorer=scorer).ap == pytest.approx(ap)


def test_voc_counts_a_second_claim_on_a_box_as_false():
    # The second detection also overlaps the free box enough, which COCO accepts and VOC does not.
    scores = score(one_image([A, [0, 10, 50, 60]]), [ranked(A, [0, 1, 50, 51])], voc=True)
    assert scores.ap50 == pytest.approx(1)
    assert scores.voc_all_point.mean == pytest.approx(0.5)


def test_voc_reaches_a_recall_level_exactly_and_counts_pixels_inclusively():
    boxes = [[10 * n, 0, 10 * n + 3, 3] for n in range(10)]
    halves = [[x1, 0, x2, 1] for x1, _, x2, _ in boxes[:3]]  # 4×2 of 4×4 pixels
    assert score(one_image(boxes), [ranked(*halves)], voc=True).voc_11_point.mean == pytest.approx(4 / 11)


@both_scorers
@pytest.mark.parametrize("cap", [1, 5, 100, 150])
def test_the_cap_limits_recall_and_is_warned_about(scorer, cap, logs):
    boxes = [[3 * n, 0, 3 * n + 2, 2] for n in range(150)]
    index = one_image(boxes)
    scores = score(index, [ranked(*boxes)], scorer=scorer, max_detections=cap)
    assert scores.stats[6:9] == pytest.approx([1 / 150, min(cap, 10) / 150, cap / 150])
    assert scores.ap == pytest.approx(cap / 150, abs=0.01)
    warn_about_cap(index, cap)
    assert ["up to 150 of 'cat' in a.jpg" in message for message in logs] == [True] * (cap < 150)


def test_detections_that_are_not_finite_are_left_out():
    assert score(one_image([A]), [ranked([0, 0, np.inf, np.nan], A)]).ap == pytest.approx(1)


@pytest.mark.parametrize("seed", range(5))
def test_the_scorers_agree(seed):
    random = np.random.default_rng(seed)
    records, detections = [], []
    for image_id in random.permutation(12).tolist():
        count = random.integers(0, 8)
        corners = random.uniform(0, 200, (count, 2))
        boxes = np.hstack([corners, corners + random.uniform(1, 150, (count, 2))])
        labels, (crowd, difficult) = random.integers(0, 3, count), random.random((2, count)) < 0.15
        records.append(Record("a.jpg", (400, 400), boxes, labels, image_id, crowd, difficult))
        rows = random.integers(0, max(count, 1), 3 * count)
        tied_scores = random.integers(1, 5, len(rows)) / 5
        detections.append(
            Detections(boxes[rows] + random.normal(0, 4, (len(rows), 4)), tied_scores, labels[rows])
        )
    index = Index.from_records("abc", records)
    fast, original = (score(index, detections, scorer=scorer) for scorer in ("hotcoco", "pycocotools"))
    assert 0 < fast.ap < 1
    assert fast.stats == pytest.approx(original.stats, abs=1e-12)
    assert fast.per_class == pytest.approx(original.per_class, abs=1e-12)


def test_mistakes_of_the_caller_are_named():
    index = one_image([A])
    with pytest.raises(ValueError, match="each of 1 images, found 2"):
        score(index, [ranked(), ranked()])
    with pytest.raises(ValueError, match="labels from 0 to 1, found 2"):
        score(index, [ranked(A, labels=2)])
    with pytest.raises(SettingError, match="hotcoco and pycocotools"):
        score(index, [ranked()], scorer="fast")
    with pytest.raises(SettingError, match="at least 1"):
        score(index, [ranked()], max_detections=0)


def test_the_table_and_the_json_show_class_names_as_text():
    index = one_image([A, B], [0, 1], classes=["[red]猫", "a\x1b[2Jb", "unused"])
    scores = score(index, [ranked(A)], voc=True)
    assert scores.table().splitlines()[5:] == [
        "Class          AP      AR  VOC 11-point  VOC all-point",
        "[red]猫    1.0000  1.0000        1.0000         1.0000",
        "a\\x1b[2Jb  0.0000  0.0000        0.0000         0.0000",
        "unused          -       -             -              -",
        "(mean)     0.5000  0.5000        0.5000         0.5000",
    ]
    document = json.loads(json.dumps(scores.to_json(), allow_nan=False))
    assert document["stats"][0] == pytest.approx(0.5)
    assert document["per_class"] == {"[red]猫": pytest.approx(1), "a\x1b[2Jb": 0, "unused": None}
    assert document["voc_11_point"]["mean"] == 0.5


def test_scoring_does_not_import_torch():
    check = "import sys, detector.cli.score; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
