"""COCO's metrics, from either of two libraries that agree to the last digit."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from typing import Any, Literal

import hotcoco
import numpy as np
import pycocotools.coco
import pycocotools.cocoeval

from detector.datasets.index import Index, to_xywh
from detector.evaluation.overlaps import detected_areas, overlaps
from detector.evaluation.results import DetectionTable, Floats, Ints, Mask

Scorer = Literal["hotcoco", "pycocotools"]
"""The library that computes the metrics."""

UNDEFINED = -1.0
"""COCO's mark for a metric with no ground-truth boxes to measure it on."""
LARGEST_AREA = 1e10
"""Where COCO's range of areas ends."""
AREA_RANGES = ((0, LARGEST_AREA), (0, 32**2), (32**2, 96**2), (96**2, LARGEST_AREA))
"""All, small, medium and large, each with both its ends."""
IOUS = np.linspace(0.5, 0.95, 10)
"""The thresholds that AP is the mean over."""

_ALL, _SIZES = 0, {"small": 1, "medium": 2, "large": 3}
_IOU_50, _IOU_75 = 0, 5
# A ground-truth box outside every range of areas is ignored. Marking it as a crowd instead
# would also ignore every false positive that lies within it.
_IGNORED_AREA = 10 * LARGEST_AREA


@dataclass(frozen=True)
class Curves:
    """The precision and recall arrays that COCO's evaluation accumulates."""

    precision: Floats
    """(IoU thresholds, recall levels, classes, areas), with the largest cap on detections."""
    recall: Floats
    """(IoU thresholds, classes, areas, caps of 1, 10 and the largest)."""

    def stats(self, metrics: Sequence[str]) -> tuple[float, ...]:
        """Return these of COCO's metrics. Not from `summarize`, which prints, and in pycocotools insists on its cap."""
        parts = {"ar1": self.recall[..., _ALL, 0], "ar10": self.recall[..., _ALL, 1]}
        for name, values in (("ap", self.precision), ("ar", self.recall[..., -1])):
            overall = values[..., _ALL]
            parts |= {name: overall, f"{name}50": overall[_IOU_50], f"{name}75": overall[_IOU_75]}
            parts |= {f"{name}_{size}": values[..., area] for size, area in _SIZES.items()}
        return tuple(UNDEFINED if (mean := _mean(parts[name])) is None else mean for name in metrics)

    def ap(self, label: int) -> float | None:
        """Return a class's AP over all IoU thresholds, or None if it has no ground truth."""
        return _mean(self.precision[:, :, label, _ALL])

    def ar(self, label: int) -> float | None:
        """Return a class's average recall at the largest cap, or None if it has no ground truth."""
        return _mean(self.recall[:, label, _ALL, -1])


def accumulate(index: Index, results: DetectionTable, scorer: Scorer, max_detections: int) -> Curves:
    """Run COCO's evaluation, counting the best `max_detections` of each class in each image.

    Ids and names become small positive numbers, the only kind that both libraries get right. Only pycocotools can
    be given a task's overlaps: hotcoco goes by the boxes.
    """
    numbers = image_numbers(index)
    images = [{"id": number, "height": 0, "width": 0} for number in numbers.tolist()]
    categories = [{"id": label + 1, "name": str(label)} for label in range(len(index.classes))]
    ground_truth = {
        "image_id": numbers[index.owners()],
        "category_id": index.labels.astype(np.int64) + 1,
        "bbox": to_xywh(index.boxes),
        "area": np.where(ignored_boxes(index) & ~index.crowd, _IGNORED_AREA, index.areas.astype(np.float64)),
        "iscrowd": index.crowd,
    }
    columns = numbers[results.images], to_xywh(results.boxes), results.scores, results.labels + 1
    build = _hotcoco if scorer == "hotcoco" else _pycocotools
    caps = recall_caps(max_detections)
    distinct_caps = sorted(set(caps))
    with redirect_stdout(StringIO()):
        evaluation = build(images, categories, ground_truth, np.column_stack(columns))
        if results.shapes is not None:
            _go_by_shapes(evaluation, index, results)
        evaluation.params.maxDets = distinct_caps
        evaluation.evaluate()
        evaluation.accumulate()
    arrays = evaluation.eval
    return Curves(arrays["precision"][..., -1], arrays["recall"][..., np.searchsorted(distinct_caps, caps)])


def recall_caps(max_detections: int) -> list[int]:
    """Return the three caps at which recall is measured."""
    return [1, min(10, max_detections), max_detections]


def envelope(precision: Floats) -> Floats:
    """Replace each precision by the best at that recall or a higher one, along the last axis."""
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]


def ignored_boxes(index: Index) -> Mask:
    """Return a (boxes,) mask of what a model is not expected to find: crowds, and difficult or shapeless objects."""
    return index.crowd | index.difficult | ~index.task.scored(index)


def image_numbers(index: Index) -> Ints:
    """Number the images from 1 in the order of their ids, because that order breaks ties between scores."""
    ids = [index.image_id(i) for i in range(len(index))]
    order = sorted(range(len(ids)), key=lambda i: (isinstance(ids[i], str), ids[i]))
    return np.argsort(order) + 1


_Records = list[dict[str, Any]]
_Columns = dict[str, Any]


def _hotcoco(images: _Records, categories: _Records, ground_truth: _Columns, results: Floats) -> Any:
    *columns, area, crowd = ground_truth.values()
    coco = hotcoco.COCO.from_arrays(images, categories, *columns, area=area, iscrowd=crowd)
    return hotcoco.COCOeval(coco, coco.load_res(results), "bbox")


def _pycocotools(images: _Records, categories: _Records, ground_truth: _Columns, results: Floats) -> Any:
    def dataset(columns: _Columns) -> Any:
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        annotations = [dict(zip(columns, row, strict=True), id=id_) for id_, row in enumerate(rows, 1)]
        coco = pycocotools.coco.COCO()
        coco.dataset = {"images": images, "categories": categories, "annotations": annotations}
        coco.createIndex()
        return coco

    # Not `loadRes`, which fails on an empty list.
    detections = {
        "image_id": results[:, 0].astype(np.int64),
        "category_id": results[:, 6].astype(np.int64),
        "bbox": results[:, 1:5],
        "area": results[:, 3] * results[:, 4],
        "score": results[:, 5],
    }
    return pycocotools.cocoeval.COCOeval(dataset(ground_truth), dataset(detections), "bbox")


def _go_by_shapes(evaluation: Any, index: Index, results: DetectionTable) -> None:
    """Give pycocotools the areas and the overlaps of the index's task. An annotation's id is its row plus one."""
    found, true = evaluation.cocoDt, evaluation.cocoGt
    for annotation, area in zip(found.dataset["annotations"], detected_areas(index, results), strict=True):
        annotation["area"] = area

    def table(image_id: int, category_id: int) -> Any:
        rows, boxes = (
            np.array(
                [each["id"] - 1 for each in coco.imgToAnns[image_id] if each["category_id"] == category_id]
            )
            for coco in (found, true)
        )
        if not len(rows) or not len(boxes):
            return []
        rows = rows[np.argsort(-results.scores[rows], kind="stable")[: evaluation.params.maxDets[-1]]]
        image = int(results.images[rows[0]])
        return overlaps(index, image, results, rows)[:, boxes - index.offsets[image]]

    evaluation.computeIoU = table


def _mean(values: Floats) -> float | None:
    defined = values[values > UNDEFINED]
    return float(defined.mean()) if defined.size else None
