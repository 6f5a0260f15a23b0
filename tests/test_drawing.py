import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from detector.drawing import draw_labelled, fonts


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Start from a system without fonts, and install one that draws the given characters as solid squares."""

    def forget():
        for function in (fonts.font_runs, fonts._font_for, fonts._system_fonts, fonts._warn_once):
            function.cache_clear()

    def install_font(characters, name="Squares"):
        pen = TTGlyphPen(None)
        pen.moveTo((0, 0))
        for corner in [(0, 800), (1000, 800), (1000, 0)]:
            pen.lineTo(corner)
        pen.closePath()
        builder = FontBuilder(1000)
        builder.setupGlyphOrder([".notdef", "square"])
        builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "square"))
        builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
        builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "square"], (1000, 0)))
        builder.setupHorizontalHeader(ascent=800, descent=-200)
        builder.setupNameTable({"familyName": name, "styleName": "Regular"})
        builder.save(tmp_path / f"{name}.ttf")
        forget()

    (tmp_path / "damaged.ttf").write_text("no font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: list(map(str, tmp_path.glob("*.ttf"))))
    forget()
    yield install_font
    forget()


def caption(name):
    return draw_labelled(np.full((1100, 400, 3), 255, np.uint8), [[10, 50, 300, 90]], [0], [name])


def ink(name):
    return np.count_nonzero(caption(name).max(axis=2) < 60)


@pytest.mark.parametrize("name", ["止血钳", "고양이", "ねこ", "แมว"])
def test_a_script_is_drawn_in_an_installed_font_that_has_it(install, logs, name):
    install(name)
    assert ink(name) == pytest.approx(len(name) * 20 * 16, rel=0.1)  # Squares, at 20 pixels to the em.
    assert ink(f"{name} 7") > ink(name), "what that font lacks comes from another"
    assert logs == []


@pytest.mark.parametrize(("name", "font"), [("止血钳", "Noto Sans CJK"), ("แมว", "Noto Sans Thai")])
def test_without_one_the_font_to_install_is_named_once(install, logs, name, font):
    install(name, "LastResort")
    for ending in "12":
        caption(name + ending)
    assert [font in message for message in logs] == [True]


def test_european_scripts_need_no_installed_font(install, logs):
    assert not np.array_equal(caption("кот"), caption("кит"))
    assert logs == []


def test_a_script_whose_letters_cannot_be_joined_is_warned_about(install, logs, monkeypatch):
    monkeypatch.setattr(fonts.features, "check", lambda feature: False)
    caption("قطة")
    assert ["FriBiDi" in message for message in logs] == [True]


def test_a_caption_is_one_line():
    np.testing.assert_array_equal(caption("a\nb\x1bc"), caption("a b c"))
