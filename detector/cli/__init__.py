"""The `detector` command: the only code that parses arguments, sets up logging or exits."""

from detector.cli.dispatch import main

__all__ = ["main"]
