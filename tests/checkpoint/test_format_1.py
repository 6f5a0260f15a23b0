"""The promise that what one release stored, every later one opens and resumes.

`format_1.tar.xz` was made once, by the first release, and must never be made again. It holds drawn `data/`, a `run/` of
three epochs that SIGTERM stopped at step 5, and in `expected.json` what that release then detected and logged.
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


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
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
    assert (list(read.classes), read.step) == (written["classes"], written["step"])
    torch.testing.assert_close(dict(read.model), written["model"], rtol=0, atol=0)

    found = detector.load(path, confidence=0, device="cpu")(
        np.full((64, 64, 3), 90, np.uint8), channels="bgr"
    )
    assert found.scores[0] == pytest.approx(expected[name]["score"], rel=1e-3)
    assert np.abs(found.boxes - expected[name]["box"]).max(axis=1).min() < 0.01


def test_its_run_resumes_as_it_would_have(stored, expected, logs):
    before = (stored / "run/metrics.jsonl").read_text()
    exp = Exp().update(
        data_dir=stored / "data", output_dir=stored, exp_name="run", device="cpu", report=False
    )
    history = (detector.train(exp, resume=True) / "metrics.jsonl").read_text()
    assert history.startswith(before)
    assert exp.mosaic_window == 0  # That release drew partners from the whole dataset.
    [changed] = [line for line in logs if "changed since" in line]
    assert re.findall(r"(\w+): '?\S+ ->", changed) == ["data_dir"]

    rows = [row for row in map(json.loads, history.splitlines()) if "loss" in row]
    for key in ("step", "lr", "height"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in expected["rows"]])
    # Other processors and libraries round otherwise, and the difference grows with every step.
    assert rows[5]["loss"] == pytest.approx(expected["rows"][5]["loss"], rel=0.02)
