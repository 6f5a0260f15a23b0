"""Where commands may write their results as JSON."""

from collections.abc import Iterable
from pathlib import Path

from detector.datasets.discovery.signatures import UNKNOWN, format_of
from detector.datasets.layouts.split_files import looks_like_coco
from detector.datasets.parsing import read_bytes
from detector.outputs import check_outputs


def check_json_destination(flag: str, path: Path | None, inputs: Iterable[str | Path | None]) -> None:
    """Raise a `SettingError` if writing to `path` would replace anything but earlier results."""
    check_outputs(flag, [path] if path and path.is_file() else [], _other_content, inputs=inputs)


def _other_content(path: Path) -> str | None:
    if path.suffix.lower() != ".json" and not path.is_symlink() and read_bytes(path, 1) not in (b"", b"{"):
        return "is not a .json file"  # As in `--json *.jpg`, where the shell hands it the first image.
    return "holds annotations" if looks_like_coco(path) or format_of(path) not in ("", UNKNOWN.name) else None
