"""Opening each format of export in its own runtime."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from detector.extras import import_extra
from detector.inference.metadata import ENTRIES

METADATA_FILE = "metadata.json"
CPU = torch.device("cpu")

_CUDA_PROVIDER = "CUDAExecutionProvider"


@dataclass(frozen=True)
class Session:
    """An export that is ready to run."""

    run: Callable[[NDArray[np.float32]], NDArray[Any]]
    """Maps (batch, 3, height, width) pixels to the output. Several threads may call it at once."""
    input_shape: tuple[int | None, ...]
    """None stands for any size."""
    metadata: Mapping[str, Any] | None
    """Only our own exports have it."""
    device: torch.device = CPU


@dataclass(frozen=True)
class Runtime:
    """How a format is recognised and opened."""

    name: str
    suffix: str
    """That of the model's file."""
    open: Callable[[Path, torch.device, int], Session]
    """Takes the model's file, the device that is wished for, and the number of threads."""
    folder: tuple[str, ...] = ()
    """If the export is a folder, the names of its files, with the model's first."""


def _open_onnx(path: Path, device: torch.device, threads: int) -> Session:
    runtime = import_extra("onnxruntime", "onnx", "ONNX")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    # Idle threads would spin on the cores that decoding and NMS need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    wants_gpu = device.type == "cuda" and _CUDA_PROVIDER in runtime.get_available_providers()
    gpu = [(_CUDA_PROVIDER, {"device_id": device.index or 0})] if wants_gpu else []
    # From memory, so that a file cannot make the runtime read others.
    session = runtime.InferenceSession(path.read_bytes(), options, providers=[*gpu, "CPUExecutionProvider"])
    [images], entries = session.get_inputs(), session.get_modelmeta().custom_metadata_map
    dtype = np.float16 if images.type == "tensor(float16)" else np.float32
    return Session(
        lambda pixels: session.run(None, {images.name: pixels.astype(dtype, copy=False)})[0],
        _fixed_sides(images.shape),
        {key: json.loads(entries[key]) for key in ENTRIES if key in entries}
        if "detector_version" in entries
        else None,
        # A provider that lacks its libraries is listed all the same, and falls back to the CPU.
        device if _CUDA_PROVIDER in session.get_providers() else CPU,
    )


def _open_program(path: Path, device: torch.device, threads: int) -> Session:
    extra = {METADATA_FILE: ""}
    with path.open("rb") as file:
        program = torch.export.load(file, extra_files=extra)
    [name], module = program.graph_signature.user_inputs, program.module()
    [images] = program.graph.find_nodes(op="placeholder", target=name)

    @torch.no_grad()
    def run(pixels: NDArray[np.float32]) -> NDArray[Any]:
        return module(torch.from_numpy(pixels)).numpy()

    return Session(run, _fixed_sides(images.meta["val"].shape), json.loads(extra[METADATA_FILE] or "null"))


def _open_openvino(path: Path, device: torch.device, threads: int) -> Session:
    openvino = import_extra("openvino", "openvino", "OpenVINO")
    # Left to itself, it would compute in bf16 or fp16 on processors that have them, and pin our threads.
    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    model = openvino.Core().compile_model(path, "CPU", options)
    return Session(
        lambda pixels: model.create_infer_request().infer([pixels])[0],
        tuple(side.get_length() if side.is_static else None for side in model.input().partial_shape),
        _metadata_beside(path),
    )


def _open_ncnn(path: Path, device: torch.device, threads: int) -> Session:
    ncnn = import_extra("ncnn", "ncnn", "ncnn")
    if (metadata := _metadata_beside(path)) is None:
        raise ValueError(f"there is no {METADATA_FILE} beside it.")
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise ValueError("ncnn cannot read it.")

    def run(pixels: NDArray[np.float32]) -> NDArray[Any]:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(pixels[0]).clone())
            status, output = extractor.extract("out0")
            if status:
                raise ValueError(f"ncnn failed with status {status}.")
            return np.array(output)[None]

    return Session(run, (1, 3, *metadata["size"]), metadata)


def _open_litert(path: Path, device: torch.device, threads: int) -> Session:
    litert = import_extra("ai_edge_litert.interpreter", "litert", "LiteRT")
    runner = litert.Interpreter(model_content=path.read_bytes(), num_threads=threads).get_signature_runner()
    [(name, images)], one_at_a_time = runner.get_input_details().items(), Lock()

    def run(pixels: NDArray[np.float32]) -> NDArray[Any]:
        with one_at_a_time:  # An interpreter has one set of buffers.
            [output] = runner(**{name: pixels}).values()
        return output

    return Session(run, tuple(images["shape"].tolist()), _metadata_beside(path))


RUNTIMES = {
    "onnx": Runtime("ONNX Runtime", ".onnx", _open_onnx),
    "pt2": Runtime("torch.export", ".pt2", _open_program),
    "openvino": Runtime("OpenVINO", ".xml", _open_openvino, ("model.xml", "model.bin", METADATA_FILE)),
    "ncnn": Runtime("ncnn", ".param", _open_ncnn, ("model.param", "model.bin", METADATA_FILE)),
    "litert": Runtime("LiteRT", ".tflite", _open_litert, ("model.tflite", METADATA_FILE)),
}
"""The runtime of each format."""


def find_export(path: Path) -> tuple[Runtime, Path] | None:
    """Return the runtime and the model's file, if `path` names an export: its file, or its folder."""
    for runtime in RUNTIMES.values():
        if runtime.folder and (path / runtime.folder[0]).is_file():
            return runtime, path / runtime.folder[0]
        if path.suffix.lower() == runtime.suffix:
            return runtime, path
    return None


def _fixed_sides(shape: Any) -> tuple[int | None, ...]:
    return tuple(side if isinstance(side, int) else None for side in shape)


def _metadata_beside(path: Path) -> Mapping[str, Any] | None:
    file = path.with_name(METADATA_FILE)
    return json.loads(file.read_bytes()) if file.is_file() else None
