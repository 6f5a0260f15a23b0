"""Against the real libraries, which store what they are sent in the test's folder."""

import json
import signal
import sys
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from detector import train
from detector.exp import get_exp
from detector.exp.parse import parse_overrides
from detector.reporting import trackers
from detector.reporting.callbacks import Callback, RunInfo
from detector.reporting.trackers import services, tensorboard
from tests.engine.runs import Run, signal_at


@pytest.fixture
def run(shapes, tmp_path):
    return Run(shapes, tmp_path)


@pytest.fixture
def mlflow_client(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    return pytest.importorskip("mlflow").MlflowClient()


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    variables = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "PROJECT": "unused"}
    for name, value in (variables | dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], tmp_path)).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def experiment(run, settings=""):
    return get_exp(name="tiny").update(**parse_overrides(run.words(settings)[3:]))


class Recorder(Callback):
    def __init__(self):
        self.rows, self.images, self.checkpoints, self.ends = [], [], [], []

    def on_start(self, run):
        self.run = run

    def on_metrics(self, row):
        self.rows.append(row)

    def on_image(self, name, bgr, step):
        self.images.append((name, step, bgr.shape[2]))

    def on_checkpoint(self, path, step):
        self.checkpoints.append((path.name, step, path.exists()))

    def on_end(self, error):
        self.ends.append(error)


def test_a_callback_hears_of_everything_and_again_after_a_resume(run):
    first, second = Recorder(), Recorder()
    train(experiment(run, "max_epoch=1"), callbacks=[first])
    assert first.run.folder == run.folder
    assert first.run.step == 0
    assert first.run.history == ()
    assert first.run.settings["batch_size"] == 4
    assert list(first.run.classes) == run.checkpoint()["classes"]
    assert first.rows == run.rows()
    assert first.images == [("first_batch", 1, 3), ("predictions", 6, 3)]
    assert {("best_ckpt.pth", 6, True), ("latest_ckpt.pth", 6, True)} == set(first.checkpoints)
    assert first.ends == [None]

    train(experiment(run), resume=True, callbacks=[second])
    assert second.run.step == 6
    assert [*second.run.history, *second.rows] == run.rows()
    board = EventAccumulator(str(run.folder / "tensorboard"), {"images": 0}).Reload()
    assert [event.step for event in board.Images("first_batch")] == [1]
    assert board.Images("predictions")[-1].step == 12
    assert [event.value for event in board.Scalars("val/loss")] == pytest.approx(
        [row["val_loss"] for row in run.rows("ap")]
    )


def test_an_exception_in_an_experiments_own_callback_aborts_the_run(run):
    class Enough(Callback):
        def on_metrics(self, row):
            raise LookupError("enough")

    exp, recorder = experiment(run), Recorder()
    exp.get_callbacks = lambda: [Enough()]
    with pytest.raises(LookupError) as raised:
        train(exp, callbacks=[recorder])
    assert recorder.ends == [raised.value]


def test_mlflow_follows_a_run_through_a_stop(run, cli, mlflow_client):
    stopped = cli(*run.words("trackers=mlflow", exp=signal_at(8)))
    assert stopped.returncode == 128 + signal.SIGTERM
    experiments = [mlflow_client.get_experiment_by_name("detector").experiment_id]
    assert [each.info.status for each in mlflow_client.search_runs(experiments)] == ["KILLED"]

    assert "WARNING MLflow" not in stopped.stderr + cli(*run.words(exp="pass"), "--resume").stderr
    [tracked] = mlflow_client.search_runs(experiments)
    assert tracked.info.status == "FINISHED"
    assert tracked.data.params["batch_size"] == "4"
    for key, column in {"train/loss": "loss", "val/ap": "ap", "val/loss": "val_loss"}.items():
        logged = [
            (each.step, each.value) for each in mlflow_client.get_metric_history(tracked.info.run_id, key)
        ]
        assert logged == [(row["step"], row[column]) for row in run.rows(column)]
    assert len(mlflow_client.list_artifacts(tracked.info.run_id, "predictions")) == 2

    tracker = services.MLflow()
    tracker.on_start(RunInfo(run.folder, {"<odd>": 1}, (), 0, ()))
    tracker.on_metrics({"step": 1, "sources": {"a (b) ../é": {"loss": 2.0}}})
    assert len(mlflow_client.search_runs(experiments)) == 2, "a new run in the folder is a new run in MLflow"


def test_wandb_gets_a_run_started_with_yoloxs_flags(run, cli, wandb, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["detector", "api_token=s3cr3t"])
    result = cli(*run.words(), "-l", "wandb", "wandb-project", "pets", "wandb-num_eval_images", "9")
    assert result.returncode == 0, result.stderr
    assert "wandb-num_eval_images has no effect" in result.stderr
    assert "WeightsAndBiases" not in result.stderr
    [stored] = run.folder.glob("wandb/offline-run-*/run-*.wandb")
    content = stored.read_bytes()
    assert b"s3cr3t" not in content
    assert stored.stem == "run-" + (run.folder / ".wandb_id").read_text()
    for text in ("pets", "val/ap50", "batch_size", json.dumps(run.rows("loss")[-1]["loss"])):
        assert text.encode() in content
    assert len(list(stored.parent.glob("files/media/images/predictions_*"))) == 2


@pytest.mark.parametrize("event", ["on_start", "on_metrics", "on_image", "on_checkpoint", "on_end"])
def test_a_failing_tracker_never_ends_a_run(run, cli, monkeypatch, event):
    def fail(*arguments):
        raise ConnectionError("no route")

    monkeypatch.setattr(tensorboard.TensorBoard, event, fail)
    result = cli(*run.words("max_epoch=1"))
    assert result.returncode == 0
    assert result.stderr.count("no route") == 1
    assert run.checkpoint()["step"] == 6


def test_an_unusable_mlflow_store_costs_a_warning(run, cli, mlflow_client, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://nowhere")
    result = cli(*run.words("max_epoch=1 trackers=mlflow"))
    assert result.returncode == 0
    assert "MLflow could not start" in result.stderr


def test_a_hanging_tracker_neither_holds_up_a_run_nor_fills_its_memory(run, logs, monkeypatch):
    class Hanging(Recorder):
        def on_start(self, run):
            back.wait()

    monkeypatch.setattr(trackers, "SECONDS_TO_FINISH", 0.01)
    monkeypatch.setattr(trackers, "MOST_WAITING", 3)
    back, tracker = threading.Event(), Hanging()
    train(experiment(run, "max_epoch=1 print_interval=1"), callbacks=[trackers.ShieldedInBackground(tracker)])
    assert any("fallen behind" in line for line in logs)
    [thread] = [each for each in threading.enumerate() if each.name == "Hanging"]
    back.set()
    thread.join()
    assert len(tracker.rows) + len(tracker.images) == 3
    assert tracker.ends == [None]


def test_a_missing_tracker_is_named_before_anything_is_written(run, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    result = cli(*run.words("trackers=wandb"))
    assert result.returncode == 2
    assert "pip install wandb" in result.stderr
    assert not (run.folder / "settings.json").exists()
