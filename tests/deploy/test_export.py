import json
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16

import detector
from detector.errors import CheckpointError, RunError, SettingError
from detector.exp import Exp, Nano
from detector.inference.export_backend import ExportBackend
from detector.pixels import LEGACY_PIXELS
from tests.inference.samples import CLASSES, assert_same, large_boxes, picture, write_checkpoint

PICTURES = [picture(seed, (70 + 9 * seed, 120)) for seed in range(5)]
QUICK = 11
"""The opset that is by far the quickest to export."""


def assert_detects_alike(path, original):
    results = (model(PICTURES, channels="bgr") for model in (detector.load(path), original))
    for found, expected in zip(*results, strict=True):
        assert_same(found, expected)


def faulty_runtime(spoil, run=ExportBackend.run):
    return lambda backend, pixels: [spoil(each) for each in run(backend, pixels)]


def outputs_of(path, images):
    return onnxruntime.InferenceSession(path).run(["output"], {"images": images})[0]


@pytest.fixture(scope="module")
def raw(small, tmp_path_factory):
    return detector.export(small, tmp_path_factory.mktemp("raw") / "raw.onnx", opset=QUICK)


@pytest.fixture(scope="module")
def nano(real_data, tmp_path_factory):
    model = detector.load(real_data / "weights/yolox_nano.pth", Nano(), device="cpu")
    return detector.export(model, tmp_path_factory.mktemp("nano") / "nano.onnx")


@pytest.mark.parametrize(
    ("form", "batch_size", "opset", "multi_label"),
    [("decoded", None, 17, False), ("nms", 3, QUICK, True), ("nms", None, None, False)],
)
def test_every_form_detects_what_the_checkpoint_does(small, tmp_path, form, batch_size, opset, multi_label):
    model = small.with_options(multi_label=multi_label)
    model(PICTURES[0], channels="bgr")  # What a call leaves behind must not get into the trace.
    path = detector.export(model, tmp_path / "süß [1].onnx", form=form, batch_size=batch_size, opset=opset)
    assert list(tmp_path.iterdir()) == [path]
    assert detector.__path__[0].encode() not in path.read_bytes()
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == [batch_size or "batch", 3, 64, 96]
    assert_detects_alike(path, model)


@pytest.mark.parametrize(
    "options",
    [
        {"opset": QUICK},
        {"opset": QUICK, "form": "nms", "batch_size": 3},
        {"form": "nms", "batch_size": None},
    ],
)
def test_box_voting_reaches_exports(tmp_path, options):
    path = write_checkpoint(tmp_path / "m.pth", model=large_boxes())
    plain, voting = (detector.load(path, Exp().update(box_voting=on), device="cpu") for on in (False, True))
    before, after = (model(PICTURES[0], channels="bgr") for model in (plain, voting))
    assert abs(before.boxes - after.boxes).max() > 0.2
    assert_detects_alike(detector.export(voting, tmp_path / "m.onnx", **options), voting)


def test_the_file_describes_itself(raw, small):
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(raw).metadata_props}
    assert metadata["classes"] == list(CLASSES)
    assert metadata["form"] == "raw"
    assert metadata["size"] == [64, 96]
    assert metadata["strides"] == [8, 16, 32]
    assert metadata["pixels"] == {"channels": "bgr", "mean": None, "std": None}
    assert metadata["letterbox"]["padding"] == 114
    assert_detects_alike(raw, small)


def test_the_validated_threshold_reaches_exports(small, raw, tmp_path, logs):
    validated = write_checkpoint(tmp_path / "m.pth", confidence=0.37)
    assert detector.load(validated, confidence="best").options.confidence == 0.37
    assert "cat 0.37" in logs[-1]
    path = detector.export(detector.load(validated, confidence=0.1), tmp_path / "m.onnx", opset=QUICK)
    assert detector.load(path, confidence="best").options.confidence == 0.37
    assert detector.load(path).options.confidence == 0.1
    for unvalidated in (small.path, raw):
        with pytest.raises(SettingError, match="no validated confidence threshold"):
            detector.load(unvalidated, confidence="best")


def test_somebody_elses_half_precision_file_runs(raw, small, tmp_path):
    graph = convert_float_to_float16(onnx.load(raw))
    assert graph.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    graph.ClearField("metadata_props")
    onnx.save(graph, tmp_path / "half.onnx")
    found = detector.load(tmp_path / "half.onnx", Exp().update(nmsthre=0.5))(picture(), channels="bgr")
    assert found.boxes.dtype == np.float32
    assert found.scores[:5] == pytest.approx(small(picture(), channels="bgr").scores[:5], abs=0.01)


def test_normalised_pixels_and_decoded_files_without_metadata(tmp_path):
    weights = dict(torch.load(write_checkpoint(tmp_path / "m.pth"))["model"])
    weights["backbone.backbone.stem.conv.conv.weight"] = (
        58 * weights["backbone.backbone.stem.conv.conv.weight"]
    )
    weights["backbone.backbone.stem.conv.bn.running_mean"] *= 0
    model = detector.load(write_checkpoint(tmp_path / "m.pth", model=weights, pixels=LEGACY_PIXELS))
    path = detector.export(model, tmp_path / "m.onnx", form="decoded", opset=QUICK)
    assert_detects_alike(path, model)
    graph = onnx.load(path)
    graph.ClearField("metadata_props")
    onnx.save(graph, path)
    foreign = detector.load(path, Exp().update(legacy=True, nmsthre=0.5))
    assert_same(foreign(picture(), channels="bgr"), model(picture(), channels="bgr"))


