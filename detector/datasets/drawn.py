"""Keeping pictures that have detections drawn on them out of datasets.

With their YOLO labels beside them they make a valid dataset, from which a model learns to find the drawings.
"""

import os
from pathlib import Path

from detector.datasets.index import Index
from detector.errors import DataError

DRAWN_LIST = ".drawn-on"
"""A file that names the pictures in its folder which have detections drawn on them."""

_REMEDY = (
    "so a model would learn to find the drawings. Name the folder of the untouched photos with `images`, "
    "or have `detector predict --dataset` write them with their labels"
)


def mark_drawn_on(picture: Path) -> None:
    """Record that `picture` has detections drawn on it, so that no dataset takes it for a photo.

    The picture is marked and not its folder, which may hold the user's own data too.
    """
    picture.parent.mkdir(parents=True, exist_ok=True)
    with (picture.parent / DRAWN_LIST).open("ab") as file:
        file.write(os.fsencode(picture.name) + b"\n")


def marked_in(folder: Path) -> set[str]:
    """Return the names of the pictures in this folder that `mark_drawn_on` has marked."""
    path = folder / DRAWN_LIST
    return set(map(os.fsdecode, path.read_bytes().splitlines())) if path.is_file() else set()


def refuse_marked(index: Index) -> list[str]:
    """Raise `DataError` if `mark_drawn_on` has marked one of the images. Returns the lists that were read."""
    files = set(index.files)
    lists = [Path(folder, DRAWN_LIST) for folder in {file.rpartition(os.sep)[0] for file in files}]
    lists = sorted(filter(Path.is_file, lists))
    for path in lists:
        for name in sorted(marked_in(path.parent)):
            if (picture := str(path.parent / name)) in files:
                raise DataError(
                    f"{picture} has detections drawn on it, {_REMEDY}. "
                    f"If you have put the photos back, delete {path}."
                )
    return [str(path) for path in lists]
