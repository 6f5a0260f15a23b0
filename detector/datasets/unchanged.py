"""Knowing pre-labels that nobody has changed. A model that is scored on them is only compared with another."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detector.datasets.images.digests import image_digests
from detector.datasets.index import Index
from detector.errors import DataError
from detector.files import write_json

PRELABELS = ".prelabels"
"""A file in a pre-labelled dataset's folder, with the classes and boxes that were written for each image's digest."""

_ROUNDING = 1.01
"""In pixels: what a format or a labelling tool may move a box that nobody touched."""
_DEEPEST = 3


def record_prelabels(folder: Path, index: Index) -> None:
    """Record the labels of `index` as a model's, for the images in and below `folder`."""
    written = {digest: _labels(index, i) for i, digest in enumerate(image_digests(index))}
    write_json(folder / PRELABELS, written)


def unchanged_prelabels(index: Index) -> NDArray[np.bool_]:
    """Return which images still have exactly the labels that `record_prelabels` recorded."""
    unchanged = np.zeros(len(index), np.bool_)
    folders = {Path(file).parent for file in ([] if index.reader else index.files)}
    records = {above / PRELABELS for folder in folders for above in [folder, *folder.parents][:_DEEPEST]}
    for record in filter(Path.is_file, sorted(records)):
        try:
            written = json.loads(record.read_bytes())
            for i, digest in enumerate(image_digests(index)):
                unchanged[i] |= digest in written and _are_same(_labels(index, i), written[digest])
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise DataError(
                f"{record} cannot be read ({error}). If all its folder's labels have been checked, delete it."
            ) from None
    return unchanged


def _labels(index: Index, i: int) -> dict[str, list[list[float]]]:
    labels, boxes = index.labels[index.rows(i)], index.boxes[index.rows(i)]
    usable = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0  # Reading drops the others.
    return {index.classes[each]: boxes[usable & (labels == each)].tolist() for each in set(labels[usable])}


def _are_same(now: dict[str, list[list[float]]], written: dict[str, list[list[float]]]) -> bool:
    if now.keys() != written.keys():
        return False
    near = (np.abs(np.array(now[name])[:, None] - written[name]).max(axis=2) <= _ROUNDING for name in now)
    return all(
        len(each) == len(each.T) and each.any(axis=0).all() and each.any(axis=1).all() for each in near
    )
