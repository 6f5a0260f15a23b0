"""Label assignment and the loss: whole batches at a time, without reading a value on the host."""

from detector.losses.objective import Objective
from detector.losses.simota import simota
from detector.losses.yolox import YOLOXLoss

__all__ = ["Objective", "YOLOXLoss", "simota"]
