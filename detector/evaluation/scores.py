"""Scoring detections against an index, and presenting the result."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, get_args

import numpy as np
from loguru import logger

from detector.datasets.index import Dataset, Index
from detector.errors import DataError, SettingError, some_of
from detector.evaluation.analysis.bootstrap import ap_interval
from detector.evaluation.analysis.matching import Matcher
from detector.evaluation.analysis.unseen import WithoutNearDuplicates
from detector.evaluation.coco import UNDEFINED, Scorer, accumulate, ignored_boxes
from detector.evaluation.results import Ints, flatten
from detector.evaluation.voc import VocAP, voc_ap
from detector.structures import Detections
from detector.tasks import BOXES, Task
from detector.text import table

SCORERS: tuple[Scorer, ...] = get_args(Scorer)
MAX_DETECTIONS = BOXES.max_detections
FEWEST_RESAMPLES, MOST_RESAMPLES = 100, 100_000
NEARLY_ZERO = 0.005
"""An mAP below this deserves `explain_zero_ap`."""
FEW_IMAGES = 20
"""A split with fewer labelled images than this gets a warning."""


@dataclass(frozen=True)
class Scores:
    """The metrics of one split, each from 0 to 1. Without ground truth one is None, or COCO's -1 in `stats`."""

    stats: tuple[float, ...]
    """mAP, AP50, AP75; mAP of small, medium and large; AR at 1, 10 and the cap; AR of the three sizes.

    They are those of the task. Keypoints have COCO's ten: mAP, AP50, AP75, medium and large, and the same of AR."""
    per_class: dict[str, float | None]
    """The AP of each class, by name."""
    per_class_ar: dict[str, float | None]
    """The average recall of each class, by name."""
    max_detections: int = MAX_DETECTIONS
    voc_11_point: VocAP | None = None
    voc_all_point: VocAP | None = None
    ap_interval: tuple[float, float] | None = None
    """The 95% bootstrap interval of `ap`, if one was asked for."""
    without_near_duplicates: WithoutNearDuplicates | None = None
    """The AP of the other images, if some are near-duplicates of training images."""
    box_ap: float = UNDEFINED
    """The mAP of the upright boxes. VOC's APs are always theirs too."""
    task: Task = field(default=BOXES, repr=False)

    @property
    def metrics(self) -> dict[str, float]:
        """The `stats` by name, such as "ap75" and "ar_large"."""
        return dict(zip(self.task.metrics, self.stats, strict=True))

    @property
    def ap(self) -> float:
        """The mAP over IoU thresholds from 0.5 to 0.95, which COCO calls AP."""
        return self.stats[0]

    @property
    def ap50(self) -> float:
        """The mAP at an IoU of 0.5."""
        return self.stats[1]

    def to_json(self) -> dict[str, Any]:
        """Return the scores as a dictionary that `json.dumps` takes."""
        document: dict[str, Any] = {
            "task": self.task.name,
            "ap": self.ap,
            "box_ap": self.box_ap,
            "stats": list(self.stats),
            "per_class": self.per_class,
            "per_class_ar": self.per_class_ar,
            "max_detections": self.max_detections,
        }
        if self.ap_interval:
            document["ap_interval"] = list(self.ap_interval)
        if self.without_near_duplicates:
            document["without_near_duplicates"] = vars(self.without_near_duplicates)
        for kind, voc in self._voc().items():
            document[f"voc_{kind.replace('-', '_')}"] = {"mean": voc.mean, "per_class": voc.per_class}
        return document

    def table(self) -> str:
        """Return plain text with COCO's metrics, then a row for each class."""
        stats, voc, ap = {name: _cell(x) for name, x in self.metrics.items()}, self._voc(), self.task.ap_name
        special = {"ap": ap, "ar1": "AR@1", "ar10": "AR@10", "ar": f"AR@{self.max_detections}"}
        summary = []
        for title, kind in (("Precision", "ap"), ("Recall", "ar")):
            names = [name for name in stats if name.startswith(kind)]
            summary.append(
                [title, *(special.get(name) or name.partition("_")[2] or name.upper() for name in names)]
            )
            summary.append(["", *(stats[name] for name in names)])
        of_boxes = "" if self.task == BOXES else " (boxes)"
        columns = [self.per_class, self.per_class_ar, *(each.per_class for each in voc.values())]
        classes = [
            ["Class", ap, "AR", *(f"VOC {kind}{of_boxes}" for kind in voc)],
            *([name, *(_cell(column[name]) for column in columns)] for name in self.per_class),
            ["(mean)", stats["ap"], stats["ar"], *(_cell(each.mean) for each in voc.values())],
        ]
        parts = [table(summary), table(classes)]
        if of_boxes:
            parts.insert(1, f"Box AP: {_cell(self.box_ap)}")
        if self.ap_interval:
            parts.insert(1, f"95% interval of {ap}: {' to '.join(map(_cell, self.ap_interval))}")
        if self.without_near_duplicates:
            parts.insert(1, str(self.without_near_duplicates))
        return "\n\n".join(parts)

    def _voc(self) -> dict[str, VocAP]:
        kinds = {"11-point": self.voc_11_point, "all-point": self.voc_all_point}
        return {kind: voc for kind, voc in kinds.items() if voc is not None}


