"""Contact sheets of a dataset's ground truth, on which misplaced boxes and wrong names show at a glance."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.boxes import area
from detector.datasets.images.decode import UnreadableImage
from detector.datasets.images.depth import Depths
from detector.datasets.images.store import ImageStore
from detector.datasets.index import Dataset, Index, base_name, join_indexes
from detector.datasets.tasks import allowed_tasks
from detector.drawing import class_colour, contact_sheet, draw_boxes, save_sheet, with_title
from detector.images import Image
from detector.outputs import recorded
from detector.standalone import PADDING, fitted_size
from detector.tasks import Task, task_named

_LABELS_SHEET = "labels.jpg"
_IMAGES, _IMAGES_IN_A_ROW, _IMAGE_SIZE = 16, 4, (480, 480)
_CLASSES_ON_A_SHEET, _CROPS_IN_A_ROW, _CROP_SIDE = 16, 12, 112
_CONTEXT = 1.25
"""A crop's side, as a multiple of its box's longer side."""
_DECODED_SIZE = (1024, 1024)


def write_sheets(dataset: Dataset, folder: Path) -> list[Path]:
    """Write a sheet of labelled images and sheets of each class's crops, from all splits, and return their paths."""
    index = join_indexes(list(dataset.splits.values()))
    as_in_training = Depths.measure([dataset.splits.get("train", index)]).choose()
    store = ImageStore(replace(index.keep_boxes(~index.crowd), pixel_range=as_in_training), _DECODED_SIZE)
    paths = []
    for name, sheet in _sheets(store):
        with recorded(folder / name):
            save_sheet(sheet, folder / name)
        paths.append(folder / name)
    return paths


def sheet_paths(dataset: Dataset, folder: Path) -> list[Path]:
    """Return all the files that `write_sheets` may write."""
    pages = range(1, math.ceil(len(dataset.classes) / _CLASSES_ON_A_SHEET) + 1)
    return [folder / name for name in (_LABELS_SHEET, *map(_class_sheet, pages))]


def _class_sheet(page: int) -> str:
    return "classes.jpg" if page == 1 else f"classes_{page}.jpg"


def _sheets(store: ImageStore) -> Iterator[tuple[str, Image]]:
    index = store.index
    if tiles := _labelled_images(store):
        yield _LABELS_SHEET, contact_sheet(tiles, _IMAGES_IN_A_ROW)
    labels, owners = np.unique(index.labels).tolist(), index.owners()
    for page, start in enumerate(range(0, len(labels), _CLASSES_ON_A_SHEET), 1):
        rows = [_class_row(store, label, owners) for label in labels[start : start + _CLASSES_ON_A_SHEET]]
        yield _class_sheet(page), contact_sheet(rows, columns=1)


def _labelled_images(store: ImageStore) -> list[Image]:
    """Draw the objects that training sees on images from all over the dataset, each under its file's name."""
    index, tasks, tiles = store.index, _tasks_to_draw(store.index), []
    for i in _spread(np.unique(index.owners()), _IMAGES):
        with suppress(UnreadableImage):
            height, width = fitted_size(index.sizes[i].tolist(), _IMAGE_SIZE)
            image = cv2.resize(store.read(i), (width, height), interpolation=cv2.INTER_AREA).astype(np.uint8)
            scale = np.diag([*np.divide((height, width), index.sizes[i])[::-1], 1])
            for task in tasks:
                objects = index.select([i]).for_task(task).objects(0).moved(scale)
                labels = objects.labels.tolist()
                captions = [index.classes[label] for label in labels] if task is tasks[-1] else []
                image = task.draw(
                    image, objects.boxes, objects.shapes, [*map(class_colour, labels)], captions
                )
            tiles.append(with_title(image, base_name(index.files[i])))
    return tiles


def _tasks_to_draw(index: Index) -> list[Task]:
    """Return the tasks that together show every label: masks show rotated boxes too, and all show boxes."""
    allowed = allowed_tasks([index])
    outlined = [name for name in ("masks", "rotated") if name in allowed][:1]
    names = [*outlined, *({"keypoints"} & set(allowed))] or ["boxes"]
    return [task_named(name, index.skeleton) for name in names]


def _class_row(store: ImageStore, label: int, owners: NDArray[np.int64]) -> Image:
    """Draw a class's name above some of its boxes: from the larger half, where an object can be recognised."""
    index = store.index
    rows = np.flatnonzero(index.labels == label)
    larger = rows[np.argsort(-area(index.boxes[rows]))[: max(len(rows) // 2, _CROPS_IN_A_ROW)]]
    crops = [np.full((_CROP_SIDE, _CROP_SIDE, 3), 255, np.uint8)] * _CROPS_IN_A_ROW
    for place, row in enumerate(_spread(np.sort(larger), _CROPS_IN_A_ROW)):
        with suppress(UnreadableImage):
            image = store.read(i := int(owners[row]))
            crops[place] = _crop(image, _boxes_on(image, index, i)[row - index.offsets[i]], label)
    return with_title(
        contact_sheet(crops, _CROPS_IN_A_ROW), f"{label}: {index.classes[label]} ({len(rows):,})"
    )


def _crop(image: Image, box: NDArray[np.float64], label: int) -> Image:
    """Cut out a square around a (4,) box, and outline the box in it."""
    side = max(round((box[2:] - box[:2]).max() * _CONTEXT), 8)
    corner = np.rint((box[:2] + box[2:] - side) / 2)
    square = cv2.warpAffine(
        image, np.column_stack([np.eye(2), -corner]), (side, side), borderValue=(PADDING,) * 3
    )
    interpolation = cv2.INTER_AREA if side > _CROP_SIDE else cv2.INTER_CUBIC
    crop = cv2.resize(square, (_CROP_SIDE, _CROP_SIDE), interpolation=interpolation).astype(np.uint8)
    return draw_boxes(crop, (box - np.tile(corner, 2)) * (_CROP_SIDE / side), [class_colour(label)])


def _boxes_on(image: Image, index: Index, i: int) -> NDArray[np.float64]:
    """Return the (n, 4) boxes of image `i`, clipped, in the pixels of a resized copy of it."""
    scale = np.array(image.shape[:2]) / index.sizes[i]
    return index.targets(i)[0] * np.tile(scale[::-1], 2)


def _spread(items: NDArray[np.int64], most: int) -> Sequence[int]:
    """Pick up to `most` of the items, evenly from first to last."""
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)].tolist()
