import json
from pathlib import Path

import onnx
import pytest
import torch

from detector.datasets import load_dataset
from tests.inference.samples import SETTINGS, write_checkpoint, write_picture


@pytest.fixture(autouse=True)
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_checkpoint(Path("small.pth"))


def test_an_export_is_evaluated_and_predicts_like_its_checkpoint(cli, shapes):
    classes = load_dataset(shapes, splits=["val"]).classes[:3]
    write_checkpoint(Path("small.pth"), classes=classes, settings=SETTINGS | {"test_conf": 0.2})
    flags = "--format onnx --form nms --conf 0.2 --tsize 64 --dynamic --opset 13"
    result = cli("export", "-c", "small.pth", *flags.split())
    assert (result.returncode, "Wrote small.onnx" in result.stderr) == (0, True), result.stderr
    assert onnx.load("small.onnx").opset_import[0].version == 13

    results = {}
    for name in ("small.pth", "small.onnx"):
        result = cli("eval", "-c", name, "--tsize", 64, "--results", "found.json", f"data_dir={shapes}")
        assert result.returncode == 0, result.stderr
        assert ("drops scores below 0.2" in result.stderr) == (name == "small.onnx")
        rows = json.loads(Path("found.json").read_text())
        results[name] = sorted(row["score"] for row in rows), sorted(row["category_id"] for row in rows)
    assert len(results["small.pth"][0]) > 50
    assert results["small.onnx"] == tuple(pytest.approx(each, abs=1e-4) for each in results["small.pth"])

    result = cli(
        "predict", "-c", "small.onnx", write_picture(Path("a.jpg")), "--nms", 0.3, "--json", "found.json"
    )
    assert "nmsthre stays 0.5" in result.stderr
    assert {row["name"] for row in json.loads(Path("found.json").read_text())} == set(classes)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--output small.pth", ".onnx or .pt2"),
        ("--output link.onnx", "the checkpoint itself"),
        ("--format onnx --output m.pt2", "must end in .onnx"),
        ("--format pt2 --opset 18", "Only ONNX"),
        ("--opset 9", "from 11"),
        ("--dynamic -b 2", "Leave out -b"),
        ("-b 0", "at least 1"),
        ("--fp16", "Exports are fp32"),
        ("--input-name output", "different names"),
        ("-c diverged.pth", "not finite"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(cli, checkpoint, words, message):
    Path("link.onnx").symlink_to(checkpoint)
    weights = torch.load(checkpoint)["model"] | {"head.obj_preds.0.bias": torch.tensor([torch.nan])}
    write_checkpoint(Path("diverged.pth"), model=weights)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli("export", "-c", checkpoint, *words.split())
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
