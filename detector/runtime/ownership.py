"""Whose process this is: the command line's, which may be ended, or a caller's, such as a notebook's."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_in_command = threading.Event()


@contextmanager
def as_command() -> Iterator[None]:
    """Mark the block as the work of the `detector` command."""
    _in_command.set()
    try:
        yield
    finally:
        _in_command.clear()


def is_command() -> bool:
    """Tell whether the `detector` command is running, rather than a user's program."""
    return _in_command.is_set()


def is_launched_rank() -> bool:
    """Tell whether torchrun, or the command line's own launcher, started this process."""
    return {"LOCAL_RANK", "RANK", "WORLD_SIZE"} <= os.environ.keys()


def may_end_process() -> bool:
    """Tell whether the process exists only for this run, so that ending it loses nothing else."""
    return is_command() or is_launched_rank()
