"""The promise that what one release stored, every later one opens and resumes.

Each archive was made once, by the release that `STORED_RUNS` names, and must never be made again. It holds drawn
`data/`, a `run/` of three epochs that SIGTERM stopped after its first evaluation, and in `expected.json` what that
release detected, and logged in the same run unbroken. Where the data has no validation split, the hold-out is listed.
"""

import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import detector
from detector.checkpoint import load_checkpoint
from detector.exp import Exp

STORED_RUNS = [
    pytest.param("format_1", id="release 1"),
    pytest.param("held_out_run_1", id="release 1 with a hold-out"),  # 34f437d
    pytest.param("held_out_run_2", id="release 2 with a hold-out"),  # 0d61f1e
]


@pytest.fixture(params=STORED_RUNS)
def stored(request, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@pytest.mark.parametrize("name", ["best", "latest"])
def test_its_checkpoints_open_whole_and_detect_the_same(stored, expected, name):
    path = stored / f"run/{name}_ckpt.pth"
    written, read = torch.load(path, weights_only=True), load_checkpoint(path)
    assert written["format_version"] == 1
    assert list(read.classes) == written["classes"]
    assert detector.load(path, device="cpu").info.settings["split_by"] == "name"  # Its exports carry these.
    assert read.step == written["step"]
    torch.testing.assert_close(dict(read.model), written["model"], rtol=0, atol=0)

    found = detector.load(path, confidence=0, device="cpu")(
        np.full((64, 64, 3), 90, np.uint8), channels="bgr"
    )
    assert found.scores[0] == pytest.approx(expected[name]["score"], rel=1e-3)
    assert np.abs(found.boxes - expected[name]["box"]).max(axis=1).min() < 0.01


def test_its_run_resumes_as_it_would_have(stored, expected, logs):
    before = (stored / "run/metrics.jsonl").read_text()
    stopped_at = load_checkpoint(stored / "run/latest_ckpt.pth").step
    exp = Exp().update(
        data_dir=stored / "data", output_dir=stored, exp_name="run", device="cpu", report=False
    )
    history = (detector.train(exp, resume=True) / "metrics.jsonl").read_text()
    assert history.startswith(before)
    assert exp.mosaic_window == 0  # These runs drew partners from the whole dataset.
    [changed] = [line for line in logs if "changed since" in line]
    assert re.findall(r"(\w+): '?\S+ ->", changed) == ["data_dir"]

    rows = [row for row in map(json.loads, history.splitlines()) if "loss" in row]
    for key in ("step", "lr", "height"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in expected["rows"]])
    # Other processors and libraries round otherwise, and the difference grows with every step.
    assert rows[stopped_at]["loss"] == pytest.approx(expected["rows"][stopped_at]["loss"], rel=0.02)


@pytest.mark.parametrize("stored", STORED_RUNS[1:], indirect=True)
@pytest.mark.parametrize("resumed", [False, True], ids=["as stored", "resumed"])
def test_it_is_evaluated_on_the_images_that_it_held_out(stored, expected, resumed):
    data, results = stored / "data", stored / "found.json"
    if resumed:
        exp = Exp().update(data_dir=data, output_dir=stored, exp_name="run", device="cpu", report=False)
        detector.train(exp, resume=True)
    # At a threshold of 0 every image that is scored has detections.
    exp = Exp().update(data_dir=data, device="cpu", test_conf=0)
    detector.evaluate(exp, stored / "run/best_ckpt.pth", results_file=results)
    scored = {row["image_id"] for row in json.loads(results.read_text())}
    images = json.loads((data / "annotations/instances_train.json").read_text())["images"]
    assert sorted(image["file_name"] for image in images if image["id"] in scored) == expected["held_out"]
