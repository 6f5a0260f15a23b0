"""What the terminal shows: results on standard output, and log lines and errors on standard error.

All three pass through here, so a name from a user's file cannot steer the terminal, whoever prints it.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

from loguru import logger

from detector.text import inert

if TYPE_CHECKING:
    from loguru import Record

# The library's messages name its arguments, in backticks. On the command line, each is a flag.
_FLAGS = {
    "`ckpt`": "-c",
    '`ckpt="pretrained"`': "-c pretrained",
    "`exp`": "-f or -n",
    "`hold_out=True`": "--split val",
    "`format`": "--format",
    "`images`": "--images (in an experiment: train_images=, val_images=)",
    "`names`": "--names",
    "`output`": "--output",
    "`overwrite=True`": "--overwrite",
    "`results_file`": "--results",
    "`resume=True`": "--resume",
    "`score=False`": "--no-score",
    '`split="all"`': "--split all",
    "`start_epoch`": "-e",
    "`symmetric`": "--symmetric",
    "`tile`": "--tile",
}


def launched_rank() -> int:
    """This process's rank according to its launcher, which holds before and after the process group."""
    return int(os.environ.get("RANK", 0)) if "LOCAL_RANK" in os.environ else 0


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Make the standard streams safe for the block, whether they are open, closed, full or no longer read."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:  # The next file to be opened would take its place, and receive what libraries print.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    # Redirected output on Windows has a narrow encoding, which a class or file name need not fit.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    output, log = _Output(sys.stdout or _reopen(1)), _Stream(sys.stderr or _reopen(2))
    with redirect_stdout(cast(TextIO, output)), redirect_stderr(cast(TextIO, log)):
        try:
            yield
        finally:
            log.flush()
            with suppress(OSError):  # Only after another failure, which it must not hide.
                output.flush()


def set_up_console() -> None:
    """Send the log to standard error. Ranks other than 0 would only repeat it, so they show errors alone."""
    logger.remove()
    logger.configure(patcher=_make_inert)
    logger.add(
        # Looked up for each line, because a progress bar replaces the stream to keep lines above itself.
        lambda line: print(_with_flags(line), end="", file=sys.stderr, flush=True),
        level="ERROR" if launched_rank() else "INFO",
        format=lambda record: (
            "<dim>{time:HH:mm:ss}</dim> "
            + ("" if record["level"].name == "INFO" else "<level>{level}</level> ")
            + "{message}\n{exception}"
        ),
        colorize=sys.stderr.isatty(),
        backtrace=False,
        diagnose=False,
    )


def print_error(message: str) -> None:
    """Print the error that ends the command. An empty one has been told already."""
    if message:
        print(f"error: {_with_flags(_one_entry(message))}", file=sys.stderr, flush=True)


class _Stream:
    """A standard stream that leads nowhere after its first failure, so that the work goes on without it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._fail(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


class _Output(_Stream):
    """Standard output. It carries results, so its failure is the command's."""

    def write(self, text: str) -> int:
        super().write(inert(text))
        return len(text)

    def _fail(self, error: OSError) -> None:
        super()._fail(error)
        error.filename = "standard output"
        raise error


def _reopen(descriptor: int) -> TextIO:
    return os.fdopen(descriptor, "w", errors="backslashreplace", closefd=False)


def _make_inert(record: "Record") -> None:
    is_info = record["level"].name == "INFO"  # Those hold tables, whose cells are on one line already.
    record["message"] = inert(record["message"]) if is_info else _one_entry(record["message"])


def _one_entry(message: str) -> str:
    """Indent the lines after the first, so that a name with a line break cannot pass for another message."""
    return inert(message).replace("\n", "\n  ")


def _with_flags(message: str) -> str:
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message
