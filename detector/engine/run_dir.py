"""A run's folder: who may use it, and the checkpoints in it. Only rank 0 touches it."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from loguru import logger

from detector.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from detector.checkpoint.format import BEST, LATEST, DamagedCheckpoint
from detector.checkpoint.paths import SETTINGS_FILE, remember_paths
from detector.datasets.discovery.folders import OUTPUT_MARK
from detector.errors import CheckpointError, UsageError
from detector.evaluation.report.folder import check_unchanged, replace_files
from detector.exp.settings import without_paths
from detector.files import PARTIAL_SUFFIX, atomic_write, replace_file, write_json, write_text
from detector.outputs import check_outputs, is_our_model
from detector.reporting.metrics import METRICS_FILE
from detector.reporting.trackers.tensorboard import TENSORBOARD_FOLDER

# A killed run's workers hold its lock for a moment longer.
_LOCK_WAIT_SECONDS = 3


class RunDir:
    """The folder `<output_dir>/<exp_name>`. The `Trainer` decides when to save, and this where and how."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest, self.best = path / LATEST, path / BEST
        self._latest_of_2021 = path / "latest_ckpt.pth.tar"  # Early YOLOX's name for it, and the trackers'.
        self.report, self.first_batch = path / "report", path / "first_batch.jpg"
        self.held_out, self._settings = path / "held_out.txt", path / SETTINGS_FILE
        self._log, self._launch = path / "train_log.txt", path / ".launch"
        self._overwritten = path / "overwritten_run"
        self._latest_step: int | None = None
        self._saved_at: float | None = None
        self._lines_before_begin: list[str] | None = []

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out, and copy the log into the folder, with the error that ends the run."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        except Timeout:
            raise UsageError(
                f"Another run is using {self.path}. Stop it, or give this one another exp_name."
            ) from None
        sink = logger.add(
            self._write_log, format="{time:YYYY-MM-DD HH:mm:ss} {level} {message}", level="INFO"
        )
        try:
            yield
        except Exception as error:
            self._write_log(f"{type(error).__name__}: {error}\n" if str(error) else "")
            raise
        finally:
            logger.remove(sink)
            lock.release()

    def check_unused(self) -> None:
        """Refuse a folder that holds a checkpoint."""
        remedy = (
            "Continue it with `resume=True`, replace it with `overwrite=True`, or choose another exp_name."
        )
        check_outputs(
            "Training",
            [self.path],
            lambda _: "already holds a run" if self._checkpoints() else None,
            remedy=remedy,
        )

    def check_replaceable(self, fresh: bool, reports: bool) -> None:
        """Refuse to write over what no run of ours wrote: in another's folder, or among the checkpoints if `fresh`.

        If the run `reports`, which it does only at its end, what would stop that is refused now.
        """
        if reports:
            check_unchanged(self.report)
        paths = [path for path in self._checkpoints() if fresh and not is_our_model(path)]
        if not self._is_ours():
            paths += [self._settings, self.path / METRICS_FILE, self.held_out, self.first_batch]
            paths += [self._overwritten]
        check_outputs("Training", paths, remedy="Choose another exp_name, or move it away.")

    def find_resumable(self) -> Checkpoint | None:
        """Read the newest whole checkpoint. Return None if none has been written yet."""
        damage = None
        for path in filter(Path.exists, [self.latest, *self._numbered("step")[::-1], self._latest_of_2021]):
            try:
                checkpoint = load_checkpoint(path)
            except DamagedCheckpoint as error:
                damage = damage or error
                logger.warning(f"{error} Looking for an earlier one.")
            else:
                self._latest_step = checkpoint.step if path == self.latest else None
                return checkpoint
        if damage or self._checkpoints():
            raise CheckpointError(
                f"{self.path} has no whole checkpoint to resume from. Start a new run with another exp_name, "
                "with best_ckpt.pth as `ckpt` if that file is there."
            )
        return None

    def was_started_by(self, launch_id: str) -> bool:
        return self._launch.exists() and self._launch.read_text(encoding="utf-8") == launch_id

    def begin(self, launch_id: str, step: int, fresh: bool) -> None:
        """Clear away what does not belong to a run that stands at `step`. Other files are left alone."""
        stale = [
            *self.path.glob(f".*{PARTIAL_SUFFIX}"),
            *(p for p in self._numbered("step") if _number(p) > step),
        ]
        if fresh and self._is_ours():  # Another's log and events are only added to.
            self._latest_step = None
            if checkpoints := self._checkpoints():  # Kept until the new run has shown that it can save.
                self._overwritten.mkdir(exist_ok=True)
                for path in [*checkpoints, *filter(Path.exists, [self._log])]:
                    replace_file(path, self._overwritten / path.name)
            stale += [self._log, self.held_out, self.first_batch]
            stale += (self.path / TENSORBOARD_FOLDER).glob("events.out.tfevents.*")
            if self.report.is_dir():
                replace_files(self.report, {})
        for path in stale:
            path.unlink(missing_ok=True)
        write_text(self._launch, launch_id)
        (self.path / OUTPUT_MARK).touch()
        self._saved_at = time.monotonic()
        lines, self._lines_before_begin = self._lines_before_begin or [], None
        self._write_log("".join(lines))

    def describe(self, settings: Mapping[str, Any], held_out: Sequence[str]) -> None:
        """Write the settings, and the images that were held out of train for validation."""
        write_json(self._settings, settings)
        if held_out:
            write_text(self.held_out, "".join(f"{file}\n" for file in held_out))

    def keep_yolox_checkpoints(self) -> None:
        """Copy YOLOX's checkpoints aside, since ours are about to take their names."""
        for path in (self.latest, self.best):
            _keep_if_foreign(path)

    def save_best(self, weights: Checkpoint) -> Path:
        """Write the weights with the best validation AP so far as `best_ckpt.pth`."""
        save_checkpoint(_deployable(weights), self.best)
        return self.best

    def keep_best(self) -> Path:
        """Copy `best_ckpt.pth` to the next `best_N_ckpt.pth`, which training never replaces."""
        number = max(map(_number, self._numbered("best")), default=0) + 1
        with atomic_write(path := self.path / f"best_{number}_ckpt.pth") as file:
            file.write(self.best.read_bytes())
        return path

    def save_epoch(self, weights: Checkpoint, epoch: int) -> Path:
        """Write the weights as `epoch_N_ckpt.pth`."""
        _keep_if_foreign(path := self.path / f"epoch_{epoch}_ckpt.pth")
        save_checkpoint(_deployable(weights), path)
        return path

    def save_latest(self, checkpoint: Checkpoint, keep: int) -> Path:
        """Write `latest_ckpt.pth`. The one before stays as `step_N_ckpt.pth`, up to `keep` files in all."""
        if keep > 1 and self._latest_step not in (None, checkpoint.step) and self.latest.exists():
            self._set_aside(self.path / f"step_{self._latest_step}_ckpt.pth")
        save_checkpoint(checkpoint, self.latest)
        self._latest_step, self._saved_at = checkpoint.step, time.monotonic()
        self._forget_overwritten()
        for path in self._numbered("step")[::-1][keep - 1 :]:
            path.unlink()
        return self.latest

    def is_overdue(self, minutes: float) -> bool:
        """Whether the latest checkpoint is older than this. Only rank 0 knows."""
        return self._saved_at is not None and time.monotonic() - self._saved_at > 60 * minutes

    def _write_log(self, text: str) -> None:
        if self._lines_before_begin is not None:  # Until then, the log may be another run's.
            self._lines_before_begin.append(text)
            return
        with suppress(OSError), self._log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)

    def _is_ours(self) -> bool:
        return self._launch.exists() or any(map(is_our_model, self._checkpoints()))

    def _forget_overwritten(self) -> None:
        with suppress(OSError):
            for path in filter(is_our_model, list(self._overwritten.glob("*_ckpt.pth*"))):
                path.unlink()
            (self._overwritten / self._log.name).unlink(missing_ok=True)
            self._overwritten.rmdir()

    def _set_aside(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        try:
            os.link(self.latest, path)  # A second name, so that there is a latest at every moment.
        except OSError:
            replace_file(self.latest, path)

    def _numbered(self, kind: str) -> list[Path]:
        paths = [path for path in self.path.iterdir() if re.fullmatch(rf"{kind}_\d+_ckpt\.pth", path.name)]
        return sorted(paths, key=_number)

    def _checkpoints(self) -> list[Path]:
        named = [path for path in (self.latest, self.best, self._latest_of_2021) if path.exists()]
        return named + self._numbered("step") + self._numbered("epoch") + self._numbered("best")


def _keep_if_foreign(path: Path) -> None:
    if (
        path.exists()
        and not is_our_model(path)
        and not (copy := path.with_name(f"yolox_{path.name}")).exists()
    ):
        with atomic_write(copy) as file:
            file.write(path.read_bytes())


def _deployable(weights: Checkpoint) -> Checkpoint:
    """These files get passed around, so they leave this machine's paths behind."""
    paths_id = remember_paths(weights.settings) or weights.paths_id
    # `given` is then the only sign that there was extra_data.
    may_have_had = weights.paths_id or weights.settings.get("extra_data")
    given = tuple(name for name in weights.given if name != "extra_data" or may_have_had)
    return replace(weights, settings=without_paths(weights.settings), given=given, paths_id=paths_id)


def _number(path: Path) -> int:
    return int(path.name.split("_")[1])
