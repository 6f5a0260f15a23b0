import re
from pathlib import Path

import pytest
import torch

from detector.checkpoint import Checkpoint
from detector.errors import SettingError
from detector.exp import Exp, Nano
from detector.exp.checks import check_settings
from detector.exp.derived import derive, fill, forget_derived
from detector.exp.parse import parse_overrides
from detector.exp.recipes import DataStats
from detector.exp.reference import as_markdown
from detector.exp.resolve import apply_recipe, resolve
from detector.exp.settings import TYPES, is_given, settings_of
from detector.exp.start import Start

ROOT = Path(__file__).parents[2]
COCO = DataStats(images=118_287)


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


CPU = torch.device("cpu")


def test_saved_settings_fill_the_gaps_unless_what_they_follow_has_changed(shapes):
    given = Nano().update(
        data_dir=shapes, input_size=128, flip_prob=0.1, batch_size=8, device="cpu", cache="off"
    )
    before = resolve(given, Start(), CPU)
    saved = Checkpoint({}, before.classes, settings=settings_of(before.exp), training={"device": None})
    exp = resolve(Nano().update(basic_lr_per_img=0.01, cache="off"), Start(resumed=saved), CPU).exp
    changed = {name: value for name, value in settings_of(exp).items() if value != saved.settings[name]}
    assert changed == {"lr": 0.08, "basic_lr_per_img": 0.01, "device": None}


def test_the_reference_page_and_the_help_describe_every_setting(cli):
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert page == as_markdown(), "run: python -m detector.exp.reference > docs/settings.md"
    assert re.findall(r"^\| `(\w+)` ", page, re.MULTILINE) == list(TYPES)
    assert re.findall(
        r"^  (\w+)  ", cli("train", "--help").stdout.partition("settings: model")[2], re.M
    ) == list(TYPES)


def test_what_is_derived_is_readable_but_never_given():
    class Mine(Nano):
        degrees = 3.0

    exp = Mine().update(degrees="auto", max_epoch=20)
    before = settings_of(exp)
    apply_recipe(exp, DataStats(448))
    assert exp.degrees == 0
    assert not is_given(exp, "lr")
    batch_size = exp.batch_size
    exp.batch_size = batch_size  # The user now means it.
    forget_derived(exp)
    assert settings_of(exp) == before | {"batch_size": batch_size, "output_dir": exp.output_dir}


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


@pytest.mark.parametrize(
    "change",
    [
        lambda exp: setattr(exp, "lr", 0.5),
        lambda exp: exp.update(lr=0.5),
        lambda exp: fill(exp, freeze=("head",)),
        lambda exp: derive(exp, lr=0.5),
        lambda exp: delattr(exp, "lr"),
    ],
)
def test_nothing_can_change_a_runs_resolved_settings(shapes, change):
    given = Nano().update(data_dir=shapes, input_size=64, cache="off")
    exp = resolve(given, Start(), CPU).exp
    before = settings_of(exp)
    with pytest.raises(SettingError, match="resolved"):
        change(exp)
    assert settings_of(exp) == before
    assert given.lr is None
