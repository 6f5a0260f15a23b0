"""The promise of `test_format_1.py`, for format 2, which records the model's lineage.

`format_2.tar.xz` was made once, by version 0.3.0, and must never be made again. It holds drawn `data/` without a
validation split, a `run/` of three epochs that SIGTERM stopped after its first evaluation, and in `expected.json`
what that version detected, held out, and logged in the same run unbroken.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import detector
from detector.checkpoint import load_checkpoint
from detector.datasets import load_dataset
from detector.exp import Exp
from detector.exp.data import lineage_of


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("format_2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@pytest.mark.parametrize("name", ["best", "latest"])
def test_its_checkpoints_open_whole_and_detect_the_same(stored, expected, name):
    path = stored / f"run/{name}_ckpt.pth"
    written, read = torch.load(path, weights_only=True), load_checkpoint(path)
    assert written["format_version"] == 2
    assert list(read.classes) == written["classes"]
    assert read.step == written["step"]
    torch.testing.assert_close(dict(read.model), written["model"], rtol=0, atol=0)

    model = detector.load(path, confidence=0, device="cpu")
    # Without NMS, since rounding would decide which of this model's all but equal boxes it keeps.
    found = model(np.full((64, 64, 3), 90, np.uint8), channels="bgr", nms=1.0)
    assert found.scores[0] == pytest.approx(expected[name]["score"], rel=1e-3)
    assert np.abs(found.boxes - expected[name]["box"]).max(axis=1).min() < 0.01


def test_its_lineage_still_names_its_images(stored):
    lineage = load_checkpoint(stored / "run").lineage
    assert lineage.trained
    assert lineage == lineage_of({"data": load_dataset(stored / "data", val_fraction=0.25)})


def test_its_run_resumes_as_it_would_have(stored, expected):
    before = (stored / "run/metrics.jsonl").read_text()
    stopped = load_checkpoint(stored / "run/latest_ckpt.pth")
    exp = Exp().update(
        data_dir=stored / "data", output_dir=stored, exp_name="run", device="cpu", report=False
    )
    history = (detector.train(exp, resume=True) / "metrics.jsonl").read_text()
    assert history.startswith(before)
    assert load_checkpoint(stored / "run/latest_ckpt.pth").lineage == stopped.lineage

    rows = [row for row in map(json.loads, history.splitlines()) if "loss" in row]
    for key in ("step", "lr", "height"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in expected["rows"]])
    # Other processors and libraries round otherwise, and the difference grows with every step.
    assert rows[stopped.step]["loss"] == pytest.approx(expected["rows"][stopped.step]["loss"], rel=0.02)


def test_it_is_evaluated_on_the_images_that_it_held_out(stored, expected):
    data, results = stored / "data", stored / "found.json"
    # At a threshold of 0 every image that is scored has detections.
    exp = Exp().update(data_dir=data, device="cpu", test_conf=0)
    detector.evaluate(exp, stored / "run", results_file=results)
    scored = {row["image_id"] for row in json.loads(results.read_text())}
    images = json.loads((data / "annotations/instances_train.json").read_text())["images"]
    assert sorted(image["file_name"] for image in images if image["id"] in scored) == expected["held_out"]
