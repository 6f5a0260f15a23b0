"""Fonts for names in any script: matplotlib's own where it has the glyphs, otherwise one of the system's."""

import unicodedata
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from loguru import logger
from PIL import ImageFont, features

# It is on every machine, and has far more alphabets than Pillow's or OpenCV's. Importing matplotlib would take longer
# than detecting in a photo does, so that waits for a name beyond ASCII.
_MATPLOTLIB = Path(find_spec("matplotlib").origin).parent  # type: ignore[union-attr, arg-type]
_OWN_FONT = str(_MATPLOTLIB / "mpl-data/fonts/ttf/DejaVuSans.ttf")
_PLACEHOLDER_FONTS = ("lastresort", "blank")  # They have a box, or nothing, for every character.
_CJK_SCRIPTS = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HANGUL", "BOPOMOFO", "FULLWIDTH", "HALFWIDTH")

_warn_once = cache(lambda message: logger.warning(message))
_load = lru_cache(maxsize=32)(ImageFont.truetype)


@lru_cache(maxsize=4096)
def font_runs(text: str, size: int) -> list[tuple[str, ImageFont.FreeTypeFont]]:
    """Split a line into pieces, each with a font that has its glyphs. Warns, once, of what to install if none has."""
    if any(map(_needs_shaping, text)) and not features.check("raqm"):
        _warn_once(
            "Names in right-to-left and Indic scripts are drawn letter by letter, because Pillow finds no FriBiDi "
            "library. Install it (on Debian and Ubuntu: apt install libfribidi0)."
        )
    return [("".join(run), _load(path, size)) for path, run in groupby(text, _font_for)]


def line_metrics(size: int) -> tuple[int, int]:
    """Return how far a line of text reaches above and below its baseline, in pixels."""
    return _load(_OWN_FONT, size).getmetrics()


@cache
def _font_for(character: str) -> str:
    if character.isascii() or ord(character) in _characters(_OWN_FONT):
        return _OWN_FONT
    for path in _system_fonts():
        if ord(character) in _characters(path):
            return path
    _warn_once(
        f"No installed font can draw some names, which show as boxes in images. Install {_remedy(character)}."
    )
    return _OWN_FONT


@cache
def _system_fonts() -> list[str]:
    """Return the installed font files, with upright sans-serif ones first."""
    from matplotlib.font_manager import findSystemFonts  # noqa: PLC0415 - its first import reads every font

    def rank(path: str) -> tuple[bool, bool, str]:
        name = Path(path).name.lower()
        is_styled = any(style in name for style in ("bold", "black", "italic", "oblique", "light", "thin"))
        return is_styled, "sans" not in name, name

    paths = sorted(findSystemFonts(), key=rank)
    return [path for path in paths if not any(name in Path(path).name.lower() for name in _PLACEHOLDER_FONTS)]


@cache
def _characters(path: str) -> frozenset[int]:
    """Return the code points that a font file draws at any size: none if it is damaged or holds only bitmaps."""
    from matplotlib.ft2font import FT2Font  # noqa: PLC0415

    with suppress(OSError, RuntimeError):
        if (font := FT2Font(path)).scalable:
            return frozenset(font.get_charmap())
    return frozenset()


def _needs_shaping(character: str) -> bool:
    is_virama_or_vowel_sign = unicodedata.combining(character) == 9 or unicodedata.category(character) == "Mc"
    return is_virama_or_vowel_sign or unicodedata.bidirectional(character) in ("R", "AL")


def _remedy(character: str) -> str:
    script = unicodedata.name(character, "UNKNOWN").split()[0]
    if script.startswith(_CJK_SCRIPTS):
        return "Noto Sans CJK (on Debian and Ubuntu: apt install fonts-noto-cjk)"
    if unicodedata.category(character)[0] in "LM":
        return f"Noto Sans {script.title()} (on Debian and Ubuntu: apt install fonts-noto-core)"
    return "Symbola (on Debian and Ubuntu: apt install fonts-symbola)"
