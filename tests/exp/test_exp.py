import ast
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.datasets import Index, Record
from detector.errors import SettingError
from detector.exp import Exp, Nano, S, get_exp
from detector.exp.parse import parse_overrides
from detector.exp.presets import PRESETS
from detector.exp.recipes import DataStats, image_bytes, median_box_side
from detector.exp.reference import as_markdown
from detector.exp.resolve import (
    begin_run,
    changes,
    check_settings,
    forget_derived,
    from_recipe,
    from_resumed_run,
)
from detector.exp.settings import TYPES, is_given, settings_of
from detector.models import ARCHITECTURES

ROOT = Path(__file__).parents[2]
COCO = DataStats(images=118_287)


def write(tmp_path, body, name="mine.py"):
    (tmp_path / name).write_text(f"from detector.exp import Nano\n\nclass Exp(Nano):\n    {body}\n")
    return tmp_path / name


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("input_size=320", "input_size", (320, 320)),
        ("input_size (384,640)", "input_size", (384, 640)),
        ("input_size=384x640", "input_size", (384, 640)),
        ("ema=false", "ema", False),
        ("ema False", "ema", False),
        ("max_epoch=1e2", "max_epoch", 100),
        ("basic_lr_per_img=0.01/64", "basic_lr_per_img", 0.01 / 64),
        ("mosaic_scale=[0.5,2]", "mosaic_scale", (0.5, 2.0)),
        ("bucket_sizes=512,384x640", "bucket_sizes", ((512, 512), (384, 640))),
        ("bucket_sizes=((384,640),(640,384))", "bucket_sizes", ((384, 640), (640, 384))),
        ("exp_name=007", "exp_name", "007"),
        ("data_dir=/a=b/c,d", "data_dir", "/a=b/c,d"),
        ("seed=None", "seed", None),
    ],
)
def test_overrides_are_parsed_by_type(words, name, value):
    assert repr(getattr(Exp().update(**parse_overrides(words.split())), name)) == repr(value)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("max_epochs=3", "Did you mean 'max_epoch'"),
        ("input_size=500", "multiple of 32. The nearest is 512"),
        ("input_size=32", "greater than or equal to 64"),
        ("input_size=64,64,64", "should be 2 values"),
        ("max_epoch=2.5", "valid integer"),
        ("max_epoch", "has no value"),
        ("max_epoch=none", "valid integer"),
        ("lr=nan", "finite number"),
        ("ema=maybe", "valid boolean"),
        ("flip_prob=50", "less than or equal to 1"),
        ("random_size=20,10", "least, greatest"),
        ("scheduler=cosine", "Did you mean 'cos'"),
        ("max_epoch=1000000000", "less than or equal to 1000000"),
        ("random_size=1,2000", "less than or equal to 512"),
        ("random_size=320,480", "count strides of 32"),
        ("multiscale_range=320", "count strides of 32"),
        ("batch_size=1000000", "less than or equal to 65536"),
        ("data_num_workers=100000", "less than or equal to 1024"),
        ("width=640", "less than or equal to 16"),
        ("seed=99999999999999999999", "less than"),
        ("hsv_strength=1,2", "at least 3"),
        ("get_model=1", "no setting"),
        ("max_epoch=3 no_aug_epochs=4", "more than max_epoch"),
        ("batch_size=6 accumulate=4", "multiple of 4"),
        ("exp_name=../up", "inside output_dir"),
        ("exp_name=/root", "inside output_dir"),
        ("scheduler=multistep", "needs milestones"),
        ("sources=a,b source_weights=1", "1 source_weights for 2"),
    ],
)
def test_mistakes_are_refused_with_the_remedy(words, message):
    with pytest.raises(SettingError, match=message):
        check_settings(Exp().update(**parse_overrides(words.split())))


