"""A progress bar with an ETA, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from detector import distributed

Show = Callable[[int, int, str], None]
"""Takes the work done, the work in all, and the text to show beside the bar."""


@contextmanager
def progress_bar() -> Iterator[Show]:
    """While it shows, lines written to standard error appear above it."""
    if not (distributed.is_main() and sys.stderr.isatty()):
        yield lambda done, total, text: None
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
        task = bar.add_task("", total=None, visible=False)

        def show(done: int, total: int, text: str) -> None:
            if not bar.tasks[0].visible:  # What a resumed run had done must not count towards its speed.
                bar.reset(task, total=total, completed=done, visible=True)
            bar.update(task, completed=done, total=total, description=text)

        yield show
