"""From pictures to detections: NMS, detectors to call, sliced inference, and exports."""

from detector.inference.detector import Detector
from detector.inference.exporting import export
from detector.inference.postprocess import postprocess

__all__ = ["Detector", "export", "postprocess"]
