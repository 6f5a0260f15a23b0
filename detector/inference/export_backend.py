"""An export as a backend: any of ours, or a file from YOLOX's exporter."""

from pathlib import Path

import torch
from torch import Tensor

from detector.data.render import PADDING
from detector.errors import CheckpointError, SettingError
from detector.images import Size
from detector.inference.metadata import Description
from detector.inference.postprocess import Thresholds, postprocess
from detector.inference.runtimes import CPU, METADATA_FILE, find_export
from detector.models.grid import Grid, split, with_decoded_boxes
from detector.pixels import PixelFormat
from detector.structures import Detections

_YOLOX_STRIDES = (8, 16, 32)


class ExportBackend:
    """An export, file or folder, in its own runtime. `pixels` are for a file that does not state its own.

    `device` is a wish: the attribute of that name says where the runtime really put the model.
    """

    def __init__(
        self,
        path: Path,
        device: torch.device = CPU,
        pixels: PixelFormat | None = None,
        threads: int | None = None,
    ) -> None:
        if (found := find_export(path)) is None or not found[1].is_file():
            raise CheckpointError(f"There is no exported model {path}.")
        self.path, (self.runtime, file) = path, found
        try:
            self._session = self.runtime.open(file, device, threads or torch.get_num_threads())
            if self._session.metadata is None:
                self.description = self._examine(pixels or PixelFormat())
            else:
                self.description = Description.from_metadata(self._session.metadata)
                if self.runtime.folder:
                    self._check_description()
        except (SettingError, MemoryError):
            raise
        except Exception as error:  # The runtimes' errors share no other base.
            cause = " ".join(str(error).split())[-300:]
            raise CheckpointError(
                f"{path} cannot be used as a detector in {self.runtime.name}: {cause}"
            ) from error
        self.device = self._session.device
        self._anchors = Grid.of(self.description.size, self.description.strides, CPU).anchors

    @property
    def batch_size(self) -> int | None:
        """How many images the graph takes at a time, or None for any number."""
        return self._session.input_shape[0]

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
        batch, outputs = self.batch_size or len(pixels), []
        for part in pixels.split(batch):
            output = self.run(part[torch.arange(batch).clamp(max=len(part) - 1)])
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

    def run(self, pixels: Tensor) -> Tensor:
        """Return the graph's own output, in fp32, for a batch of the size that it takes."""
        return torch.from_numpy(self._session.run(pixels.contiguous().numpy())).float()

    def _run_blank(self, size: Size, pixels: PixelFormat) -> Tensor:
        return self.run(pixels.convert(torch.full((self.batch_size or 1, 3, *size), PADDING)))

    def _check_description(self) -> None:
        """A folder's metadata is a file of its own, which may have been edited, or belong to another model."""
        described = self.description
        anchors = len(Grid.of(described.size, described.strides, CPU).anchors)
        expected = (7,) if described.form == "nms" else (anchors, 5 + self.num_classes)
        if (shape := tuple(self._run_blank(described.size, described.pixels).shape[1:])) != expected:
            raise ValueError(f"its output is {shape}, but {METADATA_FILE} describes {expected}.")

    def _examine(self, pixels: PixelFormat) -> Description:
        """Describe a file from YOLOX's exporter, which writes no metadata, by its output for a blank image."""
        shape = self._session.input_shape
        if len(shape) != 4 or shape[2] is None or shape[3] is None:
            raise ValueError(f"its input is {shape}, not (batch, 3, height, width) of a fixed size.")
        size = shape[2], shape[3]
        output = self._run_blank(size, pixels)
        anchors = Grid.of(size, _YOLOX_STRIDES, CPU).anchors
        if output.ndim != 3 or output.shape[1] != len(anchors) or output.shape[2] < 6:
            raise ValueError(
                f"its output is {tuple(output.shape)}, not (batch, {len(anchors)}, 5 + classes)."
            )
        self._num_classes = split(output)[2].shape[2]
        # Offsets average less than a cell, and decoded centres about half the image.
        is_decoded = output[..., 0].mean() > size[1] / 4
        return Description("decoded" if is_decoded else "raw", None, size, _YOLOX_STRIDES, pixels, None)
