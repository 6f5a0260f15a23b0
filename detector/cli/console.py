"""What the terminal shows: log lines and errors, on standard error."""

import os
import sys

from loguru import logger


def set_up_logging() -> None:
    """Ranks other than 0 would only repeat it, so they show errors alone."""
    rank = int(os.environ.get("RANK", 0)) if "LOCAL_RANK" in os.environ else 0
    logger.remove()
    logger.add(
        # Looked up for each line, because a progress bar replaces the stream to keep lines above itself.
        lambda line: print(line, end="", file=sys.stderr, flush=True),
        level="ERROR" if rank else "INFO",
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
        print(f"error: {message}", file=sys.stderr, flush=True)