def test_a_program_runs_at_any_batch_size_and_with_nothing_to_detect(small, tmp_path):
    strict = small.with_options(confidence=0.4)
    path = detector.export(strict, tmp_path / "m.pt2", form="nms", batch_size=None)
    extra = {"metadata.json": ""}
    program = torch.export.load(path, extra_files=extra).module()
    assert json.loads(extra["metadata.json"])["classes"] == list(CLASSES)
    images = [picture(seed, small.size) for seed in range(4)]
    rows = program(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float())
    assert len(rows) > 0
    for number, expected in enumerate(strict(images, channels="bgr")):
        assert rows[rows[:, 0] == number, 5].tolist() == pytest.approx(expected.scores.tolist(), abs=1e-4)
    assert program(torch.full((1, 3, 64, 96), torch.nan)).shape == (0, 7)


@pytest.mark.parametrize(
    ("form", "spoil"),
    [
        ("raw", lambda output: output + 0.01 * (np.arange(8) == 6)),
        ("raw", lambda output: output * np.nan),
        ("nms", lambda output: output[::2]),
        ("nms", lambda output: output + (np.arange(7) == 2)),
    ],
)
def test_an_export_that_disagrees_never_replaces_the_old_file(small, tmp_path, monkeypatch, form, spoil):
    monkeypatch.setattr(ExportBackend, "run", faulty_runtime(spoil))
    (path := tmp_path / "m.onnx").write_bytes(b"detector_version")
    with pytest.raises(RunError, match="differs from PyTorch"):
        detector.export(small, path, form=form, opset=QUICK)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"detector_version"]


@pytest.mark.parametrize("spoil", [lambda output: output[:0], lambda output: output + (np.arange(7) == 6)])
def test_nms_is_checked_on_detections_though_the_model_sees_none_in_noise(
    small, tmp_path, monkeypatch, spoil
):
    strict = small.with_options(confidence=0.999)
    monkeypatch.setattr(ExportBackend, "run", faulty_runtime(spoil))
    with pytest.raises(RunError, match="differs from PyTorch"):
        detector.export(strict, tmp_path / "m.onnx", form="nms", opset=QUICK)


def test_a_trained_model_passes_that_check_and_keeps_its_own_threshold(real_data, tmp_path, logs):
    model = detector.load(real_data / "weights/yolox_nano.pth", Nano().update(test_size=128), confidence=0.6)
    path = detector.export(model, tmp_path / "m.onnx", form="nms", opset=QUICK)
    assert not [line for line in logs if "empty outputs" in line]
    noise = np.random.default_rng(0).uniform(0, 255, (1, 3, 128, 128)).astype(np.float32)
    assert outputs_of(path, noise).shape == (0, 7)


@pytest.mark.parametrize(
    "settings", [{"test_size": 128}, {"rect_eval": True}, {"precision": "fp16"}, {"legacy": True}]
)
def test_settings_that_a_graph_cannot_follow_are_refused(raw, settings):
    with pytest.raises(SettingError, match=next(iter(settings)).removeprefix("test_")):
        detector.load(raw, Exp().update(**settings))


def test_damaged_files_and_missing_libraries_are_explained(raw, small, tmp_path, monkeypatch):
    (tmp_path / "cut.onnx").write_bytes(raw.read_bytes()[:5000])
    with pytest.raises(CheckpointError, match=r"cut\.onnx cannot be used"):
        detector.load(tmp_path / "cut.onnx")
    with pytest.raises(CheckpointError, match="an export already"):
        detector.export(detector.load(raw), tmp_path / "again.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for attempt in (lambda: detector.load(raw), lambda: detector.export(small, tmp_path / "m.onnx")):
        with pytest.raises(SettingError, match="pip install onnx"):
            attempt()


def test_the_raw_form_of_nano_is_yoloxs_own_file_in_two_runtimes(nano, real_data):
    photo = cv2.resize(cv2.imread(str(real_data / "coco/val2017/000000000776.jpg")), (416, 416))
    images = photo.transpose(2, 0, 1)[None].astype(np.float32)
    expected = outputs_of(real_data / "weights/yolox_nano.onnx", images)
    np.testing.assert_allclose(outputs_of(nano, images), expected, atol=1e-3, rtol=0)
    opencv = cv2.dnn.readNetFromONNX(str(nano))
    opencv.setInput(images)
    np.testing.assert_allclose(opencv.forward(), expected, atol=1e-3, rtol=0)
    first = onnx.load(nano).graph.node[0]
    assert first.op_type == "Conv"
    assert first.input[0] == "images"


def test_nanos_export_scores_as_its_checkpoint_does(nano, real_data):
    exported, original = (
        detector.evaluate(Nano().update(data_dir=real_data / "coco", device="cpu", report=False), path)
        for path in (nano, real_data / "weights/yolox_nano.pth")
    )
    assert original.ap > 0.3
    assert exported.to_json()["stats"] == pytest.approx(original.to_json()["stats"], abs=1e-3)
