"""Exports of rotated boxes, keypoints and masks."""

import json
import shutil
import sys
from functools import cache

import cv2
import numpy as np
import onnx
import pytest
import torch

import detector
from detector import standalone
from detector.deploy.graph import Deployed
from detector.deploy.verify import verify
from detector.deploy.write import default_name
from detector.errors import CheckpointError, RunError, SettingError
from detector.inference.export_backend import ExportBackend
from detector.standalone import rotated_iou
from tests.deploy.test_runtimes import skip_unless_installed
from tests.inference.samples import TASKS, assert_same, picture, write_picture, write_task_checkpoint

PICTURES = [picture(seed, (70 + 9 * seed, 120)) for seed in range(3)]
DYNAMIC = {"opset": 13, "batch_size": None}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    return {
        name: detector.load(write_task_checkpoint(folder / f"{name}.pth", name), device="cpu")
        for name in TASKS
    }


@pytest.fixture(scope="module")
def exported(models, tmp_path_factory):
    @cache
    def export(task, format="onnx"):
        skip_unless_installed(format)
        path = tmp_path_factory.mktemp(task) / default_name("m", format)
        return detector.export(models[task], path, **DYNAMIC if format == "onnx" else {})

    return export


def agreement(found, expected):
    """How well each expected shape agrees with the likest one found, from 0 to 1."""
    if expected.rotated is not None:
        return rotated_iou(expected.rotated, found.rotated).max(axis=1)
    if expected.keypoints is not None:
        return 1 - abs(expected.keypoints[:, None] - found.keypoints).max(axis=(2, 3)).min(axis=1) / 10
    one, other = (np.float32([mask.to_array().ravel() for mask in each.masks]) for each in (expected, found))
    return ((2 * one @ other.T + 1) / (one.sum(axis=1)[:, None] + other.sum(axis=1) + 1)).max(axis=1)


@pytest.mark.parametrize(
    ("task", "format"),
    [
        *((task, "onnx") for task in TASKS),
        ("rotated", "ncnn"),
        ("masks", "openvino"),
        ("keypoints", "pt2"),
        *((task, "litert") for task in TASKS),
    ],
)
def test_an_export_finds_the_shapes_that_its_checkpoint_does(models, exported, task, format):
    model = detector.load(exported(task, format))
    assert model.info.task == TASKS[task]
    for found, expected in zip(
        *(each(PICTURES, channels="bgr") for each in (model, models[task])), strict=True
    ):
        assert_same(found, expected)
        assert agreement(found, expected).min() > 0.97


@pytest.mark.parametrize(
    ("task", "further"),
    [("rotated", {"shapes": 3}), ("keypoints", {"shapes": 4}), ("masks", {"shapes": 3, "prototypes": 4})],
)
def test_the_file_names_and_describes_each_output(exported, task, further):
    model = onnx.load(exported(task))
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    sides = {each.name: each.type.tensor_type.shape.dim for each in model.graph.output}
    assert metadata["form"] == "decoded"
    assert {name: len(each) for name, each in sides.items()} == {"output": 3} | further
    assert [side.dim_param or side.dim_value for side in sides["output"]] == ["batch", 126, 8]
    for name, each in sides.items():
        assert metadata[name].partition(")")[0].count(",") + 1 == len(each)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("wish", [{"form": "raw"}, {"form": "nms"}, {"output_name": "shapes"}])
def test_what_cannot_hold_shapes_is_refused(models, tmp_path, task, wish):
    with pytest.raises(SettingError, match=next(iter(wish.values()))):
        detector.export(models[task], tmp_path / "m.onnx", **wish)


def test_the_metadata_of_another_task_is_refused(exported, tmp_path):
    folder = shutil.copytree(exported("rotated", "ncnn"), tmp_path / "m_ncnn")
    file = folder / "metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"task": "masks"}))
    with pytest.raises(CheckpointError, match="2 outputs"):
        detector.load(folder)


