import json
from dataclasses import replace

import numpy as np
import pytest

from detector.datasets import load_dataset
from detector.datasets.index import Index, Record, Strings
from detector.errors import SettingError
from detector.evaluation import score, write_results
from detector.evaluation.analysis import bootstrap
from detector.evaluation.analysis.matching import Matcher
from detector.evaluation.results import flatten
from tests.evaluation.scenes import NOWHERE, A, B, found, one_image, random_scene


def weighted_ap(index, detections, weights, cap=100):
    matcher = Matcher(index, flatten(index, detections), cap)
    return bootstrap.weighted_ap(matcher, np.array(weights, np.uint16))


@pytest.mark.parametrize("cap", [2, 100])
@pytest.mark.parametrize("seed", range(4))
def test_without_resampling_it_is_the_scorers_ap(seed, cap):
    index, detections = random_scene(seed)
    expected = score(index, detections, max_detections=cap).ap
    assert weighted_ap(index, detections, [[1] * len(index)], cap) == pytest.approx([expected], abs=1e-12)


@pytest.mark.parametrize(
    ("boxes", "first"),
    [([A, B], [0, 0, 50, 25]), ([A, B], [0, 0, 50, 30]), ([A, B], [50, 0, 0, 50]), ([A, B], [0, 0, 1e6, 1e6]),
     ([[0, 0, 50, 40], [0, 10, 50, 50], B], A)],
    ids=["iou 0.5", "iou 0.6", "inside out", "vast", "equal overlaps"],
)  # fmt: skip
def test_borderline_boxes_are_judged_as_the_scorer_judges_them(boxes, first):
    index, detections = one_image(boxes), [found((first, 0, 0.9), (boxes[0], 0, 0.8), (B, 0, 0.7))]
    assert weighted_ap(index, detections, [[1]]) == pytest.approx([score(index, detections).ap], abs=1e-12)


def test_weights_give_the_ap_of_really_repeating_the_images(monkeypatch):
    monkeypatch.setattr(bootstrap, "_MOST_CELLS", 20)
    index, detections = random_scene(0, images=12, classes=9, tied=False)
    draws = np.random.default_rng(0).integers(12, size=(7, 12))
    expected = [score(index.select(draw), [detections[i] for i in draw]).ap for draw in draws]
    weights = [np.bincount(draw, minlength=12) for draw in draws]
    assert weighted_ap(index, detections, weights) == pytest.approx(expected, abs=1e-12)


def test_the_interval_of_a_share_is_the_binomials():
    # AP is the share of the 100 images in which the box is found: 0.5 ± 1.96 × 0.05.
    index = Index.from_records(["cat"], [Record("a.jpg", (500, 500), [A], 0)] * 100)
    scores = score(index, [found((A, 0, 0.9)), found()] * 50, bootstrap=2000)
    assert scores.ap_interval == pytest.approx((scores.ap - 0.098, scores.ap + 0.098), abs=0.012)


def test_the_interval_repeats_and_holds_the_ap_even_with_rare_classes():
    index, detections = random_scene(0, images=150, classes=60)
    first, second = (score(index, detections, bootstrap=100) for _ in range(2))
    assert first.ap_interval == second.ap_interval
    low, high = first.ap_interval
    assert (low + high) / 2 == pytest.approx(first.ap, abs=(high - low) / 8)


def test_resamples_without_boxes_do_not_count():
    index = Index.from_records(["cat"], [Record("a.jpg", (500, 500), boxes, 0) for boxes in ([A], [])])
    assert score(index, [found((A, 0, 0.9)), found()], bootstrap=100).ap_interval == pytest.approx((1, 1))
    assert score(one_image([]), [found((NOWHERE, 0, 0.9))], bootstrap=100).ap_interval is None


@pytest.mark.parametrize("resamples", [-1, 1, 99, 10**9])
def test_a_useless_number_of_resamples_is_refused(resamples):
    with pytest.raises(SettingError, match="bootstrap must be from 100"):
        score(one_image([A]), [found()], bootstrap=resamples)


