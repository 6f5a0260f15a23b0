"""A module as the bytes of a self-contained file, with a way to run those very bytes."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from detector.errors import SettingError
from detector.inference.onnx_network import import_extra, open_session

OPSET = 18
"""The default, and the oldest that torch's present exporter writes."""
OLDEST_OPSET = 11

Converted = tuple[bytes, Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class OnnxOptions:
    opset: int = OPSET
    input_name: str = "images"
    output_name: str = "output"


def to_program(module: nn.Module, example: Tensor, dynamic: bool, metadata: dict[str, str]) -> Converted:
    entries = {key: json.loads(value) for key, value in metadata.items()}
    file = io.BytesIO()
    with _quietly():
        program = _trace(module, example, dynamic)
        program.example_inputs = None  # They can be larger than the weights.
        torch.export.save(program, file, extra_files={"metadata.json": json.dumps(entries)})
        return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def to_onnx(
    module: nn.Module, example: Tensor, dynamic: bool, metadata: dict[str, str], options: OnnxOptions
) -> Converted:
    onnx = import_extra("onnx")
    import_extra("onnxruntime")  # Now, not after the slow part.
    opset, inputs, outputs = options.opset, [options.input_name], [options.output_name]
    if not OLDEST_OPSET <= opset <= (newest := onnx.defs.onnx_opset_version()):
        raise SettingError(f"opset must be from {OLDEST_OPSET} to {newest}, but is {opset}.")
    if inputs == outputs or not all(inputs + outputs):
        raise SettingError("The input and the output need two different names.")
    with _quietly():
        if opset >= OPSET:
            import_extra("onnxscript")
            program = torch.onnx.export(
                _trace(module, example, dynamic),
                input_names=inputs,
                output_names=outputs,
                opset_version=opset,
                dynamic_shapes=({0: "batch"},) if dynamic else None,
                verbose=False,
            )
            assert program is not None
            model = program.model_proto
        else:  # What older TensorRT and ncnn read comes only from the TorchScript exporter.
            file = io.BytesIO()
            torch.onnx.export(
                module,
                (example,),
                file,  # type: ignore[arg-type]
                input_names=inputs,
                output_names=outputs,
                opset_version=opset,
                dynamic_axes={options.input_name: {0: "batch"}} if dynamic else None,
                dynamo=False,
            )
            model = onnx.load_from_string(file.getvalue())
    if (written := next(entry.version for entry in model.opset_import if not entry.domain)) != opset:
        raise SettingError(f"torch cannot write this model in opset {opset}. Use {written}.")

    # Old runtimes refuse a newer IR than the opset calls for. The notes hold this machine's source paths.
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    onnx.helper.set_model_props(model, metadata)
    content = model.SerializeToString()
    onnx.checker.check_model(content)
    session = open_session(content)
    return content, lambda pixels: torch.from_numpy(session.run(None, {inputs[0]: pixels.numpy()})[0])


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
