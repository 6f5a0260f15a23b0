"""Writing an ONNX file."""

import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from detector.choices import OLDEST_OPSET, OPSET
from detector.deploy.graph import Job
from detector.deploy.program import trace
from detector.deploy.qdq import insert_qdq
from detector.errors import SettingError
from detector.extras import import_extra

_OLDEST_INT8_OPSET = 13
"""The first with a step for each channel of the weights."""
_OLDEST_ATTENTION_OPSET = 14


@dataclass(frozen=True)
class OnnxOptions:
    """The opset of an ONNX file, the names of its input and output, and whether its INT8 is TensorRT's."""

    opset: int = OPSET
    input_name: str = "images"
    output_name: str = "output"
    symmetric: bool = False

    def check(self, int8: bool, attention: bool, further_outputs: Sequence[str]) -> None:
        """Raise SettingError if they cannot be met."""
        if self.symmetric and not int8:
            raise SettingError("`symmetric` is a kind of INT8. Export in INT8, or leave it out.")
        oldest = _OLDEST_ATTENTION_OPSET if attention else _OLDEST_INT8_OPSET if int8 else OLDEST_OPSET
        newest = import_extra("onnx", "onnx", "ONNX").defs.onnx_opset_version()
        if not oldest <= self.opset <= newest:
            raise SettingError(
                f"opset must be from {oldest} to {newest} for this model and precision, but is {self.opset}."
            )
        if len({self.input_name, self.output_name} - {""}) < 2:
            raise SettingError("The input and the output need two different names.")
        if taken := {self.input_name, self.output_name} & set(further_outputs):
            raise SettingError(
                f"{min(taken)} is the name of another of this model's outputs. Choose another."
            )
        if self.opset >= OPSET:
            import_extra("onnxscript", "onnx", "ONNX")


def write_onnx(job: Job, path: Path) -> None:
    """Write one file that holds the graph, the weights and the metadata."""
    path.write_bytes(to_onnx(job, OnnxOptions(**job.onnx_options)))


def to_onnx(job: Job, options: OnnxOptions) -> bytes:
    """Return the content of an ONNX file. Raises SettingError if torch cannot write the model in that opset."""
    onnx = import_extra("onnx", "onnx", "ONNX")
    model = onnx.load_from_string(_graph_of(job, options))
    if (written := next(entry.version for entry in model.opset_import if not entry.domain)) != options.opset:
        raise SettingError(f"torch cannot write this model in opset {options.opset}. Use {written}.")
    if job.precision == "int8":
        insert_qdq(model, job.int8_plan, options.symmetric)

    # Old runtimes refuse a newer IR than they know, so state the oldest that will do.
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # Stack traces, with this machine's paths in them.
        part.ClearField("doc_string")
    # Converters size their buffers by the output's shape, which the exporters leave vague.
    names = options.output_name, *job.further_outputs
    for output, name, example in zip(graph.output, names, job.module.outputs(job.example), strict=True):
        first = "detections" if job.module.form == "nms" else "batch" if job.dynamic else len(example)
        shape = [first, *example.shape[1:]]
        output.CopyFrom(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in job.metadata.items()})
    content = model.SerializeToString()
    onnx.checker.check_model(content)
    return content


def _graph_of(job: Job, options: OnnxOptions) -> bytes:
    module = job.module.in_fp16() if job.precision == "fp16" else job.module
    export: Callable[..., Any] = partial(
        torch.onnx.export,
        input_names=[options.input_name],
        output_names=[options.output_name, *job.further_outputs],
        opset_version=options.opset,
        verbose=False,
    )
    batch = {0: "batch"} if job.dynamic else {}
    if options.opset >= OPSET:
        program = export(
            trace(module, job.example, job.dynamic), dynamic_shapes=(batch,) if job.dynamic else None
        )
        return program.model_proto.SerializeToString()
    # What older converters read comes only from the TorchScript exporter.
    export(
        module, (job.example,), file := io.BytesIO(), dynamic_axes={options.input_name: batch}, dynamo=False
    )
    return file.getvalue()
