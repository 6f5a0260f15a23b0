from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.datasets import Index, Record
from detector.errors import SettingError
from detector.exp import Nano, S, get_exp
from detector.exp.recipes import DataStats, image_bytes, median_box_side
from detector.exp.resolve import (
    begin_run,
    check_settings,
    from_recipe,
    from_resumed_run,
)
from detector.exp.settings import settings_of

COCO = DataStats(images=118_287)


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("nano", ((416, 416), (10, 20), (0.5, 1.5), 0.5, False)),
        ("tiny", ((416, 416), (10, 20), (0.5, 1.5), 1, False)),
        ("s", ((640, 640), (15, 25), (0.1, 2), 1, True)),
        ("darknet53", ((640, 640), (15, 25), (0.1, 2), 1, True)),
    ],
)
def test_the_yolox_recipe_is_the_published_one(name, own):
    exp = get_exp(name=name).update(recipe="yolox")
    from_recipe(exp, COCO)
    assert (exp.test_size, exp.random_size, exp.mosaic_scale, exp.mosaic_prob, exp.enable_mixup) == own
    assert exp.warmup_epochs == 5
    assert exp.no_aug_epochs == 15
    assert exp.fixed_size_epochs == 10
    assert exp.batch_size == 64
    assert exp.optimizer_type == "sgd"
    assert exp.lr == 0.01
    assert exp.weight_decay == 5e-4
    assert exp.mosaic_pivot == "corner"
    assert 1 - 64 / exp.ema_images == pytest.approx(0.9998)
    assert exp.ema_ramp == pytest.approx(2000)
    assert exp.get_lr_scheduler(exp.lr, 1849).update_lr(100_000) == pytest.approx(9.29771973e-3)


