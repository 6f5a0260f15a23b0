"""Photos without labels: finding them, and the labels that a model gives them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from detector.datasets.discovery.folders import Folder
from detector.datasets.drawn import refuse_marked
from detector.datasets.images.decode import IMAGE_SUFFIXES, UnreadableImage, read_header
from detector.datasets.index import Index, Record
from detector.errors import DataError
from detector.objects import Objects


def find_photos(folders: Iterable[Path]) -> Index:
    """Return the readable images in and below these folders, without boxes. No label file is read."""
    files: dict[str, None] = {}
    for top in folders:
        if not top.is_dir():
            raise DataError(f"unlabelled names {top}, which is not a folder.")
        below = Folder(top).walk(skip_closed=True)
        if not (found := [os.fspath(file) for folder in below for file in folder.files(*IMAGE_SUFFIXES)]):
            raise DataError(f"unlabelled names {top}, which holds no images. Cut videos into frames first.")
        files |= dict.fromkeys(found)
    records, faults = [], []
    for file in files:
        try:
            records.append(Record(file, read_header(Path(file)).turned_size))
        except UnreadableImage as error:
            faults.append(error)
    if faults:
        logger.warning(f"Unlabelled photos that cannot be read: {len(faults):,}, left out. {faults[0]}")
    photos = Index.from_records([], records)
    refuse_marked(photos)
    return photos


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PseudoLabels(Index):
    """Photos with the boxes that a model found in them."""

    certainty: NDArray[np.float32]
    """(boxes,): as `Objects` has it."""

    def objects(self, i: int) -> Objects:
        return replace(super().objects(i), certainty=self.certainty[self.rows(i)])

    def _with_rows(self, rows: NDArray[np.int64], offsets: NDArray[np.int64]) -> Index:
        return replace(cast(Self, super()._with_rows(rows, offsets)), certainty=self.certainty[rows])
