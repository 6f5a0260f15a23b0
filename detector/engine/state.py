"""Everything that changes as a run trains, and its way into and out of a checkpoint."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from detector import devices, distributed
from detector.checkpoint import Checkpoint, load_weights
from detector.checkpoint.info import Lineage
from detector.engine.schedule import Schedule
from detector.engine.self_training import SelfTraining
from detector.errors import CheckpointError
from detector.evaluation.classes import class_groups
from detector.exp.experiment import call_hook
from detector.exp.resolve import Run
from detector.exp.settings import Scope, in_scope, settings_of
from detector.inference.detector import Detector
from detector.inference.torch_models import detector_of
from detector.losses import Objective
from detector.losses.objective import require_argument
from detector.models import DetectionModel
from detector.optim import ModelEMA
from detector.optim.updater import Updater


class RunState:
    """It is the same on every rank after every step."""

    def __init__(self, run: Run, model: DetectionModel, schedule: Schedule) -> None:
        exp = run.exp
        self.exp, self.model, self.schedule, self.classes = exp, model, schedule, run.classes
        self.fingerprints = fingerprints_of(run)
        self.task, self.lineage, self.given = run.task, Lineage(), run.given
        self.class_groups = class_groups((each.splits["train"] for each in run.sources.values()), run.classes)
        self.device: torch.device = next(model.parameters()).device
        self.ema = (
            ModelEMA(model, max(1 - exp.batch_size / exp.ema_images, 0), exp.ema_ramp) if exp.ema else None
        )
        self.objective = call_hook(exp.get_objective, nn.Module, model).to(self.device)
        is_ours = isinstance(self.objective, Objective)
        self.loss: Any = (
            self.objective.loss if is_ours else call_hook(exp.get_loss, nn.Module).to(self.device)
        )
        """What gives the validation loss."""
        if model.branch is not None:
            require_argument(self.objective, "shapes", f"task={run.task.name}")
        # Last, since moving the objective may replace the model's parameters.
        optimizer = call_hook(exp.get_optimizer, torch.optim.Optimizer, model)
        self.updater = Updater(
            model,
            optimizer,
            self.ema,
            scale_loss=exp.precision == "fp16",
            max_grad_norm=exp.max_grad_norm,
            objective=self.objective,
        )
        self.baseline: dict[str, float | None] = {}
        """The AP of the starting weights on each class that they know."""
        self.meter = LossMeter(run.sources, self.device)
        self.self_training: SelfTraining | None = None
        if run.photos is not None:
            require_argument(self.objective, "certainty", "unlabelled")
            self.self_training = SelfTraining(exp, run.photos, run.classes, run.task, self.device)

    @property
    def deployed_model(self) -> DetectionModel:
        """The model that is evaluated and deployed: the moving average, if there is one."""
        return self.ema.model if self.ema else self.model

    def detector(self, weights: Checkpoint | None = None) -> Detector:
        """Return an fp32 detector with these weights, or with the deployed model's as they are now."""
        model = self.deployed_model
        if weights is not None:
            load_weights(model := copy.deepcopy(model), weights)
        detector = detector_of(model, self.exp, self.task, self.classes, "fp32")
        return detector.with_options(confidence=self.exp.test_conf, class_groups=self.class_groups)

    def for_deployment(self, confidence: float | None = None) -> Checkpoint:
        """Return a checkpoint of the deployed weights alone, with the confidence threshold that suits them."""
        model, exp = self.deployed_model, self.exp
        return Checkpoint(
            model.state_dict(),
            task=self.task,
            classes=self.classes,
            pixels=model.pixels,
            settings=settings_of(exp),
            given=self.given,
            custom_model=exp.has_custom_model(),
            step=self.schedule.step,
            lineage=self.lineage,
            confidence=confidence,
            fingerprints=self.fingerprints,
            class_groups=self.class_groups,
            foundation=model.foundation,
        )

    def for_resuming(self, history: str) -> Checkpoint:
        """Return a checkpoint of everything. `history` is the text of `metrics.jsonl`."""
        training: dict[str, Any] = {
            "raw_model": self.model.state_dict() if self.ema else None,
            "objective": self._objectives_own_state(),
            "updater": self.updater.state_dict(),
            "timeline": self.schedule.state_dict(),
            "meter": self.meter.state_dict(),
            "history": history,
            "typed": sorted(self.exp._typed or ()),
            "baseline": self.baseline,
            "device": devices.kind(self.device),
            "world_size": distributed.world_size(),
        }
        if self.self_training:
            training["self_training"] = self.self_training.state_dict()
        return replace(self.for_deployment(), training=training)

    def restore(self, checkpoint: Checkpoint, changed: Collection[str]) -> None:
        """Take up what `for_resuming` gave. `changed` names the settings that differ from the checkpoint's."""
        training = checkpoint.training
        assert training is not None
        load_weights(self.model, replace(checkpoint, model=training["raw_model"] or checkpoint.model))
        if self.ema:
            load_weights(self.ema.model, checkpoint)
        try:
            self.objective.load_state_dict(training["objective"], strict=False)
        except RuntimeError as error:
            raise CheckpointError(
                f"{checkpoint.path} was trained with another loss or objective. {error}"
            ) from None
        self.updater.load_state_dict(training["updater"])
        self.meter.load_state_dict(training["meter"])
        if self.self_training:
            self.self_training.load_state_dict(training["self_training"])
        has_same_data = [*checkpoint.fingerprints.values()] == [*self.fingerprints.values()]
        if has_same_data:  # Else it is no longer comparable.
            self.baseline = training["baseline"]
        same_length, same_sizes = (
            in_scope(scope).isdisjoint(changed) for scope in (Scope.LENGTH, Scope.SIZES)
        )
        self.schedule.load_state_dict(training["timeline"], same_length=same_length, same_sizes=same_sizes)

    def _objectives_own_state(self) -> dict[str, Any]:
        of_the_model = {id(tensor) for tensor in self.model.state_dict(keep_vars=True).values()}
        own = {
            key
            for key, value in self.objective.state_dict(keep_vars=True).items()
            if id(value) not in of_the_model
        }
        return {key: value for key, value in self.objective.state_dict().items() if key in own}


