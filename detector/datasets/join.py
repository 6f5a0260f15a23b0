"""Several folders, of any formats, as one dataset."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from loguru import logger

from detector.boxes import area
from detector.datasets.index import Dataset, Index, join_classes, join_indexes
from detector.datasets.spelling import respellings, spelled_as
from detector.errors import some_of
from detector.polygons import Polygons


def join_datasets(datasets: Sequence[Dataset], splits: Collection[str] | None = None) -> Dataset:
    """Join datasets in each of `splits`, by default the first one's, with classes matched by name.

    Each keeps its own validation images, held out or not, so adding a folder moves no image of another. A folder
    that does not label a class may still show it, so detections of that class in its images are not scored.
    """
    classes = join_classes(dataset.classes for dataset in datasets)
    parts: dict[str, list[Index]] = {split: [] for split in splits or datasets[0].splits}
    for dataset in datasets:
        sizes = ", ".join(f"{len(index):,} images in {split}" for split, index in dataset.splits.items())
        note = " (val is held out)" if dataset.held_out else ""
        logger.info(f"Joining {dataset.root}: {sizes}{note}")
        own = spelled_as(dataset.classes, classes)
        if merged := respellings([classes, dataset.classes]):
            logger.info(f"In {dataset.root}, {some_of(merged)}.")
        if lacking := [name for name in classes if name not in own]:
            logger.warning(
                f"{dataset.root} has no labels for {some_of(lacking, 100)}: where its images show these, they are "
                "taught as background, and are not scored."
            )
        for split, indexes in parts.items():
            index = dataset.splits[dataset.scored_split(split)].with_classes(classes)
            is_trained_on = split == "train" and "val" in parts  # Asked for alone, train is to be scored.
            indexes.append(index if is_trained_on else _ignoring(index, [*map(classes.index, lacking)]))
    return replace(
        datasets[0],
        layout=" and ".join(dict.fromkeys(dataset.layout for dataset in datasets)),
        classes=classes,
        splits={split: join_indexes(indexes) for split, indexes in parts.items()},
        problems=tuple(problem for dataset in datasets for problem in dataset.problems),
        held_out=any(dataset.held_out for dataset in datasets),
        parts=tuple(datasets),
    )


def _ignoring(index: Index, labels: Sequence[int]) -> Index:
    """Cover each image with a crowd box of each of these classes, inside which scoring ignores detections."""
    ends, sizes = np.repeat(index.offsets[1:], len(labels)), np.repeat(index.sizes, len(labels), axis=0)
    boxes = np.column_stack([np.zeros_like(sizes), sizes[:, ::-1]]).astype(index.boxes.dtype)
    rows = np.insert(np.arange(len(index.boxes)), ends, len(index.boxes))  # The new ones have no shapes.
    outlines, keypoints = index.outlines, index.keypoints
    return replace(
        index,
        offsets=index.offsets + len(labels) * np.arange(len(index) + 1),
        boxes=np.insert(index.boxes, ends, boxes, axis=0),
        labels=np.insert(index.labels, ends, np.tile(np.array(labels, int), len(index))),
        areas=np.insert(index.areas, ends, area(boxes)),
        crowd=np.insert(index.crowd, ends, True),
        difficult=np.insert(index.difficult, ends, False),
        outlines=None if outlines is None else Polygons.join([outlines, Polygons.none(1)])[rows],
        keypoints=None if keypoints is None else np.insert(keypoints, ends, 0, axis=0),
    )
