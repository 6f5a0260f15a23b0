"""Writing a dataset in one of `FORMATS`, in a layout that `load_dataset` reads back."""

import re
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from detector.datasets.discovery.finder import fold, stem
from detector.datasets.discovery.folders import suffix_of
from detector.datasets.formats import FORMATS, Format
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.index import Dataset
from detector.datasets.parsing import NOT_TEXT
from detector.errors import DataError
from detector.files import PARTIAL_SUFFIX

_MAX_STEM_BYTES = 200
# What some file system or list of names cannot hold, or would take for something else.
_UNSAFE = re.compile(rf'[<>:"/\\|?*{NOT_TEXT}]|^[.#\s]|[.\s]$')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def write_dataset(dataset: Dataset, out: Path, to: str, *, copy_images: bool) -> list[str]:
    """Write a dataset as `FORMATS[to]` into a new or empty folder, all or nothing.

    Returns a sentence for each thing that the format cannot hold.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DataError(f"{out} is not an empty folder, and nothing is ever overwritten. Choose a new one.")
    format = FORMATS[to]
    assert format.write, f"{format.name} has no writer"
    dataset, losses = _drop_unmarkable(dataset, format)
    names = _file_names(dataset, across_splits="{split}" not in format.image_folder)
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(PARTIAL_SUFFIX, ".", out) as temporary:
        staging = Path(temporary)
        format.write(dataset, names, staging)
        if copy_images:
            for split, index in dataset.splits.items():
                folder = staging / format.image_folder.format(split=split)
                folder.mkdir(parents=True, exist_ok=True)
                for file, name in zip(index.files, names[split], strict=True):
                    shutil.copyfile(file, folder / name)
        for entry in list(staging.iterdir()):
            entry.rename(out / entry.name)
    return losses


def _drop_unmarkable(dataset: Dataset, format: Format) -> tuple[Dataset, list[str]]:
    """Drop the crowds that a format cannot mark, which as single objects would teach the wrong thing."""
    losses = []
    crowds = sum(index.crowd.sum() for index in dataset.splits.values())
    if crowds and "crowd" not in format.marks:
        losses.append(f"{format.name} cannot mark crowds. Crowd boxes left out: {crowds:,}.")
        splits = {split: index.keep_boxes(~index.crowd) for split, index in dataset.splits.items()}
        dataset = replace(dataset, splits=splits)
    difficult = sum(index.difficult.sum() for index in dataset.splits.values())
    if difficult and "difficult" not in format.marks:
        losses.append(f"{format.name} cannot mark difficult boxes. Written as ordinary ones: {difficult:,}.")
    return dataset, losses


def _file_names(dataset: Dataset, across_splits: bool) -> dict[str, list[str]]:
    """Give each split's images plain names with distinct stems, whatever the source's were."""
    names: dict[str, list[str]] = {}
    taken: set[str] = set()
    for split, index in dataset.splits.items():
        names[split], serial = [], count(2)
        if not across_splits:
            taken.clear()
        for file in index.files:
            name = wanted = _safe_stem(file)
            while fold(name) in taken:
                name = f"{wanted}_{next(serial)}"
            taken.add(fold(name))
            suffix = file.rpartition(".")[2] if suffix_of(file) in IMAGE_SUFFIXES else "jpg"
            names[split].append(f"{name}.{suffix}")
    return names


def _safe_stem(file: str) -> str:
    name = stem(file).encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
    name = _UNSAFE.sub("_", name if stem(name) == name else name.replace(".", "_"))
    return f"_{name}" if not name or _WINDOWS_DEVICE.match(name) else name
