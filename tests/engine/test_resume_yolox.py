"""Resuming from checkpoints in YOLOX's layout."""

import numpy as np
import pytest
import torch
from torch import nn

from detector.datasets import load_dataset
from detector.models import build_model
from detector.models.yolox import Architecture
from tests.engine.runs import in_loss

STILL = in_loss("terms.update({name: 0 * term for name, term in terms.items()})")


def yolox_checkpoint(path, classes, **entries):
    """Its modules come in another order than ours, and each momentum is its parameter times 3."""
    model = build_model(Architecture(0.33, 0.0625), classes)
    modules = [*model.head.named_modules(prefix="head"), *model.backbone.named_modules(prefix="backbone")]
    groups = [
        [module.weight for _, module in modules if isinstance(module, nn.BatchNorm2d)],
        [module.weight for _, module in modules if isinstance(module, nn.Conv2d)],
        [module.bias for _, module in modules if getattr(module, "bias", None) is not None],
    ]
    optimizer = torch.optim.SGD([{"params": group} for group in groups], lr=0.1, momentum=0.9)
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = 3 * parameter.detach()
    weights = model.head.state_dict(prefix="head.") | model.backbone.state_dict(prefix="backbone.")
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(
        {"model": weights, "optimizer": optimizer.state_dict(), "best_ap": np.float64(0.9)} | entries, path
    )
    return weights


@pytest.fixture
def classes(shapes):
    return len(load_dataset(shapes).classes)


def test_a_yolox_run_goes_on_in_its_own_folder_and_loses_no_file(run, cli, classes):
    weights = yolox_checkpoint(run.folder / "latest_ckpt.pth", classes, start_epoch=2)
    theirs = (run.folder / "latest_ckpt.pth").read_bytes()
    (run.folder / "best_ckpt.pth").write_bytes(theirs)
    (run.folder / "train_log.txt").write_text("their log\n")
    result = cli(*run.words("max_epoch=3 weight_decay=0", exp=STILL), "--resume")
    assert result.returncode == 0, result.stderr
    assert "after epoch 2, with its momentum" in result.stderr
    assert run.settings()["recipe"] == "yolox"
    assert run.rows()[0]["epoch"] == 3
    assert run.checkpoint()["step"] == 18

    updater = run.checkpoint()["training"]["updater"]
    assert updater["ema_updates"] == 18
    for number, name in enumerate(updater["parameters"]):  # Six steps without a gradient only decay it.
        torch.testing.assert_close(
            updater["optimizer"][number]["momentum_buffer"], 3 * 0.9**6 * weights[name]
        )
    for name in ("yolox_latest", "yolox_best"):
        assert (run.folder / f"{name}_ckpt.pth").read_bytes() == theirs
    # What these weights score here, not the 0.9 that they claim.
    assert "The best AP was 0.00" in result.stderr
    assert (run.folder / "train_log.txt").read_text().startswith("their log")


@pytest.mark.parametrize(
    ("more_classes", "entries", "flags", "first_epoch", "told"),
    [
        (0, {"start_epoch": 1}, ["--resume"], 2, "with its momentum"),
        (0, {"optimizer": None}, ["--resume", "-e", 2], 2, "without its momentum"),
        (0, {"start_epoch": 1}, [], 1, "Loaded"),
        (0, {"start_epoch": 300}, ["--resume"], 1, "it has done 300 epochs"),
        (0, {}, ["--resume"], 1, "does not state its epoch"),
        (1, {"start_epoch": 1}, ["--resume"], 1, "classes, and the data has"),
    ],
)
def test_a_named_checkpoint_is_resumed_only_if_its_run_can_go_on(
    run, cli, classes, more_classes, entries, flags, first_epoch, told
):
    yolox_checkpoint(run.root / "theirs.pth", classes + more_classes, **entries)
    result = cli(*run.words(), "-c", run.root / "theirs.pth", *flags)
    assert result.returncode == 0, result.stderr
    assert told in result.stderr
    assert run.rows()[0]["epoch"] == first_epoch
    assert run.checkpoint("best")["step"] > 0


@pytest.mark.parametrize(
    ("theirs", "ours", "is_restored"),
    [("Adam", "Adam", True), ("SGD", "SGD", True), ("Adam", "SGD", False), ("SGD", "AdamW", False)],
)
def test_an_experiments_own_optimiser_gets_the_state_of_its_kind(
    run, cli, classes, theirs, ours, is_restored
):
    options = {"SGD": {"momentum": 0.9}}
    model = build_model(Architecture(0.33, 0.0625), classes)
    optimizer = getattr(torch.optim, theirs)(model.head.parameters(), lr=0, **options.get(theirs, {}))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    saved = optimizer.state_dict()
    run.folder.mkdir()
    # Under the name that the first release and the trackers give it.
    torch.save(
        {"model": model.state_dict(), "optimizer": saved, "start_epoch": 1},
        run.folder / "latest_ckpt.pth.tar",
    )
    hook = f"""
        def get_optimizer(self, model):
            return torch.optim.{ours}(model.head.parameters(), **{options.get(ours, {})})
    """
    words = run.words(exp=STILL + hook)
    assert "already holds a run" in cli(*words).stderr
    result = cli(*words, "--resume")
    assert result.returncode == 0, result.stderr
    assert run.rows()[0]["epoch"] == 2, result.stderr
    assert ("with its momentum" in result.stderr) == is_restored
    key = "momentum_buffer" if ours == "SGD" else "exp_avg"
    for number, moments in run.checkpoint()["training"]["updater"]["optimizer"].items():
        expected = 0.9**6 * saved["state"][number][key] if is_restored else torch.zeros_like(moments[key])
        torch.testing.assert_close(moments[key], expected)


def test_what_cannot_be_resumed_is_refused_and_left_as_it_is(run, cli, classes):
    assert "-e is the epoch" in cli(*run.words(), "-e", 2).stderr
    yolox_checkpoint(run.folder / "latest_ckpt.pth", classes, start_epoch=2)
    before = (run.folder / "latest_ckpt.pth").read_bytes()
    result = cli(*run.words(), "--resume", "--occupy")
    assert result.returncode == 2
    assert "it has done 2 epochs" in result.stderr
    assert "--occupy has no effect" in result.stderr
    assert [path.read_bytes() for path in run.folder.glob("*.pth")] == [before]


def test_a_run_in_yoloxs_output_folder_is_not_started_over_elsewhere(run, cli, classes, monkeypatch):
    monkeypatch.chdir(run.root)
    yolox_checkpoint(run.root / "YOLOX_outputs" / run.name / "latest_ckpt.pth", classes, start_epoch=1)
    assert "Add output_dir=YOLOX_outputs" in cli(*run.words(), "--resume").stderr
    assert "after epoch 1" in cli(*run.words("output_dir=YOLOX_outputs"), "--resume").stderr
