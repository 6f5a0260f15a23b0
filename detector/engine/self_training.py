"""Learning from unlabelled photos: each step also takes a batch of them, with the labels that a teacher gave."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from loguru import logger

from detector.data.samplers import StepPlan
from detector.data.seeding import keyed_seed
from detector.datasets import Index, Record
from detector.datasets.analysis.findings import survives_rotation
from detector.datasets.images.digests import image_digests
from detector.datasets.photos import PseudoLabels
from detector.engine.loader import TrainLoader
from detector.errors import DataError, some_of
from detector.exp import Exp
from detector.exp.derived import variant
from detector.objects import Objects
from detector.pixels import PixelFormat
from detector.polygons import Polygons
from detector.structures import Batch
from detector.tasks import Task

_OWN_LABELS_AT = (0.4, 0.7)
"""How far into a run without a teacher its moving average labels the photos. Before the first, they wait."""

_DEGREES_FOR_BOXES = 10.0
"""YOLOX's own. An upright box that is rotated further is no longer tight."""


class SelfTraining:
    """A run's unlabelled photos and their pseudo-labels, which checkpoints keep so that no teacher is asked twice."""

    def __init__(
        self, exp: Exp, photos: Index, classes: Sequence[str], task: Task, device: torch.device
    ) -> None:
        self.photos, self._classes, self._task, self._device = photos, classes, task, device
        self._digests = image_digests(photos)
        # A step now lasts twice as long, so half the workers keep up.
        self._exp = variant(
            exp,
            seed=keyed_seed(exp.seed, "unlabelled"),
            data_num_workers=math.ceil(exp.data_num_workers / 2),
            source_weights=(),
            rank_groups=False,
            repeat_threshold=0.0,
        )
        self._labelled_step = 0
        self._labels: dict[str, torch.Tensor] | None = None
        self._loader: TrainLoader | None = None

    def wants_own_labels(self, step: int, total_steps: int) -> bool:
        """Whether the moving average is to label the photos now, after this many steps."""
        due = (math.ceil(share * total_steps) for share in _OWN_LABELS_AT)
        return not self._exp.teacher and any(self._labelled_step < each <= step for each in due)

    def take(self, objects: Sequence[Objects | None], step: int) -> None:
        """Train on these objects of each photo from `step` on, unless none is sure. None drops a photo for good."""
        self._labelled_step = step
        found = {i: each for i, each in enumerate(objects) if each is not None}
        if not any(np.any(each.certainty) for each in found.values()):
            problem = f"is sure of no box in the {len(objects):,} unlabelled photos"
            if self._exp.teacher:
                raise DataError(
                    f"The teacher {problem}. Check that they show its classes, or give a better one."
                )
            logger.info(f"The moving average {problem}, so it teaches nothing.")
            return
        self.photos, self._digests = self.photos.select([*found]), [self._digests[i] for i in found]
        joined = Objects.join([*found.values()])
        records = (
            Record(file, size, each.boxes, each.labels, **each.task.as_labels(each.shapes))
            for file, size, each in zip(self.photos.files, self.photos.sizes, found.values(), strict=True)
        )
        index = Index.from_records(self._classes, records, skeleton=joined.task.skeleton).for_task(self._task)
        columns = {
            "counts": np.diff(index.offsets),
            "boxes": index.boxes,
            "labels": index.labels,
            "certainty": joined.certainty,
            "keypoints": index.keypoints,
            **(vars(index.outlines) if index.outlines else {}),
        }
        self._use({name: torch.tensor(column) for name, column in columns.items() if column is not None})
        sure = np.bincount(joined.labels[np.asarray(joined.certainty) > 0], minlength=len(self._classes))
        by_class = (f"{name} {count:,}" for name, count in zip(self._classes, sure.tolist(), strict=True))
        logger.info(
            f"{self._exp.teacher or 'The moving average'} has labelled {len(found):,} photos with {sure.sum():,} boxes "
            f"({some_of(by_class, 20)}), and {len(joined) - sure.sum():,} uncertain ones that are ignored. "
            f"Each step now also takes {self._exp.batch_size} of these photos."
        )

    def batches(self, plan: StepPlan, start: int, pixels: PixelFormat) -> Iterator[Batch] | None:
        """Return what `TrainLoader.batches` does, or None while the photos have no labels."""
        return None if self._loader is None else self._loader.batches(plan, start, pixels)

    def state_dict(self) -> dict[str, Any]:
        return {"photos": " ".join(self._digests), "step": self._labelled_step, "labels": self._labels}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._labelled_step = state["step"]
        if state["labels"] is not None:
            self._use(state["labels"])
            logger.info(f"The {len(self.photos):,} unlabelled photos keep the labels in the checkpoint.")

    def _use(self, labels: dict[str, torch.Tensor]) -> None:
        photos, arrays = self.photos, {name: tensor.numpy() for name, tensor in labels.items()}
        boxes, classes = (
            np.split(arrays[name], arrays["counts"].cumsum()[:-1]) for name in ("boxes", "labels")
        )
        outlines = [arrays[part.name] for part in fields(Polygons) if part.name in arrays]
        index = replace(
            Index.from_records(self._classes, map(Record, photos.files, photos.sizes, boxes, classes)),
            outlines=Polygons(*outlines) if outlines else None,
            keypoints=arrays.get("keypoints"),
            skeleton=self._task.skeleton,
            task=self._task,
            pixel_range=self._exp.pixel_range,
        )
        pseudo_labels = PseudoLabels(**vars(index), certainty=arrays["certainty"])
        exp = self._exp
        if index.outlines is not None and not survives_rotation(index):  # A teacher of boxes gave no masks.
            exp = variant(exp, degrees=min(exp.degrees, _DEGREES_FOR_BOXES))
        self._labels, self._loader = labels, TrainLoader(exp, {"unlabelled": pseudo_labels}, self._device)
