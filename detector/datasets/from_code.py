"""A dataset of a program's own records and images, checked and repaired as one on disk is."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np

from detector.datasets.checks import check
from detector.datasets.discovery.draft import Draft
from detector.datasets.discovery.folders import SPLITS
from detector.datasets.discovery.pairing import MissingImages, may_lose, settle_headers, with_distinct_ids
from detector.datasets.holdout import hold_out
from detector.datasets.images.decode import EncodedImage, Header, UnreadableImage
from detector.datasets.images.digests import digest_of
from detector.datasets.images.reader import Content, ImageReader
from detector.datasets.index import Dataset, Index, Record, Strings, join_indexes
from detector.datasets.index_cache import Checked, cached_strings
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, SettingError, did_you_mean, some_of
from detector.progress import progress
from detector.tasks import Skeleton


def load_records(
    root: str | Path,
    classes: Sequence[str],
    records: Mapping[str, Iterable[Record]],
    read: Callable[[str], Content],
    *,
    splits: Collection[str] | None = None,
    val_fraction: float = 0.0,
    version: str | None = None,
    skeleton: Skeleton | None = None,
) -> Dataset:
    """Build a dataset whose images need not be files. Each is read once, for its size and its digest.

    Args:
        root: What to call the dataset: the folder that `get_data` was given. It is not read.
        records: Those of train, val and test. A record's `path` is the name that `read` takes.
        read: Returns a file's bytes, a PIL image, or grey or BGR pixels, the same at every call. Each loader worker
            has a copy of it, so it must open files and connections itself.
        splits: As for `load_dataset`, and so is `val_fraction`.
        version: Any text that changes whenever an image does. With it, later runs skip that first reading.
        skeleton: What the records' keypoints are.
    """
    if not 0 <= val_fraction < 1:
        raise SettingError(f"val_fraction must be at least 0 and less than 1, not {val_fraction}.")
    for split in records:
        if split not in SPLITS:
            raise SettingError(f"Splits are train, val and test, not {split!r}.{did_you_mean(split, SPLITS)}")
    root, is_whole = Path(root).absolute(), list(splits or ()) == ["all"]
    held_out = val_fraction > 0 and "train" in records and "val" not in records and not is_whole
    available = [split for split in SPLITS if split in records or (split == "val" and held_out)]
    wanted = available if splits is None or is_whole else splits
    if lacking := [split for split in wanted or ["train"] if split not in available]:
        remedy = ", or a val_fraction" if "val" in lacking else ""
        raise DataError(f"{root} has no {lacking[0]} records. Give load_records some{remedy}.")

    reader, indexes, problems = ImageReader({f"{root}{os.sep}": read}), {}, []
    needed = {"train" if held_out and split == "val" else split for split in wanted}
    for split in filter(records.__contains__, SPLITS):
        if split in needed or (split == "test" and "train" in needed):  # Its copies are not trained on.
            index = Index.from_records(
                classes, (_valid(each, classes) for each in records[split]), None, skeleton
            )
            index = replace(index, files=Strings.pack(f"{root}{os.sep}{name}" for name in index.names))
            indexes[split], found = _checked(index, split, root, reader, version)
            problems += [problem._replace(split=split) for problem in found if split in needed]
    if held_out and "train" in indexes:
        indexes["train"], indexes["val"] = hold_out(indexes["train"], val_fraction)
    chosen = {split: indexes[split] for split in SPLITS if split in wanted}
    if is_whole:
        labelled = [index for index in chosen.values() if len(index.boxes)]
        chosen = {"all": join_indexes(labelled or [*chosen.values()])}
    reserved = None if "test" in wanted else indexes.get("test")
    names = tuple(dict.fromkeys(classes))
    return Dataset("Custom", root, names, chosen, tuple(problems), held_out, reserved=reserved)


def _valid(record: Record, classes: Sequence[str]) -> Record:
    """Refuse what packing would misread. Faults in the values are for `check`."""
    if not isinstance(record, Record):
        raise DataError(f"load_records takes a Record for each image, not a {type(record).__name__}.")
    try:
        boxes, labels = np.asarray(record.boxes, np.float64), np.asarray(record.labels)
    except (TypeError, ValueError):
        raise DataError(
            f"{record.path}: its boxes must be rows of four numbers, with a label each."
        ) from None
    if (boxes.size and boxes.shape[-1:] != (4,)) or (labels.ndim and labels.shape != (boxes.size // 4,)):
        raise DataError(
            f"{record.path}: its boxes are {boxes.shape} and its labels {labels.shape}, but they must be (n, 4) as "
            "x1, y1, x2, y2, and (n,)."
        )
    if wrong := [label for label in labels.ravel().tolist() if label not in range(len(classes))]:
        raise DataError(
            f"{record.path} has the label {wrong[0]!r}, but a label is a position in the classes, from 0 to "
            f"{len(classes) - 1}."
        )
    return record


def _checked(index: Index, split: str, root: Path, reader: ImageReader, version: str | None) -> Checked:
    headers, digests = _inspect(list(index.files), reader, version)
    draft = Draft(replace(index, reader=reader, digests=Strings.pack(digests)), [str(root)] * len(index), [])
    lost = {i: fault for i, fault in enumerate(headers) if isinstance(fault, str)}
    lost |= settle_headers(
        draft, {i: header for i, header in enumerate(headers) if isinstance(header, Header)}
    )
    if lost and (split != "train" or not may_lose(len(lost), len(index))):
        raise MissingImages(
            f"{len(lost):,} of the {len(index):,} {split} images of {root} cannot be read: "
            f"{some_of(lost.values(), 3)}. Mend them or `read`, or leave out their records."
        )
    draft.problems += [Problem(Kind.UNREADABLE_IMAGE, str(root), fault) for fault in lost.values()]
    draft = check(draft.without(lost))
    if split == "train" and draft.index.crowd.all():
        raise DataError(
            f"The {len(index):,} train records of {root} have no usable boxes. Give x1, y1, x2, y2 in pixels."
        )
    return with_distinct_ids(draft.index), draft.problems


def _inspect(
    files: Sequence[str], reader: ImageReader, version: str | None
) -> tuple[list[Header | str], list[str]]:
    """Return each image's header, or what is wrong with it, and each one's digest."""

    def describe(file: str) -> str:
        try:
            content = reader(file)
            return json.dumps([digest_of(content), astuple(EncodedImage(Path(file), content).header)])
        except UnreadableImage as error:
            return json.dumps(["", str(error).rstrip(".")])

    def describe_all() -> list[str]:
        described = []
        with progress("Reading images", len(files)) as advance:
            for file in files:
                described.append(describe(file))
                advance(1)
        return described

    if version is None:
        rows = [*map(json.loads, describe_all())]
    else:
        stored = map(json.loads, cached_strings(f"{files} {version} headers", lambda: (describe_all(), [])))
        # A failure may have been the network's, so it is not believed.
        rows = [
            row if row[0] else json.loads(describe(file)) for file, row in zip(files, stored, strict=True)
        ]
    return [Header(*found) if digest else found for digest, found in rows], [digest for digest, _ in rows]
