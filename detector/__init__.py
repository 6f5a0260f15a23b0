"""A YOLOX object-detection trainer. `docs/api.md` describes the names below."""

from importlib import import_module
from typing import TYPE_CHECKING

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
    "train",
]

if TYPE_CHECKING:
    from detector.deploy.export import export
    from detector.engine.train import train
    from detector.evaluation.compare import compare
    from detector.evaluation.comparison import Comparison
    from detector.evaluation.evaluate import evaluate
    from detector.evaluation.outcome import Results
    from detector.inference.detector import Detector
    from detector.inference.load import load
    from detector.reporting.callbacks import Callback, RunInfo
    from detector.reporting.metrics import read_history
    from detector.structures import Detections
else:
    # Imported on first use, so that `detector --help` and the data commands do not wait for torch.
    _HOMES = {
        "Callback": "reporting.callbacks",
        "Comparison": "evaluation.comparison",
        "Detections": "structures",
        "Detector": "inference.detector",
        "Results": "evaluation.outcome",
        "RunInfo": "reporting.callbacks",
        "compare": "evaluation.compare",
        "evaluate": "evaluation.evaluate",
        "export": "deploy.export",
        "load": "inference.load",
        "read_history": "reporting.metrics",
        "train": "engine.train",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
