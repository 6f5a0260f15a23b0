"""What the terminal shows: log lines and errors, on standard error."""

import io
import os
import sys

from loguru import logger

# The library's messages name its arguments, in backticks. On the command line, each is a flag.
_FLAGS = {
    "`ckpt`": "-c",
    "`exp`": "-f or -n",
    "`images`": "--images",
    "`names`": "--names",
    "`output`": "--output",
    "`overwrite=True`": "--overwrite",
    "`results_file`": "--results",
    "`resume=True`": "--resume",
    "`start_epoch`": "-e",
}


def launched_rank() -> int:
    """This process's rank according to its launcher, which holds before and after the process group."""
    return int(os.environ.get("RANK", 0)) if "LOCAL_RANK" in os.environ else 0


def set_up_console() -> None:
    """Ranks other than 0 would only repeat it, so they show errors alone."""
    # Redirected output on Windows has a narrow encoding, which a class or file name need not fit.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger.remove()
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
    if message:
        print(f"error: {_with_flags(message)}", file=sys.stderr, flush=True)


def _with_flags(message: str) -> str:
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message
