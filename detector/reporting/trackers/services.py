"""MLflow and Weights & Biases. Each is set up by its own environment variables, and resumed with the run."""

import os
import re
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from detector.errors import Stopped
from detector.extras import import_extra
from detector.files import write_text
from detector.images import Image
from detector.reporting.callbacks import Callback, RunInfo
from detector.reporting.metrics import scalars

_DEFAULT_PROJECT = "detector"


class MLflow(Callback):
    """Logs a run to MLflow through a client of its own, so that a caller's active MLflow run is left alone."""

    def __init__(self) -> None:
        self._mlflow = import_extra("mlflow", "mlflow", "trackers=mlflow")

    def on_start(self, run: RunInfo) -> None:
        self._client = self._mlflow.MlflowClient()
        self._id = _lasting_id(run, "mlflow", lambda: self._create(run))
        self._client.update_run(self._id, status="RUNNING")
        # Parameters cannot be changed, but a resumed run's settings can.
        self._client.log_dict(self._id, dict(run.settings), "settings.json")

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        metric, now = self._mlflow.entities.Metric, round(1000 * time.time())
        metrics = [metric(_plain(tag), value, now, row["step"]) for tag, value in scalars(row).items()]
        self._client.log_batch(self._id, metrics)

    def on_image(self, name: str, bgr: Image, step: int) -> None:
        self._client.log_image(self._id, bgr[..., ::-1].copy(), f"{name}/step_{step:07}.jpg")

    def on_end(self, error: BaseException | None) -> None:
        failure = "KILLED" if isinstance(error, Stopped | KeyboardInterrupt) else "FAILED"
        self._client.set_terminated(self._id, "FINISHED" if error is None else failure)

    def _create(self, run: RunInfo) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _DEFAULT_PROJECT)
        known = self._client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else self._client.create_experiment(name)
        run_id = self._client.create_run(experiment, run_name=run.folder.name).info.run_id
        params = [self._mlflow.entities.Param(_plain(key), str(value)) for key, value in run.settings.items()]
        self._client.log_batch(run_id, params=params)
        return run_id


class WeightsAndBiases(Callback):
    """Logs a run to Weights & Biases."""

    def __init__(self) -> None:
        self._wandb = import_extra("wandb", "wandb", "trackers=wandb")

    def on_start(self, run: RunInfo) -> None:
        self._run = self._wandb.init(
            id=_lasting_id(run, "wandb", lambda: os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]),
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", _DEFAULT_PROJECT),
            name=os.environ.get("WANDB_NAME", run.folder.name),
            dir=os.environ.get("WANDB_DIR", run.folder),
            config=dict(run.settings),
            allow_val_change=True,
            reinit="create_new",
            # Left to itself, it would upload the command line, the script and git's remote and changes.
            settings={"console": "off", "x_disable_meta": True, "save_code": False, "disable_git": True},
        )
        # W&B's own step may never go back, as that of a resumed run does.
        self._run.define_metric("*", step_metric="step")

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        self._run.log(scalars(row) | {"step": row["step"]})

    def on_image(self, name: str, bgr: Image, step: int) -> None:
        self._run.log({name: self._wandb.Image(bgr[..., ::-1].copy(), file_type="jpg"), "step": step})

    def on_end(self, error: BaseException | None) -> None:
        self._run.finish(exit_code=0 if error is None else 1)


def _lasting_id(run: RunInfo, service: str, create: Callable[[], str]) -> str:
    """What the service calls this run. It is kept in the folder, for a resumed run to go on under."""
    path = run.folder / f".{service}_id"
    if not (run.step and path.exists()):
        path.unlink(missing_ok=True)  # If `create` fails, an overwritten run's id must not be resumed.
        write_text(path, create())
    return path.read_text(encoding="utf-8")


def _plain(key: str) -> str:
    """MLflow refuses keys with other characters, and a source's name may have any."""
    return re.sub(r"[^\w\- /]", "_", key)
