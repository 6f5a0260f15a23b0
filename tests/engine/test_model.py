import itertools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from detector.data.repeats import repeat_rare
from detector.datasets import Index, Record
from detector.engine import schedule as scheduling
from detector.engine.schedule import Schedule
from detector.errors import SettingError
from detector.exp import Nano
from detector.exp.recipes import DataStats
from detector.exp.resolve import from_recipe
from detector.models import build_model
from detector.models.timm_backbone import TimmBackbone, synchronize_batchnorm
from detector.models.yolox import Architecture
from detector.optim import build_optimizer
from detector.optim.updater import Updater
from tests.engine.runs import signal_at


def test_frozen_modules_keep_weights_and_statistics_and_every_control_resumes_exactly(
    run, other_run, cli, tmp_path
):
    cli(*run.words("max_epoch=1"))
    start = (run.folder / "best_ckpt.pth").rename(tmp_path / "start.pth")
    controls = "freeze=backbone.backbone,head.stems.*.bn classes=cross,circle repeat_threshold=0.9"
    cli(*other_run.words(controls), "-c", start)
    stopped = cli(*run.words(f"{controls} --overwrite", signal_at(4)), "-c", start)
    assert (stopped.returncode, "Frozen, although" in stopped.stderr) == (143, False)
    assert "more times" in cli(*run.words("--resume")).stderr
    run.assert_same_as(other_run)

    before, after = torch.load(start)["model"], run.checkpoint()["model"]
    for key in (key for key in after if "cls_preds" not in key and "tracked" not in key):
        frozen = key.startswith("backbone.backbone.") or (key.startswith("head.stems") and ".bn." in key)
        assert torch.equal(before[key], after[key]) == frozen, key
    assert cli("eval", "-c", run.folder / "best_ckpt.pth", "--json", tmp_path / "scores.json").returncode == 0
    assert list(json.loads((tmp_path / "scores.json").read_text())["per_class"]) == ["cross", "circle"]


def test_weights_that_know_most_classes_are_tuned_more_gently(run, other_run, cli, renamed_shapes):
    cli(*other_run.words("max_epoch=1"))
    rates = []
    for data, classes in ((run.data, ""), (renamed_shapes, ""), (renamed_shapes, "<wedge> {0}")):
        run.data = data
        cli(
            *run.words("max_epoch=1 --overwrite"),
            f"classes={classes}",
            "-c",
            other_run.folder / "best_ckpt.pth",
        )
        rates.append((run.settings()["lr"], run.settings()["class_lr_scale"]))
    assert rates == [(0.0005, 1), (0.0005, 5), (0.002, 5)]


def test_freezing_what_was_never_trained_is_warned_about(run, other_run, cli, renamed_shapes):
    warning = "Frozen, although no checkpoint gave them trained values: "
    assert f"{warning}backbone" in cli(*other_run.words("max_epoch=1 freeze=backbone.backbone")).stderr
    run.data = renamed_shapes
    tuned = cli(*run.words("max_epoch=1 freeze=head"), "-c", other_run.folder / "best_ckpt.pth")
    assert f"{warning}head.cls_preds" in tuned.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("freeze=backbone.bakbone", "Did you mean 'backbone.backbone'"),
        ("freeze=backbone,head", "nothing to train"),
        ("classes=circel", "Did you mean 'circle'"),
        ("backbone=resnet_18", "Did you mean 'resnet18'"),
    ],
)
def test_a_wrong_name_is_refused(run, cli, settings, message):
    result = cli(*run.words(settings))
    assert (result.returncode, message in result.stderr.splitlines()[-1]) == (2, True)


def test_images_of_a_rare_class_are_repeated_by_the_square_root_rule():
    labels = [[0]] * 95 + [[0, 1]] * 4 + [[]]
    records = [Record(f"{i}.jpg", (9, 9), [(0, 0, 5, 5)] * len(each), each) for i, each in enumerate(labels)]
    repeated = repeat_rare(Index.from_records(["common", "rare"], records), threshold=0.36, seed=0)
    assert np.bincount([repeated.image_id(i) for i in range(len(repeated))]).tolist() == [1] * 95 + [
        3
    ] * 4 + [1]