@given(st.sampled_from(list(TYPES)), st.text("0123456789.,/-ex()[] ~∞²\0", max_size=8))
def test_any_text_gives_a_value_or_our_own_error(name, text):
    try:
        exp = Exp().update(**{name: text})
    except SettingError as error:
        assert str(error).startswith(name)  # noqa: PT017
    else:
        assert getattr(Exp().update(**{name: getattr(exp, name)}), name) == getattr(exp, name)


def choices_of(kind):
    return (
        get_args(kind)
        if get_origin(kind) is Literal
        else [c for part in get_args(kind) for c in choices_of(part)]
    )


def test_every_choice_of_every_setting_is_taken_at_its_word():
    choices = [
        (name, choice)
        for name, kind in TYPES.items()
        if getattr(Exp, name) != ()
        for choice in choices_of(kind)
    ]
    assert [(name, getattr(Exp().update(**{name: choice}), name)) for name, choice in choices] == choices
    assert ("buckets", "none") in choices


def test_class_attributes_init_and_invented_attributes_all_work(tmp_path, logs):
    (tmp_path / "sibling.py").write_text("EPOCHS = 7")
    body = """max_epochs = 5
    flavour = 1.5
    test_size = [320, 320]
    def __init__(self):
        import numpy, sibling
        self.input_size = tuple(numpy.array([64, 96]))
        self.max_epoch, self.lr, self.here = sibling.EPOCHS, numpy.float32(0.5), __file__"""
    exp = get_exp(write(tmp_path, body, "json.py")).update(flavour="2")
    assert (exp.max_epoch, exp.test_size, exp.flavour, exp.exp_name, exp.width) == (
        7,
        (320, 320),
        2.0,
        "json",
        0.25,
    )
    assert list(map(type, (exp.lr, *exp.input_size))) == [float, int, int]
    assert len(logs) == 1
    assert "'max_epochs' is not a setting" in logs[0]
    assert "Did you mean 'max_epoch'" in logs[0]
    assert not {"model", "optimizer"} & vars(exp).keys()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("depth = 1 / 0", r"mine\.py:4: ZeroDivisionError"),
        ("depth = = 1", r"mine\.py:4: SyntaxError"),
        ("import missing_module", r"mine\.py:4: ModuleNotFoundError: No module named 'missing_module'"),
        ("def __init__(self):\n        self.nothing", r"mine\.py:5: AttributeError"),
        ("input_size = (600, 600)", r"mine\.py: input_size .* 608"),
        ("pass\ndel Exp", "must define one subclass"),
    ],
)
def test_a_faulty_file_gives_its_own_error_and_line(tmp_path, body, message):
    with pytest.raises(SettingError, match=message):
        get_exp(write(tmp_path, body))


def test_presets_are_the_published_architectures():
    for name in ARCHITECTURES:
        exp = get_exp(name=f"yolox-{name}")
        assert (exp.depth, exp.width, exp.depthwise, exp.backbone) == ARCHITECTURES[name]
    assert type(get_exp(name="yolov3")) is PRESETS["darknet53"]
    with pytest.raises(SettingError, match="Did you mean 'yolox-nano'"):
        get_exp(name="yolox-nanno")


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
    assert (exp.warmup_epochs, exp.no_aug_epochs, exp.fixed_size_epochs, exp.batch_size) == (5, 15, 10, 64)
    assert (exp.optimizer_type, exp.lr, exp.weight_decay, exp.mosaic_pivot) == ("sgd", 0.01, 5e-4, "corner")
    assert (1 - 64 / exp.ema_images, exp.ema_ramp) == pytest.approx((0.9998, 2000))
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


def test_saved_settings_fill_the_gaps_unless_what_they_follow_has_changed():
    before = Nano().update(input_size=128, flip_prob=0.1, batch_size=8, device="cpu")
    from_recipe(before, COCO)
    exp = Nano().update(basic_lr_per_img=0.01)
    from_resumed_run(exp, settings_of(before), same_device=True)
    assert (exp.input_size, exp.flip_prob) == ((128, 128), 0.1)
    from_recipe(exp, DataStats(5))
    assert list(changes(exp, settings_of(before))) == ["lr", "basic_lr_per_img"]
    assert (exp.lr, exp.device) == (0.08, None)


