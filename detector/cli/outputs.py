"""The guard on the files that commands write their results to. It needs no torch."""

import os
from collections.abc import Iterable
from pathlib import Path

from detector.datasets.discovery.signatures import UNKNOWN, format_of
from detector.datasets.formats.coco import looks_like_coco
from detector.datasets.parsing import read_bytes
from detector.errors import SettingError


def check_json_destination(flag: str, path: Path | None, inputs: Iterable[str | Path | None]) -> None:
    """Raise a `SettingError` if writing to `path` would replace anything but earlier results."""
    if path is None or not path.is_file():
        return
    if any(file and os.path.exists(file) and path.samefile(file) for file in inputs):  # noqa: PTH110
        content = "is an input"
    elif path.suffix.lower() != ".json" and not path.is_symlink() and read_bytes(path, 1) not in (b"", b"{"):
        content = "is not a .json file"  # As in `--json *.jpg`, where the shell hands it the first image.
    elif looks_like_coco(path) or format_of(path) not in ("", UNKNOWN.name):
        content = "holds annotations"
    else:
        return
    raise SettingError(f"{flag} would overwrite {path}, which {content}. Choose another file.")
