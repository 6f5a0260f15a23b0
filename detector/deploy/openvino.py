"""Writing a folder for OpenVINO, through its converter."""

import io
import re
from dataclasses import replace
from pathlib import Path

from detector.deploy.graph import Job
from detector.deploy.onnx import OnnxOptions, to_onnx
from detector.extras import import_extra

_OPSET = 17
"""The newest of the exporter that takes seconds, not half a minute. The converter leaves no trace of it."""


def write_openvino(job: Job, path: Path) -> None:
    """Write model.xml at `path`, and model.bin beside it.

    OpenVINO's fp16 is a way to store weights, and each device chooses how it computes with them.
    """
    openvino = import_extra("openvino", "openvino", "OpenVINO")
    source = replace(job, precision="fp32") if job.precision == "fp16" else job
    model = openvino.convert_model(io.BytesIO(to_onnx(source, OnnxOptions(_OPSET))))
    openvino.save_model(model, path, compress_to_fp16=job.precision == "fp16")
    # In INT8, the indentation alone would be a tenth of nano's size.
    path.write_bytes(re.sub(rb">\s+<", b"><", path.read_bytes()))
