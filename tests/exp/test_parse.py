from typing import Literal, get_args, get_origin

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.errors import SettingError
from detector.exp import Exp
from detector.exp.parse import parse_overrides
from detector.exp.settings import TYPES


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