@given(
    st.sampled_from(["auto", "yolox"]),
    st.integers(1, 10**6),
    st.integers(1, 500),
    st.integers(1, 9),
    st.booleans(),
)
def test_every_recipe_gives_a_valid_run_for_any_data(recipe, images, epochs, ranks, pretrained):
    exp = Nano().update(recipe=recipe, max_epoch=epochs)
    from_recipe(exp, DataStats(images, ranks, pretrained))
    derived = settings_of(exp) | {"output_dir": str(Path("runs").resolve())}
    check_settings(exp, ranks)
    assert settings_of(exp) == derived
    assert exp.warmup_epochs + exp.no_aug_epochs <= epochs
    steps = -(-images // exp.batch_size)
    assert 0 < exp.get_lr_scheduler(exp.lr, steps).update_lr(1) <= exp.lr < 0.1


def test_a_set_setting_wins_over_the_recipe():
    given = {"no_aug_epochs": 0, "degrees": 3.0, "enable_mixup": False, "lr": 0.5, "weight_decay": 0.0}
    exp = S().update(**given)
    from_recipe(exp, COCO)
    assert {name: getattr(exp, name) for name in given} == given


def test_at_cocos_scale_auto_is_the_adamw_recipe():
    exp = S()
    from_recipe(exp, DataStats(118_287, world_size=8, box_side=60))
    assert exp.optimizer_type == "adamw"
    assert exp.lr == 0.004
    assert exp.weight_decay == 0.05
    assert exp.batch_size == 256
    assert exp.multiscale_interval == 1
    assert exp.no_aug_epochs == 20
    assert exp.mosaic_pivot == "centre"
    assert exp.multi_label is True
    assert exp.random_size == (15, 25)
    assert exp.enable_mixup is True
    assert exp.buckets == "none"
    assert exp.box_prior == 0


@pytest.mark.parametrize(
    ("images", "epochs", "final_epochs", "rate"),
    [(448, 10, 1, 0.001), (200, 10, 2, 0.001 * 2**0.5), (16, 10, 5, 0.002), (16, 1, 0, 0.002)],
)
def test_few_steps_get_a_longer_final_phase_and_a_higher_rate(images, epochs, final_epochs, rate):
    exp = Nano().update(max_epoch=epochs)
    from_recipe(exp, DataStats(images, pretrained=True))
    assert exp.no_aug_epochs == final_epochs
    assert exp.lr == pytest.approx(rate)


@pytest.mark.parametrize(
    ("given", "name", "value"),
    [
        ({"min_lr_ratio": 0.5}, "scheduler", "yoloxwarmcos"),
        ({"milestones": "10,20"}, "scheduler", "multistep"),
        ({"mixup_prob": 0.5}, "enable_mixup", True),
        ({"mixup_scale": "0.8,1.2"}, "enable_mixup", True),
        ({"multiscale_interval": 5}, "random_size", (11, 15)),
        ({"fixed_size_epochs": 0}, "random_size", (11, 15)),
    ],
)
def test_tuning_a_feature_switches_it_on(given, name, value):
    plain, tuned = Nano().update(max_epoch=30), Nano().update(max_epoch=30, **given)
    for exp in (plain, tuned):
        from_recipe(exp, DataStats(448))
    assert getattr(plain, name) != getattr(tuned, name) == value


@pytest.mark.parametrize(
    ("images", "size", "given", "window"),
    [
        (1000, (480, 640), {}, 0),
        (1000, (480, 640), {"cache": "off"}, 0),
        (1000, (3000, 4000), {}, 32),  # Decoded at a quarter, they still take 2.25 GB.
        (1000, (3000, 4000), {"input_size": 320}, 0),
        (3000, (480, 640), {}, 16),
        (3000, (480, 640), {"cache": "ram"}, 16),
        (3000, (480, 640), {"recipe": "yolox"}, 0),
    ],
)
def test_only_large_datasets_share_mosaic_partners(images, size, given, window):
    index = Index.from_records(["a"], [Record("x", size, [(0, 0, 40, 90)], 0)] * images)
    exp = S().update(**given)
    from_recipe(exp, DataStats(images, image_bytes=image_bytes(exp, [index])))
    assert exp.mosaic_window == window


@pytest.mark.parametrize(
    ("pretrained", "given", "saved", "momentum"),
    [
        (True, {}, {}, 0.8),
        (False, {}, {}, 0.9),
        (True, {"max_epoch": 100}, {}, 0.9),
        (True, {"optimizer_type": "adamw"}, {}, 0.9),
        (True, {"recipe": "yolox"}, {}, 0.9),
        (True, {"momentum": 0.9}, {}, 0.9),
        (True, {}, {"momentum": 0.9}, 0.9),
    ],
)
def test_only_a_new_and_brief_fine_tuning_lowers_the_momentum(pretrained, given, saved, momentum):
    exp = Nano().update(**{"max_epoch": 20, **given})
    if saved:
        from_resumed_run(exp, saved, same_device=True)
    from_recipe(exp, DataStats(300, pretrained=pretrained))
    assert exp.momentum == momentum
    begin_run(exp)
    assert exp.momentum == 0.9


def test_a_short_run_follows_from_the_data():
    index = Index.from_records(["a"], [Record("x", (416, 832), [(0, 0, 40, 90)], 0)] * 300)
    scratch, tuned = Nano().update(max_epoch=20), Nano().update(max_epoch=20)
    for exp in (scratch, tuned):
        from_recipe(exp, DataStats(300, 1, exp is tuned, median_box_side(exp, [index])))
    assert tuned.optimizer_type == "muon"
    assert tuned.batch_size == 8
    assert tuned.box_prior == 30
    assert tuned.lr < scratch.lr
    assert scratch.backbone_lr_scale == 1
    assert scratch.class_lr_scale == 1
    assert scratch.class_prior == 0
    assert tuned.ema_images < 300 * 20 / 10


@pytest.mark.parametrize("scheduler", ["yoloxwarmcos", "warmcos", "wsd", "cos"])
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_shortest_runs_have_a_learning_rate(scheduler, steps):
    exp = Nano().update(max_epoch=1, scheduler=scheduler)
    from_recipe(exp, DataStats(8 * steps))
    assert exp.get_lr_scheduler(exp.lr, steps).update_lr(1) > exp.lr / 3


def test_more_steps_than_can_be_planned_are_refused():
    with pytest.raises(SettingError, match="steps"):
        from_recipe(S().update(max_epoch=10**6), COCO)
