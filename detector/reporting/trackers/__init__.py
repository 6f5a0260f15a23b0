"""TensorBoard, MLflow and Weights & Biases, as callbacks that can never end or hold up a run."""

from collections.abc import Iterable
from typing import Literal

from detector.reporting.callbacks import Callback
from detector.reporting.trackers.services import MLflow, WeightsAndBiases
from detector.reporting.trackers.shields import Shielded, ShieldedInBackground
from detector.reporting.trackers.tensorboard import TensorBoard

Tracker = Literal["mlflow", "wandb"]

_SERVICES = {"mlflow": MLflow, "wandb": WeightsAndBiases}


def open_trackers(names: Iterable[Tracker]) -> list[Callback]:
    """TensorBoard, which only writes to the run's folder, and those named, which may wait for a network."""
    return [
        Shielded(TensorBoard()),
        *(ShieldedInBackground(_SERVICES[name]()) for name in dict.fromkeys(names)),
    ]
