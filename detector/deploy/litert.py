"""Writing a folder for LiteRT, formerly TensorFlow Lite, through its converter."""

import io
from contextlib import redirect_stdout
from pathlib import Path

from detector.deploy.graph import Job
from detector.extras import import_extra


def write_litert(job: Job, path: Path) -> None:
    """Write model.tflite at `path`. Its input keeps the channels first, as in every other format."""
    converter = import_extra("litert_torch", "litert", "LiteRT")
    with redirect_stdout(io.StringIO()):  # It lists each of its passes.
        content = converter.convert(job.module, (job.example,)).model_content()
    path.write_bytes(content)
