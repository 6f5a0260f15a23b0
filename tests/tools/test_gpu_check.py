import importlib.util
import json
import sys
from pathlib import Path

import psutil
import pytest

from tests.engine.runs import TINY
from tests.processes import all_gone, wait_until


@pytest.fixture
def gpu_check(monkeypatch):
    spec = importlib.util.spec_from_file_location(
        "gpu_check", Path(__file__).parents[2] / "tools/gpu_check.py"
    )
    monkeypatch.setitem(sys.modules, "gpu_check", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    monkeypatch.delenv("DETECTOR_TEST_DATA", raising=False)
    return module


def outcomes(folder):
    return {each["part"]: each for each in json.loads((folder / "summary.json").read_text())}


def test_a_run_is_stopped_and_resumed_on_drawn_data(gpu_check, tmp_path):
    only = "resume,released-weights,cuda-tests"
    status = gpu_check.main(["--output", str(tmp_path), "--only", only, *TINY.split(), "batch_size=16"])
    assert status == 0, (tmp_path / "summary.md").read_text()
    assert [each["status"] for each in outcomes(tmp_path).values()] == ["passed", "skipped", "skipped"]
    assert "of 39, resumed" in outcomes(tmp_path)["resume"]["result"]


def test_a_part_that_fails_or_hangs_stops_no_other_and_leaves_no_process(gpu_check, tmp_path, monkeypatch):
    children = []

    def hang(check):
        child = (
            "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import time; time.sleep(300)'])"
        )
        with check.started(["-c", child]) as process:
            wait_until(lambda: psutil.Process(process.pid).children())
            children.extend(psutil.Process(process.pid).children())
            check.wait(process)

    parts = {
        "crash": (lambda check: check.run(["-c", "raise SystemExit('no driver')"]), 60),
        "hang": (hang, 1),
        "bug": (lambda check: {}["ap"], 60),
        "last": (lambda check: "ran", 60),
    }
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    assert gpu_check.main(["--output", str(tmp_path)]) == 1
    assert [each["status"] for each in outcomes(tmp_path).values()] == [
        "failed",
        "timed out",
        "failed",
        "passed",
    ]
    assert outcomes(tmp_path)["crash"]["result"] == "exit status 1: no driver"
    wait_until(lambda: all_gone(children), seconds=30)
