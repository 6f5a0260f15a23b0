"""`foundation`, from the network to its runs and exports."""

import shutil

import pytest
import torch

import detector
from detector.checkpoint import Checkpoint, load_checkpoint
from detector.checkpoint.weights import load_for_fine_tuning
from detector.errors import CheckpointError, SettingError
from detector.exp import Exp
from detector.exp.network import build_network
from detector.models import Architecture, build_model
from detector.models.adapter import FoundationYOLOX
from detector.models.foundation import read_foundation
from tests.engine.runs import Run, signal_at
from tests.inference.samples import CLASSES, SETTINGS, assert_same, picture, write_checkpoint
from tests.models.foundations import write_foundation
from tests.processes import Command

pytest.importorskip("transformers")


@pytest.fixture
def vit(tmp_path):
    return write_foundation(tmp_path / "vit")[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkpoint whose adapter matters, and whose foundation's folder is gone."""
    root = tmp_path_factory.mktemp("trained")
    name, plain = (
        str(write_foundation(root / "vit")[0]),
        load_checkpoint(write_checkpoint(root / "plain.pth")),
    )
    model = build_network(
        Exp().update(**SETTINGS, num_classes=3, foundation=name), torch.device("cpu"), plain
    )
    load_for_fine_tuning(model, plain, CLASSES)
    for weight in model.adapter.parameters():
        torch.nn.init.normal_(weight, std=0.02, generator=torch.Generator().manual_seed(0))
    shutil.rmtree(name)
    settings = SETTINGS | {"foundation": None}  # As in any deployable checkpoint, which holds no path.
    return write_checkpoint(
        root / "best.pth", model=model.state_dict(), settings=settings, foundation=model.foundation
    )


@pytest.mark.parametrize("backbone", ["cspdarknet", "darknet53", "test_resnet"])
def test_it_keeps_all_weights_and_starts_with_their_outputs(vit, backbone, logs):
    architecture = Architecture(0.33, 0.0625, backbone=backbone)
    plain = build_model(architecture, 3)
    model = FoundationYOLOX(build_model(architecture, 3), read_foundation(str(vit)))
    assert load_for_fine_tuning(model, Checkpoint(plain.state_dict()), CLASSES) == []
    assert not any("Not loaded" in line for line in logs)
    images = plain.pixels.convert(255 * torch.rand(2, 3, 64, 96))
    # In training mode, since without fitted statistics the output hardly depends on the input.
    with torch.no_grad():
        torch.testing.assert_close(model(images), plain(images), atol=1e-2, rtol=0)


def test_folding_batchnorm_keeps_the_outputs(vit):
    model = FoundationYOLOX(build_model(Architecture(0.33, 0.0625), 3), read_foundation(str(vit))).eval()
    for tensor in (
        *model.adapter.parameters(),
        model.adapter.norm.running_mean,
        model.adapter.norm.running_var,
    ):
        torch.nn.init.uniform_(tensor, 0.1, 0.5)
    images = 255 * torch.rand(1, 3, 64, 96)
    torch.testing.assert_close(model.fused().fused()(images), model(images), atol=1e-2, rtol=1e-3)


def test_a_network_of_another_class_is_refused(vit):
    model = build_model(Architecture(0.33, 0.0625), 3)
    model.__class__ = type("Custom", (type(model),), {})
    with pytest.raises(SettingError, match="get_model"):
        FoundationYOLOX(model, read_foundation(str(vit)))


def test_a_run_on_rectangular_crops_resumes_exactly_and_stores_the_frozen_weights_once(
    run, other_run, cli, vit
):
    settings = f"foundation={vit} input_size=64x96 train_on_crops=true eval_interval=1 --resume"
    whole = cli(*other_run.words(settings))
    assert "GFLOPs" in whole.stderr
    assert cli(*run.words(settings, signal_at(3))).returncode == 143
    shutil.rmtree(vit)
    assert cli(*run.words(settings)).returncode == 0
    run.assert_same_as(other_run)

    latest, best = run.checkpoint(), run.checkpoint("best")
    adapter = [weight for key, weight in latest["model"].items() if key.startswith("adapter.")]
    assert all(weight.any() for weight in adapter if weight.is_floating_point())
    assert not any(
        key.startswith("transformer.") for key in latest["model"] | latest["training"]["raw_model"]
    )
    assert latest["foundation"]["weights"] is None
    assert best["foundation"]["weights"]
    assert str(vit).encode() not in (run.folder / "best_ckpt.pth").read_bytes()

    write_foundation(vit, seed=1)
    [shared] = run.folder.glob("foundation_*.pth")
    shared.unlink()
    refused = cli(*run.words(settings))
    assert refused.returncode == 2
    assert "SHA-256" in refused.stderr


def test_two_ranks_train_every_weight_of_the_adapter(run, vit, tmp_path):
    command = Command(run.words(f"-d 2 foundation={vit} max_epoch=1"), tmp_path / "log")
    assert command.wait() == 0, command.output
    weights = run.checkpoint()["model"]
    assert all(weights[key].any() for key in weights if key.startswith("adapter.") and key.endswith("weight"))


@pytest.mark.parametrize("given", ["", "foundation=none", "foundation={other}"])
def test_a_new_run_keeps_the_adapter_only_with_the_same_foundation(shapes, tmp_path, cli, trained, given):
    run, other = Run(shapes, tmp_path), write_foundation(tmp_path / "other", seed=1)[0]
    done = cli(*run.words(f"max_epoch=1 batch_size=22 lr=0 {given.format(other=other)}"), "-c", trained)
    assert done.returncode == 0, done.stderr
    before, after = load_checkpoint(trained), load_checkpoint(run.folder)
    key = "adapter.after_neck.fine.weight"
    if not given:
        assert after.foundation == before.foundation
        assert torch.equal(after.model[key], before.model[key])
    elif given == "foundation=none":
        assert after.foundation is None
        assert key not in after.model
    else:
        assert after.foundation.digest != before.foundation.digest
        assert not after.model[key].any()
    assert ("learnt from that one is dropped" in done.stderr) == bool(given)


def test_the_adapters_class_scores_carry_over_by_name(trained):
    before = load_checkpoint(trained)
    model = FoundationYOLOX(build_model(Architecture(0.33, 0.0625), 2), before.foundation)
    load_for_fine_tuning(model, before, ["dog", "cat"])
    dog, cat = model.adapter.classes.weight
    assert not dog.any()
    assert torch.equal(cat, before.model["adapter.classes.weight"][CLASSES.index("cat")])


def test_a_checkpoint_is_not_run_with_another_foundation(trained, tmp_path):
    other = write_foundation(tmp_path, seed=1)[0]
    with pytest.raises(CheckpointError, match="SHA-256"):
        detector.load(trained, Exp().update(foundation=other), device="cpu")


@pytest.mark.parametrize(
    ("name", "options"),
    [("m.onnx", {"opset": 17, "batch_size": None}), ("m_openvino", {})],
    ids=str,
)
def test_exports_detect_what_the_checkpoint_does(trained, tmp_path, name, options):
    model = detector.load(trained, device="cpu")
    exported = detector.load(detector.export(model, tmp_path / name, **options), device="cpu")
    assert_same(exported(picture(), channels="bgr"), model(picture(), channels="bgr"))


@pytest.mark.parametrize(
    ("name", "options", "remedy"),
    [("m_ncnn", {}, "onnx"), ("m_litert", {}, "onnx"), ("m.onnx", {"opset": 13}, "14")],
)
def test_formats_that_cannot_hold_it_are_refused(trained, tmp_path, name, options, remedy):
    with pytest.raises(SettingError, match=remedy):
        detector.export(detector.load(trained, device="cpu"), tmp_path / name, **options)
