"""Writing a detector as a file or a folder that runs without this package."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, get_args

import torch
from loguru import logger
from torch import Tensor

from detector.deploy.graph import Deployed, ExportPrecision, Form, Job, has_raw_form
from detector.deploy.litert import write_litert
from detector.deploy.metadata import metadata_of
from detector.deploy.ncnn import write_ncnn
from detector.deploy.onnx import OnnxOptions, write_onnx
from detector.deploy.openvino import write_openvino
from detector.deploy.program import write_program
from detector.deploy.quantize import Scheme, plan_int8
from detector.deploy.verify import check_fits_fp16, verify
from detector.errors import CheckpointError, RunError, SettingError, some_of
from detector.extras import import_extra
from detector.files import PARTIAL_SUFFIX, atomic_write, replace_file, write_json
from detector.inference.detector import Detector
from detector.inference.export_backend import ExportBackend
from detector.inference.torch_backend import TorchBackend
from detector.models import DetectionModel
from detector.outputs import check_outputs, is_our_model
from detector.standalone import METADATA_FILE, RUNTIMES


@dataclass(frozen=True)
class Target:
    """A format's writer, and what it can write. The format's row in `RUNTIMES` runs the result."""

    write: Callable[[Job, Path], None]
    """Takes the path of the model's file."""
    libraries: tuple[str, ...]
    """Those of the extra that has the format's name."""
    precisions: tuple[ExportPrecision, ...]
    forms: tuple[Form, ...] = get_args(Form)
    takes_batches: bool = True
    takes_foundation: bool = True
    int8: Scheme = Scheme()  # noqa: RUF009  It is a tuple.


TARGETS = {
    "onnx": Target(
        write_onnx, ("onnx", "onnxruntime"), ("fp32", "fp16", "int8"), int8=Scheme(integer_outputs=True)
    ),
    "pt2": Target(write_program, (), ("fp32",)),
    "openvino": Target(write_openvino, ("openvino", "onnx"), ("fp32", "fp16", "int8")),
    "ncnn": Target(
        write_ncnn,
        ("ncnn", "pnnx"),
        ("fp32", "fp16"),
        ("raw", "decoded"),
        takes_batches=False,
        takes_foundation=False,
    ),
    "litert": Target(
        write_litert,
        ("litert_torch",),
        ("fp32",),
        ("raw", "decoded"),
        takes_batches=False,
        takes_foundation=False,
    ),
}
"""The target of each format."""

_SCRATCH_COPIES = 5
"""How many copies of the weights a converter may write."""


@dataclass(frozen=True)
class ExportRequest:
    """What is to be exported, and where to."""

    path: Path
    format: str
    form: Form
    precision: ExportPrecision
    batch_size: int | None
    onnx_options: dict[str, Any]


def default_name(stem: str, format: str) -> str:
    """Name an export so that `format_of` knows it: model.onnx, or model_openvino for a folder."""
    return f"{stem}_{format}" if RUNTIMES[format].folder else stem + RUNTIMES[format].suffix


def format_of(path: Path) -> str:
    """Return the format that a name ends in, or raise SettingError."""
    for format, runtime in RUNTIMES.items():
        if path.name.lower().endswith(format if runtime.folder else runtime.suffix):
            return format
    suffixes = " or ".join(runtime.suffix for runtime in RUNTIMES.values() if not runtime.folder)
    raise SettingError(f"{path} does not end in {suffixes}. Name such a file, or give `format` for a folder.")


def check_request(request: ExportRequest, detector: Detector) -> None:
    """Raise a UsageError for all that can be known to fail, before the slow part."""
    assert isinstance(detector.backend, TorchBackend)
    format, batch_size = request.format, request.batch_size
    for name, value, choices in (
        ("format", format, tuple(TARGETS)),
        ("form", request.form, get_args(Form)),
        ("precision", request.precision, get_args(ExportPrecision)),
    ):
        if value not in choices:
            raise SettingError(f"{name} must be one of {', '.join(choices)}, but is {value!r}.")
    target = TARGETS[format]
    if request.precision not in target.precisions:
        others = " or ".join(name for name, other in TARGETS.items() if request.precision in other.precisions)
        raise SettingError(f"{format} cannot be exported in {request.precision}. Use {others} for that.")
    if request.form != "decoded" and detector.info.task.outputs:
        raise SettingError(
            f"The {request.form} form holds only upright boxes, and {detector.path} is of task={detector.task}. "
            "Use decoded, which is its default."
        )
    if request.form not in target.forms:
        raise SettingError(f"{format} cannot hold the {request.form} form. Use {' or '.join(target.forms)}.")
    if request.form == "raw" and not has_raw_form(detector.backend.model):
        raise SettingError(
            f"The raw form is YOLOX's, and {detector.path} has a decode of its own. Use decoded or nms."
        )
    has_foundation = detector.backend.model.foundation is not None
    if has_foundation and not target.takes_foundation:
        others = " or ".join(name for name, other in TARGETS.items() if other.takes_foundation)
        raise SettingError(f"A model with a foundation cannot be exported to {format}. Use {others}.")
    if batch_size is not None and batch_size < 1:
        raise SettingError(f"The batch size must be at least 1, but is {batch_size}.")
    if batch_size != 1 and not target.takes_batches:
        raise SettingError(f"{format} takes one image at a time. Leave the batch size at 1.")
    if request.onnx_options and format != "onnx":
        raise SettingError(
            f"Only ONNX has the option {next(iter(request.onnx_options)).replace('_', ' ')}. Leave it out."
        )
    _check_destination(request.path, format, detector.path)
    for library in target.libraries:
        import_extra(library, format, f"The format {format}")
    if format == "onnx":
        OnnxOptions(**request.onnx_options).check(
            int8=request.precision == "int8",
            attention=has_foundation,
            further_outputs=_further_outputs(detector),
        )
    if not all(weight.isfinite().all() for weight in detector.backend.model.parameters()):
        raise CheckpointError(
            f"{detector.path} has weights that are not finite. Export an earlier checkpoint."
        )


