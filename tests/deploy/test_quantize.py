"""INT8: which layers are rescaled or spared, what it is calibrated on, and what it costs a trained model."""

import weakref

import numpy as np
import onnx
import pytest
import torch

import detector
from detector.deploy import quantize
from detector.deploy.export import weights_size
from detector.deploy.layers import run_watched
from detector.deploy.quantize import Scheme, plan_int8
from detector.deploy.write import size_of
from detector.exp import Exp, Nano
from detector.models import build_model
from detector.models.yolox import Architecture
from tests.inference.samples import CLASSES, SETTINGS, picture, write_checkpoint, write_picture

IMAGES = torch.from_numpy(np.stack([picture(seed, (64, 96)) for seed in range(4)])).permute(0, 3, 1, 2)


def model_with(act, tmp_path):
    path = write_checkpoint(tmp_path / "m.pth", settings=SETTINGS | {"act": act})
    return detector.load(path, device="cpu").backend.model


def way_of(convolution, model):
    calls = []
    run_watched(model, IMAGES[:1].float(), calls.append)
    plan = plan_int8(model, IMAGES, Scheme())
    [layer] = (layer for layer, call in zip(plan, calls, strict=True) if call.weight is convolution.weight)
    return layer.quantized


@pytest.mark.parametrize("level", [0, 1])
def test_an_outlying_channel_is_found_wherever_it_lies_and_rescaled(tmp_path, level, monkeypatch):
    # With random weights, any layer may be worth sparing.
    monkeypatch.setattr(quantize, "_MOST_KEPT_IN_FP32", 0)
    # With ReLU, a channel can be scaled up and its readers' weights down, and the network stays the same.
    model = model_with("relu", tmp_path)
    writer, reader = (unit.conv for unit in model.head.reg_convs[level])
    writer.weight[3] *= 500
    writer.bias[3] = 500 * writer.bias[3].abs()
    reader.weight[:, 3] /= 500
    scales = way_of(reader, model).input.channel_scales
    assert scales.argmax() == 3
    assert scales.median() < 0.1


def test_a_layer_that_rescaling_cannot_help_stays_in_fp32(tmp_path):
    model = model_with("silu", tmp_path)
    writer, reader = model.head.cls_convs[0][1].conv, model.head.cls_preds[0]
    reader.weight *= 10  # So that its input matters.
    assert way_of(reader, model) is not None
    writer.bias += 300  # All its channels vary a little, far from zero.
    reader.bias -= 300 * reader.weight.sum(dim=(1, 2, 3))
    assert way_of(reader, model) is None


def test_watching_holds_no_more_activations_than_the_network_does(small):
    outputs, held = [], []

    def count(call):
        outputs.append(weakref.ref(call.output))
        held.append(sum(each() is not None for each in outputs))

    run_watched(small.backend.model, IMAGES[:1].float(), count)
    assert len(outputs) > 50
    assert max(held) < 12


def test_the_backward_pass_sees_crops_of_a_large_image_around_what_it_detects(tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "_PROBED_SIDE", 64)
    model, shown = model_with("silu", tmp_path), []
    image = torch.from_numpy(picture(size=(128, 256))).permute(2, 0, 1)[None]

    def detect_only_at_one_place(raw, grid, decode=model.decode):
        decoded, (column, row, stride) = decode(raw, grid), grid.anchors.T
        is_there = (column * stride == 192) & (row * stride == 32)
        centres = torch.stack([column * stride, row * stride], dim=1)[None]
        return torch.cat([centres, decoded[..., 2:4], decoded[..., 4:] * is_there[:, None]], dim=2)

    model.decode = detect_only_at_one_place
    model.register_forward_pre_hook(lambda _, inputs: shown.append(inputs[0]))
    plan_int8(model, image, Scheme())
    crops = [each for each in shown if each.requires_grad]
    assert len(crops) == 8
    assert all(torch.equal(crop, image[..., :64, 160:224].float()) for crop in crops)


def test_symmetric_int8_has_only_the_nodes_that_tensorrt_documents(cli, small, tmp_path):
    photos = [write_picture(tmp_path / f"photos/{seed}.png", seed, small.size) for seed in range(8)]
    words = "--int8", "--symmetric", "--opset=13", "--no-score", f"data_dir={tmp_path / 'photos'}"
    result = cli("export", "-c", small.path, "--output", tmp_path / "m.onnx", *words)
    assert result.returncode == 0, result.stderr

    graph = onnx.load(tmp_path / "m.onnx").graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    writers = {node.output[0]: node for node in graph.node}
    restored = {name: node for name, node in writers.items() if node.op_type == "DequantizeLinear"}
    for node in restored.values():
        rounding = writers[node.input[0]]
        assert rounding.op_type == "QuantizeLinear"
        assert rounding.input[1:] == node.input[1:]
        weight, step, zero_point = map(constants.get, rounding.input)
        assert step.shape == (() if weight is None else weight.shape[:1])
        assert zero_point.dtype == np.int8
        assert not zero_point.any()
    convolutions = [node.input for node in graph.node if node.op_type == "Conv"]
    quantized = [inputs for inputs in convolutions if inputs[0] in restored and inputs[1] in restored]
    assert len(quantized) > len(convolutions) / 2
    assert all(constants[bias].dtype == np.float32 for _, _, bias in quantized)

    found, expected = (model(photos[0]) for model in (detector.load(tmp_path / "m.onnx"), small))
    assert found.scores[:10] == pytest.approx(expected.scores[:10], abs=0.02)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext"])
def test_a_timm_backbone_is_quantized_on_unlabelled_images(tmp_path, backbone, logs):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = build_model(Architecture(0.33, 0.0625, backbone=backbone), len(CLASSES))
    settings = SETTINGS | {"backbone": backbone}
    path = write_checkpoint(
        tmp_path / "m.pth", model=model.state_dict(), pixels=model.pixels, settings=settings
    )
    for seed in range(8):
        write_picture(tmp_path / f"photos/{seed}.jpg", seed)
    (tmp_path / "photos/broken.jpg").write_bytes(b"no image")
    options = {"precision": "int8", "data_dir": tmp_path / "photos", "opset": 17}
    graph = onnx.load(
        detector.export(detector.load(path, device="cpu"), tmp_path / "m.onnx", **options)
    ).graph
    assert any("Calibrated on 8 images" in line for line in logs)
    counts = [
        (np.prod(tensor.dims), tensor.data_type == onnx.TensorProto.INT8) for tensor in graph.initializer
    ]
    assert sum(count for count, is_int8 in counts if is_int8) > 0.85 * sum(count for count, _ in counts)


def test_nano_keeps_its_ap_at_under_40_percent_of_its_size(real_data, tmp_path):
    settings = {"data_dir": real_data / "coco", "test_conf": 0.001, "device": "cpu", "data_num_workers": 0}
    model = detector.load(real_data / "weights/yolox_nano.pth", Nano().update(**settings))
    path = detector.export(model, tmp_path / "m.onnx", precision="int8", opset=13, score=False)
    assert size_of(path) < 0.4 * weights_size(model)
    # YOLOX's own code scores 0.319.
    assert detector.evaluate(Exp().update(**settings), path).ap > 0.319 - 0.008
