"""Every format and precision: exported, run in its own runtime, and scored."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import detector
from detector import standalone
from detector.deploy.write import TARGETS, default_name
from detector.errors import CheckpointError, SettingError
from detector.exp import Exp
from detector.inference.export_backend import ExportBackend
from detector.pixels import LEGACY_PIXELS
from detector.standalone import NO_TELEMETRY
from detector.structures import Detections
from tests.datasets.samples import write
from tests.inference.samples import (
    CLASSES,
    assert_same,
    large_boxes,
    picture,
    write_checkpoint,
    write_picture,
)

STANDALONE = Path(__file__).parents[2] / "tools/standalone.py"
FOLDERS = ["openvino", "ncnn", "litert"]
QUICK = {"opset": 13}
"""The exporter of the older opsets takes a tenth of the time."""


def skip_unless_installed(format):
    if format == "litert" and not find_spec("litert_torch"):
        pytest.skip("LiteRT has an environment of its own: run `make test-litert`.")


@pytest.fixture(scope="module")
def own_labels(small, tmp_path_factory):
    """A dataset that is labelled with the model's best detections, so that the checkpoint's AP is high."""
    folder = tmp_path_factory.mktemp("own_labels")
    for split, seeds in {"train": range(8), "val": range(8, 16)}.items():
        files = [write_picture(folder / f"{split}2017/{seed}.png", seed, small.size) for seed in seeds]
        images = [
            {"id": i, "file_name": file.name, "height": 64, "width": 96} for i, file in enumerate(files)
        ]
        boxes = [
            {"image_id": i, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for i, found in enumerate(small(files))
            for (x1, y1, x2, y2), label in zip(found.boxes.tolist(), found.labels.tolist(), strict=True)
        ]
        content = {
            "images": images,
            "annotations": [box | {"id": i} for i, box in enumerate(boxes, 1)],
            "categories": [{"id": i, "name": name} for i, name in enumerate(CLASSES)],
        }
        write(folder, {f"annotations/instances_{split}2017.json": content})
    return folder


@pytest.fixture(scope="module")
def exported(small, own_labels, tmp_path_factory):
    @cache
    def export(format, precision="fp32"):
        skip_unless_installed(format)
        path = tmp_path_factory.mktemp("süß [1]") / default_name("m", format)
        options = QUICK if format == "onnx" else {}
        return detector.export(small, path, precision=precision, data_dir=own_labels, score=False, **options)

    return export


def ap_of(model, data_dir):
    return detector.evaluate(Exp().update(data_dir=data_dir, device="cpu", data_num_workers=0), model).ap


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("format", "precision"), [(name, each) for name, target in TARGETS.items() for each in target.precisions]
)
def test_every_format_and_precision_scores_like_the_checkpoint(
    small, exported, own_labels, format, precision
):
    path, expected = exported(format, precision), ap_of(small, own_labels)
    assert expected > 0.75
    # Random weights give crowds of boxes whose scores all but tie, so INT8 costs them far more than a trained model.
    allowed = {"fp32": 1e-3, "fp16": 0.02, "int8": 0.35}[precision]
    assert ap_of(path, own_labels) == pytest.approx(expected, abs=allowed)
    assert detector.load(path).classes == CLASSES
    assert detector.load(path).size == small.size


@pytest.mark.parametrize("format", ["openvino", "ncnn"])
def test_fp16_halves_the_weights_of_a_folder(exported, format):
    full, half = (
        (exported(format, precision) / "model.bin").stat().st_size for precision in ("fp32", "fp16")
    )
    assert half < 0.55 * full


def test_fp16_is_in_the_graph_and_leaves_large_boxes_to_fp32(tmp_path):
    weights = dict(torch.load(write_checkpoint(tmp_path / "m.pth"))["model"])
    for level in range(3):  # Boxes of about 500 pixels, whose areas are beyond fp16.
        weights[f"head.reg_preds.{level}.bias"] = weights[f"head.reg_preds.{level}.bias"] + torch.tensor(
            [0, 0, 3, 3]
        )
    model = detector.load(write_checkpoint(tmp_path / "m.pth", model=weights), device="cpu")
    path = detector.export(model, tmp_path / "m.onnx", form="nms", precision="fp16", **QUICK)

    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    computed_in = {
        operator: {types[node.input[0]] for node in graph.node if node.op_type == operator}
        for operator in ("Conv", "Exp", "NonMaxSuppression")
    }
    half, full = {onnx.TensorProto.FLOAT16}, {onnx.TensorProto.FLOAT}
    assert computed_in == {"Conv": half, "Exp": full, "NonMaxSuppression": full}
    found, expected = (each(picture(), channels="bgr") for each in (detector.load(path), model))
    assert found.scores[:3] == pytest.approx(expected.scores[:3], abs=0.01)


@pytest.mark.parametrize("format", ["onnx", "openvino", "ncnn"])
def test_a_model_that_overflows_fp16_is_refused(tmp_path, format):
    weights = dict(torch.load(write_checkpoint(tmp_path / "m.pth"))["model"])
    weights["head.stems.0.bn.weight"] = 1e6 * weights["head.stems.0.bn.weight"]
    model = detector.load(write_checkpoint(tmp_path / "m.pth", model=weights), device="cpu")
    with pytest.raises(SettingError, match="overflows fp16"):
        detector.export(model, tmp_path / default_name("m", format), precision="fp16")


def test_the_closing_table_tells_the_cost_and_warns_of_a_large_one(
    small, own_labels, tmp_path, logs, monkeypatch
):
    def aps_in_table():
        detector.export(small, tmp_path / "m.onnx", data_dir=own_labels, **QUICK)
        *_, table = (line for line in logs if "ms/image" in line)
        return [float(ap) for ap in re.findall(r"fp32 +(\S+) +\S+ +0\.\d$", table, re.MULTILINE)]

    assert aps_in_table() == pytest.approx(2 * [ap_of(small, own_labels)], abs=1e-3)
    assert not [line for line in logs if "loses" in line]

    detect = ExportBackend.detect
    monkeypatch.setattr(
        ExportBackend,
        "detect",
        lambda *given: [found.select(slice(None, None, 2)) for found in detect(*given)],
    )
    before, after = aps_in_table()
    [loss] = re.findall(r"The export loses (\S+) AP. Try another", logs[-1])
    assert float(loss) == pytest.approx(before - after, abs=2e-3)


def test_an_export_is_written_where_its_data_is_gone(small, tmp_path, logs):
    moved = replace(small, info=replace(small.info, settings={"data_dir": str(tmp_path / "gone")}))
    assert detector.export(moved, tmp_path / "m.onnx", **QUICK).is_file()
    assert "written, but not scored" in logs[-1]


def test_one_rank_can_export_without_waiting_for_the_others(small, own_labels, tmp_path, logs, monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert detector.export(small, tmp_path / "m.onnx", data_dir=own_labels, **QUICK).is_file()
    assert "outside of this distributed run" in logs[-1]


def test_a_folder_is_replaced_whole_or_not_at_all(small, exported, tmp_path, monkeypatch):
    path = shutil.copytree(exported("openvino", "fp16"), tmp_path / "m_openvino")
    before, written = contents(path), []

    def fill_up_on_the_second_file(descriptor):
        if list(tmp_path.rglob("*.partial/new")):
            written.append(descriptor)
        if len(written) > 2:  # Each file is synced, and then its folder.
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up_on_the_second_file)
        with pytest.raises(OSError, match="No space left"):
            detector.export(small, path)
    assert list(tmp_path.iterdir()) == [path]
    assert contents(path) == before

    detector.export(small, path)
    assert list(tmp_path.iterdir()) == [path]
    assert contents(path)["model.bin"] == contents(exported("openvino"))["model.bin"]


@pytest.mark.parametrize("format", FOLDERS)
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.[bt]*", lambda content: content[: len(content) // 2]),
        ("metadata.json", lambda content: content[:100]),
        ("metadata.json", lambda content: content.replace(b'"cat",', b"")),
        ("metadata.json", lambda content: content.replace(b'"strides"', b'"steps"')),
        ("metadata.json", lambda content: content.replace(b'"format_version": ', b'"format_version": 1')),
    ],
)
def test_a_damaged_folder_is_explained(exported, tmp_path, format, name, damage):
    path = shutil.copytree(exported(format), tmp_path / "damaged")
    [file] = path.glob(name)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(CheckpointError, match="damaged cannot be used"):
        detector.load(path)


def unpack(name, folder):
    """Return the archive's `expected.json`, which holds what was detected then. None may ever be made again.

    exports_1  ONNX files of the first release
    folders_1  the first folders that were written, shortly before the second release; the first had none
    exports_2  ONNX files of the second release, 0d61f1e
    """
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


def assert_detects(path, classes, expected):
    model = detector.load(path)
    assert model.classes == classes
    assert model.size == (64, 96)
    assert model.options.nms == 0.5
    found = model(path.with_name(expected.get("picture", "picture.png")))
    assert_same(found, Detections(*(np.array(expected[key]) for key in ("boxes", "scores", "labels"))))


@pytest.mark.parametrize(
    ("archive", "name", "classes"),
    [
        ("exports_1", "raw.onnx", ("cat", "süß")),
        ("exports_1", "nms.onnx", ("cat", "süß")),
        ("exports_2", "raw.onnx", CLASSES),
        ("exports_2", "nms.onnx", CLASSES),
        # test_tile=96 box_voting=true. Without either of them, it detects other boxes.
        ("exports_2", "tiled_voting.onnx", CLASSES),
    ],
)
def test_stored_exports_detect_what_they_did(tmp_path, archive, name, classes):
    expected = unpack(archive, tmp_path)
    # The files of the first archive share one result.
    assert_detects(tmp_path / name, classes, expected if archive == "exports_1" else expected[name])


@pytest.mark.parametrize("format", FOLDERS)
def test_stored_folders_detect_what_their_checkpoint_did(tmp_path, format):
    skip_unless_installed(format)
    expected = unpack("folders_1", tmp_path)
    assert_detects(tmp_path / f"m_{format}", CLASSES, expected)


WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "detector", "onnx", "PIL"]))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def assert_standalone_agrees(path, folder):
    files = [
        write_picture(folder / f"{seed}.png", seed, size) for seed, size in enumerate([(70, 150), (333, 90)])
    ]
    command = [sys.executable, "-I", "-c", WITHOUT_TORCH, shutil.copy(STANDALONE, folder), path, *files]
    rows = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    for file, expected in zip(files, detector.load(path)(files), strict=True):
        own = [row for row in rows if row["file"] == str(file)]
        found = Detections(*(np.array([row[key] for row in own]) for key in ("box", "score", "label")))
        assert_same(found, expected)
        assert [row["name"] for row in own] == [CLASSES[label] for label in found.labels]


@pytest.mark.parametrize("format", ["onnx", "openvino", "ncnn", "litert"])
def test_the_standalone_file_gives_predicts_boxes_without_torch(exported, tmp_path, format):
    assert_standalone_agrees(exported(format), tmp_path)


@pytest.mark.parametrize(
    ("format", "form", "batch_size"), [("onnx", "decoded", 2), ("openvino", "nms", None)]
)
def test_the_standalone_file_follows_the_metadata(tmp_path, format, form, batch_size):
    weights = dict(torch.load(write_checkpoint(tmp_path / "m.pth"))["model"])
    stem = "backbone.backbone.stem.conv"
    weights[f"{stem}.conv.weight"] = 58 * weights[f"{stem}.conv.weight"]
    weights[f"{stem}.bn.running_mean"] = 0 * weights[f"{stem}.bn.running_mean"]
    checkpoint = write_checkpoint(tmp_path / "m.pth", model=large_boxes(weights), pixels=LEGACY_PIXELS)
    model = detector.load(checkpoint, Exp().update(multi_label=True, box_voting=True), device="cpu")
    path, options = tmp_path / default_name("m", format), QUICK if format == "onnx" else {}
    assert_standalone_agrees(
        detector.export(model, path, form=form, batch_size=batch_size, **options), tmp_path
    )


def test_entries_that_other_tools_add_to_an_onnx_file_are_passed_over(exported, tmp_path):
    model = onnx.load(exported("onnx"))
    model.metadata_props.add(key="onnx.infer", value="onnxruntime.quant")
    onnx.save(model, tmp_path / "touched.onnx")
    assert_standalone_agrees(tmp_path / "touched.onnx", tmp_path)


def test_opening_an_export_turns_the_runtimes_telemetry_off(exported, monkeypatch):
    path = exported("onnx")
    for open_it in (detector.load, standalone.Model):
        for name in NO_TELEMETRY:
            monkeypatch.delenv(name)
        open_it(path)
        assert NO_TELEMETRY.items() <= os.environ.items()
