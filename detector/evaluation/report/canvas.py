"""The look of every plot. Figures are laid out by hand, since matplotlib's layout engines draw them twice."""

import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from io import BytesIO
from typing import Any

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Bbox

from detector.text import printable

INK, MUTED, RULE = "#1b2430", "#667085", "#e4e7ec"
BLUE, ORANGE, GREEN, RED = "#2f6fde", "#e8890c", "#12a077", "#dc3e63"
PALETTE = (BLUE, ORANGE, GREEN, RED, "#8b5cf6", "#13a8c7", "#9c6b3f", "#e377c2", "#8aa51a", "#7a8699")

WIDTH, HEIGHT = 5.8, 3.7
"""In inches, as are all other lengths here."""

_NAME_WIDTH, _LINE_HEIGHT = 1.8, 0.16
_DPI = 160
_TEXT_SIZE = 8.5
_CJK_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS")


def chart(
    title: str,
    x_label: str = "",
    y_label: str = "",
    *,
    size: tuple[float, float] = (WIDTH, HEIGHT),
    left: float = 0.62,
    right: float = 0.2,
    bottom: float = 0.55,
) -> Axes:
    """Return empty axes on a figure of their own, within these margins."""
    (width, height), top = size, 0.52
    figure = Figure(size, dpi=_DPI, facecolor="white")
    figure.set_layout_engine("none")
    box = left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height
    axes = figure.add_axes(box, facecolor="white", axisbelow=True)
    style: dict[str, Any] = {"color": MUTED, "size": _TEXT_SIZE}
    figure.text(0.16 / width, 1 - 0.3 / height, title, color=INK, size=10, weight="bold")
    figure.text(box[0] + box[2] / 2, 0.14 / height, x_label, ha="center", **style)
    figure.text(0.16 / width, box[1] + box[3] / 2, y_label, rotation=90, va="center", **style)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, pad=5, labelsize=_TEXT_SIZE, labelcolor=MUTED)
    axes.grid(color=RULE, linewidth=0.7)
    return axes


def legend(axes: Axes, entries: list[tuple[Any, str]]) -> None:
    """Add a legend of (artist, label) entries to the right of the axes."""
    handles, labels = zip(*entries, strict=True)
    # Named afterwards, since a legend drops a label that starts with an underscore.
    names = ["name"] * len(labels)
    box = axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=1)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, **plain_text())


def plain_text() -> dict[str, Any]:
    """Return the properties under which a user's words are drawn as they are, never as TeX."""
    return {"color": INK, "size": _TEXT_SIZE, "family": _families(), "parse_math": False, "usetex": False}


class Names:
    """Names classes in one plot. A name that is too long for a margin is a number there, and whole in the `key`."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self._keyed: dict[int, str] = {}

    def __call__(self, label: int) -> str:
        name = printable(self._classes[label])
        text = "".join(character if _has_glyph(character) else "?" for character in name)
        numbered = f"#{label} {text}"  # By its number, the table tells what the fonts cannot draw.
        if widest([shown := text if text == name else numbered]) <= _NAME_WIDTH:
            return shown
        self._keyed[label] = numbered
        return f"#{label}"

    @property
    def key(self) -> list[str]:
        """The lines to put below the plot."""
        return [line for _, text in sorted(self._keyed.items()) for line in _wrapped(text, WIDTH - 0.4)]


def png(axes: Axes, key: Sequence[str] = ()) -> bytes:
    """Render the figure of these axes as a PNG, which grows by the lines of a `key`."""
    file, figure = BytesIO(), axes.figure.figure
    width, height = figure.get_size_inches()
    for number, line in enumerate(key):
        figure.text(0.16 / width, -_LINE_HEIGHT * number / height, line, va="top", **plain_text())
    area = Bbox.from_extents(0, -_LINE_HEIGHT * (len(key) + bool(key)), width, height)
    options: dict[str, Any] = {"dpi": _DPI, "facecolor": "white", "pil_kwargs": {"compress_level": 3}}
    FigureCanvasAgg(figure).print_figure(file, format="png", bbox_inches=area, **options)
    return file.getvalue()


def _wrapped(text: str, width: float) -> list[str]:
    characters = len(text)
    while (longest := widest(lines := textwrap.wrap(text, characters, subsequent_indent="    "))) > width:
        characters = int(characters * width / longest)
    return lines


def widest(texts: Iterable[str]) -> float:
    """Return the width of the widest of these texts, in inches."""
    font = font_manager.FontProperties(family=_families(), size=_TEXT_SIZE)
    return max(text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] for text in texts) / 72


@cache
def _has_glyph(character: str) -> bool:
    paths = (font_manager.findfont(font_manager.FontProperties(family=[family])) for family in _families())
    return any(font_manager.get_font(path).get_char_index(ord(character)) for path in paths)


@cache
def _families() -> list[str]:
    """Only those that are installed, since matplotlib warns about each of the others for each text."""
    installed = font_manager.get_font_names()
    return ["DejaVu Sans", *(family for family in _CJK_FONTS if family in installed)]
