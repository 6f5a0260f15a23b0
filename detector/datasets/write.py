"""Writing a dataset in one of `FORMATS`, in a layout that `load_dataset` reads back."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from filelock import FileLock
from numpy.typing import ArrayLike

from detector.datasets.discovery.finder import fold, stem
from detector.datasets.discovery.folders import SPLITS, suffix_of
from detector.datasets.formats import FORMATS, Format
from detector.datasets.formats.output import OutputSplit
from detector.datasets.images.decode import IMAGE_SUFFIXES, read_header
from detector.datasets.index import Dataset, Index
from detector.datasets.parsing import NOT_TEXT
from detector.errors import DataError
from detector.files import PARTIAL_SUFFIX, replace_file
from detector.outputs import check_outputs

_LOCK = ".lock"
_MAX_STEM_BYTES = 200
# What some file system or list of names cannot hold, or would take for something else.
_UNSAFE = re.compile(rf'[<>:"/\\|?*{NOT_TEXT}]|^[.#\s]|[.\s]$')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def write_dataset(
    dataset: Dataset, out: Path, to: str, *, copy_images: bool, scores: Mapping[str, ArrayLike] | None = None
) -> list[str]:
    """Write a dataset as `FORMATS[to]` into a new or empty folder, all or nothing.

    Images are copied byte for byte. A lone split that is not train, val or test, such as "all", gives a plain
    folder without splits. `scores` maps a split's name to the (boxes,) confidences of its index, and makes
    those boxes predictions. Returns a sentence for each thing that the format cannot hold.
    """
    format = FORMATS[to]
    assert format.write, f"{format.name} has no writer"
    prepare_destination(out)
    splits = _output_splits(dataset, format, scores or {})
    with _staged(out) as staging:
        format.write(dataset, splits, staging)
        if copy_images:
            for split in splits:
                folder = staging / split.image_folder
                folder.mkdir(parents=True, exist_ok=True)
                for file, name in zip(split.index.files, split.file_names, strict=True):
                    shutil.copyfile(file, folder / name)
    return _losses(dataset, format)


def prepare_destination(out: Path) -> None:
    """Clear away what a killed `write_dataset` left in `out`, and refuse it if anything else is there."""
    for leftover in out.glob(f".*{PARTIAL_SUFFIX}/"):
        try:
            with FileLock(leftover / _LOCK, timeout=0):
                pass
        except TimeoutError:
            raise DataError(
                f"Another process is writing a dataset to {out}. Choose another folder."
            ) from None
        shutil.rmtree(leftover)
    check_outputs(
        "The dataset",
        [out],
        lambda _: None if out.is_dir() and not any(out.iterdir()) else "is not an empty folder",
    )


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Yield a hidden folder whose content moves to `out` if the block ends without an error."""
    out.mkdir(parents=True, exist_ok=True)
    # The system frees the lock of a process that dies, which tells a leftover from work in progress.
    with TemporaryDirectory(PARTIAL_SUFFIX, ".", out) as temporary, FileLock(Path(temporary, _LOCK)):
        staging = Path(temporary, "dataset")
        staging.mkdir()
        yield staging
        for entry in list(staging.iterdir()):
            replace_file(entry, out / entry.name)


def _output_splits(dataset: Dataset, format: Format, scores: Mapping[str, ArrayLike]) -> list[OutputSplit]:
    file_names = _file_names(dataset, across_splits="{split}" not in format.image_folder)
    splits = []
    for split, index in dataset.splits.items():
        is_plain = split not in SPLITS or (split == "train" and not format.needs_splits)
        name = "" if is_plain and len(dataset.splits) == 1 else split
        # As a single object, a crowd would teach the wrong thing.
        kept = ~index.crowd | ("crowd" in format.marks)
        own_scores = np.asarray(scores[split], np.float64)[kept] if split in scores else None
        folder = format.image_folder.format(split=name).rstrip("/")
        splits.append(
            OutputSplit(name, _turned(index.keep_boxes(kept)), folder, file_names[split], own_scores)
        )
    return splits


def _turned(index: Index) -> Index:
    """Move the boxes that were drawn on an image as stored to the turned image, which labelling tools show."""
    boxes, sizes = index.boxes.copy(), index.sizes.copy()
    for i in np.flatnonzero(~index.apply_exif).tolist():
        orientation = read_header(index.path(i)).orientation
        corners = boxes[index.rows(i)].reshape(-1, 2, 2)
        if orientation >= 5:
            corners, sizes[i] = corners[..., ::-1], index.sizes[i, ::-1]
        mirrored = [orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)]
        corners = np.where(mirrored, sizes[i, ::-1] - corners, corners)
        boxes[index.rows(i)] = np.sort(corners, axis=1).reshape(-1, 4)
    return replace(index, boxes=boxes, sizes=sizes, apply_exif=np.ones(len(index), np.bool_))


def _losses(dataset: Dataset, format: Format) -> list[str]:
    losses = []
    crowds = sum(index.crowd.sum() for index in dataset.splits.values())
    if crowds and "crowd" not in format.marks:
        losses.append(f"{format.name} cannot mark crowds. Crowd boxes left out: {crowds:,}.")
    difficult = sum((index.difficult & ~index.crowd).sum() for index in dataset.splits.values())
    if difficult and "difficult" not in format.marks:
        losses.append(f"{format.name} cannot mark difficult boxes. Written as ordinary ones: {difficult:,}.")
    return losses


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
