"""Running an export on a batch of letterboxed images, in its own runtime and without torch."""

from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from detector import resources, standalone
from detector.errors import CheckpointError
from detector.extras import import_extra
from detector.pixels import PixelFormat
from detector.standalone import RUNTIMES, find_export

if TYPE_CHECKING:
    import torch


class ExportBackend(standalone.Model):
    """The runner of exports, with our errors. `gpu` is a wish: the attribute of that name says what came of it."""

    def __init__(
        self, path: Path, gpu: int | None = None, pixels: PixelFormat | None = None, threads: int = 0
    ) -> None:
        format = _format_of(path)
        _import_runtime(format)
        try:
            threads = threads or resources.thread_limit()
            super().__init__(path, gpu=gpu, threads=threads, pixels=asdict(pixels) if pixels else None)
        except MemoryError:
            raise
        except Exception as error:  # The runtimes' errors share no other base.
            cause = " ".join(str(error).split())[-300:]
            raise CheckpointError(
                f"{path} cannot be used as a detector in {RUNTIMES[format].name}: {cause}"
            ) from error
        self.path, self.gpu = path, gpu if self.session.on_gpu else None

    @property
    def device(self) -> "torch.device":
        """Where it computes, for code that works with torch."""
        import torch  # noqa: PLC0415

        return torch.device("cpu") if self.gpu is None else torch.device("cuda", self.gpu)


def can_use_gpu(path: Path) -> bool:
    """Tell whether an export's runtime was built for GPUs, whether or not the machine has one."""
    format = _format_of(path)
    return format == "onnx" and "CUDAExecutionProvider" in _import_runtime(format).get_available_providers()


def _format_of(path: Path) -> str:
    if (found := find_export(path)) is None or not found[1].is_file():
        raise CheckpointError(f"There is no exported model {path}.")
    return found[0]


def _import_runtime(format: str) -> ModuleType:
    return import_extra(RUNTIMES[format].library, format, RUNTIMES[format].name)
