"""Writing a .pt2 file, for `torch.export.load`."""

import io
import json
from pathlib import Path

import torch
from torch import Tensor, nn

from detector.deploy.graph import Job
from detector.standalone import METADATA_FILE


def write_program(job: Job, path: Path) -> None:
    """Write the traced program, with the metadata inside it."""
    program = trace(job.module, job.example, job.dynamic)
    program.example_inputs = None  # They can be larger than the weights.
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It has this machine's paths in it.
    torch.export.save(program, file := io.BytesIO(), extra_files={METADATA_FILE: json.dumps(job.metadata)})
    path.write_bytes(file.getbuffer())


def trace(module: nn.Module, example: Tensor, dynamic: bool) -> torch.export.ExportedProgram:
    """Trace `module` on `example`. With `dynamic`, the program takes any batch size."""
    shapes = ({0: torch.export.Dim.DYNAMIC},) if dynamic else None
    return torch.export.export(module, (example,), dynamic_shapes=shapes)
