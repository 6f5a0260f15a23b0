"""Running an experiment: training it, and evaluating a checkpoint."""

from detector.engine.evaluation import evaluate
from detector.engine.training import train

__all__ = ["evaluate", "train"]
