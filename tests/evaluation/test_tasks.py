"""Evaluating and comparing models of each task, on labels that are their own predictions."""

import json
import re
from base64 import b64decode
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
import torch

import detector
from detector.checkpoint import load_checkpoint, save_checkpoint
from detector.exp import Exp
from detector.exp.task import add_branch
from detector.models import build_model
from detector.models.yolox import Architecture
from detector.standalone import rotated_corners
from detector.tasks import Skeleton, task_named
from tests.evaluation.shapes import TASKS
from tests.inference.samples import CLASSES, SETTINGS, write_checkpoint, write_picture

each_task = pytest.mark.parametrize("task", TASKS)

POINTS = ("nose", "left_ear", "right_ear")
CONFIDENCE = 0.35
QUICK = ["device=cpu", "data_num_workers=0", "num_threads=1", "--conf", CONFIDENCE]


def write_model(path, task):
    """The small model of boxes, with a branch of random weights."""
    checkpoint, task = load_checkpoint(write_checkpoint(path)), task_named(task, Skeleton.of(POINTS))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = build_model(Architecture(SETTINGS["depth"], SETTINGS["width"]), len(CLASSES))
        add_branch(model, task)
        for weight in model.shapes.parameters():
            weight += 0.15 * torch.randn_like(weight)
    save_checkpoint(replace(checkpoint, model=model.state_dict() | checkpoint.model, task=task), path)
    return path


def write_labels(folder, model):
    """COCO's layout, with the keypoints in another order than the model's."""
    images, annotations = [], []
    for number in range(3):
        path = write_picture(folder / "val" / f"photo {number}.png", number)
        images.append({"id": number, "file_name": path.name, "height": 90, "width": 120})
        found = model(path)
        for row, each in enumerate(found.to_dicts()):
            each |= {"id": len(annotations) + 1, "image_id": number, "category_id": int(found.labels[row])}
            if found.rotated is not None:
                each["segmentation"] = [rotated_corners(found.rotated)[row].ravel().tolist()]
            if found.keypoints is not None:
                each["keypoints"] = [v for x, y, _ in found.keypoints[row, ::-1].tolist() for v in (x, y, 2)]
            annotations.append({key: value for key, value in each.items() if key not in ("score", "rotated")})
    categories = [
        {"id": label, "name": name, "keypoints": POINTS[::-1]} for label, name in enumerate(CLASSES)
    ]
    (folder / "annotations").mkdir()
    document = {"images": images, "categories": categories, "annotations": annotations}
    (folder / "annotations/instances_val.json").write_text(json.dumps(document))
    return folder


def experiment(data, confidence):
    return Exp().update(data_dir=str(data), test_conf=confidence, device="cpu", data_num_workers=0)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Gives a task's checkpoint and its data."""

    @cache
    def of(task):
        root = tmp_path_factory.mktemp(task)
        path = write_model(root / "model.pth", task)
        return path, write_labels(root / "data", detector.load(path, device="cpu", confidence=CONFIDENCE))

    return of


@pytest.fixture
def scores(cli, tmp_path):
    """Runs a command, and gives what it wrote to --json."""

    def run(*words):
        outcome = cli(*words, "--json", tmp_path / "scores.json")
        assert outcome.returncode == 0, outcome.stderr
        return json.loads((tmp_path / "scores.json").read_text())

    return run


@each_task
def test_eval_scores_the_task_and_its_results_file_scores_the_same(task, case, scores, tmp_path):
    model, data = case(task)
    file = tmp_path / "results.json"
    own = scores("eval", "-c", model, *QUICK, "--results", file, f"data_dir={data}", "report=false")
    assert own["task"] == task
    assert own["ap"] == own["stats"][0] > 0.8
    assert own["recall"] > 0.8
    again = scores("score", data, file)
    assert again["stats"] == pytest.approx(own["stats"])
    assert again["box_ap"] == pytest.approx(own["box_ap"])


def test_dotas_files_score_the_same_and_replace_nobodys(case, scores, cli, tmp_path):
    (model, data), folder = case("rotated"), tmp_path / "dota"
    words = "eval", "-c", model, *QUICK, "--dota", folder, f"data_dir={data}", "report=false"
    own = scores(*words)
    assert len([*folder.glob("Task1_*.txt")]) == len(CLASSES)
    assert scores("score", data, folder)["ap"] == pytest.approx(own["ap"], abs=1e-3)
    (folder / "Task1_cat.txt").write_text("mine")
    assert cli(*words).returncode == 2
    assert (folder / "Task1_cat.txt").read_text() == "mine"
    refused = cli(*words, "task=boxes")
    assert refused.returncode == 2
    assert "task=boxes" in refused.stderr


def test_task_boxes_scores_any_model_on_data_without_its_shapes(case, scores, cli):
    words = "eval", "-c", case("masks")[0], *QUICK, f"data_dir={case('keypoints')[1]}", "report=false"
    assert "task=boxes" in cli(*words).stderr
    boxes = scores(*words, "task=boxes")
    assert boxes["task"] == "boxes"
    assert boxes["ap"] == boxes["box_ap"] > 0.8


@each_task
@pytest.mark.parametrize("search", [{"tile": 96}, {"tta": True}], ids=["tiles", "tta"])
def test_a_loaded_detector_is_scored_by_its_task_in_any_search(task, search, case):
    model, data = case(task)
    exp = experiment(data, 0.2)
    results = detector.evaluate(exp, detector.load(model, device="cpu"), **search)
    assert results.task.name == task
    assert results.ap > 0


def test_models_of_different_tasks_are_compared_only_by_their_boxes(case, scores, cli):
    (keypoints, data), masks = case("keypoints"), case("masks")[0]
    settings = f"data_dir={data}", f"test_conf={CONFIDENCE}", "report=false", *QUICK[:3]
    assert scores("compare", keypoints, keypoints, *settings)["task"] == "keypoints"
    refused = cli("compare", keypoints, masks, *settings)
    assert refused.returncode == 2
    assert "task=boxes" in refused.stderr
    first, second = scores("compare", keypoints, masks, *settings, "task=boxes")["models"]
    assert first["ap"] == second["ap"] > 0.8


def test_the_report_names_the_overlap_and_draws_the_shapes(case, tmp_path):
    model, data = case("keypoints")
    exp = experiment(data, CONFIDENCE)
    detector.evaluate(exp, model, report_dir=tmp_path, tta=True)
    page = (tmp_path / "index.html").read_text()
    assert "OKS of 0.5" in page
    assert "IoU of 0.5" not in page
    photo, drawn = (
        cv2.imdecode(np.frombuffer(b64decode(text), np.uint8), cv2.IMREAD_COLOR).astype(int)
        for text in re.findall(r"image/jpeg;base64,([^)]+)", page)[:2]
    )
    assert abs(photo - drawn).max() > 100
