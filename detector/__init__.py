"""A YOLOX object-detection trainer. `docs/api.md` describes the names below."""

from typing import TYPE_CHECKING

from detector.lazy import lazy_names

__version__ = "0.3.0"

__all__ = [
    "Callback",
    "Comparison",
    "Detections",
    "Detector",
    "Results",
    "RunInfo",
    "__version__",
    "compare",
    "evaluate",
    "export",
    "load",
    "read_history",
    "review",
    "train",
]

if TYPE_CHECKING:
    from detector.deploy.export import export
    from detector.engine.train import train
    from detector.evaluation.compare import compare
    from detector.evaluation.comparison import Comparison
    from detector.evaluation.evaluate import evaluate
    from detector.evaluation.outcome import Results
    from detector.evaluation.review import review
    from detector.inference.detector import Detector
    from detector.inference.load import load
    from detector.reporting.callbacks import Callback, RunInfo
    from detector.reporting.metrics import read_history
    from detector.structures import Detections
else:
    __getattr__, __dir__ = lazy_names(__name__)
