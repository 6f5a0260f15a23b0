"""A module as the bytes of a self-contained file, with a way to run those very bytes."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from detector.errors import SettingError
from detector.inference.onnx_backend import import_for_onnx, open_session

OPSET = 18
"""The default, and the oldest that torch's present exporter writes."""
OLDEST_OPSET = 11

Converted = tuple[bytes, "Runner"]
"""The content of an exported file, and the means to run it."""


@dataclass(frozen=True)
class Runner:
    """Runs an exported file on (batch, 3, height, width) pixels."""

    run: Callable[[Tensor], Tensor]
    export_another: Callable[[nn.Module], Converted]
    """Exports another module with the same options."""

    def __call__(self, pixels: Tensor) -> Tensor:
        return self.run(pixels)


@dataclass(frozen=True)
class OnnxOptions:
    """The opset of an ONNX file, and the names of its input and output."""

    opset: int = OPSET
    input_name: str = "images"
    output_name: str = "output"


def to_program(module: nn.Module, example: Tensor, dynamic: bool, metadata: dict[str, str]) -> Converted:
    """Export `module` as a .pt2 file, traced on `example`. With `dynamic`, it takes any batch size."""
    entries = {key: json.loads(value) for key, value in metadata.items()}
    file = io.BytesIO()
    with _quietly():
        program = _trace(module, example, dynamic)
        program.example_inputs = None  # They can be larger than the weights.
        torch.export.save(program, file, extra_files={"metadata.json": json.dumps(entries)})
        run = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), Runner(run, lambda other: to_program(other, example, dynamic, metadata))


def to_onnx(
    module: nn.Module, example: Tensor, dynamic: bool, metadata: dict[str, str], options: OnnxOptions
) -> Converted:
    """Export `module` as an ONNX file, traced on `example`. With `dynamic`, it takes any batch size.

    Raises SettingError if the options cannot be met.
    """
    onnx = import_for_onnx("onnx")
    import_for_onnx("onnxruntime")  # Now, not after the slow part.
    opset, newest = options.opset, onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise SettingError(f"opset must be from {OLDEST_OPSET} to {newest}, but is {opset}.")
    if len({options.input_name, options.output_name} - {""}) < 2:
        raise SettingError("The input and the output need two different names.")
    with _quietly():
        model = onnx.load_from_string(_graph_of(module, example, dynamic, options))
    if (written := next(entry.version for entry in model.opset_import if not entry.domain)) != opset:
        raise SettingError(f"torch cannot write this model in opset {opset}. Use {written}.")

    # Old runtimes refuse a newer IR than they know, so state the oldest that will do.
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # Stack traces, with this machine's paths in them.
        part.ClearField("doc_string")
    # Converters size their buffers by the output's shape, which the exporters leave vague.
    first, *rest = module(example).shape
    shape = ["batch" if dynamic else first, *rest]
    if len(shape) == 2:
        shape[0] = "detections"
    output = onnx.helper.make_tensor_value_info(options.output_name, onnx.TensorProto.FLOAT, shape)
    graph.output[0].CopyFrom(output)
    onnx.helper.set_model_props(model, metadata)
    content = model.SerializeToString()
    onnx.checker.check_model(content)
    session = open_session(content)
    return content, Runner(
        lambda pixels: torch.from_numpy(session.run(None, {options.input_name: pixels.numpy()})[0]),
        lambda other: to_onnx(other, example, dynamic, metadata, options),
    )


def _graph_of(module: nn.Module, example: Tensor, dynamic: bool, options: OnnxOptions) -> bytes:
    export: Callable[..., Any] = partial(
        torch.onnx.export,
        input_names=[options.input_name],
        output_names=[options.output_name],
        opset_version=options.opset,
        verbose=False,
    )
    batch = {0: "batch"} if dynamic else {}
    if options.opset >= OPSET:
        import_for_onnx("onnxscript")
        program = export(_trace(module, example, dynamic), dynamic_shapes=(batch,) if dynamic else None)
        return program.model_proto.SerializeToString()
    # What older TensorRT and ncnn read comes only from the TorchScript exporter.
    export(module, (example,), file := io.BytesIO(), dynamic_axes={options.input_name: batch}, dynamo=False)
    return file.getvalue()


def _trace(module: nn.Module, example: Tensor, dynamic: bool) -> torch.export.ExportedProgram:
    shapes = ({0: torch.export.Dim.DYNAMIC},) if dynamic else None
    return torch.export.export(module, (example,), dynamic_shapes=shapes)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters remark on their own internals. What matters is checked by running the result."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
