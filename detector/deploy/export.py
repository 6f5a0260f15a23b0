"""Writing a detector as a file that runs without this package."""

import copy
import os
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from loguru import logger

from detector.deploy.graph import Deployed
from detector.deploy.onnx import OnnxOptions, to_onnx, to_program
from detector.deploy.verify import verify
from detector.errors import CheckpointError, DetectorError, RunError, SettingError
from detector.files import atomic_write
from detector.inference.backends import TorchBackend
from detector.inference.detector import Detector
from detector.inference.metadata import CARRIED_SETTINGS, Description, Form

Format = Literal["onnx", "pt2"]


def export(
    detector: Detector,
    output: str | os.PathLike[str],
    *,
    form: Form = "raw",
    batch_size: int | None = 1,
    opset: int | None = None,
    input_name: str | None = None,
    output_name: str | None = None,
) -> Path:
    """Write an .onnx file, or a .pt2 file for `torch.export.load`, once it has been run and agrees with PyTorch.

    `form` is "raw" as YOLOX's deployments read it, "decoded", or "nms" with the detector's thresholds built in.
    A `batch_size` of None takes any. ONNX has opset 18 and the names "images" and "output" unless given others.
    """
    path = Path(output)
    given = {"opset": opset, "input_name": input_name, "output_name": output_name}
    for_onnx: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if not isinstance(detector.backend, TorchBackend):
        raise CheckpointError(f"{detector.path} is an export already. Give the checkpoint that it came from.")
    _check_destination(path, detector.path)
    if form not in get_args(Form):
        raise SettingError(f"form must be raw, decoded or nms, but is {form!r}.")
    if batch_size is not None and batch_size < 1:
        raise SettingError(f"The batch size must be at least 1, but is {batch_size}.")
    if for_onnx and path.suffix.lower() != ".onnx":
        raise SettingError(f"Only ONNX has an {next(iter(for_onnx)).replace('_', ' ')}. Leave it out.")
    if detector.backend.precision != "fp32":
        raise SettingError(
            "Exports are fp32. Leave precision unset, and lower it in the deployment's converter."
        )
    if not all(weight.isfinite().all() for weight in detector.backend.model.parameters()):
        raise CheckpointError(
            f"{detector.path} has weights that are not finite. Export an earlier checkpoint."
        )

    model = copy.deepcopy(detector.backend.model).cpu()
    model.to(memory_format=torch.contiguous_format)
    deployed = Deployed(model, form, detector.size, detector.thresholds).eval()
    metadata = Description(
        form,
        detector.classes,
        detector.size,
        model.strides,
        model.pixels,
        detector.thresholds,
        detector.backend.best_confidence,
        {name: value for name, value in detector.settings.items() if name in CARRIED_SETTINGS},
    ).to_metadata()
    # Tracing would take a batch of one for a constant.
    example, dynamic = torch.zeros(batch_size or 2, 3, *detector.size), batch_size is None
    try:
        if path.suffix.lower() == ".onnx":
            content, run = to_onnx(deployed, example, dynamic, metadata, OnnxOptions(**for_onnx))
        else:
            content, run = to_program(deployed, example, dynamic, metadata)
        difference = verify(run, deployed, detector.size, batch_size)
    except DetectorError:
        raise
    except Exception as error:  # A custom or timm model may do what an exporter or the runtime cannot.
        raise RunError(f"The export failed, and {path} was not written. {_root_cause(error)}") from error
    with atomic_write(path) as file:
        file.write(content)
    logger.info(
        f"Wrote {path} ({form}, {len(content) / 1e6:.1f} MB), which is within {difference:.0e} of PyTorch."
    )
    return path


def _check_destination(path: Path, source: Path) -> None:
    if path.suffix.lower().removeprefix(".") not in get_args(Format) or path.is_dir():
        raise SettingError(f"The output must be a file that ends in .onnx or .pt2, but is {path}.")
    if path.exists() and source.exists() and path.samefile(source):
        raise SettingError(f"{path} is the checkpoint itself. Choose another file.")


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