def test_a_time_budget_shrinks_every_phase_and_never_brings_mosaic_back():
    exp = Nano().update(
        recipe="yolox", max_epoch=100, warmup_epochs=10, no_aug_epochs=20, time_budget=10, seed=0
    )
    from_recipe(exp, DataStats(640))
    schedule = Schedule(exp, steps_per_epoch=10)
    schedule.step, schedule.seconds = 20, 60
    assert schedule.fit_into_budget(seconds_per_step=3, seconds_to_finish=0, least_epochs=2)
    assert (schedule.epochs, schedule.plan.mosaic_steps, schedule.lr()) == (20, 160, exp.lr)
    schedule.step, schedule.seconds = 170, 200
    assert not schedule.fit_into_budget(1, 0, 17)
    assert schedule.fit_into_budget(100, 0, 17)
    assert (schedule.finished, schedule.in_final_phase) == (True, True)


@pytest.mark.parametrize("epochs", [1.5, 2.5, 5.5, 7.5, 40.5])
@pytest.mark.parametrize("steps_per_epoch", [30, 90])
def test_any_time_budget_sees_the_rate_fall_and_the_final_phase(monkeypatch, epochs, steps_per_epoch):
    exp = Nano().update(time_budget=epochs * steps_per_epoch / 60, seed=0)
    from_recipe(exp, DataStats(8 * steps_per_epoch))
    schedule, final_steps = Schedule(exp, steps_per_epoch), 0
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=lambda: schedule.step))
    clock = scheduling.TimeBudget(schedule, validation_batches=0)
    while not schedule.finished:
        final_steps += schedule.in_final_phase
        schedule.step += 1
        rate = schedule.lr()
        clock.after_step(size=64)
    assert (schedule.epochs, final_steps > 0) == (int(epochs), epochs >= 2)
    assert rate < exp.lr / 100


@pytest.mark.parametrize("interval", [1, 10])
def test_the_time_budget_does_not_take_tuning_a_size_for_the_pace(monkeypatch, interval):
    exp = Nano().update(time_budget=50, random_size=(10, 19), multiscale_interval=interval, seed=0)
    from_recipe(exp, DataStats(800))
    schedule, now, tuned, plans = Schedule(exp, 100), 0, set(), []
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=lambda: now))
    clock = scheduling.TimeBudget(schedule, validation_batches=0)
    while not schedule.finished:
        size = schedule.plan.size_at(schedule.step)
        now += 1 if size in tuned else 50
        tuned.add(size)
        schedule.step += 1
        if clock.after_step(size):
            plans.append(schedule.epochs)
    # 3,000 seconds, less 490 for tuning ten sizes.
    assert min(plans) == schedule.epochs == 25


def test_a_longer_run_starts_its_patience_anew():
    exp = Nano().update(max_epoch=100, patience=5, seed=0)
    from_recipe(exp, DataStats(80))
    before, extended = Schedule(exp, 10), Schedule(exp, 10)
    before.step, before.best_step, before.best_ap = 300, 210, 0.5
    extended.load_state_dict(before.state_dict(), same_length=False, same_sizes=False)
    assert (before.out_of_patience(), extended.out_of_patience()) == (True, False)


@pytest.mark.parametrize("slowdown", [1.1, 2, 50])
@pytest.mark.parametrize("slow_from_epoch", range(1, 13))
def test_a_run_that_slows_down_still_ends_with_its_decay_and_final_phase(
    monkeypatch, slowdown, slow_from_epoch
):
    steps_per_epoch, budget = 6, 72.3
    exp = Nano().update(time_budget=budget / 60, seed=0)
    from_recipe(exp, DataStats(8 * steps_per_epoch))
    schedule, now = Schedule(exp, steps_per_epoch), 0
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=lambda: now))
    clock = scheduling.TimeBudget(schedule, validation_batches=0)
    while not schedule.finished:
        was_final = schedule.in_final_phase
        schedule.step += 1
        now += slowdown if schedule.epoch >= slow_from_epoch else 1
        rate = schedule.lr()
        clock.after_step(size=64)
    assert rate < exp.lr / 100
    assert was_final
    # One epoch in which to notice that the time is up, and one in which to close.
    assert now <= budget + 2 * steps_per_epoch * slowdown


