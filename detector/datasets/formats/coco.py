"""COCO JSON. Only the fields that matter are decoded, which is what makes large files quick."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from detector.boxes import to_centres
from detector.datasets.discovery.draft import Draft, FileReader
from detector.datasets.discovery.signatures import refuse_unread_format
from detector.datasets.formats.coco_shapes import (
    declared_skeleton,
    keypoint_fields,
    read_keypoints,
    read_outlines,
    segmentation_of,
    skeleton_fields,
    values_of,
)
from detector.datasets.formats.output import OutputSplit
from detector.datasets.formats.records import marks
from detector.datasets.index import Dataset, Id, Index, to_xywh
from detector.datasets.parsing import class_name, near_miss, peek, read_json, stated_side
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of
from detector.files import write_json
from detector.polygons import Polygons
from detector.standalone import rotated_corners
from detector.tasks import Skeleton
from detector.tasks.rotated import are_rectangles

_T = TypeVar("_T")
_Record = TypeVar("_Record", "_Image", "_Category")
_WrittenId = int | float | str
_NO_BOX = (np.nan,) * 4
_SAMPLE_BYTES = 2**16
_SHAPES = (
    re.compile(rb'"segmentation"\s*:\s*(\[\s*\[\s*\d|\{)'),
    re.compile(rb'"keypoints"\s*:\s*\[\s*\d'),
)


class _Category(Struct):
    id: _WrittenId
    name: str | int
    supercategory: Any = None
    keypoints: Any = None
    skeleton: Any = None
    flip_idx: Any = None


class _Image(Struct, gc=False):
    id: _WrittenId
    file_name: str | None = None
    coco_url: str | None = None  # All that LVIS says about the file.
    height: float | str | None = None
    width: float | str | None = None


class _Annotation(Struct, gc=False):
    image_id: _WrittenId
    category_id: _WrittenId
    bbox: tuple[float | None, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    difficult: bool | float | None = None
    ignore: bool | float | None = None
    attributes: Any = None  # CVAT's.


class _Declarations(Struct):
    categories: list[_Category] = []


class _Document(Struct):
    images: list[_Image]
    categories: list[_Category] = []
    annotations: list[_Annotation] | None = None


class CocoReader(FileReader):
    """Reads one COCO file."""

    def read_classes(self) -> Draft:
        """Read the categories, and where possible skip the images and annotations."""
        categories = self._ranked(self._parse(_Declarations).categories)
        if _parent(categories):  # Only the annotations tell whether a parent is used.
            return self.read()
        return self.draft(Index.from_records([_name(category) for category in categories], []), [])

    def read(self) -> Draft:
        """Read the file's images and boxes. Classes are in the order of their category ids."""
        document, problems = self._parse(_Document), list[Problem]()
        if document.annotations is None and (hint := near_miss(self.file, "annotations")):
            raise DataError(f"{self.file} has no annotations.{hint} Rename it.")
        annotations = document.annotations or []
        images = self._distinct(document.images, _file_name)
        categories, labels = self._classify(document.categories, annotations, problems)
        owners = _look_up([annotation.image_id for annotation in annotations], [image.id for image in images])
        for image_id, times in Counter(annotations[i].image_id for i in np.flatnonzero(owners < 0)).items():
            problems.append(Problem(Kind.ORPHAN_BOX, self.location, f"image_id {image_id!r}", times))
        # These are few, so one pass over a million annotations serves for all that they say.
        marked = {
            i: a for i, a in enumerate(annotations) if a.iscrowd or a.difficult or a.ignore or a.attributes
        }
        sizes = np.array([(stated_side(each.height), stated_side(each.width)) for each in images], np.int32)
        boxes, outlines = self._boxes_and_outlines(annotations, marked, owners, sizes, problems)
        keypoints, skeleton = None, None
        if self.wants_keypoints:
            keypoints, skeleton = read_keypoints(self.file, [*map(self._skeleton, categories)], labels)
        crowd, difficult = self._marks(marked, labels, owners, problems)
        areas = np.array([annotation.area for annotation in annotations], np.float64)
        del document, annotations  # Sorting COCO's outlines needs their room.
        index = Index.from_columns(
            [_name(category) for category in categories],
            [_plain(category.id) for category in categories],
            names=[_file_name(image) for image in images],
            ids=[_plain(image.id) for image in images],
            sizes=sizes,
            owners=owners,
            boxes=boxes,
            labels=labels,
            areas=areas,
            crowd=crowd,
            difficult=difficult,
            outlines=outlines,
            keypoints=keypoints,
            skeleton=skeleton,
        )
        self._refuse_corners(index, problems)
        problems += self.unused(*_holds_shapes(self.file))
        is_unnamed = bool(images) and not (images[0].file_name or images[0].coco_url)
        hint = near_miss(self.file, "file_name") if is_unnamed else ""
        return replace(self.draft(index, problems), written_with_sides=True, hint=hint)

    def _parse(self, schema: type[_T]) -> _T:
        try:
            return read_json(self.file, schema, "COCO")
        except DataError:
            refuse_unread_format(self.file)
            if peek(self.file).startswith("["):
                raise DataError(
                    f"{self.file} holds a list, like a results file. "
                    "COCO annotations are an object with images, annotations and categories."
                ) from None
            raise

    def _marks(
        self,
        marked: Mapping[int, _Annotation],
        labels: NDArray[np.int32],
        owners: NDArray[np.int64],
        problems: list[Problem],
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return which annotations are crowds and which difficult, and report crowds that may be one object."""
        crowd, difficult, ignored = (np.zeros(len(labels), np.bool_) for _ in range(3))
        for i, annotation in marked.items():
            crowd[i], difficult[i], ignored[i] = annotation.iscrowd, annotation.difficult, annotation.ignore
        difficult |= ignored & ~crowd
        # Real crowds are rare in their class. CVAT's files also show by their attributes.
        is_usual = 2 * np.bincount(labels, crowd) > np.bincount(labels)
        crowds = np.flatnonzero(crowd & ~difficult & (owners >= 0)).tolist()
        suspects = [i for i in crowds if is_usual[labels[i]] or marked[i].attributes]
        is_mask = (
            [isinstance(each, dict) for each in values_of(self.file, "segmentation")] if suspects else []
        )
        masks = [i for i in suspects if is_mask[i]]
        # CVAT marks every mask so, and has an attribute for a true crowd.
        if single := [
            i for i in masks if isinstance(own := marked[i].attributes, dict) and "occluded" in own
        ]:
            crowd[single] = False
            problems.append(
                Problem(Kind.CVAT_MASK, self.location, f"annotations[{single[0]}] first", len(single))
            )
        if masks := [i for i in masks if crowd[i]]:
            problems.append(
                Problem(Kind.MASK_CROWD, self.location, f"annotations[{masks[0]}] first", len(masks))
            )
        crowd |= ignored
        for i, annotation in marked.items():
            if isinstance(annotation.attributes, dict):
                is_crowd, is_difficult = marks(annotation.attributes)
                crowd[i] |= is_crowd
                difficult[i] |= is_difficult
        return crowd, difficult

    def _skeleton(self, category: _Category) -> Skeleton | None:
        where = f"{self.file}, category {_name(category)!r}"
        return declared_skeleton(category.keypoints, category.skeleton, category.flip_idx, where)

    def _distinct(self, records: list[_Record], name: Callable[[_Record], str]) -> list[_Record]:
        """Drop the images or categories that repeat another. Two that differ may not share an id."""
        first: dict[str, _Record] = {}
        for record in records:
            other = first.setdefault(_key(record.id), record)
            if other is not record and name(other) != name(record):
                raise DataError(
                    f"{self.file}: {name(other)!r} and {name(record)!r} share the id {record.id!r}, "
                    "so its boxes could belong to either. Give each its own id."
                )
        return list(first.values())

    def _ranked(self, categories: list[_Category]) -> list[_Category]:
        """Sort categories by id: as numbers if all are, else as text."""
        categories = self._distinct(categories, _name)
        try:
            return sorted(categories, key=lambda category: int(_key(category.id)))
        except ValueError:
            return sorted(categories, key=lambda category: _key(category.id))

    def _classify(
        self, declared: list[_Category], annotations: list[_Annotation], problems: list[Problem]
    ) -> tuple[list[_Category], NDArray[np.int32]]:
        categories = self._ranked(declared)
        written = [annotation.category_id for annotation in annotations]
        used = {_key(category_id) for category_id in set(written)}
        if (parent := _parent(categories)) and _key(parent.id) not in used:
            categories.remove(parent)
            problems.append(Problem(Kind.PARENT_CLASS, self.location, _name(parent)))
        labels = _look_up(written, [category.id for category in categories])
        if (labels < 0).any():
            known = {_key(category.id): category.name for category in categories}
            raise DataError(
                f"{self.file}: annotations[{labels.argmin()}] and others use undeclared category ids "
                f"({some_of(sorted(used - set(known)))}). The file declares "
                f"{some_of(f'{key}: {name!r}' for key, name in known.items()) or 'none'}. "
                "Add them to its categories, or correct the annotations."
                + ("" if known else near_miss(self.file, "categories"))
            )
        return categories, labels.astype(np.int32)

    def _boxes_and_outlines(
        self,
        annotations: list[_Annotation],
        marked: Mapping[int, _Annotation],
        owners: NDArray[np.int64],
        sizes: NDArray[np.int32],
        problems: list[Problem],
    ) -> tuple[NDArray[np.float64], Polygons | None]:
        """Return (annotations, 4) corners, and any wanted outlines. One with neither gets the owner -1."""
        boxes, boxless = self._boxes(annotations, owners)
        outlines = Polygons.none(len(boxes))
        wanted = owners >= 0 if self.wants_outlines else boxless
        if wanted.any():
            outlines, malformed = read_outlines(self.file, sizes[owners], wanted)
            problems += [Problem(Kind.BAD_OUTLINE, self.location, f"annotations[{i}]") for i in malformed]
            own = outlines[boxless]
            boxes[boxless], owners[boxless] = own.bounds(), np.where(own.counts() > 2, owners[boxless], -1)
        for i in np.flatnonzero(boxless).tolist():
            kind = Kind.BOX_FROM_POLYGON if owners[i] >= 0 else Kind.NOT_A_BOX
            problems.append(Problem(kind, self.location, f"annotations[{i}]"))
        # CVAT writes a rotated box as it was before its rotation.
        angles = {i: angle for i, each in marked.items() if (angle := _rotation(each)) and not boxless[i]}
        if angles:
            rows = np.array([*angles])
            with np.errstate(invalid="ignore", over="ignore"):
                corners = rotated_corners(np.column_stack([to_centres(boxes[rows]), [*angles.values()]]))
            rotated = Polygons.of_corners(corners).clockwise()
            boxes[rows] = rotated.bounds()
            problems += [Problem(Kind.BOX_FROM_POLYGON, self.location, f"annotations[{i}]") for i in angles]
            sources, own = np.arange(len(boxes)), outlines[rows]
            is_box = (own.counts() == 0) | are_rectangles(own)
            sources[rows[is_box]] = len(boxes) + np.flatnonzero(is_box)
            outlines = Polygons.join([outlines, rotated])[sources]
        return boxes, outlines if self.wants_outlines and len(outlines.points) else None

    def _boxes(
        self, annotations: list[_Annotation], owners: NDArray[np.int64]
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return the (annotations, 4) corners as they are stated, and which annotations of an image state none."""
        rows = [annotation.bbox or _NO_BOX for annotation in annotations]
        if set(map(len, rows)) - {4}:
            at = next(i for i, row in enumerate(rows) if len(row) != 4)
            raise DataError(
                f"{self.file}: the bbox of annotations[{at}] has {len(rows[at])} numbers. "
                "It should be x, y, width, height."
            )
        boxes = np.fromiter(chain.from_iterable(rows), np.float64, 4 * len(rows)).reshape(-1, 4)
        with np.errstate(invalid="ignore", over="ignore"):
            boxes[:, 2:] += boxes[:, :2]
        boxless = np.isnan(boxes[:, 0]) & (owners >= 0)
        boxless[boxless] = [rows[i] is _NO_BOX for i in np.flatnonzero(boxless).tolist()]
        if rows and boxless.all() and (hint := near_miss(self.file, "bbox")):
            raise DataError(f"{self.file}: no annotation has a bbox.{hint} Rename it.")
        return boxes, boxless

    def _refuse_corners(self, index: Index, problems: list[Problem]) -> None:
        """Raise if the boxes overshoot their images as x, y, width, height, but fit as corners."""
        limits = index.sizes[index.owners(), ::-1] * 1.02
        known = np.isfinite(index.boxes).all(axis=1) & (limits > 0).all(axis=1)
        start, end, limits = index.boxes[known, :2], index.boxes[known, 2:], limits[known]
        overshoot = (end > limits).any(axis=1)
        if not overshoot.any() or overshoot.mean() < 0.2:
            return
        with np.errstate(over="ignore"):
            written = end - start
        if ((written > start) & (written <= limits)).all(axis=1).mean() < 0.98:
            return
        example = np.concatenate([start, written], axis=1)[overshoot.argmax()].round(2).tolist()
        if overshoot.sum() < 3:
            problems.append(Problem(Kind.SUSPECT_BOXES, self.location, str(example), int(overshoot.sum())))
            return
        raise DataError(
            f"{self.file}: the boxes look like corners (x1, y1, x2, y2). {overshoot.sum():,} of "
            f"{overshoot.size:,} overshoot their image, such as {example}, yet they fit as corners. "
            "Write them as COCO's x, y, width, height."
        )


def _rotation(annotation: _Annotation) -> float:
    """Return the angle in CVAT's attribute, which is in degrees and clockwise, or 0."""
    degrees = annotation.attributes.get("rotation") if isinstance(annotation.attributes, dict) else None
    return math.radians(degrees) if isinstance(degrees, int | float) and abs(degrees) < 360 else 0


def _holds_shapes(file: Path) -> list[bool]:
    """Tell whether there are outlines, and keypoints, from a few places in the file, so that its size costs nothing."""
    with file.open("rb") as stream:
        size, samples = stream.seek(0, 2), []
        for start in range(0, size, max(size // 8, _SAMPLE_BYTES)):
            stream.seek(start)
            samples.append(stream.read(_SAMPLE_BYTES))
    return [any(map(pattern.search, samples)) for pattern in _SHAPES]


def _parent(categories: list[_Category]) -> _Category | None:
    """Return the category 0, named after the project, under which Roboflow files all classes."""
    if not categories or _key(categories[0].id) != "0" or categories[0].supercategory == categories[0].name:
        return None
    parent, *others = categories
    return parent if any(child.supercategory == parent.name for child in others) else None


def _look_up(written: list[_WrittenId], ids: list[_WrittenId]) -> NDArray[np.int64]:
    """Return the position in `ids` of each written id, or -1."""
    dense = [value for value in ids if isinstance(value, int) and 0 <= value < 16 * len(ids)]
    if dense and len(dense) == len(ids) and set(map(type, written)) == {int}:
        # A dict of a million ids outgrows the processor's cache, and then each look-up slows down.
        table = np.full(max(dense) + 2, -1, np.int64)  # The last slot answers for every unknown id.
        table[dense] = np.arange(len(dense))
        with suppress(OverflowError):
            return table.take(np.array(written, np.int64).clip(-1, len(table) - 1))
    position = {_key(value): i for i, value in enumerate(ids)}
    found = {value: position.get(_key(value), -1) for value in set(written)}
    return np.fromiter(map(found.__getitem__, written), np.int64, len(written))


def _plain(value: _WrittenId) -> Id:
    if isinstance(value, float):
        return int(value) if value.is_integer() else str(value)
    return value


def _key(value: _WrittenId) -> str:
    """Return the same text for 7, 7.0 and "7", which files mix freely."""
    return str(_plain(value))


def _name(category: _Category) -> str:
    return class_name(str(category.name)) or _key(category.id)


def _file_name(image: _Image) -> str:
    return image.file_name or image.coco_url or _key(image.id)


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write `annotations/instances_<split>.json` for each split."""
    # Other formats have no ids of their own, and most tools want whole numbers from 1.
    own_ids = dataset.layout == "COCO"
    for split in splits:
        index = split.index
        category_ids = index.category_ids if own_ids else range(1, len(index.classes) + 1)
        points = skeleton_fields(index.skeleton) if index.skeleton else {}
        categories = [
            {"id": i, "name": name, **points} for i, name in zip(category_ids, index.classes, strict=True)
        ]
        boxes, areas = to_xywh(index.boxes).round(6).tolist(), index.areas.round(6).tolist()
        images, annotations = [], []
        for i, (height, width) in enumerate(index.sizes.tolist()):
            image_id = index.image_id(i) if own_ids else i + 1
            images.append(
                {"id": image_id, "file_name": split.file_names[i], "height": height, "width": width}
            )
            for row in range(index.offsets[i], index.offsets[i + 1]):
                ids = {"id": row + 1, "image_id": image_id, "category_id": category_ids[index.labels[row]]}
                annotation = {**ids, "bbox": boxes[row], "area": areas[row], "iscrowd": int(index.crowd[row])}
                annotation["segmentation"] = []  # Several parsers count on the key.
                if index.outlines is not None:
                    outline = index.outlines[row : row + 1]
                    annotation["segmentation"] = segmentation_of(outline, (height, width), index.crowd[row])
                if index.keypoints is not None:
                    annotation |= keypoint_fields(index.keypoints[row])
                if index.difficult[row]:
                    annotation["difficult"] = 1
                if split.scores is not None:
                    annotation["score"] = round(float(split.scores[row]), 5)
                annotations.append(annotation)
        document = {"categories": categories, "images": images, "annotations": annotations}
        path = out / "annotations" / f"instances_{split.name or 'default'}.json"
        write_json(path, {"info": {}, "licenses": [], **document}, indent=None)
