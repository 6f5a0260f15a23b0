"""Choosing a command, and turning its outcome into an exit status."""

import argparse
import errno
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from detector import __version__
from detector.cli.console import print_error, set_up_console
from detector.errors import DetectorError, UsageError, did_you_mean
from detector.runtime.ownership import as_command

# Each is a module of this package with `add_arguments(parser)` and `run(args)`. Only the chosen one is
# imported, so that `detector --help` and the data commands do not wait for torch.
COMMANDS = {
    "train": "train a model",
    "eval": "evaluate a checkpoint on a dataset",
    "predict": "detect objects in images, video or a camera",
    "compare": "put runs, checkpoints or exports side by side",
    "export": "write a checkpoint for ONNX Runtime, OpenVINO, ncnn or torch.export",
    "preview": "draw augmented batches as the model will see them",
    "score": "score a COCO results file against a dataset",
    "check": "describe a dataset and say what is wrong with it",
    "convert": "write a dataset in another format",
    "download": "fetch a public dataset or YOLOX's released weights",
    "doctor": "check that this machine can train, and say what to do if not",
}

_READER_LEFT = 128 + 13  # SIGPIPE, which Windows does not name.
_PATH_MISTAKES = {errno.ENOENT, errno.EEXIST, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.EROFS}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the command in `argv`, by default the process's arguments, and exit with its status."""
    try:
        _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except DetectorError as error:
        print_error(str(error))
        sys.exit(error.exit_status)
    except BrokenPipeError:  # As with `| head`. Python would try once more to flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_READER_LEFT)
    except OSError as error:
        if error.errno not in _PATH_MISTAKES or error.filename is None:
            raise
        print_error(f"{error.filename2 or error.filename}: {error.strerror}.")
        sys.exit(UsageError.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(0)


def _run(argv: list[str]) -> None:
    name = _top_parser().parse_args(argv[:1]).command
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command {name!r}.{hint}")
    command = _import_command(name)
    parser = argparse.ArgumentParser(prog=f"detector {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    args = parser.parse_intermixed_args(argv[1:], argparse.Namespace(argv=argv))
    set_up_console()
    with as_command():
        command.run(args)


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="detector",
        description="Train, evaluate and export YOLOX object detectors.",
        epilog="commands:\n" + "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", help="one of the commands below; each has its own --help")
    parser.add_argument("--version", action="version", version=f"detector {__version__}")
    return parser


def _import_command(name: str) -> ModuleType:
    try:
        return import_module(f"detector.cli.{name}")
    except ImportError as error:
        if not any(library in str(error) for library in ("libGL", "libglib", "libgthread", "libxcb")):
            raise
        raise UsageError(
            f"OpenCV needs a system library that is missing ({error}). Use its headless build: "
            "pip uninstall -y opencv-python && pip install --force-reinstall --no-deps opencv-python-headless"
        ) from error
