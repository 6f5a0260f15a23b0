"""The one progress bar. Where standard error is not a terminal, it is a log line now and then."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol

from loguru import logger
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.text import Text

SECONDS_BETWEEN_LINES = 15.0


class Advance(Protocol):
    def __call__(self, amount: int, /, title: str = "", total: int | None = None) -> None:
        """Count `amount` more as done, and change the bar's title or total if they are given."""


@contextmanager
def progress(title: str, total: int | None, done: int = 0, *, log: bool = True) -> Iterator[Advance]:
    """Show progress on rank 0. Pass `log=False` for work that writes log lines of its own."""
    on_terminal = sys.stderr.isatty() and os.environ.get("RANK", "0") == "0"
    console = Console(stderr=True, soft_wrap=True)
    bar = Progress(console=console, transient=True, refresh_per_second=4, speed_estimate_period=600)
    task, last_line = bar.add_task(escape(title), total=total, completed=done), time.monotonic()

    def advance(amount: int, /, title: str = "", total: int | None = None) -> None:
        nonlocal last_line
        bar.update(task, advance=amount, description=escape(title) or None, total=total)
        if log and not on_terminal and time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line, state = time.monotonic(), bar.tasks[0]
            share = f"{state.percentage:.0f}%" if state.total else f"{state.completed:,.0f}"
            logger.info(f"{Text.from_markup(state.description)}: {share}")

    with bar if on_terminal else nullcontext():
        yield advance
