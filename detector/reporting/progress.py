"""A progress bar with an ETA, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from detector import distributed

Advance = Callable[[int, str], None]
"""Takes the work just done, and the text to show beside the bar."""


@contextmanager
def progress_bar(total: int, done: int = 0) -> Iterator[Advance]:
    """While it shows, lines written to standard error appear above it."""
    if not (distributed.is_main() and sys.stderr.isatty()):
        yield lambda work, text: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    console = Console(stderr=True, soft_wrap=True)
    with Progress(
        *columns,
        TextColumn("ETA"),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda work, text: bar.update(task, advance=work, description=text)
