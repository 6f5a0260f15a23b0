from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.datasets import Index, Record
from detector.errors import SettingError
from detector.exp import Nano, S, get_exp
from detector.exp.derived import forget_derived, inherit
from detector.exp.recipes import DataStats, image_bytes, median_box_side
from detector.exp.resolve import (
    apply_recipe,
    check_settings,
)
from detector.exp.settings import settings_of

COCO = DataStats(images=118_287)
USUAL_MOMENTUM = Nano().momentum


@pytest.mark.parametrize(
    ("name", "test_size", "random_size", "mosaic_scale", "mosaic_prob", "mixup"),
    [
        ("nano", (416, 416), (10, 20), (0.5, 1.5), 0.5, False),
        ("tiny", (416, 416), (10, 20), (0.5, 1.5), 1, False),
        ("s", (640, 640), (15, 25), (0.1, 2), 1, True),
        ("darknet53", (640, 640), (15, 25), (0.1, 2), 1, True),
    ],
)
def test_the_yolox_recipe_is_the_published_one(
    name, test_size, random_size, mosaic_scale, mosaic_prob, mixup
):
    exp = get_exp(name=name).update(recipe="yolox")
    apply_recipe(exp, COCO)
    assert exp.test_size == test_size
    assert exp.random_size == random_size
    assert exp.mosaic_scale == mosaic_scale
    assert exp.mosaic_prob == mosaic_prob
    assert exp.enable_mixup == mixup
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
    apply_recipe(exp, DataStats(images, ranks, pretrained))
    derived = settings_of(exp) | {"output_dir": str(Path("runs").resolve())}
    check_settings(exp, ranks)
    assert settings_of(exp) == derived
    assert exp.warmup_epochs + exp.no_aug_epochs <= epochs
    steps = -(-images // exp.batch_size)
    assert 0 < exp.get_lr_scheduler(exp.lr, steps).update_lr(1) <= exp.lr < 0.1


def test_a_set_setting_wins_over_the_recipe():
    given = {"no_aug_epochs": 0, "degrees": 3.0, "enable_mixup": False, "lr": 0.5, "weight_decay": 0.0}
    exp = S().update(**given)
    apply_recipe(exp, COCO)
    assert {name: getattr(exp, name) for name in given} == given


def derived(exp, stats):
    apply_recipe(exp, stats)
    return exp


def test_at_cocos_scale_auto_is_the_published_recipe_with_adamw_and_more_variety():
    stats = DataStats(COCO.images, world_size=8, box_side=60)
    auto, published = derived(S(), stats), derived(S().update(recipe="yolox"), stats)
    for name in ("random_size", "enable_mixup", "buckets", "box_prior"):
        assert getattr(auto, name) == getattr(published, name), name
    assert auto.optimizer_type == "adamw"
    assert auto.weight_decay > published.weight_decay
    assert auto.multiscale_interval < published.multiscale_interval
    assert auto.no_aug_epochs > published.no_aug_epochs
    assert auto.mosaic_pivot != published.mosaic_pivot
    assert auto.multi_label


def test_at_cocos_scale_the_batch_grows_with_the_ranks_and_the_rate_with_its_square_root():
    two, eight = (derived(S(), DataStats(COCO.images, world_size=ranks)) for ranks in (2, 8))
    assert eight.batch_size == 4 * two.batch_size
    assert eight.lr == pytest.approx(2 * two.lr)


def test_few_steps_get_a_longer_final_phase_and_a_higher_rate_within_bounds():
    many, fewer, fewest, one_epoch = (
        derived(Nano().update(max_epoch=epochs), DataStats(images, pretrained=True))
        for images, epochs in [(448, 10), (200, 10), (16, 10), (16, 1)]
    )
    assert 0 < many.no_aug_epochs < fewer.no_aug_epochs < fewest.no_aug_epochs <= fewest.max_epoch / 2
    assert one_epoch.no_aug_epochs == 0
    assert many.lr < fewer.lr < fewest.lr
    assert one_epoch.lr == pytest.approx(fewest.lr)


@pytest.mark.parametrize(
    ("given", "name", "value"),
    [
        ({"min_lr_ratio": 0.5}, "scheduler", "yoloxwarmcos"),
        ({"milestones": "10,20"}, "scheduler", "multistep"),
        ({"mixup_prob": 0.5}, "enable_mixup", True),
        ({"mixup_scale": "0.8,1.2"}, "enable_mixup", True),
    ],
)
def test_tuning_a_feature_switches_it_on(given, name, value):
    plain, tuned = Nano().update(max_epoch=30), Nano().update(max_epoch=30, **given)
    for exp in (plain, tuned):
        apply_recipe(exp, DataStats(448))
    assert getattr(plain, name) != getattr(tuned, name) == value


@pytest.mark.parametrize("given", [{"multiscale_interval": 5}, {"fixed_size_epochs": 0}])
def test_tuning_multiscale_training_makes_the_sizes_vary_around_the_base_size(given):
    plain, tuned = (derived(Nano().update(max_epoch=30, **each), DataStats(448)) for each in ({}, given))
    base = plain.input_size[0] // 32
    assert plain.random_size == (base, base)
    assert tuned.random_size[0] < base < tuned.random_size[1]


@pytest.mark.parametrize(
    ("images", "size", "given", "shares"),
    [
        (1000, (480, 640), {}, False),
        (1000, (480, 640), {"cache": "off"}, False),
        (66, (6000, 8000), {"train_on_crops": True, "test_tile": 640}, False),  # They take 9.5 GB.
        (2000, (3000, 4000), {}, True),  # Decoded at a quarter, they still take 4.5 GB.
        (2000, (3000, 4000), {"input_size": 320}, False),
        (3000, (480, 640), {}, True),
        (3000, (480, 640), {"cache": "ram"}, True),
        (3000, (480, 640), {"recipe": "yolox"}, False),
    ],
)
def test_only_large_datasets_share_mosaic_partners(images, size, given, shares):
    index = Index.from_records(["a"], [Record("x", size, [(0, 0, 40, 90)], 0)] * images)
    exp = S().update(**given)
    apply_recipe(exp, DataStats(images, image_bytes=image_bytes(exp, [index])))
    assert (exp.mosaic_window > 0) == shares


def test_partners_are_shared_within_a_batch_unless_it_is_too_small():
    stats = DataStats(3000, image_bytes=3000 * 10**6)
    small, large = (derived(S().update(batch_size=size), stats) for size in (4, 64))
    assert large.batch_size % large.mosaic_window == 0
    assert small.mosaic_window > large.mosaic_window


def test_frames_too_large_to_keep_are_shared_within_any_batch():
    assert derived(S().update(batch_size=8), DataStats(3000, image_bytes=3000 * 10**8)).mosaic_window == 8


@pytest.mark.parametrize(
    ("pretrained", "given", "saved", "lowered"),
    [
        (True, {}, {}, True),
        (False, {}, {}, False),
        (True, {"max_epoch": 100}, {}, False),
        (True, {"optimizer_type": "adamw"}, {}, False),
        (True, {"recipe": "yolox"}, {}, False),
        (True, {"momentum": USUAL_MOMENTUM}, {}, False),
        (True, {}, {"momentum": USUAL_MOMENTUM}, False),
    ],
)
def test_only_a_new_and_brief_fine_tuning_lowers_the_momentum(pretrained, given, saved, lowered):
    exp = Nano().update(**{"max_epoch": 20, **given})
    if saved:
        inherit(exp, saved, set())
    apply_recipe(exp, DataStats(300, pretrained=pretrained))
    assert 0 < exp.momentum <= USUAL_MOMENTUM
    assert (exp.momentum < USUAL_MOMENTUM) == lowered
    forget_derived(exp)
    assert exp.momentum == USUAL_MOMENTUM


def test_a_short_run_follows_from_the_data():
    index = Index.from_records(["a"], [Record("x", (416, 832), [(0, 0, 40, 90)], 0)] * 300)
    scratch, tuned = Nano().update(max_epoch=20), Nano().update(max_epoch=20)
    for exp in (scratch, tuned):
        apply_recipe(exp, DataStats(300, 1, exp is tuned, median_box_side(exp, [index])))
    assert tuned.optimizer_type == "muon"
    assert tuned.batch_size < derived(Nano(), COCO).batch_size
    assert tuned.box_prior == (40 * 90) ** 0.5 / 2  # The images are shown at half their size.
    assert tuned.lr < scratch.lr
    assert scratch.backbone_lr_scale == 1
    assert scratch.class_lr_scale == 1
    assert scratch.class_prior == 0
    assert tuned.ema_images < 300 * 20 / 10


@pytest.mark.parametrize("scheduler", ["yoloxwarmcos", "warmcos", "wsd", "cos"])
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_shortest_runs_have_a_learning_rate(scheduler, steps):
    exp = Nano().update(max_epoch=1, scheduler=scheduler)
    apply_recipe(exp, DataStats(8 * steps))
    assert exp.get_lr_scheduler(exp.lr, steps).update_lr(1) > exp.lr / 3


def test_more_steps_than_can_be_planned_are_refused():
    with pytest.raises(SettingError, match="steps"):
        apply_recipe(S().update(max_epoch=10**6), COCO)


def length(images, pretrained=True, **settings):
    apply_recipe(exp := Nano().update(**settings), DataStats(images, pretrained=pretrained))
    return exp.max_epoch


def test_the_length_of_a_fine_tuning_follows_the_data():
    assert length(677) < length(100) < 300
    assert length(100) * 100 < length(677) * 677
    assert length(5_000) < length(30_000) < length(COCO.images)


@pytest.mark.parametrize(
    "run",
    [
        {"images": COCO.images},
        {"images": 677, "pretrained": False},
        {"images": 677, "recipe": "yolox"},
        {"images": 677, "milestones": (200, 250)},
    ],
    ids=str,
)
def test_other_runs_keep_the_published_length(run):
    assert length(**run) == 300


def test_a_length_or_a_phase_that_is_given_is_respected():
    assert length(677, max_epoch=300) == 300
    assert length(677, no_aug_epochs=60) > 60
    assert length(677, backbone="resnet18", pretrained_backbone=True) > length(677)
