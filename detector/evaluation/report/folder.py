"""A report's folder, which may also hold files that are not the report's."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from detector.datasets.discovery.folders import make_output_folder
from detector.files import atomic_write, write_text
from detector.outputs import check_outputs

_LIST = ".report-files"


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` in place of the last report's, which a hidden list names. Nothing else is touched.

    Raises SettingError rather than overwrite a file that no report wrote.
    """
    check_outputs("The report", [folder], lambda _: None if folder.is_dir() else "is a file")
    earlier = _listed(folder)
    check_outputs(
        "The report", (folder / name for name in files if name not in earlier), lambda _: "no report wrote"
    )
    make_output_folder(folder)
    _list(folder, earlier | files.keys())  # First, so that a report cut short can still be replaced.
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(content)
    for name in earlier - files.keys():
        (folder / name).unlink()
    _list(folder, files)


def _listed(folder: Path) -> set[str]:
    """Only files that lie in the folder itself, whatever the list says."""
    if not (folder / _LIST).is_file():
        return set()
    names = (folder / _LIST).read_text(encoding="utf-8", errors="replace").splitlines()
    return {path.name for path in folder.iterdir() if path.is_file()} & set(names)


def _list(folder: Path, names: Iterable[str]) -> None:
    write_text(folder / _LIST, "".join(f"{name}\n" for name in sorted(names)))