@pytest.mark.parametrize(
    ("task", "name", "options"),
    [
        ("keypoints", "m.onnx", {"precision": "fp16", "opset": 13}),
        ("masks", "m.onnx", {"opset": 13}),
        ("keypoints", "m.onnx", {"opset": 13, "symmetric": True}),
        ("rotated", "m_openvino", {}),
    ],
)
def test_lower_precisions_keep_the_shapes(models, tmp_path, task, name, options):
    for seed in range(8):
        write_picture(tmp_path / f"photos/{seed}.png", seed, models[task].size)
    options = {"precision": "int8", "data_dir": tmp_path / "photos", "score": False} | options
    model = detector.load(detector.export(models[task], tmp_path / name, **options))
    found, expected = (each(tmp_path / "photos/0.png") for each in (model, models[task]))
    assert np.median(agreement(found, expected)) > 0.8


def verify_with(change, model, path, precision):
    """Check an export whose runtime passes its outputs through `change`."""
    export = ExportBackend(path)
    run = export.session.run
    export.session = export.session._replace(run=lambda pixels: change(*run(pixels)))
    network = model.backend.model.fused().to(memory_format=torch.contiguous_format)
    return verify(export, Deployed(network, "decoded", model.options).eval(), None, precision, None)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("task", "spoil"),
    [
        ("rotated", lambda output, shapes: [output, shapes + np.float32([0, 0, 0, 0, 0.7])]),
        ("rotated", lambda output, shapes: [output, shapes * np.nan]),
        ("keypoints", lambda output, shapes: [output, shapes[:, :, [0, 2, 1]]]),
        ("keypoints", lambda output, shapes: [output, shapes[:, :, :2]]),
        ("masks", lambda output, shapes, prototypes: [output, -shapes, prototypes]),
        ("masks", lambda output, shapes, prototypes: [output, shapes, prototypes[:, ::-1].copy()]),
    ],
)
def test_the_check_sees_wrong_shapes_beside_right_boxes(models, exported, task, spoil, precision):
    with pytest.raises(RunError, match="differs from PyTorch"):
        verify_with(spoil, models[task], exported(task), precision)


def test_the_check_takes_a_quarter_turn_with_swapped_sides_for_the_same_box(models, exported):
    def turn(output, shapes):
        return [output, shapes[..., [0, 1, 3, 2, 4]] + np.float32([0, 0, 0, 0, np.pi / 2])]

    assert "within" in verify_with(turn, models["rotated"], exported("rotated"), "fp32")


def printed(path, photo, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["standalone.py", str(path), str(photo)])
    capsys.readouterr()
    standalone.main()
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("task", ["rotated", "keypoints"])
def test_the_runner_prints_shapes(exported, tmp_path, monkeypatch, capsys, task):
    photo = write_picture(tmp_path / "a.png")
    rows = printed(exported(task), photo, monkeypatch, capsys)
    np.testing.assert_allclose(
        [row[task] for row in rows], detector.load(exported(task))(photo).shapes, atol=0.01
    )


def test_the_runner_gives_masks_as_arrays_and_prints_them_as_polygons(
    exported, tmp_path, monkeypatch, capsys
):
    image = standalone.read_image(photo := write_picture(tmp_path / "a.png"))
    found, masks = standalone.Model(exported("masks"))(image), detector.load(exported("masks"))(photo).masks
    assert sum(mask.area for mask in masks) > 1000
    rows = printed(exported("masks"), photo, monkeypatch, capsys)
    for i, (row, mask) in enumerate(zip(rows, masks, strict=True)):
        filled = cv2.fillPoly(np.zeros(image.shape[:2], np.uint8), [*map(np.int32, row["polygons"])], 1)
        assert np.count_nonzero(found.mask(i, image.shape) != mask.to_array()) <= 1
        assert np.count_nonzero(filled != mask.to_array()) <= 1
