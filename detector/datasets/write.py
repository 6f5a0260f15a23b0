"""Writing a dataset in one of `FORMATS`, in a layout that `load_dataset` reads back."""

import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from filelock import FileLock
from numpy.typing import ArrayLike, NDArray

from detector.datasets.discovery.finder import fold, stem
from detector.datasets.discovery.folders import SPLITS, suffix_of
from detector.datasets.formats import FORMATS, Format
from detector.datasets.formats.output import OutputSplit
from detector.datasets.images.content import open_file
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.index import Dataset, Index, join_skeletons
from detector.datasets.moving import turned
from detector.datasets.parsing import NOT_TEXT
from detector.errors import DataError
from detector.files import PARTIAL_SUFFIX, replace_file
from detector.outputs import check_outputs
from detector.polygons import Polygons
from detector.ragged import owners_of
from detector.tasks import Keypoints, Skeleton
from detector.tasks.rotated import are_rectangles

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
    kept = replace(dataset, splits=_with_shapes_of(format, dataset.splits))
    splits = _output_splits(kept, format, scores or {})
    with _staged(out) as staging:
        format.write(kept, splits, staging)
        if copy_images:
            for split in splits:
                folder = staging / split.image_folder
                folder.mkdir(parents=True, exist_ok=True)
                for i, name in enumerate(split.file_names):
                    if split.index.is_file(i):
                        shutil.copyfile(split.index.files[i], folder / name)
                    else:
                        (folder / name).write_bytes(open_file(split.index, i).data)
    return _losses(dataset, format) + _lost_shapes(dataset, kept, format)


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


def _with_shapes_of(format: Format, splits: Mapping[str, Index]) -> dict[str, Index]:
    """Return the splits with only the shapes that a format can hold, and with one skeleton for all."""
    skeleton = join_skeletons(splits.values()) if "keypoints" in format.shapes else None
    if not format.mixes_shapes and _count(splits, _has_outline) and not _count(splits, _has_keypoints):
        skeleton = None  # It is only declared.
    kept = {}
    for split, index in splits.items():
        outlines = index.outlines if format.mixes_shapes or not skeleton else None
        if outlines is not None and "masks" not in format.shapes and not format.fits_rectangles:
            holds = are_rectangles(outlines) & ("rotated" in format.shapes)
            outlines = outlines.keep_rings(holds[owners_of(outlines.offsets)]) if holds.any() else None
        keypoints = index.for_task(Keypoints(skeleton)).keypoints if skeleton else None
        kept[split] = replace(index, outlines=outlines, keypoints=keypoints, skeleton=skeleton)
    return kept


def _output_splits(dataset: Dataset, format: Format, scores: Mapping[str, ArrayLike]) -> list[OutputSplit]:
    file_names = _file_names(dataset, across_splits="{split}" not in format.image_folder)
    splits = []
    for split, index in dataset.splits.items():
        is_plain = split not in SPLITS or (split == "train" and not format.needs_splits)
        name = "" if is_plain and len(dataset.splits) == 1 else split
        # As a single object, a crowd would teach the wrong thing.
        kept = ~index.crowd | ("crowd" in format.marks)
        own_scores = np.asarray(scores[split], np.float64)[kept] if split in scores else None
        folder = format.image_folder.format(split=name).strip("/")
        splits.append(
            OutputSplit(name, turned(index.keep_boxes(kept)), folder, file_names[split], own_scores)
        )
    return splits


def _losses(dataset: Dataset, format: Format) -> list[str]:
    losses = []
    crowds = sum(index.crowd.sum() for index in dataset.splits.values())
    if crowds and "crowd" not in format.marks:
        losses.append(f"{format.name} cannot mark crowds. Crowd boxes left out: {crowds:,}.")
    difficult = sum((index.difficult & ~index.crowd).sum() for index in dataset.splits.values())
    if difficult and "difficult" not in format.marks:
        losses.append(f"{format.name} cannot mark difficult boxes. Written as ordinary ones: {difficult:,}.")
    return losses


def _lost_shapes(dataset: Dataset, kept: Dataset, format: Format) -> list[str]:
    losses = []
    beside = "" if format.mixes_shapes else " beside keypoints"
    for what, has in {f"polygons and masks{beside}": _has_outline, "keypoints": _has_keypoints}.items():
        if lost := _count(dataset.splits, has) - _count(kept.splits, has):
            losses.append(f"{format.name} cannot hold {what}. Objects written without them: {lost:,}.")
    outlined, objects = _count(kept.splits, _has_outline), _count(kept.splits, lambda index: ~index.crowd)
    if not format.mixes_shapes and 0 < outlined < objects:
        losses.append(
            f"Objects without an outline are written as boxes, a mix that Ultralytics misreads: {objects - outlined:,}."
        )
    if format.fits_rectangles and (fitted := _count(kept.splits, _has_polygon)):
        losses.append(
            f"{format.name} cannot hold polygons and masks. Written as their least rectangles: {fitted:,}."
        )
    if skeleton := join_skeletons(kept.splits.values()):
        if skeleton.edges and "edges" not in format.skeleton_fields:
            losses.append(f"{format.name} cannot hold the lines between keypoints.")
        flips = skeleton.flips
        if flips and flips != Skeleton.of(skeleton.names).flips and "flips" not in format.skeleton_fields:
            losses.append(
                f"{format.name} cannot say which keypoints a flip swaps. "
                f"Train with flip_idx={','.join(map(str, flips))}."
            )
    return losses


def _count(splits: Mapping[str, Index], has: Callable[[Index], NDArray[np.bool_]]) -> int:
    return sum(int((has(index) & ~index.crowd).sum()) for index in splits.values())


def _has_outline(index: Index) -> NDArray[np.bool_]:
    return (index.outlines or Polygons.none(len(index.boxes))).counts() > 0


def _has_polygon(index: Index) -> NDArray[np.bool_]:
    return ~np.isin((index.outlines or Polygons.none(len(index.boxes))).counts(), (0, 4))


def _has_keypoints(index: Index) -> NDArray[np.bool_]:
    return Keypoints(Skeleton(())).labelled(index)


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
