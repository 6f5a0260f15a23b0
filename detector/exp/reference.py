"""The reference of the settings, read from `settings.py`, so that each is described once, beside its type.

`python -m detector.exp.reference > docs/settings.md` writes the manual's page.
"""

import ast
import inspect
import re
import textwrap
from itertools import pairwise

from detector.exp.settings import Settings
from detector.text import as_typed

_INTRODUCTION = """# Settings

Give them in an [experiment file](training.md) or as `key=value`. Sizes are (height, width), in multiples of 32 and
at least 64. A default of *derived* follows from the data, the machine or the [recipe](recipes.md). This page is
generated from `detector/exp/settings.py`, and `detector train --help` shows the same.
"""


def sections() -> dict[str, list[tuple[str, str, str]]]:
    """Return each section's settings, as name, default and meaning. A comment in `Settings` starts a section."""
    source = inspect.getsource(Settings)
    [definition], lines = ast.parse(source).body, source.splitlines()
    found: dict[str, list[tuple[str, str, str]]] = {}
    for statement, following in pairwise(ast.iter_child_nodes(definition)):
        match statement, following:
            case ast.AnnAssign(ast.Name(name), _, value), ast.Expr(ast.Constant(str(meaning))) if (
                name[0] != "_"
            ):
                if heading := re.fullmatch(r" *# (.*)", lines[statement.lineno - 2]):
                    rows = found[heading[1]] = []
                is_derived = isinstance(value, ast.Name) and value.id == "AUTO"
                default = "derived" if is_derived else as_typed(getattr(Settings, name)) or "none"
                rows.append((name, default, " ".join(meaning.split())))
    return found


def as_help() -> str:
    """Return the reference as the end of a command's `--help`."""
    lines = []
    for heading, rows in sections().items():
        lines.append(f"\nsettings: {heading.lower()}")
        for name, default, meaning in rows:
            text = f"{name:<20}  {meaning.replace('`', '')} (default: {default})"
            lines += textwrap.wrap(text, 110, initial_indent="  ", subsequent_indent=" " * 24)
    return "\n".join(lines)


def as_markdown() -> str:
    """Return the reference as the page `docs/settings.md`."""
    page = _INTRODUCTION
    for heading, rows in sections().items():
        page += f"\n## {heading}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
        page += "".join(f"| `{name}` | {default} | {meaning} |\n" for name, default, meaning in rows)
    return page


if __name__ == "__main__":
    print(as_markdown(), end="")
