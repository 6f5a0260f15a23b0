"""One split's annotations, packed into flat arrays.

A forked worker copies every page on which it touches a Python object, so an index holds none per image.
"""

from __future__ import annotations

import hashlib
import json
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detector.boxes import area
from detector.datasets.problems import Problem
from detector.datasets.spelling import common_spellings, spelled_as
from detector.errors import DataError
from detector.images import Image, Size
from detector.objects import Objects
from detector.polygons import Polygons
from detector.ragged import gather, offsets_of, owners_of, span
from detector.standalone import PixelRange
from detector.tasks import BOXES, Skeleton, Task, task_named
from detector.tasks.keypoints import SHARE_OF_BOX

Id = int | str
"""An image's or a category's id, as its annotation file writes it."""

_BOX_COLUMNS = ("boxes", "labels", "areas", "crowd", "difficult")
_SHAPE_COLUMNS = ("outlines", "keypoints")


@dataclass(frozen=True, eq=False)
class Strings:
    """A list of strings in two arrays."""

    data: NDArray[np.uint8]
    offsets: NDArray[np.int64]

    @classmethod
    def pack(cls, strings: Iterable[str]) -> Strings:
        """Pack strings as UTF-8 bytes, with (strings + 1,) offsets into them."""
        encoded = [string.encode(errors="surrogatepass") for string in strings]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets_of([len(item) for item in encoded]))

    def __getitem__(self, i: int) -> str:
        return self.data[span(self.offsets, i)].tobytes().decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        data = self.data.tobytes()
        return (data[a:b].decode(errors="surrogatepass") for a, b in pairwise(self.offsets.tolist()))

    def select(self, indices: NDArray[np.int64]) -> Strings:
        """Return the strings at `indices`, in that order."""
        rows, offsets = gather(self.offsets, indices)
        return Strings(self.data[rows], offsets)


