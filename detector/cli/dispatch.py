"""Choosing a command, and turning its outcome into an exit status."""

import argparse
import errno
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from detector import __version__
from detector.cli.console import guarded_streams, print_error, set_up_console
from detector.errors import DetectorError, RunError, Stopped, UsageError, did_you_mean
from detector.files import file_of, full_disk_error, temporary_home
from detector.runtime.ownership import as_command

# Each is a module of this package with `add_arguments(parser)` and `run(args)`. Only the chosen one is
# imported, and only its `run` may import torch, so that `--help` and a mistake are answered at once.
COMMANDS = {
    "train": "train a model",
    "eval": "evaluate a checkpoint on a dataset",
    "predict": "detect objects in images, video or a camera",
    "compare": "put runs, checkpoints or exports side by side",
    "review": "list the labels that are likely to be wrong",
    "export": "write a checkpoint for ONNX Runtime, OpenVINO, ncnn, LiteRT or torch.export",
    "preview": "draw augmented batches as the model will see them",
    "score": "score a COCO results file against a dataset",
    "check": "describe a dataset and say what is wrong with it",
    "convert": "write a dataset in another format",
    "download": "fetch a public dataset or YOLOX's released weights",
    "doctor": "check that this machine can train, and say what to do if not",
}

_SIGPIPE = 13  # Windows does not name it.
_PATH_MISTAKES = {errno.ENOENT, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP}
_FORBIDDEN = {errno.EACCES, errno.EPERM, errno.EROFS}
_LIBRARIES_OF_OPENCV = ("libGL", "libglib", "libgthread", "libxcb")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the command in `argv`, by default the process's arguments, and exit with its status."""
    with guarded_streams():
        try:
            _run(list(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()
        except (Exception, KeyboardInterrupt) as error:
            if (known := _explained(error)) is None:
                raise
            print_error(str(known))
            sys.exit(known.exit_status)
    sys.exit(0)


def _explained(error: BaseException) -> DetectorError | None:
    """Return the failure as a message and an exit status, or None for a bug, which keeps its traceback."""
    if isinstance(error, KeyboardInterrupt):
        return Stopped(signal.SIGINT)
    if isinstance(error, BrokenPipeError):  # As with `| head`.
        return Stopped(_SIGPIPE)
    if isinstance(error, RunError | Stopped):
        return error
    if full := full_disk_error(error):
        return full
    if isinstance(error, DetectorError):
        return error
    if isinstance(error, MemoryError):
        return RunError("Out of memory. Close other programs, or give the command less at a time.")
    if isinstance(error, ImportError) and any(library in str(error) for library in _LIBRARIES_OF_OPENCV):
        return UsageError(
            f"OpenCV needs a system library that is missing ({error}). Use its headless build: "
            "pip uninstall -y opencv-python && pip install --force-reinstall --no-deps opencv-python-headless"
        )
    if isinstance(error, OSError) and error.filename is not None:
        kind = UsageError if error.errno in _PATH_MISTAKES | _FORBIDDEN else RunError
        return kind(f"{file_of(error)}: {error.strerror}.")
    return None


def _run(argv: list[str]) -> None:
    name = _top_parser().parse_args(argv[:1]).command
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command {name!r}.{hint}")
    _provide_home()
    command = _import_command(name)
    parser = argparse.ArgumentParser(prog=f"detector {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    args = parser.parse_intermixed_args(argv[1:], argparse.Namespace(argv=argv))
    set_up_console()
    with as_command():
        command.run(args)


def _provide_home() -> None:
    """Give a home to a user that the system does not know, as in `docker run --user`: libraries count on one."""
    try:
        Path.home()
    except RuntimeError:
        os.environ["HOME"] = os.environ["USERPROFILE"] = str(temporary_home())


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
    gc.disable()  # Imports make many objects and no garbage.
    try:
        return import_module(f"detector.cli.{name}")
    finally:
        gc.enable()
