"""A YOLOX object-detection trainer. `docs/api.md` describes the names below."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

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
    from detector.engine.compare import compare
    from detector.engine.evaluate import evaluate
    from detector.engine.export import export
    from detector.engine.load import load
    from detector.engine.train import train
    from detector.engine.validator import Results
    from detector.evaluation.comparison import Comparison
    from detector.inference.detector import Detector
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
        "Results": "engine.validator",
        "RunInfo": "reporting.callbacks",
        "compare": "engine.compare",
        "evaluate": "engine.evaluate",
        "export": "engine.export",
        "load": "engine.load",
        "read_history": "reporting.metrics",
        "train": "engine.train",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
