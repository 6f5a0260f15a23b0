import json
import re
import sys
from pathlib import Path

import onnx
import pytest
import torch

from detector.datasets import load_dataset
from tests.datasets.samples import write
from tests.inference.samples import SETTINGS, write_checkpoint, write_picture


@pytest.fixture(autouse=True)
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_checkpoint(Path("small.pth"))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_an_export_is_evaluated_and_predicts_like_its_checkpoint(cli, shapes):
    classes = load_dataset(shapes, splits=["val"]).classes[:3]
    write_checkpoint(Path("small.pth"), classes=classes, settings=SETTINGS | {"test_conf": 0.2})
    flags = "--format onnx --form nms --conf 0.2 --no-agnostic --tsize 64 --dynamic --opset 13"
    result = cli("export", "-c", "small.pth", *flags.split())
    assert result.returncode == 0, result.stderr
    assert "Wrote small.onnx" in result.stderr, result.stderr
    assert onnx.load("small.onnx").opset_import[0].version == 13

    results = {}
    for name in ("small.pth", "small.onnx"):
        result = cli("eval", "-c", name, "--tsize", 64, "--results", "found.json", f"data_dir={shapes}")
        assert result.returncode == 0, result.stderr
        rows = json.loads(Path("found.json").read_text())
        results[name] = sorted(row["score"] for row in rows), sorted(row["category_id"] for row in rows)
    assert len(results["small.pth"][0]) > 50
    assert results["small.onnx"] == tuple(pytest.approx(each, abs=1e-4) for each in results["small.pth"])

    words = "predict", "-c", "small.onnx", write_picture(Path("a.jpg")), "--json", "seen.json"
    refused = cli(*words, "--nms", 0.3)
    assert refused.returncode == 2
    assert "nms 0.5" in refused.stderr
    assert cli(*words).returncode == 0
    assert {row["name"] for row in json.loads(Path("seen.json").read_text())} == set(classes)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--output small.pth", ".onnx or .pt2"),
        ("--output link.onnx", "is an input"),
        ("--format onnx --output m.pt2", "must end in .onnx"),
        ("--format pt2 --opset 18", "Only ONNX"),
        ("--opset 9", "from 11"),
        ("--dynamic -b 2", "Leave out -b"),
        ("-b 0", "at least 1"),
        ("--format pt2 --fp16", "Use onnx or openvino or ncnn"),
        ("--format ncnn --int8", "cannot be exported in int8"),
        ("--format ncnn --form nms", "Use raw or decoded"),
        ("--format ncnn --dynamic", "one image at a time"),
        ("--format openvino --output m.onnx", "must be a folder"),
        ("--format openvino --output small.pth", "must be a folder"),
        ("--format ncnn --output notes", "would lose todo.txt"),
        ("--int8 --fp16", "one precision"),
        ("precision=bf16", "one of fp32, fp16, int8"),
        ("--int8 --opset 12", "from 13"),
        ("--symmetric", "--symmetric is a kind of INT8"),
        ("--int8 --symmetric --format openvino", "Only ONNX"),
        ("--int8", "Give data_dir"),
        ("--int8 data_dir=nowhere", "INT8 needs images"),
        ("--int8 data_dir=notes", "notes"),
        ("--conf best", "no validated confidence"),
        ("--input-name output", "different names"),
        ("-c diverged.pth", "not finite"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(cli, checkpoint, words, message):
    Path("link.onnx").symlink_to(checkpoint)
    weights = torch.load(checkpoint)["model"] | {"head.obj_preds.0.bias": torch.tensor([torch.nan])}
    write_checkpoint(Path("diverged.pth"), model=weights)
    before = contents(write(Path(), {"notes/todo.txt": "mine", "small.onnx": "detector_version"}))
    result = cli("export", "-c", checkpoint, *words.split())
    assert result.returncode == 2, result.stderr
    assert message in result.stderr, result.stderr
    assert contents(Path()) == before


@pytest.mark.parametrize(
    ("format", "library"),
    [("openvino", "openvino"), ("ncnn", "ncnn"), ("ncnn", "pnnx"), ("litert", "litert_torch")],
)
def test_a_missing_extra_is_named(cli, checkpoint, monkeypatch, format, library):
    monkeypatch.setitem(sys.modules, library, None)
    result = cli("export", "-c", checkpoint, "--format", format)
    assert result.returncode == 2
    assert f'`pip install {library}`, or install the extra "{format}"' in result.stderr
    assert list(Path().iterdir()) == [checkpoint]


def test_a_folder_carries_the_validated_threshold_and_an_oblong_size(cli, shapes):
    classes = load_dataset(shapes, splits=["val"]).classes[:3]
    settings = SETTINGS | {"test_size": (96, 224), "data_dir": str(shapes)}
    write_checkpoint(Path("small.pth"), classes=classes, settings=settings, confidence=0.3)
    result = cli("export", "-c", "small.pth", "--format", "openvino", "--form", "nms", "--conf", "best")
    assert result.returncode == 0, result.stderr
    assert re.search(r"^small_openvino +OpenVINO \(cpu\) +fp32( +\d+\.\d+){3}$", result.stderr, re.MULTILINE)
    metadata = json.loads(Path("small_openvino/metadata.json").read_bytes())
    assert metadata["size"] == [96, 224]
    assert metadata["thresholds"]["confidence"] == 0.3

    photo, scores = write_picture(Path("a.jpg")), []
    for name in ("small.pth", "small_openvino"):
        result = cli("predict", "-c", name, photo, "--conf", "best", "--json", "found.json")
        assert result.returncode == 0, result.stderr
        scores.append([row["score"] for row in json.loads(Path("found.json").read_text())])
    assert min(scores[0]) >= 0.3
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)
    for command in ("eval -c small_openvino", "compare small.pth small_openvino"):
        result = cli(*command.split(), f"data_dir={shapes}", "report=false", "data_num_workers=0")
        assert result.returncode == 0, result.stderr
