"""Writing a folder for OpenVINO, through its converter."""

import io
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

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
    if job.precision == "int8":
        _shorten(model)
    openvino.save_model(model, path, compress_to_fp16=job.precision == "fp16")
    # In INT8, the indentation alone would be a tenth of nano's size.
    path.write_bytes(re.sub(rb"\s+(<|/>)", rb"\1", path.read_bytes()))


def _shorten(model: Any) -> None:
    """Share equal constants and number the nodes. The XML of an INT8 nano is over half as large as its weights."""
    first: dict[tuple[Any, ...], Any] = {}
    for number, node in enumerate(model.get_ordered_ops()):
        node.set_friendly_name(str(number))
        if node.get_type_name() == "Constant":
            values = node.get_data()
            equal = first.setdefault((values.dtype, values.shape, values.tobytes()), node)
            node.output(0).get_tensor().set_names(set())
            for reader in node.output(0).get_target_inputs():
                reader.replace_source_output(equal.output(0))