@dataclass(frozen=True)
class Record:
    """One image and its boxes, from which to build an `Index`."""

    path: str | Path
    """Its file, or for `load_records` any name."""
    size: Size | None
    """Height and width. With None, `load_records` takes the image's own."""
    boxes: ArrayLike = ()
    """(n, 4): x1, y1, x2, y2."""
    labels: ArrayLike = ()
    """(n,): positions in the list of classes. `crowd`, `difficult` and `areas` are (n,) or one for all."""
    image_id: Id | None = None
    """The image's position when left out."""
    crowd: ArrayLike = False
    difficult: ArrayLike = False
    areas: ArrayLike = np.nan
    """When left out, that of the outline, or else of the box."""
    outlines: Polygons | Sequence[Sequence[ArrayLike]] | None = None
    """Each object's polygons, as (points, 2) or flat: its mask's parts, its rotated box's corners, or none."""
    keypoints: ArrayLike | None = None
    """(n, points, 3): x, y and COCO's visibility, which is 0 for a point that is not labelled."""

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | Path | int | np.integer | os.PathLike):
            raise DataError(
                f"A Record's path names an image, and cannot be {type(self.path).__name__}. For images that are "
                "not files, give load_records a function that takes such a name and returns the bytes or pixels."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Index:
    """The images and boxes of one split. Image `i` owns the box rows `offsets[i]:offsets[i + 1]`."""

    classes: tuple[str, ...]
    category_ids: tuple[Id, ...]
    """What this split's file calls each class."""

    names: Strings
    """What the annotations call each image."""
    files: Strings
    """Where each image was found."""
    ids: Strings
    id_is_number: NDArray[np.bool_]
    sizes: NDArray[np.int32]
    """(images, 2): height and width, as the labels see the image."""
    apply_exif: NDArray[np.bool_]
    """Whether the decoder must turn the image as its EXIF orientation says."""
    offsets: NDArray[np.int64]

    boxes: NDArray[np.float64]
    """(boxes, 4): x1, y1, x2, y2 as written, not clipped."""
    labels: NDArray[np.int32]
    """(boxes,): positions in `classes`. The next three are (boxes,) too."""
    areas: NDArray[np.float64]
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]

    outlines: Polygons | None = None
    """Each box's mask or rotated box, if any of them has one and they were asked for."""
    keypoints: NDArray[np.float64] | None = None
    """(boxes, points, 3) as in `Record`, likewise."""
    skeleton: Skeleton | None = None
    """What those points are."""
    task: Task = BOXES
    """What `objects` gives, and what is scored. `for_task` sets it."""

    reader: Callable[[str], Image | bytes] | None = None
    """For images that come from code: the bytes or BGR pixels of an entry of `files`, the same at every call."""
    pixel_range: PixelRange | None = None
    """How its images of more than 8 bits are scaled. With None, an `ImageStore` chooses one range for them."""
    digests: Strings | None = None
    """Those of the bytes that `reader` gives, which tell caches when these change. Empty for a file among them."""

    @classmethod
    def from_records(
        cls,
        classes: Sequence[str],
        records: Iterable[Record],
        category_ids: Sequence[Id] | None = None,
        skeleton: Skeleton | None = None,
    ) -> Index:
        """Pack records as they are: nothing is checked or repaired. Without a `skeleton`, keypoints are numbered."""
        records = list(records)
        boxes = [np.asarray(record.boxes, np.float64).reshape(-1, 4) for record in records]
        offsets = offsets_of([len(rows) for rows in boxes])

        def column(field: str, dtype: type) -> NDArray[Any]:
            values: NDArray[Any] = np.empty(offsets[-1], dtype)
            for record, (start, stop) in zip(records, pairwise(offsets.tolist()), strict=True):
                values[start:stop] = getattr(record, field)
            return values

        counts = np.diff(offsets).tolist()
        keypoints = _joined_keypoints([record.keypoints for record in records], counts, skeleton)
        return cls.from_columns(
            classes,
            range(len(classes)) if category_ids is None else category_ids,
            names=[str(record.path) for record in records],
            ids=[i if record.image_id is None else record.image_id for i, record in enumerate(records)],
            sizes=[(0, 0) if record.size is None else record.size for record in records],
            owners=owners_of(offsets),
            boxes=np.concatenate([np.empty((0, 4)), *boxes]),
            labels=column("labels", np.int32),
            areas=column("areas", np.float64),
            crowd=column("crowd", np.bool_),
            difficult=column("difficult", np.bool_),
            outlines=_joined_outlines([record.outlines for record in records], counts),
            keypoints=keypoints,
            skeleton=None if keypoints is None else skeleton or Skeleton.of(keypoints.shape[1]),
        )

    @classmethod
    def from_columns(
        cls,
        classes: Sequence[str],
        category_ids: Sequence[Id],
        *,
        names: Sequence[str],
        ids: Sequence[Id],
        sizes: ArrayLike,
        owners: NDArray[np.int64],
        boxes: NDArray[np.float64],
        labels: NDArray[np.int32],
        areas: NDArray[np.float64],
        crowd: NDArray[np.bool_],
        difficult: NDArray[np.bool_],
        outlines: Polygons | None = None,
        keypoints: NDArray[np.float64] | None = None,
        skeleton: Skeleton | None = None,
    ) -> Index:
        """Pack boxes that are given in any order.

        `names`, `ids` and the (images, 2) `sizes` have a row for each image. The other arrays have one for
        each of the (boxes, 4) corners, and `owners` holds its image, or -1 to leave it out.
        """
        # A stable argsort, as one plain sort of owner and row together: several times faster on millions.
        order = np.sort(owners << 32 | np.arange(len(owners)))[np.count_nonzero(owners < 0) :] & (2**32 - 1)
        boxes, areas, packed_names = boxes[order], areas[order], Strings.pack(names)
        outlines = None if outlines is None else outlines[order]
        unstated = box_areas(boxes) * (1 if keypoints is None else SHARE_OF_BOX)
        if outlines is not None and not (areas > 0).all():
            unstated = np.where(outlines.counts() > 0, outlines.areas(), unstated)
        return cls(
            classes=tuple(classes),
            category_ids=tuple(category_ids),
            names=packed_names,
            files=packed_names,
            ids=Strings.pack(map(str, ids)),
            id_is_number=np.array([not isinstance(image_id, str) for image_id in ids], np.bool_),
            sizes=np.array(sizes, np.int32).reshape(-1, 2),
            apply_exif=np.ones(len(names), np.bool_),
            offsets=offsets_of(np.bincount(owners[order], minlength=len(names))),
            boxes=boxes,
            labels=labels[order],
            areas=np.where(np.isfinite(areas) & (areas > 0), areas, unstated),
            crowd=crowd[order],
            difficult=difficult[order],
            outlines=outlines,
            keypoints=None if keypoints is None else keypoints[order],
            skeleton=skeleton,
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"Index({len(self):,} images, {len(self.boxes):,} boxes, {len(self.classes):,} classes)"

    def path(self, i: int) -> Path:
        """Return the file of image `i`."""
        return Path(self.files[i])

    def is_file(self, i: int) -> bool:
        """Tell whether image `i` is on disk, and not for `reader` to give."""
        return self.reader is None or (self.digests is not None and not self.digests[i])

    @property
    def is_cacheable(self) -> bool:
        """Whether a change of any image would show: in its file's times, or in its digest."""
        return self.reader is None or self.digests is not None

    def image_id(self, i: int) -> Id:
        """Return the id of image `i`, as a number if its annotation file has it so."""
        return int(self.ids[i]) if self.id_is_number[i] else self.ids[i]

    def rows(self, i: int) -> slice:
        """Return where the boxes of image `i` lie in the box arrays."""
        return span(self.offsets, i)

    def owners(self) -> NDArray[np.int64]:
        """Return the image of every box, as (boxes,) positions."""
        return owners_of(self.offsets)

    def objects(self, i: int) -> Objects:
        """Return the ground truth that image `i` is trained on: clipped to the image, and without crowds."""
        rows = self.rows(i)
        single = ~self.crowd[rows]
        height, width = self.sizes[i].tolist()
        boxes = np.minimum(np.maximum(self.boxes[rows][single], 0), (width, height, width, height))
        labels, shapes = self.labels[rows][single].astype(np.int64), self.task.shapes(self, rows)
        return Objects(
            boxes.astype(np.float32),
            labels,
            shapes=None if shapes is None else shapes[single],
            task=self.task,
        )

    def for_task(self, task: Task) -> Index:
        """Return it with the shapes that this task learns, and no others. Keypoints take the order of its skeleton.

        Raises `DataError` if they are of another skeleton.
        """
        index = self if task.skeleton is None else self._with_skeleton(task.skeleton)
        return replace(index, task=task, **task.columns(index))

    def targets(self, i: int) -> tuple[NDArray[np.floating], NDArray[np.int64]]:
        """Return the (n, 4) corners and the (n,) labels of `objects`."""
        objects = self.objects(i)
        return objects.boxes, objects.labels

    def select(self, indices: ArrayLike) -> Index:
        """Return an index of the images at `indices` (positions or a mask), in that order."""
        chosen = np.asarray(indices)
        images = np.arange(len(self))[chosen if chosen.size else slice(0)]
        rows, offsets = gather(self.offsets, images)
        return replace(
            self._with_rows(rows, offsets),
            names=self.names.select(images),
            files=self.files.select(images),
            digests=None if self.digests is None else self.digests.select(images),
            ids=self.ids.select(images),
            id_is_number=self.id_is_number[images],
            sizes=self.sizes[images],
            apply_exif=self.apply_exif[images],
        )

    def keep_boxes(self, mask: NDArray[np.bool_]) -> Index:
        """Return the same images with only the boxes in the (boxes,) `mask`."""
        return self if mask.all() else self._with_rows(np.flatnonzero(mask), offsets_of(mask)[self.offsets])

    def with_boxes_of(self, other: Index) -> Index:
        """Return the same images, each with the boxes that it has in `other` after its own."""
        both = join_indexes([self, other])
        owners = both.owners() % len(self)
        offsets = offsets_of(np.bincount(owners, minlength=len(self)))
        rows = both._with_rows(np.argsort(owners, kind="stable"), offsets)
        columns = {name: getattr(rows, name) for name in (*_BOX_COLUMNS, *_SHAPE_COLUMNS, "offsets")}
        return replace(both.select(np.arange(len(self))), **columns)

    def with_classes(self, names: Sequence[str]) -> Index:
        """Relabel by name. Boxes of classes outside `names` are left out; new classes get unused ids."""
        if tuple(names) == self.classes:
            return self
        position = {name: label for label, name in enumerate(names)}
        own = spelled_as(self.classes, names)
        labels = np.array([position.get(name, -1) for name in own], np.int32)[self.labels]
        own_id = dict(zip(own[::-1], self.category_ids[::-1], strict=True))  # the first one wins
        unused = count(1 + max((int(i) for i in self.category_ids if str(i).isdecimal()), default=-1))
        category_ids = tuple(own_id[name] if name in own_id else next(unused) for name in names)
        relabelled = replace(self, classes=tuple(names), category_ids=category_ids, labels=labels)
        return relabelled.keep_boxes(labels >= 0)

    def fingerprint(self) -> str:
        """Return a hash of all that training sees, which is the same wherever the dataset's folder is."""
        file_names = [base_name(file) for file in self.files]
        digest = hashlib.sha256(json.dumps([self.classes, file_names]).encode())
        for array in (self.sizes, self.apply_exif, self.offsets, self.boxes, self.labels, self.crowd):
            digest.update(array.tobytes())
        for shapes in (self.keypoints, self.outlines and self.outlines.points):
            if isinstance(shapes, np.ndarray):
                digest.update(np.ascontiguousarray(shapes).data)
        if self.digests is not None:
            digest.update(self.digests.data.tobytes())
        return digest.hexdigest()[:16]

    def _with_rows(self, rows: NDArray[np.int64], offsets: NDArray[np.int64]) -> Index:
        columns = {name: getattr(self, name) for name in (*_BOX_COLUMNS, *_SHAPE_COLUMNS)}
        return replace(
            self, offsets=offsets, **{name: each[rows] for name, each in columns.items() if each is not None}
        )

    def _with_skeleton(self, skeleton: Skeleton) -> Index:
        keypoints = np.zeros((len(self.boxes), len(skeleton), 3))
        if self.skeleton:
            keypoints[:, self.skeleton.places_in(skeleton.names)] = self.keypoints
        return replace(self, keypoints=keypoints, skeleton=skeleton)


@dataclass(frozen=True)
class Dataset:
    """The checked splits of one dataset, which share their classes."""

    layout: str
    """The name of its format, such as COCO or YOLO."""
    root: Path
    classes: tuple[str, ...]
    splits: dict[str, Index]
    """Those of train, val and test that were asked for, or "all". Each has the dataset's classes."""
    problems: tuple[Problem, ...] = ()
    held_out: bool = False
    """Whether val, or some of it, was taken out of train; or in "all", whether training images were left out."""
    parts: tuple[Dataset, ...] = ()
    """The folders that it was joined from, as they were read."""
    reserved: Index | None = None
    """The test split, if train was asked for without it. A run does not train on copies of its images."""
    near_duplicates: frozenset[str] = frozenset()
    """The files of the scored images that are near-duplicates of a run's training images."""
    fold: tuple[int, ...] = ()
    """Which fold val is, and of how many, if train and val were dealt out anew."""

    def scored_split(self, asked: str) -> str:
        """Return the split to score: the one asked for, or "all" for a folder that was read whole in its place."""
        return asked if asked in self.splits else "all"

    def held_out_files(self) -> list[str]:
        """Return the validation images that were taken out of train."""
        folders = self.parts or (self,)
        return [file for folder in folders if folder.held_out for file in folder.splits["val"].files]


def order_classes(declared: Sequence[str], found: Iterable[str]) -> list[str]:
    """Return the declared classes, then the others alphabetically, with numbers first and 2 before 10."""
    rest = sorted(set(found), key=lambda name: (len(name) if name.isdecimal() else math.inf, name))
    return list(dict.fromkeys([*declared, *rest]))


def join_classes(lists: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Return the classes of several splits or datasets, matched by name, in order of appearance."""
    return tuple(dict.fromkeys(common_spellings(lists).values()))


def join_skeletons(indexes: Iterable[Index]) -> Skeleton | None:
    """Return the keypoints of several splits or datasets, matched by name, if any has some."""
    skeletons = [*dict.fromkeys(index.skeleton for index in indexes if index.skeleton)]
    return Skeleton.join(skeletons) if skeletons[1:] else next(iter(skeletons), None)


def join_indexes(indexes: Sequence[Index]) -> Index:
    """Join indexes of any folders and formats into one, in the order given.

    Classes are matched by name. The category ids are the first index's. An image keeps its id unless an earlier one
    has it: then id 7 of `indexes[2]` becomes "2/7".
    """
    classes = join_classes(index.classes for index in indexes)
    parts = [index.with_classes(classes) for index in indexes]
    ids: dict[str, bool] = {}
    for position, part in enumerate(parts):
        for image_id, is_number in zip(part.ids, part.id_is_number.tolist(), strict=True):
            while image_id in ids:
                image_id, is_number = f"{position}/{image_id}", False
            ids[image_id] = is_number
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("sizes", "apply_exif", *_BOX_COLUMNS)
    }
    columns["outlines"] = _joined_outlines(
        [part.outlines for part in parts], [len(part.boxes) for part in parts]
    )
    if skeleton := join_skeletons(parts):
        keypoints: list[Any] = [part._with_skeleton(skeleton).keypoints for part in parts]
        columns |= {"keypoints": np.concatenate(keypoints), "skeleton": skeleton}
        columns["task"] = task_named(parts[0].task.name, skeleton)
    return replace(
        parts[0],
        names=Strings.pack(name for part in parts for name in part.names),
        files=Strings.pack(file for part in parts for file in part.files),
        ids=Strings.pack(ids),
        id_is_number=np.array(list(ids.values()), np.bool_),
        offsets=offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
        **columns,
        **_joined_readers(parts),
    )


def _joined_readers(indexes: Sequence[Index]) -> dict[str, Any]:
    readers = [*dict.fromkeys(index.reader for index in indexes)]
    if not all(index.is_cacheable for index in indexes):
        if len(readers) > 1:
            raise DataError("Images that come from code cannot be joined with others. Mix them as sources.")
        return {}
    if not any(readers):
        return {}
    digests = (digest for index in indexes for digest in index.digests or [""] * len(index))
    return {"reader": reduce(operator.or_, filter(None, readers)), "digests": Strings.pack(digests)}


def base_name(path: str) -> str:
    """Return the last part of a path from any operating system."""
    return path.replace("\\", "/").rpartition("/")[2]


def box_areas(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (n,) areas of (n, 4) corners, without warnings about those that are not finite."""
    with np.errstate(invalid="ignore", over="ignore"):  # Unchecked boxes may hold anything.
        return area(boxes)


def to_xywh(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert (n, 4) corners to COCO's x, y, width, height."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def _joined_outlines(parts: Sequence[Any], counts: Sequence[int]) -> Polygons | None:
    """Join the outlines of so many objects each, in any form that a `Record` has."""
    if all(part is None for part in parts):
        return None
    packed = []
    for part, objects in zip(parts, counts, strict=True):
        if part is not None and len(part) != objects:
            raise DataError(
                f"An image has {objects} boxes but {len(part)} outlines. Give [] for a box without one."
            )
        if isinstance(part, Polygons):
            packed.append(part)
        else:
            packed.append(Polygons.none(objects) if part is None else Polygons.pack(part).clockwise())
    return Polygons.join(packed)


def _joined_keypoints(
    parts: Sequence[ArrayLike | None], counts: Sequence[int], skeleton: Skeleton | None
) -> NDArray[np.float64] | None:
    given = {
        i: np.asarray(part, np.float64) for i, part in enumerate(parts) if part is not None and counts[i]
    }
    if not given and skeleton is None:
        return None
    points = len(skeleton) if skeleton else max(each.size // (3 * counts[i]) for i, each in given.items())
    for i, each in given.items():
        if each.shape != (counts[i], points, 3):
            raise DataError(f"The keypoints of image {i} are {each.shape}, not {(counts[i], points, 3)}.")
    return np.concatenate(
        [np.empty((0, points, 3)), *(given.get(i, np.zeros((n, points, 3))) for i, n in enumerate(counts))]
    )