def fingerprints_of(run: Run) -> dict[str, str]:
    """Return a hash of each split of each source, by which a resumed run notices other images or labels."""
    splits = ((name, split) for name in run.sources for split in ("train", "val"))
    return {f"{name}/{split}": run.sources[name].splits[split].fingerprint() for name, split in splits}


class LossMeter:
    """The means of the loss terms for each source, since the last log line. They stay on the device until read."""

    def __init__(self, sources: Collection[str], device: torch.device) -> None:
        self._sources, self._device = list(sources), device
        self._terms: list[str] = []
        self._sums: Tensor | None = None

    def add(self, terms: dict[str, Tensor], source: Tensor) -> Tensor:
        """Add a step's terms, averaged over the ranks, if they are finite. Return a sum that all ranks share."""
        self._terms = list(terms)
        table = torch.zeros(len(self._sources), len(terms) + 1, device=self._device)
        if self._sums is None or self._sums.shape != table.shape:
            self._sums = torch.zeros_like(table)
        # The last column counts the steps.
        table.index_copy_(0, source, torch.stack([*terms.values(), table.new_ones(())]).to(table)[None])
        total = distributed.average(table).sum()
        self._sums += table.where(total.isfinite(), 0)
        return total

    def read(self) -> dict[str, Any]:
        """Return the means since the last reading. They are NaN if no loss was finite."""
        assert self._sums is not None
        sums = self._sums.cpu().double()
        self._sums.zero_()

        def means(row: Tensor) -> dict[str, float]:
            values = (row[:-1] / row[-1]).tolist()
            return {"loss": sum(values)} | {
                f"{name}_loss": v for name, v in zip(self._terms, values, strict=True)
            }

        each = {name: means(row) for name, row in zip(self._sources, sums, strict=True) if row[-1] > 0}
        return means(sums.sum(0)) | ({"sources": each} if len(self._sources) > 1 else {})

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = None if state["sums"] is None else state["sums"].to(self._device, copy=True)
