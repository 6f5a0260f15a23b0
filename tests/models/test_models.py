import json
import zlib

import cv2
import numpy as np
import pytest
import torch

from detector.models import ARCHITECTURES, build_model
from detector.models.blocks import CSPBlock, SeparableUnit
from detector.models.grid import Grid, decode, encode


def fill_as_golden(model):
    for key, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        u = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, tuple(tensor.shape))
        if tensor.ndim == 4:
            values = u * np.sqrt(3 / tensor[0].numel())
        else:
            values = 0.1 * u + key.endswith(("bn.weight", "running_var"))
        tensor.copy_(torch.from_numpy(values))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_keys_shapes_and_outputs_match_the_reference(name, real_data):
    model = build_model(ARCHITECTURES[name]).eval()
    shapes = json.loads((real_data / "golden/state_dict_shapes.json").read_text())[name]
    assert {key: list(tensor.shape) for key, tensor in model.state_dict().items()} == shapes

    fill_as_golden(model)
    images = torch.from_numpy(np.random.RandomState(0).uniform(0, 255, (1, 3, 288, 352))).float()
    with torch.no_grad():
        raw = model(images)[:, ::8]
    found = torch.cat([raw[..., :4], raw[..., 4:].sigmoid()], dim=-1).numpy()
    expected = np.load(real_data / "golden/forward.npz")[name]
    assert np.abs(found - expected).max() < 1e-5 * np.abs(expected).max()


def test_a_new_model_starts_with_rare_objects_and_the_reference_batchnorm():
    model = build_model(ARCHITECTURES["nano"])
    assert sum(parameter.numel() for parameter in model.parameters()) == 912_159
    for layer in (*model.head.cls_preds, *model.head.obj_preds):
        assert torch.allclose(layer.bias.sigmoid(), torch.tensor(0.01))
    norms = {(m.eps, m.momentum) for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)}
    assert norms == {(1e-3, 0.03)}


def test_a_fused_copy_computes_the_same_and_leaves_the_original_trainable():
    model = build_model(ARCHITECTURES["nano"], 3)
    fill_as_golden(model)
    images = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0)) * 255
    fused = model.fused()
    assert model.training
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())
    torch.testing.assert_close(fused(images), model.eval()(images), atol=1e-4, rtol=1e-4)


def test_decoding_follows_rows_then_levels_and_inverts_encoding():
    grid = Grid.of((64, 96), (8, 16, 32), torch.device("cpu"))
    boxes = decode(torch.zeros(len(grid.anchors), 4), grid.anchors)
    assert boxes[13].tolist() == [8, 8, 8, 8]
    assert boxes[-1].tolist() == [64, 32, 32, 32]
    raw = torch.randn(len(grid.anchors), 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(encode(decode(raw, grid.anchors), grid.anchors), raw)


@pytest.mark.parametrize(("stride", "dtype"), [(1, torch.bfloat16), (2, torch.float32)])
def test_on_a_cpu_only_strided_depthwise_convolutions_leave_bf16(stride, dtype):
    unit, seen = SeparableUnit(4, 8, stride, act="silu"), []
    unit.dconv.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert unit(torch.ones(2, 4, 8, 8, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert seen == [dtype]


def test_in_bf16_on_a_cpu_every_activation_of_a_csp_block_gets_a_dense_gradient():
    block = CSPBlock(8, 8, 1, residual=True, act="silu", depthwise=False).to(
        memory_format=torch.channels_last
    )
    dense = []
    for module in block.modules():
        if isinstance(module, torch.nn.SiLU):
            module.register_full_backward_pre_hook(
                lambda _, gradients: dense.append(
                    gradients[0].is_contiguous(memory_format=torch.channels_last)
                )
            )
    with torch.autocast("cpu", torch.bfloat16):
        block(torch.rand(2, 8, 4, 4)).square().sum().backward()
    assert dense == [True] * 5


def test_the_trained_nano_gets_nearly_the_same_gradients_in_bf16_as_in_fp32(real_data):
    model = build_model(ARCHITECTURES["nano"], 80)
    model.load_state_dict(torch.load(real_data / "weights/yolox_nano.pth", weights_only=True)["model"])
    photos = sorted(real_data.glob("aquarium/train/images/*"))[::60]
    pixels = np.stack([cv2.resize(cv2.imread(str(photo)), (256, 256)) for photo in photos])
    weights = [weight for weight in model.backbone.parameters() if weight.ndim > 1]

    def gradients(mixed):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            raw = model(torch.from_numpy(pixels).permute(0, 3, 1, 2).float())
        return torch.autograd.grad(torch.nn.functional.softplus(raw[..., 4].float()).sum(), weights)

    pairs = zip(gradients(False), gradients(True), strict=True)
    agreement = np.mean([torch.cosine_similarity(a.flatten(), b.flatten(), dim=0) for a, b in pairs])
    assert agreement > 0.95