def test_the_command_gives_an_interval_only_on_request(cli, shapes, tmp_path):
    index = load_dataset(shapes, splits=["val"]).splits["val"]
    firsts = index.offsets[:-1]
    results, output = tmp_path / "results.json", tmp_path / "scores.json"
    write_results(results, index, [found((index.boxes[i], index.labels[i], 0.9)) for i in firsts])

    assert "interval" not in cli("score", shapes, results, "--json", output).stdout
    assert "ap_interval" not in json.loads(output.read_text())
    printed = cli("score", "--bootstrap", 200, shapes, results, "--json", output).stdout
    scores = json.loads(output.read_text())
    low, high = scores["ap_interval"]
    assert low < scores["stats"][0] < high
    assert f"95% interval of AP: {low:.4f} to {high:.4f}" in printed


def two_models(seed, images, recalls):
    """Matchers of two models that find each of two boxes an image by chance, with false positives in between."""
    random = np.random.default_rng(seed)
    index = Index.from_records(["cat", "dog"], [Record("a.jpg", (500, 500), [A, B], [0, 1])] * images)

    def detect(recall):
        kept = [(box, label) for label, box in enumerate([A, B]) if random.random() < recall]
        return found(*((*each, random.random()) for each in [*kept, (NOWHERE, random.integers(2))]))

    return [[Matcher(index, flatten(index, [detect(r) for _ in range(images)]), 100)] for r in recalls]


def test_equally_good_models_are_seldom_told_apart_and_a_better_one_is():
    def real(images, recalls, trials):
        pairs = (two_models(seed, images, recalls) for seed in range(trials))
        return sum(bootstrap.paired_difference(*pair, 100).is_real for pair in pairs)

    assert real(12, (0.7, 0.7), 60) <= 6
    assert real(60, (0.5, 0.9), 5) == 5


def test_the_luck_that_two_models_share_cancels_out():
    first, second = two_models(0, 20, (0.7, 0.9))
    assert bootstrap.paired_difference(first, first, 100).interval == (0, 0)
    forth, back = (bootstrap.paired_difference(*pair, 100) for pair in [(first, second), (second, first)])
    assert forth.interval == pytest.approx([-end for end in back.interval[::-1]])
    assert bootstrap.paired_difference(first, second, 100, ["eel"]) is None
    assert bootstrap.paired_difference(*two_models(0, 4, (0, 1)), 100).interval is None


def as_clips(matchers, frames):
    """Repeat each image, with its detections, as the frames of a clip."""
    [matcher] = matchers
    repeated = np.repeat(np.arange(len(matcher.index)), frames)
    names = Strings.pack(f"clip{clip}_{i}.jpg" for i, clip in enumerate(repeated))
    index, results = replace(matcher.index.select(repeated), names=names), matcher.results
    rows = (results.images == i for i in repeated)
    detections = [
        found(*zip(results.boxes[r], results.labels[r], results.scores[r], strict=True)) for r in rows
    ]
    return [Matcher(index, flatten(index, detections), 100)]


def test_more_frames_of_the_same_clips_are_no_more_evidence():
    def widths(frames):
        first, second = (as_clips(each, frames) for each in two_models(0, 12, (0.6, 0.7)))
        intervals = (
            bootstrap.paired_difference(first, second, 200).interval,
            bootstrap.ap_interval(*first, 200),
        )
        return np.diff(intervals).ravel()

    assert widths(10) == pytest.approx(widths(1), rel=0.05)


def test_three_clips_decide_nothing_but_one_long_one_counts_as_its_stretches():
    first, second = (as_clips(each, 10) for each in two_models(0, 3, (0.5, 1)))
    assert bootstrap.paired_difference(first, second, 100).interval is None
    assert bootstrap.ap_interval(*first, 100) == (0, 1)
    long = (as_clips(each, 49) for each in two_models(0, 1, (0.5, 1)))
    assert bootstrap.paired_difference(*long, 100).interval is not None


def test_images_that_are_left_out_do_not_count():
    pair, left_out = two_models(0, 20, (0.5, 0.9)), np.arange(20) < 8
    difference = bootstrap.paired_difference(*pair, 100, left_out=[left_out])
    assert difference.after == pytest.approx(bootstrap.weighted_ap(*pair[1], np.uint16([~left_out]))[0])
    assert bootstrap.paired_difference(*pair, 100, left_out=[np.ones(20, bool)]) is None
