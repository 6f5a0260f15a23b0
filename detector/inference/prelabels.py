"""Pre-labelling: the untouched images with their detections, as a dataset to correct in a labelling tool."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
from loguru import logger
from numpy.typing import NDArray

from detector.datasets import Dataset, Index, Record
from detector.datasets.drawn import refuse_marked
from detector.datasets.formats import FORMATS
from detector.datasets.formats.outlines import simplified
from detector.datasets.unchanged import record_prelabels
from detector.datasets.write import prepare_destination, write_dataset
from detector.errors import DataError, some_of
from detector.inference.frames import Prediction
from detector.inference.inputs import Input
from detector.inference.writers import Writer, write_bytes
from detector.polygons import Polygons
from detector.structures import Detections
from detector.tasks import BOXES, Task
from detector.tasks.rotated import are_rectangles

_SPLIT = "all"
_JPEG_QUALITY = 95


class DatasetWriter(Writer):
    """Writes a dataset in one of `FORMATS` at the end. Photos are copied byte for byte, and frames become JPEG files.

    It refuses at once an `out` that is not empty, `sources` that have detections drawn on them, and `classes` that
    the format cannot hold. A photo that vanishes before the end is left out. The `task` is the model's.
    """

    def __init__(
        self, out: Path, to: str, classes: Sequence[str], sources: Sequence[Input], task: Task = BOXES
    ) -> None:
        prepare_destination(out)
        files = (source.location for source in sources if source.kind != "live")
        refuse_marked(Index.from_records(classes, (Record(os.path.realpath(file), (0, 0)) for file in files)))
        self._out, self._to, self._classes, self._task = out, to, tuple(classes), task
        self._records: list[Record] = []
        self._scores: list[NDArray[np.floating]] = []
        self._frames: TemporaryDirectory[str] | None = None
        with TemporaryDirectory() as rehearsal:
            self._write([], Path(rehearsal), copy_images=False)

    def write(self, prediction: Prediction) -> None:
        path = Path(prediction.source.location) if prediction.number is None else self._save_frame(prediction)
        (height, width), found = prediction.image.shape[:2], prediction.to_label
        image_id = len(self._records) + 1
        self._records.append(
            Record(path, (height, width), labels=found.labels, image_id=image_id, **self._geometry(found))
        )
        self._scores.append(found.scores)

    def finish(self) -> None:
        kept = list(range(len(self._records)))
        while True:
            try:
                index, losses = self._write(kept, self._out, copy_images=True)
                break
            except OSError:
                if not (gone := {i for i in kept if not os.access(self._records[i].path, os.R_OK)}):
                    raise
            names = some_of(self._records[i].path for i in sorted(gone))
            if not (kept := [i for i in kept if i not in gone]):
                raise DataError(f"All photos have vanished since they were read: {names}.")
            logger.warning(f"Photos that have vanished since they were read are left out: {names}.")
        record_prelabels(self._out, index)
        for loss in losses:
            logger.warning(loss)
        layout = FORMATS[self._to].name
        logger.info(f"Written as {layout} to {self._out}. The labels are the model's: correct them.")

    def close(self) -> None:
        if self._frames is not None:
            self._frames.cleanup()

    def _geometry(self, found: Detections) -> dict[str, Any]:
        """Return the boxes and shapes of a `Record`, as a person can edit them, and as they will be read back."""
        boxes, shapes = found.boxes.astype(float).round(2), self._task.as_labels(found.shapes)
        if (outlines := shapes.get("outlines")) is not None:
            if not FORMATS[self._to].has_brush:
                each = zip(map(outlines.rings, range(len(outlines))), are_rectangles(outlines), strict=True)
                outlines = Polygons.pack(rings if is_plain else simplified(rings) for rings, is_plain in each)
            shapes["outlines"] = outlines
            boxes = np.where(outlines.counts()[:, None] > 0, outlines.bounds(), boxes)
        return {"boxes": boxes, **shapes}

    def _write(self, kept: Sequence[int], out: Path, copy_images: bool) -> tuple[Index, list[str]]:
        # Some tools take a COCO id of 0 for the background.
        category_ids = range(1, len(self._classes) + 1)
        index = Index.from_records(
            self._classes, [self._records[i] for i in kept], category_ids, self._task.skeleton
        )
        dataset = Dataset(FORMATS[self._to].name, out, self._classes, {_SPLIT: index})
        scores = {_SPLIT: np.concatenate([np.empty(0), *(self._scores[i] for i in kept)])}
        return index, write_dataset(dataset, out, self._to, copy_images=copy_images, scores=scores)

    def _save_frame(self, frame: Prediction) -> Path:
        self._frames = self._frames or TemporaryDirectory(prefix="detector-frames-")
        path = Path(self._frames.name, f"{frame.source.name}_{frame.number:06d}.jpg")
        write_bytes(path, file_content(frame))
        return path


def file_content(frame: Prediction) -> bytes:
    """Return the file that a dataset gets for a photo or a video's frame."""
    if frame.number is None:
        with suppress(OSError):  # It may have vanished since it was read.
            return Path(frame.source.location).read_bytes()
    return cv2.imencode(".jpg", frame.image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()
