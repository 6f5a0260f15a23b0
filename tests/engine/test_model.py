import json
import shutil

import pytest
import torch

from tests.engine.runs import signal_at
from tests.messages import assert_told


def test_frozen_modules_keep_weights_and_statistics_and_every_control_resumes_exactly(
    run, other_run, cli, tmp_path
):
    cli(*run.words("max_epoch=1"))
    start = (run.folder / "best_ckpt.pth").rename(tmp_path / "start.pth")
    controls = "freeze=backbone.backbone,head.stems.*.bn classes=cross,circle repeat_threshold=0.9"
    cli(*other_run.words(controls), "-c", start)
    stopped = cli(*run.words(f"{controls} --overwrite", signal_at(4)), "-c", start)
    assert stopped.returncode == 143
    assert "Frozen" not in stopped.stderr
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
    (all_known, all_known_scale), (most_known, most_known_scale), (none_known, none_known_scale) = rates
    assert all_known == most_known < none_known
    assert all_known_scale == 1
    assert most_known_scale == none_known_scale > 1


def test_freezing_what_was_never_trained_is_warned_about(run, other_run, cli, renamed_shapes):
    scratch = cli(*other_run.words("max_epoch=1 freeze=backbone.backbone"))
    assert_told(scratch.stderr, "Frozen", "no checkpoint", ": backbone")
    run.data = renamed_shapes
    tuned = cli(*run.words("max_epoch=1 freeze=head"), "-c", other_run.folder / "best_ckpt.pth")
    assert_told(tuned.stderr, "Frozen", "no checkpoint", ": head.cls_preds")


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
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]


def test_a_backbone_that_the_checkpoint_lacks_learns_as_from_scratch(run, other_run, cli):
    pytest.importorskip("timm")
    cli(*other_run.words("max_epoch=1 backbone=mobilenetv3_small_050 pretrained_backbone=false"))
    assert cli(*run.words("max_epoch=1"), "-c", other_run.folder / "best_ckpt.pth").returncode == 0
    assert run.settings()["lr"] == other_run.settings()["lr"]
    assert run.settings()["backbone_lr_scale"] == 1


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
    backbone_scale, class_scale = run.settings()["backbone_lr_scale"], run.settings()["class_lr_scale"]
    assert backbone_scale < 1 < class_scale
    for key, rate in {
        "backbone.backbone.dark2.0.conv.weight": 1e-3 * backbone_scale,
        "backbone.C3_p3.conv1.conv.weight": 1e-3,
    }.items():
        assert (after[key] - before[key]).abs().max() == pytest.approx(rate, rel=0.01)
    assert after["head.cls_preds.0.weight"][new].abs().max() == pytest.approx(1e-3 * class_scale, rel=0.01)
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
    assert result.returncode == 2
    assert_told(result.stderr, f"{split} split", "no boxes", "cross")
