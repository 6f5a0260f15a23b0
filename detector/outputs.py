"""The guard on every place that results are written to."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from detector.errors import SettingError


def check_outputs(
    writer: str,
    paths: Iterable[Path],
    obstacle: Callable[[Path], str | None] = lambda path: None,
    *,
    inputs: Iterable[str | Path | None] = (),
    outside: Iterable[Path] = (),
    remedy: str = "Choose another place.",
) -> None:
    """Refuse, before anything is written, outputs that would spoil something. `writer` starts the message.

    None may be one of the `inputs`, or lie within a folder that it must stay `outside`. For one that exists,
    `obstacle` completes the sentence "..., which " unless it is an earlier result that may be replaced.
    """
    paths = list(paths)
    for folder in outside:
        for path in paths:
            if path.resolve().is_relative_to(folder.resolve()):
                raise SettingError(
                    f"{writer} would write {path} within {folder}, among a dataset's images. {remedy}"
                )
    existing = list(filter(os.path.lexists, paths))
    protected = {_identity(each) for each in inputs if each} - {None} if existing else set()
    for path in existing:
        if _identity(path) in protected:
            raise SettingError(f"{writer} would overwrite {path}, which is an input. Choose another place.")
    for path in existing:
        if reason := obstacle(path):
            raise SettingError(f"{writer} would overwrite {path}, which {reason}. {remedy}")


def _identity(path: str | Path) -> tuple[int, int] | None:
    """What all names of one file have in common."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
