"""A run's curves and pictures in its `tensorboard/` folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from detector.images import Image
from detector.reporting.callbacks import Callback, RunInfo
from detector.reporting.metrics import scalars

TENSORBOARD_FOLDER = "tensorboard"


class TensorBoard(Callback):
    """Writes a run's metrics and images as TensorBoard events."""

    def on_start(self, run: RunInfo) -> None:
        # TensorBoard forgets everything from `purge_step` on. The last step's rows are written again, since
        # the run may have gone on to evaluate that step after it was saved.
        last_step = run.history[-1]["step"] if run.history else run.step
        self._board = SummaryWriter(str(run.folder / TENSORBOARD_FOLDER), purge_step=last_step)
        for row in run.history[-2:]:
            if row["step"] == last_step:
                self.on_metrics(row)

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        for tag, value in scalars(row).items():
            self._board.add_scalar(tag, value, row["step"])

    def on_image(self, name: str, bgr: Image, step: int) -> None:
        self._board.add_image(name, bgr[..., ::-1], step, dataformats="HWC")

    def on_checkpoint(self, path: Path, step: int) -> None:
        self._board.flush()

    def on_end(self, error: BaseException | None) -> None:
        self._board.close()
