"""Error analysis, against cases worked out on paper and against the scorer."""

import hotcoco
import numpy as np
import pytest

from detector.datasets.index import Index, Record, to_xywh
from detector.evaluation import score
from detector.evaluation.analysis.analyze import NOTHING, Analysis
from detector.evaluation.analysis.errors import Kind
from tests.evaluation.scenes import NOWHERE, A, B, C, found, one_image, random_scene

CAT, DOG = 0, 1
LOOSE_B = [100, 0, 150, 15]
HALF = 51 / 101
"""The AP of finding half the boxes without a false positive: 51 of COCO's 101 recall levels."""
ONE_FALSE = (51 + 50 * 2 / 3) / 101
"""The AP of a true, a false and a true positive."""


def analyse(index, *detections):
    return Analysis(index, [found(*detections)], max_detections=100)


def counts(analysis):
    return {kind: count for kind in Kind if (count := analysis.errors.count(kind))}


@pytest.mark.parametrize("cap", [2, 100])
@pytest.mark.parametrize("seed", range(4))
def test_the_curves_give_the_ap50_of_the_original_scorer(seed, cap):
    index, detections = random_scene(seed)
    analysis = Analysis(index, detections, cap)
    scores = score(index, detections, scorer="pycocotools", max_detections=cap)
    assert 0 < scores.ap50 < 1
    assert np.nanmean(analysis.curves) == pytest.approx(scores.ap50, abs=1e-12)


@pytest.mark.parametrize(
    ("kind", "detections", "lost"),
    [
        (Kind.CLASS, [(A, CAT, 0.9), (B, DOG, 0.8)], 1 - HALF),
        (Kind.LOCATION, [(A, CAT, 0.9), (LOOSE_B, CAT, 0.8)], 1 - HALF),
        (Kind.DUPLICATE, [(A, CAT, 0.9), (A, CAT, 0.8), (B, CAT, 0.7)], 1 - ONE_FALSE),
        (Kind.BACKGROUND, [(A, CAT, 0.9), (NOWHERE, CAT, 0.8), (B, CAT, 0.7)], 1 - ONE_FALSE),
        (Kind.MISS, [(A, CAT, 0.9)], 1 - HALF),
    ],
)
def test_a_lone_error_costs_all_that_is_lost(kind, detections, lost):
    analysis = analyse(one_image([A, B]), *detections)
    assert counts(analysis) == {kind: 1}
    assert analysis.ap_lost == pytest.approx({**dict.fromkeys(Kind, 0), kind: lost})


def test_a_loose_box_of_the_wrong_class_is_both():
    # The dog's AP is 1/2, behind one false positive; the cat's is 1.
    analysis = analyse(one_image([A, B], [DOG, CAT]), (LOOSE_B, DOG, 0.9), (A, DOG, 0.8), (B, CAT, 0.7))
    assert counts(analysis) == {Kind.BOTH: 1}
    assert analysis.ap_lost[Kind.BOTH] == pytest.approx(0.25)


def test_a_class_that_is_never_detected_loses_its_ap_to_misses():
    assert analyse(one_image([A, B], [CAT, DOG]), (A, CAT, 0.9)).ap_lost[Kind.MISS] == pytest.approx(0.5)
    assert analyse(one_image([A])).ap_lost[Kind.MISS] == 1


def test_errors_agree_with_hotcocos_tide_where_there_are_no_crowds():
    index, detections = random_scene(0, flagged=0)
    analysis = Analysis(index, detections, 100)
    ours = analysis.results
    images = [{"id": i, "height": 0, "width": 0} for i in range(len(index))]
    categories = [{"id": label, "name": name} for label, name in enumerate(index.classes)]
    truth = hotcoco.COCO.from_arrays(
        images, categories, index.owners(), index.labels.astype(int), to_xywh(index.boxes)
    )
    untied = np.linspace(1, 0.1, len(ours))
    results = truth.load_res(np.column_stack([ours.images, to_xywh(ours.boxes), untied, ours.labels]))
    evaluation = hotcoco.COCOeval(truth, results, "bbox")
    evaluation.evaluate()
    tide, names = evaluation.tide_errors(), ["Cls", "Loc", "Both", "Dupe", "Bkg", "Miss"]
    assert counts(analysis) == {kind: tide["counts"][name] for kind, name in zip(Kind, names, strict=True)}
    assert list(analysis.ap_lost.values()) == pytest.approx([tide["delta_ap"][name] for name in names])


