"""Stands in for `yolox.evaluators`."""

from dataclasses import dataclass
from typing import Any

from detector.structures import Size

NAMES = ("COCOEvaluator", "VOCEvaluator")


@dataclass
class Evaluator:
    dataloader: Any
    img_size: Size
    confthre: float
    nmsthre: float
    num_classes: int


@dataclass
class COCOEvaluator(Evaluator):
    testdev: bool = False
    per_class_AP: bool = True
    per_class_AR: bool = False


class VOCEvaluator(Evaluator):
    pass
