"""A teacher: a trained model that labels photos for another to learn from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from loguru import logger

from detector import distributed
from detector.datasets import ImageStore, Index
from detector.datasets.images.decode import UnreadableImage
from detector.datasets.spelling import spelled_as
from detector.errors import CheckpointError, some_of
from detector.exp import Exp
from detector.exp.task import check_same_points
from detector.images import Image
from detector.inference.detector import Detector
from detector.inference.load import open_model
from detector.objects import Objects
from detector.progress import progress
from detector.standalone import choose_thresholds
from detector.structures import Detections
from detector.tasks import BOXES, Task

_UNCERTAIN_FROM = 1 / 3
"""The share of its class's threshold from which a box is too likely an object to be taught as background."""

_SAME_OBJECT = 0.5
"""The IoU with a sure box above which an uncertain one is only a worse guess at it."""


@dataclass(frozen=True)
class Teacher:
    """A detector, and how its detections become pseudo-labels."""

    detector: Detector
    thresholds: tuple[float, ...]
    """The score from which a box is sure, for each of its labels."""
    student_labels: tuple[int, ...]
    """The student's label for each of its own."""
    task: Task = BOXES
    """What it teaches: its own task if that is the student's, and else only boxes."""

    @classmethod
    def open(cls, exp: Exp, classes: Sequence[str], task: Task, device: torch.device) -> Self:
        """Open a run's `teacher`, with the options that it was validated with. All ranks call this together."""
        assert exp.teacher is not None
        machine = Exp().update(num_threads=exp.num_threads, eval_batch_size=exp.eval_batch_size)
        try:
            detector, _ = open_model(exp.teacher, machine, device, shared=True)
        except CheckpointError as error:
            if "`exp`" not in str(error):  # The run's experiment is the student's, so that remedy is none.
                raise
            raise CheckpointError(
                f"The teacher {exp.teacher} opens only with its own experiment. Export it with that one, by "
                "`detector export`, and give the export as teacher."
            ) from None
        return cls.of(detector, classes, task)

    @classmethod
    def of(cls, detector: Detector, classes: Sequence[str], task: Task = BOXES) -> Self:
        """Make a detector the teacher of these classes, at its best thresholds unless it was given its own."""
        info, options, names = detector.info, detector.options, spelled_as(detector.classes, classes)
        if sorted(names) != sorted(classes):
            raise CheckpointError(
                f"The teacher {detector.path} has the classes {some_of(names, 10)}, but the data has "
                f"{some_of(classes, 10)}. Those in only one: {some_of(sorted({*names} ^ {*classes}), 10)}. "
                "Train a teacher on this data."
            )
        if info.task.name != task.name and not task.boxes_suffice:
            raise CheckpointError(
                f"The teacher {detector.path} has task={info.task.name}, whose boxes would mislead task={task.name}. "
                "Train a teacher for this task."
            )
        if info.task.skeleton and task.skeleton:
            check_same_points(f"The teacher {detector.path}", info.task.skeleton, task.skeleton)
        if info.best_confidence is not None and options.class_confidence is None:
            options = choose_thresholds(options, vars(info), "best", None, logger.warning)
        thresholds = options.thresholds(len(names))
        detector = detector.with_confidence_at_most(_UNCERTAIN_FROM * min(thresholds))
        # Test-time augmentation fuses weak boxes too, which a graph with NMS in it has dropped.
        detector = detector.with_options(tta=detector.backend.built_in is None)
        return cls(
            detector,
            thresholds,
            tuple(map(list(classes).index, names)),
            info.task if info.task.name == task.name else BOXES,
        )

    def label(self, photos: Index, should_continue: Callable[[], bool]) -> list[Objects | None] | None:
        """Return each photo's objects, with None for an unreadable one; or None if that was broken off.

        The ranks share the work, and all get the whole.
        """
        store = ImageStore(replace(photos, pixel_range=self.detector.options.pixel_range), self.detector.size)
        ranks = distributed.world_size()
        own, read = range(distributed.rank(), len(photos), ranks), list[int]()

        def images() -> Iterator[Image]:
            for i in own:
                if not should_continue():
                    return
                try:
                    image = store.read_whole(i)
                except UnreadableImage as error:
                    logger.warning(f"An unlabelled photo is left out. {error}")
                else:
                    read.append(i)
                    yield image
                advance(1)

        with progress("Labelling photos", len(own)) as advance:
            objects = [self.objects(found) for found in self.detector(images(), channels="bgr")]
        shares = distributed.gather((should_continue(), dict(zip(read, objects, strict=True))))
        if not all(finished for finished, _ in shares):
            return None
        return [shares[i % ranks][1].get(i) for i in range(len(photos))]

    def objects(self, found: Detections) -> Objects:
        """Turn detections into sure boxes, and uncertain ones to ignore. The weakest are background."""
        thresholds = np.array(self.thresholds, found.scores.dtype)[found.labels]
        sure = found.scores >= thresholds
        each = found.to_found()
        is_taken = (each.geometry.overlaps(each, each.select(sure)) > _SAME_OBJECT).any(axis=1)
        uncertain = (found.scores >= _UNCERTAIN_FROM * thresholds) & ~is_taken
        # A score is the product of two estimates: that there is an object, and that its box and class are right.
        certainty = (np.sqrt(found.scores) * sure).astype(np.float32)
        labels = np.array(self.student_labels)[found.labels]
        shapes = None if self.task == BOXES else found.shapes
        return Objects(found.boxes.astype(np.float32), labels, certainty, shapes, self.task)[sure | uncertain]
