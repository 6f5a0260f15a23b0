"""Where commands may write their results as JSON."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from detector.outputs import NOT_OURS, check_outputs

_KEYS_OF_DOCUMENTS = (
    {"layout", "root", "classes", "splits", "problems"},
    {"stats", "per_class", "per_class_ar", "max_detections"},
    {"stats", "per_class", "sources"},
    {"data", "boxes", "models", "verdicts"},
)
"""What `check`, `eval` or `score`, `eval` on several sources, and `compare` have always written."""
_PREDICTIONS_START = b'[\n{"file": '


def check_json_destination(path: Path | None, inputs: Iterable[str | Path | None]) -> None:
    """Raise a `SettingError` if `--json` would replace anything but what an earlier `--json` wrote."""
    paths = [path] if path and not path.is_dir() else []
    check_outputs("--json", paths, lambda path: None if _is_result(path) else NOT_OURS, inputs=inputs)


def _is_result(path: Path) -> bool:
    """Predictions may take gigabytes, so they are known by their first row."""
    with suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        start = file.read(len(_PREDICTIONS_START))
        if start == _PREDICTIONS_START:
            row = json.loads(start[2:] + file.readline().rstrip(b",\n"))
            return row.keys() >= {"file", "bbox", "score", "name"}
        if start.startswith(b"{"):
            document = json.loads(start + file.read())
            return any(keys <= document.keys() for keys in _KEYS_OF_DOCUMENTS)
        return start in (b"", b"[\n]\n")
    return False
