"""From a network's raw output to detections."""

from detector.inference.postprocess import postprocess

__all__ = ["postprocess"]
