"""What is answered without importing torch, which takes seconds. Only a process of its own can tell."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import detector
from detector.cli.dispatch import COMMANDS
from tests.inference.samples import (
    TASKS,
    picture,
    write_checkpoint,
    write_picture,
    write_task_checkpoint,
    write_video,
)

PROGRAM = """
import json, sys
from detector.cli import main
for words, status in json.loads(sys.argv[1]):
    try:
        main(words)
    except SystemExit as stop:
        assert stop.code == status, words
    assert not {"torch", *sys.argv[2:]} & sys.modules.keys(), words
"""


def run_without_torch(commands, *other_libraries):
    """`commands` are pairs of words and the expected exit status."""
    words = [sys.executable, "-c", PROGRAM, json.dumps(commands), *other_libraries]
    process = subprocess.run(words, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


def test_help_and_mistyped_flags():
    asked = [([name, flag], status) for name in COMMANDS for flag, status in [("--help", 0), ("--hlep", 2)]]
    assert run_without_torch(asked).stdout.count("usage: detector") == len(COMMANDS)


def test_mistyped_settings():
    lines = ["train", "preview", "eval", "export", "compare a b", f"predict {sys.executable}"]
    asked = [([*line.split(), "-n", "yolox-s", "max_epoc=3"], 2) for line in lines]
    assert run_without_torch(asked).stderr.count("Did you mean 'max_epoch'?") == len(lines)


@pytest.mark.parametrize("task", ["boxes", *TASKS])
def test_an_onnx_file_predicts_as_it_does_beside_torch(cli, task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ckpt = Path("m.pth")
    ckpt = write_checkpoint(ckpt) if task == "boxes" else write_task_checkpoint(ckpt, task)
    detector.export(detector.load(ckpt, device="cpu"), "m.onnx", opset=13, score=False)
    write_picture(Path("in/photo.png"))
    write_video(Path("in/clip.avi"), [picture(seed) for seed in range(3)])

    def words(out):
        results = f"--output {out}/drawn --txt --json {out}/found.json --dataset {out}/set --to coco"
        return f"predict in -c m.onnx --names a,b,c {results}".split()

    run_without_torch([(words("alone"), 0)], "matplotlib")
    assert cli(*words("beside")).returncode == 0
    assert json.loads(Path("alone/found.json").read_text())
    for name in ("found.json", "drawn/photo.png", "drawn/clip.mp4", "drawn/labels/photo.txt"):
        assert Path("alone", name).read_bytes() == Path("beside", name).read_bytes()


@pytest.mark.parametrize("line", ["train -n yolox-s", "check ."])
def test_a_library_that_opencv_lacks_is_explained_whenever_it_is_imported(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    assert "opencv-python-headless" in run_without_torch([(line.split(), 2)]).stderr
