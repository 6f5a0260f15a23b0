"""A custom dataset as an index. Its `pull_item` gives the boxes once, and the pixels whenever they are needed."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from detector.compat import aliases
from detector.compat.file import running
from detector.datasets import Index, Record
from detector.datasets.checks import check
from detector.datasets.discovery.draft import Draft
from detector.datasets.discovery.pairing import with_distinct_ids
from detector.datasets.images.decode import UnreadableImage
from detector.datasets.images.store import same_shape
from detector.datasets.index import Id
from detector.datasets.index_cache import Checked
from detector.errors import DataError, SettingError, UsageError
from detector.exp.loading import run_file
from detector.images import Image
from detector.progress import progress

_PULLED_TWICE = 24


def adapt(dataset: Any, split: str, path: Path, num_classes: int) -> Checked:
    """Read a custom dataset into a checked index, and return it with the problems found.

    `path` is the experiment file, which a spawned worker must run to know the dataset's class.
    """
    name, records = type(dataset).__name__, []
    with progress(f"Reading {name}", len(dataset)) as advance:
        for i in range(len(dataset)):
            records.append(_record(dataset, i))
            advance(1)
    for i in range(_PULLED_TWICE if records else 0):
        first, again = records[i % len(records)], _record(dataset, i % len(records))
        if not np.array_equal(first.boxes, again.boxes, equal_nan=True):
            raise DataError(
                f"{first.path} has other boxes at each pull_item. Augment with the settings instead, and "
                "return a copy of the labels."
            )
    classes = _class_names(dataset, num_classes)
    for record in records:
        if wrong := {*np.ravel(record.labels).tolist()}.difference(range(len(classes))):
            raise DataError(
                f"{record.path} has the class {min(wrong):g}, but they run from 0 to {len(classes) - 1}."
            )
    ids = [_image_id(each) for each in getattr(dataset, "class_ids", ())]
    index = Index.from_records(classes, records, ids if len(ids) == len(classes) else None)
    draft = check(Draft(index, [name] * len(index), []))
    if split != "test" and not len(draft.index.boxes):
        raise DataError(f"{name} gives no usable boxes for {split} in its {len(index):,} images.")
    return replace(with_distinct_ids(draft.index), reader=_Reader(dataset, path)), draft.problems


@dataclass(frozen=True)
class _Reader:
    dataset: Any
    path: Path

    def __call__(self, name: str) -> Image:
        try:
            with running(self.path):
                return _pull(self.dataset, int(name.rpartition("[")[2].rstrip("]")))[0]
        except UsageError as error:
            raise UnreadableImage(f"{name}: {error}") from None

    def __reduce__(self) -> tuple[Callable[[bytes, Path], "_Reader"], tuple[bytes, Path]]:
        try:
            return _revive, (pickle.dumps(self.dataset), self.path.resolve())
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise SettingError(
                f"{self.path}: {type(self.dataset).__name__} cannot be sent to a spawned worker ({error}). "
                "Define it at the top level of a file, or set data_num_workers=0."
            ) from None


def _revive(dataset: bytes, path: Path) -> _Reader:
    aliases.install()
    run_file(path)
    return _Reader(pickle.loads(dataset), path)


def _pull(dataset: Any, i: int) -> tuple[Image, Any, Any, Any]:
    item, name = dataset.pull_item(i), f"{type(dataset).__name__}.pull_item({i})"
    if not isinstance(item, tuple | list) or len(item) != 4:
        raise DataError(f"{name} must give four things: the image, its boxes, its size and its id.")
    image = item[0]
    is_uint8 = isinstance(image, np.ndarray) and image.dtype == np.uint8
    if not is_uint8 or image.shape[2:] != (3,) or not image.size:
        found = f"{image.dtype} {image.shape}" if hasattr(image, "dtype") else type(image).__name__
        raise DataError(f"{name} must give a BGR image as uint8 (height, width, 3), but gave {found}.")
    return np.ascontiguousarray(image), item[1], item[2], item[3]


def _record(dataset: Any, i: int) -> Record:
    image, labels, info, image_id = _pull(dataset, i)
    name, rows = f"{type(dataset).__name__}[{i}]", np.array(labels, np.float64)
    rows = rows if rows.size else np.empty((0, 5))
    if rows.ndim != 2 or rows.shape[1] < 5:
        raise DataError(
            f"{name} must have its boxes as rows of x1, y1, x2, y2, class, not in the shape {rows.shape}."
        )
    # Since 0.2, `pull_item` shrinks the image and its boxes, and `info` keeps the size that results refer to.
    size = height, width = image.shape[:2]
    stated = tuple(info[:2]) if isinstance(info, Sequence | np.ndarray) else ()
    is_size = len(stated) == 2 and all(isinstance(side, int | np.integer) and side > 0 for side in stated)
    if is_size and same_shape(stated, size):
        size = int(stated[0]), int(stated[1])
    boxes = rows[:, :4] * np.tile([size[1] / width, size[0] / height], 2)
    return Record(name, size, boxes, rows[:, 4], _image_id(image_id) if np.size(image_id) == 1 else i)


def _image_id(value: Any) -> Id:
    plain = np.ravel(value).tolist()[0]
    return plain if isinstance(plain, int) else str(plain)


def _class_names(dataset: Any, num_classes: int) -> list[str]:
    for attribute in ("_classes", "classes", "class_names"):
        if isinstance(names := getattr(dataset, attribute, None), tuple | list) and names:
            return [str(name) for name in names]
    return [str(label) for label in range(num_classes)]