def score(
    index: Index,
    detections: Sequence[Detections],
    *,
    scorer: Scorer = "hotcoco",
    max_detections: int | None = None,
    voc: bool = False,
    bootstrap: int = 0,
) -> Scores:
    """Score one `Detections` for each image of `index`, whose labels are positions in `index.classes`.

    What is scored is the index's task: the boxes, or the detections' `rotated`, `keypoints` or `masks`.
    COCO's metrics count the best `max_detections` of each class in each image: by default 100, or 20 for keypoints,
    or more if the labels have more. VOC's count them all.
    `bootstrap` is how many resamples of the images give `ap_interval`; 1,000 is usual.
    """
    if scorer not in SCORERS:
        raise SettingError(f"There is no scorer {scorer!r}. The scorers are {' and '.join(SCORERS)}.")
    if max_detections is None:
        max_detections = cap_for([index])
    if max_detections < 1:
        raise SettingError(f"max_detections must be at least 1, not {max_detections}.")
    check_bootstrap(bootstrap)
    if not len(index) or not index.classes:
        raise DataError("There is nothing to score against: the split has no images or no classes.")
    task, results = index.task, flatten(index, detections)
    matcher = cache(lambda: Matcher(index, results, max_detections))
    boxes = index.for_task(BOXES), replace(results, shapes=None)
    curves = accumulate(*boxes, scorer, box_cap(task, max_detections))
    [box_ap] = curves.stats(["ap"])
    if task != BOXES:  # hotcoco takes no overlaps but its own.
        curves = (
            matcher().curves() if scorer == "hotcoco" else accumulate(index, results, scorer, max_detections)
        )
    eleven_point, all_point = voc_ap(*boxes) if voc else (None, None)
    return Scores(
        curves.stats(task.metrics),
        {name: curves.ap(label) for label, name in enumerate(index.classes)},
        {name: curves.ar(label) for label, name in enumerate(index.classes)},
        max_detections,
        eleven_point,
        all_point,
        ap_interval(matcher(), bootstrap) if bootstrap else None,
        box_ap=box_ap,
        task=task,
    )


def check_bootstrap(resamples: int) -> None:
    """Raise SettingError unless `resamples` is 0 or a useful number of bootstrap resamples."""
    if resamples and not FEWEST_RESAMPLES <= resamples <= MOST_RESAMPLES:
        raise SettingError(
            f"bootstrap must be from {FEWEST_RESAMPLES} to {MOST_RESAMPLES:,} resamples, or 0 for no interval, "
            f"not {resamples}. 1000 is usual."
        )