def test_the_suggested_threshold_lies_in_the_middle_of_the_best_f1():
    # Keeping 1, 2, 3, 4 and 5 detections gives an F1 of 2/4, 4/5, 4/6, 4/7 and 6/8.
    ranked = zip([A, B, NOWHERE, NOWHERE, C], [CAT] * 5, [0.9, 0.7, 0.41, 0.3, 0.2], strict=True)
    analysis = analyse(one_image([A, B, C]), *ranked)
    sweep = analysis.overall
    assert analysis.threshold == 0.56
    assert sweep.f1[[90, 70, 42, 41, 30, 20, 0]] == pytest.approx(
        [2 / 4, 4 / 5, 4 / 5, 4 / 6, 4 / 7, 6 / 8, 6 / 8]
    )
    assert sweep.precision[56] == pytest.approx(1)
    assert sweep.recall[56] == pytest.approx(2 / 3)
    assert analysis.confusion() == {(CAT, CAT): 2, (CAT, NOTHING): 1}


def test_no_threshold_is_suggested_below_the_scores_that_were_seen():
    assert analyse(one_image([A, B]), (A, CAT, 0.9), (B, CAT, 0.705)).threshold == 0.7


def test_confusion_prefers_the_right_class_and_counts_each_box_once():
    index = one_image([A, B, C])
    analysis = analyse(index, (A, DOG, 0.9), (B, DOG, 0.8), (B, DOG, 0.7), (A, CAT, 0.6))
    assert analysis.confusion() == {(CAT, CAT): 1, (CAT, DOG): 1, (NOTHING, DOG): 2, (CAT, NOTHING): 1}


def test_confusion_adds_up_to_the_counts_of_each_class():
    analysis = Analysis(*random_scene(1), 100)
    confusion = analysis.confusion()
    for label, (sweep, level) in enumerate(zip(analysis.by_class, analysis.levels, strict=True)):
        assert confusion[label, label] == sweep.true_positives[level]
        assert sum(n for (true, _), n in confusion.items() if true == label) == sweep.boxes
        assert (
            sum(n for (_, seen), n in confusion.items() if seen == label)
            == (sweep.true_positives + sweep.false_positives)[level]
        )


@pytest.mark.parametrize(("flag", "false"), [("crowd", 0), ("difficult", 1)])
def test_crowds_and_difficult_boxes_are_ignored(flag, false):
    large = [200, 200, 500, 500]
    index = one_image([A, B, large], **{flag: [False, True, True]})
    analysis = analyse(index, (large, CAT, 0.9), (NOWHERE, CAT, 0.8), (A, CAT, 0.7))
    assert analysis.by_image().tolist() == [[1, false, 0]]
    assert analysis.confusion().total() == 1 + false
    assert counts(analysis) == ({Kind.BACKGROUND: 1} if false else {})


def test_the_worst_images_have_the_most_errors_and_flawless_ones_are_left_out():
    index = Index.from_records(
        ["cat"], [Record("a.jpg", (500, 500), boxes, 0) for boxes in ([A], [A, B], [], [A, B, C])]
    )
    hit = (A, CAT, 0.9)
    analysis = Analysis(index, [found(hit), found(hit), found((C, CAT, 0.95)), found(hit)], 100)
    assert analysis.worst_images().tolist() == [3, 2, 1]
