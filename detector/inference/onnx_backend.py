"""An ONNX file, ours or YOLOX's, run by ONNX Runtime."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from detector.data.render import PADDING
from detector.errors import CheckpointError, SettingError
from detector.extras import import_extra
from detector.inference.metadata import Description
from detector.inference.postprocess import Thresholds, postprocess
from detector.models.grid import Grid, split, with_decoded_boxes
from detector.pixels import PixelFormat
from detector.structures import Detections

_CPU = torch.device("cpu")
_CUDA_PROVIDER = "CUDAExecutionProvider"
_YOLOX_STRIDES = (8, 16, 32)


def import_for_onnx(name: str) -> Any:
    return import_extra(name, "onnx", "ONNX")


def open_session(model: bytes, device: torch.device = _CPU, threads: int | None = None) -> Any:
    """Open a model from memory, so that a file cannot make the runtime read others."""
    runtime = import_for_onnx("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    # Idle threads would spin on the cores that decoding and NMS need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    wants_gpu = device.type == "cuda" and _CUDA_PROVIDER in runtime.get_available_providers()
    gpu = [(_CUDA_PROVIDER, {"device_id": device.index or 0})] if wants_gpu else []
    return runtime.InferenceSession(model, options, providers=[*gpu, "CPUExecutionProvider"])


class OnnxBackend:
    """An ONNX file in ONNX Runtime. `pixels` are for a file that does not state its own.

    `device` is a wish: the attribute of that name says where the runtime really put the model.
    """

    def __init__(
        self, path: Path, device: torch.device, pixels: PixelFormat, threads: int | None = None
    ) -> None:
        if not path.is_file():
            raise CheckpointError(f"There is no ONNX file {path}.")
        self.path, content = path, path.read_bytes()
        try:
            self._session = open_session(content, device, threads)
            [self._input] = self._session.get_inputs()
            metadata = self._session.get_modelmeta().custom_metadata_map
            is_ours = "detector_version" in metadata
            self.description = Description.from_metadata(metadata) if is_ours else self._examine(pixels)
        except (SettingError, MemoryError):
            raise
        except Exception as error:  # The runtime's errors share no other base.
            cause = str(error).strip().partition("\n")[0]
            raise CheckpointError(f"{path} cannot be used as a detector's ONNX file: {cause}") from error
        # A provider that lacks its libraries is listed all the same, and falls back to the CPU.
        self.device = device if _CUDA_PROVIDER in self._session.get_providers() else _CPU
        self._anchors = Grid.of(self.description.size, self.description.strides, _CPU).anchors

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.description.classes

    @property
    def num_classes(self) -> int:
        return self._num_classes if self.classes is None else len(self.classes)

    @property
    def built_in_thresholds(self) -> Thresholds | None:
        """Those that the graph itself applies, if it holds NMS."""
        return self.description.thresholds if self.description.form == "nms" else None

    def detect(self, images: Tensor, thresholds: Thresholds) -> list[Detections]:
        outputs = self._outputs(self.description.pixels.convert(images.cpu()))
        return [self._read(output, thresholds) for output in outputs]

    def _outputs(self, pixels: Tensor) -> list[Tensor]:
        """Return each image's output. A file with a fixed batch gets that many at a time, filled up with copies."""
        batch, outputs = self._fixed_batch() or len(pixels), []
        for part in pixels.split(batch):
            output = self._run(part[torch.arange(batch).clamp(max=len(part) - 1)])
            is_flat = self.description.form == "nms"
            outputs += [output[output[:, 0] == i] if is_flat else output[i] for i in range(len(part))]
        return outputs

    def _read(self, output: Tensor, thresholds: Thresholds) -> Detections:
        if self.description.form == "nms":
            rows = output[output[:, 5] >= thresholds.confidence]
            return Detections(rows[:, 1:5].numpy(), rows[:, 5].numpy(), rows[:, 6].long().numpy())
        if self.description.form == "raw":
            output = with_decoded_boxes(output, self._anchors)
        return postprocess(output, thresholds)

    def _run(self, pixels: Tensor) -> Tensor:
        if self._input.type == "tensor(float16)":
            pixels = pixels.half()
        output = self._session.run(None, {self._input.name: pixels.contiguous().numpy()})[0]
        return torch.from_numpy(output).float()

    def _fixed_batch(self) -> int | None:
        return self._input.shape[0] if isinstance(self._input.shape[0], int) else None

    def _examine(self, pixels: PixelFormat) -> Description:
        """Describe a file from YOLOX's exporter, which writes no metadata, by its output for a blank image."""
        size = tuple(self._input.shape[2:])
        if len(size) != 2 or not all(isinstance(side, int) for side in size):
            raise ValueError(
                f"its input is {self._input.shape}, not (batch, 3, height, width) of a fixed size."
            )
        output = self._run(pixels.convert(torch.full((self._fixed_batch() or 1, 3, *size), PADDING)))
        anchors = Grid.of(size, _YOLOX_STRIDES, _CPU).anchors
        if output.ndim != 3 or output.shape[1] != len(anchors) or output.shape[2] < 6:
            raise ValueError(
                f"its output is {tuple(output.shape)}, not (batch, {len(anchors)}, 5 + classes)."
            )
        self._num_classes = split(output)[2].shape[2]
        # Offsets average less than a cell, and decoded centres about half the image.
        is_decoded = output[..., 0].mean() > size[1] / 4
        return Description("decoded" if is_decoded else "raw", None, size, _YOLOX_STRIDES, pixels, None)