def test_a_run_under_a_time_budget_ends_its_whole_schedule_early(run, cli, monkeypatch):
    # The schedule reads its clock once a step, so each step takes a second and half a minute holds 30.
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    result = cli(*run.words("max_epoch=5000 no_aug_epochs=2600 time_budget=0.5"))
    assert result.returncode == 0, result.stderr
    last_loss, last_ap = run.rows("loss")[-1], run.rows("ap")[-1]
    epochs = run.checkpoint()["training"]["timeline"]["epochs"]
    assert epochs == 4  # A fifth would leave no time for the last evaluation.
    assert last_ap["step"] == last_loss["step"] == 6 * epochs
    assert last_loss["l1_loss"] > 0
    assert last_loss["lr"] <= 0.051 * run.settings()["lr"]
    extended = cli(*run.words("--resume max_epoch=6000"))
    assert (extended.returncode, "limited by its time_budget" in extended.stderr) == (2, True)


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


def test_a_backbone_that_the_checkpoint_lacks_learns_as_from_scratch(run, other_run, cli):
    pytest.importorskip("timm")
    cli(*other_run.words("max_epoch=1 backbone=mobilenetv3_small_050 pretrained_backbone=false"))
    assert cli(*run.words("max_epoch=1"), "-c", other_run.folder / "best_ckpt.pth").returncode == 0
    assert (run.settings()["lr"], run.settings()["backbone_lr_scale"]) == (other_run.settings()["lr"], 1)


def test_a_timm_model_without_feature_maps_of_any_size_is_refused():
    pytest.importorskip("timm")
    with pytest.raises(SettingError, match="gmixer_12_224"):
        build_model(Architecture(0.33, 0.125, backbone="gmixer_12_224"))


def test_new_classes_start_at_the_prior_and_each_part_learns_at_its_own_rate(
    run, other_run, cli, renamed_shapes
):
    assert cli(*other_run.words("max_epoch=1")).returncode == 0
    before, run.data = other_run.checkpoint("best")["model"], renamed_shapes
    # AdamW's first step moves every weight by the rate itself.
    one_step = "max_epoch=1 batch_size=10 optimizer_type=adamw lr=0.001 weight_decay=0 ema=false"
    result = cli(
        *run.words(f"{one_step} scheduler=multistep milestones=9"), "-c", other_run.folder / "best_ckpt.pth"
    )
    assert result.returncode == 0, result.stderr
    after, new = run.checkpoint()["model"], run.checkpoint()["classes"].index("<wedge> {0}")
    for key, rate in {
        "backbone.backbone.dark2.0.conv.weight": 3e-4,
        "backbone.C3_p3.conv1.conv.weight": 1e-3,
    }.items():
        assert (after[key] - before[key]).abs().max() == pytest.approx(rate, rel=0.01)
    assert after["head.cls_preds.0.weight"][new].abs().max() == pytest.approx(5e-3, rel=0.01)
    assert after["head.cls_preds.0.bias"][new].sigmoid() == pytest.approx(0.6 / 4, abs=0.001)


@pytest.mark.parametrize("split", ["train", "val"])
def test_classes_that_leave_a_split_without_boxes_are_refused(run, cli, tmp_path, split):
    run.data = shutil.copytree(run.data, tmp_path / "data")
    [labels] = run.data.glob(f"annotations/*{split}*")
    content = json.loads(labels.read_text())
    [cross] = [each["id"] for each in content["categories"] if each["name"] == "cross"]
    others = [each for each in content["annotations"] if each["category_id"] != cross]
    labels.write_text(json.dumps(content | {"annotations": others}))
    result = cli(*run.words("classes=cross"))
    assert (result.returncode, f"The {split} split of data has no boxes of cross" in result.stderr) == (
        2,
        True,
    )
