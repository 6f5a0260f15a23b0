"""`detector score` on rotated boxes, keypoints and masks."""

import json

import pytest

from tests.cli.test_score import BOX, results, truth, write
from tests.evaluation.shapes import by_pycocotools

TRIANGLE = [40, 30, 60, 40, 46, 38]


@pytest.fixture
def score(cli, tmp_path):
    """Scores detections against one object that has every shape, unless `plain`."""

    def run(detections, *options, plain=False):
        labels = truth([1])
        if not plain:
            labels["annotations"][0] |= {"segmentation": [TRIANGLE], "keypoints": [40, 30, 2, 60, 30, 2]}
        if isinstance(detections, list):
            detections = write(tmp_path / "results.json", detections)
        outcome = cli(
            "score",
            write(tmp_path / "truth.json", labels),
            detections,
            "--json",
            tmp_path / "s.json",
            *options,
        )
        return outcome, outcome.returncode or json.loads((tmp_path / "s.json").read_text())

    return run


def one(**fields):
    return [{"image_id": 1, "category_id": 0, "score": 0.9} | fields]


@pytest.mark.parametrize(
    ("labels", "file", "kind", "ap"),
    [
        ("cocoapi/instances_val2014_100.json", "scorers/masks_results.json", "segm", 0.319545),
        ("scorers/keypoints_ground_truth.json", "scorers/keypoints_results.json", "keypoints", 0.504884),
    ],
)
def test_real_results_score_as_in_pycocotools(real_data, cli, tmp_path, labels, file, kind, ap):
    outcome = cli("score", real_data / labels, real_data / file, "--json", tmp_path / "scores.json")
    assert outcome.returncode == 0, outcome.stderr
    stats = json.loads((tmp_path / "scores.json").read_text())["stats"]
    documents = (json.loads((real_data / name).read_text()) for name in (labels, file))
    assert stats == pytest.approx(by_pycocotools(*documents, kind), abs=1e-9)
    assert stats[0] == pytest.approx(ap, abs=1e-6)


@pytest.mark.parametrize(
    ("task", "fields"),
    [
        ("masks", {"segmentation": [TRIANGLE]}),
        ("keypoints", {"keypoints": [40, 30, 1, 60, 30, 1]}),
        ("boxes", {"bbox": BOX, "segmentation": []}),
    ],
)
def test_the_task_is_that_of_the_file_which_needs_no_boxes(score, task, fields):
    _, scores = score(one(**fields))
    assert scores["task"] == task
    assert scores["ap"] == pytest.approx(1)


def test_the_sigmas_say_how_far_points_may_be_off(score):
    off = one(keypoints=[44, 30, 1, 64, 30, 1])
    assert score(off)[1]["ap"] == 0
    assert score(off, "--keypoint-sigmas", "2")[1]["ap"] == pytest.approx(1)
    assert score(off, "--keypoint-sigmas", "0")[1] == 2
    assert score(results([1]), "--keypoint-sigmas", "2")[1] == 2


def test_labels_without_shapes_give_the_boxes_unless_shapes_were_asked_for(score):
    both = one(bbox=BOX, segmentation=[TRIANGLE])
    outcome, scores = score(both, plain=True)
    assert scores["task"] == "boxes"
    assert "only the boxes" in outcome.stderr
    assert score(both, "--task", "masks", plain=True)[1] == 2
    assert score(both, "--task", "boxes")[1]["task"] == "boxes"


@pytest.mark.parametrize(
    ("task", "fields"),
    [
        ("rotated", {"bbox": BOX}),
        ("rotated", {"rotated": [1, 2, 3, 4]}),
        ("rotated", {"rotated": [1, 2, -3, 4, 0]}),
        ("rotated", {"rotated": [1, 2, 3, 4, float("nan")]}),
        ("keypoints", {"keypoints": [1, 2, 1]}),
        ("keypoints", {"keypoints": {"x": 1}}),
        ("masks", {"segmentation": {"size": [8, 8], "counts": [64]}}),
        ("masks", {"segmentation": {"size": [100, 200], "counts": 5}}),
        ("masks", {"segmentation": {"size": [100, 200], "counts": "\x01~~"}}),
        ("masks", {"segmentation": {"size": [100, 200], "counts": [5, 90000]}}),
        ("masks", {"segmentation": [[1, 2, 3]]}),
        ("masks", {"segmentation": None}),
    ],
)
def test_a_malformed_shape_is_named(score, task, fields):
    outcome, status = score(one(**fields), "--task", task)
    assert status == 2
    assert "detection 1 of 1" in outcome.stderr


@pytest.mark.parametrize(
    ("name", "line", "fact"),
    [
        ("Task1_[b]cat.txt", "1 0.9 1 2 3 4", "line 1"),
        ("Task1_[b]cat.txt", "7 0.9 0 0 1 0 1 1 0 1", "'7'"),
        ("Task1_dog.txt", "1 0.9 0 0 1 0 1 1 0 1", "Task1_dog.txt"),
        ("notes.txt", "", "Task1_"),
    ],
)
def test_a_mistake_in_dotas_files_is_named(score, tmp_path, name, line, fact):
    (tmp_path / "dota").mkdir()
    (tmp_path / "dota" / name).write_text(line)
    outcome, status = score(tmp_path / "dota")
    assert status == 2
    assert fact in outcome.stderr