def cap_for(indexes: Iterable[Index], usual: int | None = None) -> int:
    """Return the cap on detections for these labels: the `usual` one or their task's, unless they need more.

    Then it is twice the most of a class, in whole hundreds, so that false positives do not crowd out the true ones.
    """
    indexes = [*indexes]
    usual = usual or indexes[0].task.max_detections
    most = max(int(_boxes_by_image_and_class(index)[1].max(initial=0)) for index in indexes)
    if most <= usual:
        return usual
    cap = MAX_DETECTIONS * math.ceil(2 * most / MAX_DETECTIONS)
    logger.info(
        f"An image has {most:,} boxes of one class, so {cap:,} detections of a class count, not {usual:,}."
    )
    return cap


def box_cap(task: Task, max_detections: int) -> int:
    """Return the cap for the box AP beside a task's, which a lower one that is usual for the task must not cut."""
    return max(max_detections, MAX_DETECTIONS) if task.max_detections < MAX_DETECTIONS else max_detections


def _boxes_by_image_and_class(index: Index) -> tuple[Ints, Ints]:
    """An object without its shape is not scored, but its detection takes a place under the cap."""
    pairs = index.owners() * len(index.classes) + index.labels
    return np.unique(pairs[~(index.crowd | index.difficult)], return_counts=True)


def warn_about_cap(index: Index, max_detections: int = MAX_DETECTIONS) -> None:
    """Log a warning if the cap on detections would keep even a perfect model from a full score."""
    pairs, counts = _boxes_by_image_and_class(index)
    if crowded := len(np.unique(pairs[counts > max_detections] // len(index.classes))):
        image, label = divmod(int(pairs[counts.argmax()]), len(index.classes))
        logger.warning(
            f"Scoring counts only {max_detections:,} detections of a class in an image, which lowers mAP: "
            f"{crowded:,} of {len(index):,} images have more, up to {counts.max():,} of "
            f"{index.classes[label]!r} in {index.path(image)}. Raise max_detections to {counts.max()} or more."
        )


def folder_names(name: str, dataset: Dataset) -> list[str]:
    """Return the name of each folder that was joined into the dataset called `name`."""
    return [name, *(part.root.name for part in dataset.parts[1:])]


def describe_split(name: str, dataset: Dataset, split: str) -> str:
    """Say in words which images of the dataset called `name` are scored, so that no hold-out goes unnoticed."""
    if dataset.parts:
        names = folder_names(name, dataset)
        return "; ".join(describe_split(*each, split) for each in zip(names, dataset.parts, strict=True))
    split = dataset.scored_split(split)
    count = len(dataset.splits[split])
    images = f"{count:,} image" if count == 1 else f"{count:,} images"
    if split == "all":
        return (
            f"{name}, without what was trained on: {images}"
            if dataset.held_out
            else f"{name}, whole: {images}"
        )
    if dataset.fold and split != "test":
        which = "fold {} of {}".format(*dataset.fold)
        return f"{name}, {which if split == 'val' else f'without {which}'}: {images}"
    if dataset.held_out and split == "val":
        return f"{name}, a hold-out: {images} held out from train"
    if dataset.held_out and split == "train":
        return f"{name}, without its hold-out: {images}"
    return f"{name}, its {split} split: {images}"


def warn_about_split(index: Index, name: str) -> None:
    """Log a warning if the split called `name` is too small to trust, or has no boxes of some class."""
    scored = ~ignored_boxes(index)
    if not scored.any():
        return
    if (images := len(np.unique(index.owners()[scored]))) < FEW_IMAGES:
        logger.warning(
            f"Few labelled images are scored in {name} (images: {images}, boxes: {scored.sum():,}), so AP is largely "
            f"chance. Score on {FEW_IMAGES} at the very least: label more, or raise val_fraction for a hold-out."
        )
    counts = np.bincount(index.labels[scored], minlength=len(index.classes))
    if absent := [index.classes[label] for label in np.flatnonzero(counts == 0)]:
        logger.warning(
            f"The images scored in {name} have no boxes of {some_of(absent, 10)}, so AP says nothing about "
            "how well those are found. Add images that show them."
        )


def _cell(value: float | None) -> str:
    return "-" if value is None or value == UNDEFINED else f"{value:.4f}"
