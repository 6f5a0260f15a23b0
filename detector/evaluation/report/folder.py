"""A report's folder, which may also hold files that are not the report's."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from detector.datasets.discovery.folders import make_output_folder
from detector.files import atomic_write, write_text
from detector.outputs import check_outputs, foreign, recorded

_LIST = ".report-files"


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` in place of the last report's, which a hidden list names. Nothing else is touched.

    Raises SettingError rather than overwrite a file that no report wrote, or that has been changed since.
    """
    check_outputs("The report", [folder], lambda _: None if folder.is_dir() else "is a file")
    earlier = _listed(folder)
    obstacle = foreign(lambda path: path.name in earlier)
    check_outputs("The report", (folder / name for name in files), obstacle)
    stale = [folder / name for name in earlier - files.keys() if not obstacle(folder / name)]
    make_output_folder(folder)
    _list(folder, earlier | files.keys())  # First, so that a report cut short can still be replaced.
    for name, content in files.items():
        with recorded(folder / name), atomic_write(folder / name) as file:
            file.write(content)
    for path in stale:
        path.unlink()
    _list(folder, files)


def check_unchanged(folder: Path) -> None:
    """Refuse now if a file of the last report has been changed, since the next one could not replace it."""
    check_outputs("The report", (folder / name for name in _listed(folder)), foreign(lambda _: True))


def _listed(folder: Path) -> set[str]:
    """Only files that lie in the folder itself, whatever the list says."""
    if not (folder / _LIST).is_file():
        return set()
    names = (folder / _LIST).read_text(encoding="utf-8", errors="replace").splitlines()
    return {path.name for path in folder.iterdir() if path.is_file()} & set(names)


def _list(folder: Path, names: Iterable[str]) -> None:
    write_text(folder / _LIST, "".join(f"{name}\n" for name in sorted(names)))
