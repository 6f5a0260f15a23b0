"""What the commands write may lie inside the data, and must neither become data nor replace any."""

import json
import shutil
from pathlib import Path

import pytest

from detector.datasets.discovery.folders import OUTPUT_MARK
from tests.datasets.samples import pictures, write, yolos
from tests.engine.runs import Run
from tests.inference.samples import write_checkpoint


def test_results_inside_the_data_are_never_read_as_data(cli, tmp_path, monkeypatch):
    files = yolos(".", "abc") | pictures(".", "abc") | {"classes.txt": "cat\ndog"}
    monkeypatch.chdir(write(tmp_path / "pets", files))
    run = Run(Path(), Path("runs"))
    words = run.words("max_epoch=1 batch_size=2 val_fraction=0.3")

    def seen():
        assert cli("check", ".", "--json", tmp_path / "check.json").returncode == 0
        return json.loads((tmp_path / "check.json").read_text())

    before, best = seen(), run.folder / "best_ckpt.pth"
    for command in (
        ["preview", *words[1:]],
        words,
        ["eval", "-c", best, "--report", "my report", "report=true"],
        ["predict", "-c", best, ".", "--txt", "--conf", 0],
        [*words, "--resume"],
    ):
        result = cli(*command)
        assert result.returncode == 0, result.stderr
        assert seen() == before, command[0]
    for source in (".", "**/*.*"):
        assert " in 3 images" in cli("predict", "-c", best, source, "--no-save").stderr

    assert cli("preview", *words[1:], "--output", ".", "--batches", 1).returncode == 0
    assert not Path(OUTPUT_MARK).exists(), "a folder that was there before is not ours to mark"


@pytest.mark.parametrize("flag", ["--json", "--results"])
@pytest.mark.parametrize("name", ["instances_val.json", "small.pth", "notes.txt"])
def test_eval_overwrites_no_input(cli, shapes, tmp_path, flag, name):
    shutil.copy(shapes / "annotations/instances_val.json", tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    ckpt = write_checkpoint(tmp_path / "small.pth", classes=("triangle", "b", "c"))
    before = (tmp_path / name).read_bytes()
    result = cli("eval", "-c", ckpt, f"data_dir={shapes}", "report=false", flag, tmp_path / name)
    assert result.returncode == 2
    assert (tmp_path / name).read_bytes() == before
    assert f"{flag} would overwrite" in result.stderr


@pytest.mark.parametrize("words", ["-c .", "-c small.pth --json a.json --results ./a.json"])
def test_evals_mistaken_paths_are_explained(cli, shapes, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "small.pth", classes=("triangle", "b", "c"))
    assert cli("eval", *words.split(), f"data_dir={shapes}", "report=false").returncode == 2