def write_export(request: ExportRequest, detector: Detector, calibration: Tensor | None = None) -> None:
    """Write a checked request, once the result has been run and agrees with PyTorch. Until then, older files stay.

    INT8 needs `calibration`: letterboxed (images, 3, height, width) uint8 BGR images.
    """
    assert isinstance(detector.backend, TorchBackend)
    path, precision = request.path, request.precision
    model = copy.deepcopy(detector.backend.model).cpu().requires_grad_(False)
    scheme = Scheme(symmetric=True) if request.onnx_options.get("symmetric") else TARGETS[request.format].int8
    plan = [] if calibration is None else plan_int8(model, calibration, scheme)
    model.to(memory_format=torch.contiguous_format)
    if precision == "fp16":
        check_fits_fp16(model, detector.size)
    job = Job(
        module=Deployed(model, request.form, detector.options).eval(),
        example=torch.zeros(
            request.batch_size or 2, 3, *detector.size
        ),  # Tracing would take 1 for a constant.
        dynamic=request.batch_size is None,
        precision=precision,
        int8_plan=plan,
        metadata=metadata_of(
            replace(detector.info, options=detector.options), model.strides, request.form, precision
        ),
        further_outputs=_further_outputs(detector),
        onnx_options=request.onnx_options,
    )
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:

        def convert(module: Deployed) -> ExportBackend:
            return _convert(replace(job, module=module), request.format, Path(mkdtemp(dir=scratch)))

        try:
            with _quietly():
                draft = convert(job.module)
                verdict = verify(draft, job.module, convert, precision, calibration)
        except (SettingError, RunError, OSError, MemoryError):
            raise
        except Exception as error:  # A custom or timm model may do what an exporter or the runtime cannot.
            _check_room(Path(scratch), model)
            raise RunError(f"The export failed, and {path} was not written. {_root_cause(error)}") from error
        _put_in_place(draft.path, path)
    logger.info(f"Wrote {path} ({request.form}, {precision}, {size_of(path) / 1e6:.1f} MB), which {verdict}.")


def size_of(path: Path) -> int:
    """Return the bytes of an export, file or folder."""
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def _further_outputs(detector: Detector) -> tuple[str, ...]:
    return tuple(name for name, _ in detector.info.task.outputs)


def _check_destination(path: Path, format: str, source: Path) -> None:
    runtime = RUNTIMES[format]

    def obstacle(path: Path) -> str | None:
        if not runtime.folder:
            return None if is_our_model(path) else "is not one of detector's exports"
        names = sorted(file.name for file in path.glob("*"))
        if names and not (names == sorted(runtime.folder) and is_our_model(path / METADATA_FILE)):
            return f"is not an earlier {format} export, and would lose {some_of(names)}"
        return "is the current folder" if path.resolve() == Path.cwd() else None

    if not runtime.folder and (path.suffix.lower() != runtime.suffix or path.is_dir()):
        raise SettingError(f"For {format}, `output` must end in {runtime.suffix} and be a file: {path}")
    if runtime.folder and (
        path.is_file() or path.suffix.lower() in {each.suffix for each in RUNTIMES.values()}
    ):
        example = default_name(path.stem, format)
        raise SettingError(
            f"The format is {format}, so `output` must be a folder, such as {example}, but is {path}."
        )
    check_outputs("The export", [path], obstacle, inputs=[source])


def _convert(job: Job, format: str, folder: Path) -> ExportBackend:
    """Write an export into an empty folder, and open it as any user of it would."""
    runtime = RUNTIMES[format]
    TARGETS[format].write(job, file := folder / f"model{runtime.suffix}")
    if not runtime.folder:
        return ExportBackend(file)
    write_json(folder / METADATA_FILE, job.metadata)
    return ExportBackend(folder)


def _check_room(scratch: Path, model: DetectionModel) -> None:
    """Raise the system's error if the disk is too full for a conversion, which converters do not tell apart."""
    with atomic_write(scratch / "weights") as file:
        for weight in _SCRATCH_COPIES * [*model.parameters()]:
            file.write(bytes(weight.nbytes))


def _put_in_place(draft: Path, path: Path) -> None:
    """Copy an export to `path`. A folder is swapped whole, so that it never mixes two models."""
    if draft.is_file():
        with atomic_write(path) as file:
            file.write(draft.read_bytes())
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(PARTIAL_SUFFIX, ".", path.parent, ignore_cleanup_errors=True) as beside:
        new, old = Path(beside, "new"), Path(beside, "old")
        for part in draft.iterdir():
            _put_in_place(part, new / part.name)
        try:
            if path.exists():
                replace_file(path, old)
            replace_file(new, path)
        finally:
            if old.exists() and not path.exists():
                replace_file(old, path)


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


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