def test_the_reference_page_and_the_help_describe_every_setting(cli):
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert page == as_markdown(), "run: python -m detector.exp.reference > docs/settings.md"
    assert re.findall(r"^\| `(\w+)` ", page, re.MULTILINE) == list(TYPES)
    assert re.findall(
        r"^  (\w+)  ", cli("train", "--help").stdout.partition("settings: model")[2], re.M
    ) == list(TYPES)


def test_at_cocos_scale_auto_is_the_adamw_recipe():
    exp = S()
    from_recipe(exp, DataStats(118_287, world_size=8, box_side=60))
    assert (exp.optimizer_type, exp.lr, exp.weight_decay, exp.batch_size) == ("adamw", 0.004, 0.05, 256)
    assert (exp.multiscale_interval, exp.no_aug_epochs, exp.mosaic_pivot, exp.multi_label) == (
        1,
        20,
        "centre",
        True,
    )
    assert (exp.random_size, exp.enable_mixup, exp.buckets, exp.box_prior) == ((15, 25), True, "none", 0)


@pytest.mark.parametrize(
    ("images", "epochs", "final_epochs", "rate"),
    [(448, 10, 1, 0.001), (200, 10, 2, 0.001 * 2**0.5), (16, 10, 5, 0.002), (16, 1, 0, 0.002)],
)
def test_few_steps_get_a_longer_final_phase_and_a_higher_rate(images, epochs, final_epochs, rate):
    exp = Nano().update(max_epoch=epochs)
    from_recipe(exp, DataStats(images, pretrained=True))
    assert (exp.no_aug_epochs, exp.lr) == (final_epochs, pytest.approx(rate))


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
    assert (tuned.optimizer_type, tuned.batch_size, tuned.box_prior) == ("muon", 8, 30)
    assert tuned.lr < scratch.lr
    assert (scratch.backbone_lr_scale, scratch.class_lr_scale, scratch.class_prior) == (1, 1, 0)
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


def test_what_is_derived_is_readable_but_never_given():
    class Mine(Nano):
        degrees = 3.0

    exp = Mine().update(degrees="auto", max_epoch=20)
    before = settings_of(exp)
    from_recipe(exp, DataStats(448))
    assert (exp.degrees, is_given(exp, "lr")) == (0, False)
    exp.batch_size = exp.batch_size  # The user now means it.
    forget_derived(exp)
    assert settings_of(exp) == before | {"batch_size": 8, "output_dir": exp.output_dir}


def test_outside_a_run_a_method_works_or_names_what_is_unset():
    model = Nano().get_model()
    assert model.num_classes == 80
    for call, name in [
        (Nano().update(data_dir="pets").get_model, "num_classes"),
        (Nano().get_augmentation, "mosaic_prob"),
        (lambda: Nano().get_optimizer(model), "optimizer_type"),
        (lambda: Nano().get_lr_scheduler(0.1, 10), "scheduler"),
    ]:
        with pytest.raises(SettingError, match=f"must be set: .*{name}"):
            call()


def test_only_exp_and_compat_assign_settings():
    def assigned(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store | ast.Del):
                yield ast.unparse(node.value), node.attr
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
                yield ast.unparse(node.args[0]), "lr"

    def offences(package):
        trees = {path: ast.parse(path.read_text()) for path in package.rglob("*.py")}
        found = ((path, *each) for path, tree in trees.items() for each in assigned(tree))
        return {path for path, owner, name in found if owner.endswith("exp") and name in TYPES}

    offenders = {path.relative_to(ROOT / "detector").parts[0] for path in offences(ROOT / "detector")}
    assert offenders == {"exp", "compat"}
