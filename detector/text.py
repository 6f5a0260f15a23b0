"""Text for terminals and logs, in which names from users' files stay text."""

import io
import re
from collections.abc import Iterable

# Control codes other than the tab and the line feed, Unicode's line breaks, and what reverses the text's direction.
_STEERS_A_TERMINAL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Escape all that would steer a terminal, in text of any number of lines."""
    return _STEERS_A_TERMINAL.sub(lambda code: printable(code[0]), text)


def printable(text: str) -> str:
    """Escape control characters. Names come from files, and must not steer the terminal or break a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_typed(value: object) -> str:
    """Write a setting's value as one would type it on the command line."""
    if isinstance(value, tuple):
        return ",".join(
            "x".join(map(str, item)) if isinstance(item, tuple) else as_typed(item) for item in value
        )
    if isinstance(value, bool | None):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def table(rows: Iterable[Iterable[str]]) -> str:
    """Lay out rows of cells as plain text, with the first column aligned left and the others right."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    cells = [[Text(printable(cell)) for cell in row] for row in rows]
    grid = Table.grid(Column(), *(Column(justify="right") for _ in cells[0][1:]), padding=(0, 2))
    for row in cells:
        grid.add_row(*row)
    Console(file=(text := io.StringIO()), width=100_000, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
