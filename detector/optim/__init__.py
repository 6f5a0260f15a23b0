"""Optimisers, learning-rate schedules, the weights' moving average, and the step that applies them."""

from detector.optim.ema import ModelEMA
from detector.optim.optimizers import build_optimizer
from detector.optim.schedules import LRSchedule

__all__ = ["LRSchedule", "ModelEMA", "build_optimizer"]
