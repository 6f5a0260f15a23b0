"""Where a deployable checkpoint's data is. The file does not say: it has only an id of its run's paths.

They are found again in the `settings.json` beside it, or for a copy in the cache of the machine that trained it.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from detector.files import cache_folder, write_json
from detector.privacy import holds_path

SETTINGS_FILE = "settings.json"


def remember_paths(settings: Mapping[str, Any]) -> str | None:
    """Keep the settings that hold paths in the cache, and return their id, if there are any."""
    if not (paths := _paths_in(settings)):
        return None
    with suppress(OSError):  # The run's folder has them too.
        if not (note := _note_of(_id_of(paths))).is_file():
            write_json(note, paths)
    return _id_of(paths)


def recall_paths(paths_id: str, folder: Path) -> dict[str, Any]:
    """Return the settings that have this id, for a checkpoint in `folder`. They are none if this machine lacks them."""
    run = _read(folder / SETTINGS_FILE)
    if _id_of(paths := _paths_in(run)) == paths_id:
        before = Path(run["output_dir"], run["exp_name"])
        return {name: _moved(value, before, folder.resolve()) for name, value in paths.items()}
    return _read(_note_of(paths_id))


def _read(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, AttributeError):
        settings = json.loads(file.read_bytes()) if file.is_file() else {}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}
    return {}


def _moved(value: Any, before: Path, now: Path) -> Any:
    """What is no longer there may have moved along with the run's folder."""
    if isinstance(value, tuple):
        return tuple(_moved(item, before, now) for item in value)
    if holds_path(value) and not os.path.lexists(value):
        with suppress(ValueError):  # They are on different drives.
            if os.path.lexists(there := os.path.normpath(now / os.path.relpath(value, before))):
                return there
    return value


def _paths_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if holds_path(value)}


def _id_of(paths: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(paths, sort_keys=True).encode()).hexdigest()[:16]


def _note_of(paths_id: str) -> Path:
    return cache_folder() / "paths" / Path(f"{paths_id}.json").name
