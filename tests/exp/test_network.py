"""The pixels that weights get when they do not state theirs."""

import numpy as np
import pytest
import torch

import detector
from detector.checkpoint import Checkpoint
from detector.checkpoint.weights import were_normalised
from detector.exp import Exp
from detector.exp.network import build_network
from detector.pixels import LEGACY_PIXELS, PixelFormat
from tests.inference.samples import picture

SMALL = {"width": 0.0625, "depth": 0.33, "num_classes": 2, "pretrained_backbone": False, "device": "cpu"}
PHOTOS = torch.from_numpy(np.stack([picture(seed, (64, 64)) for seed in range(4)])).permute(0, 3, 1, 2)


def network(weights=None, **settings):
    return build_network(Exp().update(**SMALL, **settings), torch.device("cpu"), weights)


def weights_that_saw(inputs, **settings):
    model = network(**settings)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(inputs)
    return Checkpoint(model.state_dict())


@pytest.mark.parametrize("backbone", ["cspdarknet", "darknet53"])
@pytest.mark.parametrize("pixels", [LEGACY_PIXELS, PixelFormat()], ids=["normalised", "0–255"])
def test_weights_get_the_pixels_that_they_were_trained_on(backbone, pixels):
    settings = {"backbone": backbone}
    assert network(weights_that_saw(pixels.convert(PHOTOS), **settings), **settings).pixels == pixels


def test_flat_images_and_untrained_weights_do_not_pass_for_normalised():
    assert network(weights_that_saw(100 + PHOTOS / 64)).pixels == PixelFormat()
    assert network(Checkpoint(network().state_dict())).pixels == PixelFormat()


def test_they_reach_a_loaded_model_unless_the_user_says_otherwise(tmp_path, logs):
    torch.save({"model": weights_that_saw(LEGACY_PIXELS.convert(PHOTOS)).model}, path := tmp_path / "old.pth")
    assert detector.load(path, Exp().update(**SMALL)).info.pixels == LEGACY_PIXELS
    assert sum("normalised" in line for line in logs) == 1
    assert detector.load(path, Exp().update(**SMALL, legacy=False)).info.pixels == PixelFormat()


def test_the_released_weights_are_told_from_a_copy_for_normalised_pixels(real_data):
    state = dict(detector.checkpoint.load_checkpoint(real_data / "weights/yolox_nano.pth").model)
    assert were_normalised(Checkpoint(state)) is False
    stem = "backbone.backbone.stem.conv"
    state[f"{stem}.bn.running_mean"] -= 114 * state[f"{stem}.conv.weight"].sum((1, 2, 3))
    state[f"{stem}.conv.weight"] *= 57.5
    assert were_normalised(Checkpoint(state)) is True
