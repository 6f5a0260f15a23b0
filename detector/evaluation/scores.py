"""Scoring detections against an index, and presenting the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from loguru import logger
from rich.cells import cell_len

from detector.datasets.index import Index
from detector.errors import DataError, SettingError
from detector.evaluation.analysis.bootstrap import ap_interval
from detector.evaluation.analysis.matching import Matcher
from detector.evaluation.coco import UNDEFINED, Scorer, accumulate
from detector.evaluation.results import counted, flatten
from detector.evaluation.voc import VocAP, voc_ap
from detector.structures import Detections
from detector.text import printable

SCORERS: tuple[Scorer, ...] = get_args(Scorer)
MAX_DETECTIONS = 100
FEWEST_RESAMPLES, MOST_RESAMPLES = 100, 100_000
NEARLY_ZERO = 0.005
"""An AP below this deserves `explain_zero_ap`."""


@dataclass(frozen=True)
class Scores:
    """Every value is from 0 to 1. Where there are no true boxes it is None, or COCO's -1 in `stats`."""

    stats: tuple[float, ...]
    """AP, AP50, AP75; AP of small, medium and large; AR at 1, 10 and the cap; AR of the three sizes."""
    per_class: dict[str, float | None]
    per_class_ar: dict[str, float | None]
    max_detections: int = MAX_DETECTIONS
    voc_11_point: VocAP | None = None
    voc_all_point: VocAP | None = None
    ap_interval: tuple[float, float] | None = None
    """The 95% bootstrap interval of AP, if one was asked for."""

    @property
    def ap(self) -> float:
        return self.stats[0]

    @property
    def ap50(self) -> float:
        return self.stats[1]

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {
            "stats": list(self.stats),
            "per_class": self.per_class,
            "per_class_ar": self.per_class_ar,
            "max_detections": self.max_detections,
        }
        if self.ap_interval:
            document["ap_interval"] = list(self.ap_interval)
        for kind, voc in self._voc().items():
            document[f"voc_{kind.replace('-', '_')}"] = {"mean": voc.mean, "per_class": voc.per_class}
        return document

    def table(self) -> str:
        """Plain text: COCO's 12 metrics, then a row for each class."""
        stats = [_cell(value) for value in self.stats]
        sizes, voc = ["small", "medium", "large"], self._voc()
        summary = [
            ["Precision", "AP", "AP50", "AP75", *sizes],
            ["", *stats[:6]],
            ["Recall", "AR@1", "AR@10", f"AR@{self.max_detections}", *sizes],
            ["", *stats[6:]],
        ]
        columns = [self.per_class, self.per_class_ar, *(each.per_class for each in voc.values())]
        classes = [
            ["Class", "AP", "AR", *(f"VOC {kind}" for kind in voc)],
            *([printable(name), *(_cell(column[name]) for column in columns)] for name in self.per_class),
            ["(mean)", stats[0], stats[8], *(_cell(each.mean) for each in voc.values())],
        ]
        parts = [_align(summary), _align(classes)]
        if self.ap_interval:
            parts.insert(1, f"95% interval of AP: {' to '.join(map(_cell, self.ap_interval))}")
        return "\n\n".join(parts)

    def _voc(self) -> dict[str, VocAP]:
        kinds = {"11-point": self.voc_11_point, "all-point": self.voc_all_point}
        return {kind: voc for kind, voc in kinds.items() if voc is not None}


def score(
    index: Index,
    detections: Sequence[Detections],
    *,
    scorer: Scorer = "hotcoco",
    max_detections: int = MAX_DETECTIONS,
    voc: bool = False,
    bootstrap: int = 0,
) -> Scores:
    """Score one `Detections` for each image of `index`, whose labels are positions in `index.classes`.

    COCO's metrics count the best `max_detections` of each class in each image. VOC's count them all.
    `bootstrap` is how many resamples of the images give `ap_interval`; 1,000 is usual.
    """
    if scorer not in SCORERS:
        raise SettingError(f"There is no scorer {scorer!r}. The scorers are {' and '.join(SCORERS)}.")
    if max_detections < 1:
        raise SettingError(f"max_detections must be at least 1, not {max_detections}.")
    check_bootstrap(bootstrap)
    if not len(index) or not index.classes:
        raise DataError("There is nothing to score against: the split has no images or no classes.")
    found = flatten(index, detections)
    curves = accumulate(index, found, scorer, max_detections)
    eleven_point, all_point = voc_ap(index, found) if voc else (None, None)
    return Scores(
        curves.stats(),
        {name: curves.ap(label) for label, name in enumerate(index.classes)},
        {name: curves.ar(label) for label, name in enumerate(index.classes)},
        max_detections,
        eleven_point,
        all_point,
        ap_interval(Matcher(index, found, max_detections), bootstrap) if bootstrap else None,
    )


def check_bootstrap(resamples: int) -> None:
    if resamples and not FEWEST_RESAMPLES <= resamples <= MOST_RESAMPLES:
        raise SettingError(
            f"bootstrap must be from {FEWEST_RESAMPLES} to {MOST_RESAMPLES:,} resamples, or 0 for no interval, "
            f"not {resamples}. 1000 is usual."
        )


def warn_about_cap(index: Index, max_detections: int = MAX_DETECTIONS) -> None:
    """Log a warning if the cap on detections would keep even a perfect model from a full score."""
    wanted = counted(index)
    pairs = index.owners()[wanted] * len(index.classes) + index.labels[wanted]
    pairs, counts = np.unique(pairs, return_counts=True)
    if crowded := len(np.unique(pairs[counts > max_detections] // len(index.classes))):
        image, label = divmod(int(pairs[counts.argmax()]), len(index.classes))
        logger.warning(
            f"Scoring counts only {max_detections:,} detections of a class in an image, which lowers AP: "
            f"{crowded:,} of {len(index):,} images have more, up to {counts.max():,} of "
            f"{index.classes[label]!r} in {index.path(image)}. Raise max_detections (--max-detections for "
            f"`detector score`) to {counts.max()} or more."
        )


def _cell(value: float | None) -> str:
    return "-" if value is None or value == UNDEFINED else f"{value:.4f}"


def _align(rows: list[list[str]]) -> str:
    """The first column to the left and the rest to the right, by their width on a terminal."""
    first, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name + " " * (first - cell_len(name)), *map(str.rjust, cells, widths)])
        for name, *cells in rows
    )
