import pytest
import torch

from detector.errors import SettingError
from detector.models import build_model
from detector.models.timm_backbone import TimmBackbone, synchronize_batchnorm
from detector.models.yolox import Architecture
from detector.optim import build_optimizer
from detector.optim.updater import Updater


def test_a_timm_backbone_trains_pretrained_with_its_own_pixels(run, cli):
    timm = pytest.importorskip("timm")
    try:
        published = timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight
    except OSError as error:
        pytest.skip(f"resnet18.a1_in1k cannot be downloaded: {error}")
    result = cli(*run.words("backbone=resnet18.a1_in1k max_epoch=1 freeze=*.features.conv1"))
    assert result.returncode == 0, result.stderr
    checkpoint = run.checkpoint("best")
    assert torch.equal(checkpoint["model"]["backbone.backbone.features.conv1.weight"], published)
    assert checkpoint["pixels"] == {
        "channels": "rgb",
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
    }
    assert cli("eval", "-c", run.folder / "best_ckpt.pth").returncode == 0


@pytest.mark.parametrize("backbone", ["cspdarknet", "mobilenetv3_small_050"])
def test_synchronised_batchnorm_computes_the_same_function(backbone):
    pytest.importorskip("timm")
    torch.manual_seed(0)
    model, images = (
        build_model(Architecture(0.33, 0.125, backbone=backbone), 2).eval(),
        torch.rand(1, 3, 64, 64),
    )
    before = model.backbone.backbone(images)
    synchronize_batchnorm(model)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())
    torch.testing.assert_close(model.eval().backbone.backbone(images), before, atol=0, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["mobilenetv3_small_050", "convnext_atto", "vit_tiny_patch16_224", "swinv2_tiny_window8_256"]
)
def test_timm_families_give_yoloxs_anchors_at_any_size(name):
    pytest.importorskip("timm")
    model, images = build_model(Architecture(0.33, 0.125, backbone=name), 2), torch.zeros(2, 3, 64, 128)
    model.to(memory_format=torch.channels_last)
    Updater(model, build_optimizer(model, "muon", 0.1, 0.9, 0)).begin()
    assert model(images).shape == (2, len(model.grid(images).anchors), 7)


def test_a_timm_stem_that_skips_pixels_trains_and_computes_what_timms_does():
    timm = pytest.importorskip("timm")
    backbone = TimmBackbone("repvgg_a0", pretrained=False).to(memory_format=torch.channels_last)
    original = timm.create_model("repvgg_a0", features_only=True)
    original.load_state_dict(backbone.features.state_dict())
    images = torch.rand(8, 3, 64, 64)
    backbone(images.contiguous(memory_format=torch.channels_last))[-1].sum().backward()
    torch.testing.assert_close(backbone(images)[0], original(images)[2], atol=1e-3, rtol=1e-3)


def test_a_timm_model_without_feature_maps_of_any_size_is_refused():
    pytest.importorskip("timm")
    with pytest.raises(SettingError, match="gmixer_12_224"):
        build_model(Architecture(0.33, 0.125, backbone="gmixer_12_224"))
