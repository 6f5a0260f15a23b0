"""Everything that changes as a run trains, and its way into and out of a checkpoint."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from detector import devices, distributed
from detector.checkpoint import Checkpoint, load_weights
from detector.engine.meters import LossMeter
from detector.engine.schedule import Schedule
from detector.exp import Exp
from detector.exp.parse import settings_of
from detector.models import YOLOX
from detector.optim import ModelEMA
from detector.optim.updater import Updater

_DECIDE_LENGTH = {"max_epoch", "patience", "time_budget"}
_DECIDE_SIZES = {"input_size", "random_size", "multiscale_interval", "fixed_size_epochs", "seed"}


class RunState:
    """It is the same on every rank after every step. `data` holds a fingerprint of each split."""

    def __init__(
        self,
        exp: Exp,
        model: YOLOX,
        timeline: Schedule,
        *,
        classes: tuple[str, ...],
        sources: Collection[str],
        data: Mapping[str, str],
    ) -> None:
        self.exp, self.model, self.timeline, self.classes, self.data = exp, model, timeline, classes, data
        self.device: torch.device = next(model.parameters()).device
        decay = max(1 - exp.batch_size / exp.ema_images, 0)
        self.ema = ModelEMA(model, decay, exp.ema_ramp) if exp.ema else None
        self.updater = Updater(
            model,
            exp.get_optimizer(model),
            self.ema,
            scale_loss=exp.precision == "fp16",
            max_grad_norm=exp.max_grad_norm,
        )
        self.meter = LossMeter(list(sources), self.device)

    @property
    def deployed_model(self) -> YOLOX:
        return self.ema.model if self.ema else self.model

    def for_deployment(self) -> Checkpoint:
        return Checkpoint(
            self.deployed_model.state_dict(),
            self.classes,
            self.model.pixels,
            settings_of(self.exp),
            custom_model=self.exp.has_custom_model(),
            step=self.timeline.step,
        )

    def for_resuming(self, history: str) -> Checkpoint:
        training: dict[str, Any] = {
            "raw_model": self.model.state_dict() if self.ema else None,
            "updater": self.updater.state_dict(),
            "timeline": self.timeline.state_dict(),
            "meter": self.meter.state_dict(),
            "history": history,
            "data": dict(self.data),
            "device": devices.kind(self.device),
            "world_size": distributed.world_size(),
        }
        return replace(self.for_deployment(), training=training)

    def restore(self, checkpoint: Checkpoint, changed: Collection[str]) -> None:
        """`changed` names the settings that differ from the checkpoint's."""
        training = checkpoint.training
        assert training is not None
        load_weights(self.model, replace(checkpoint, model=training["raw_model"] or checkpoint.model))
        if self.ema:
            load_weights(self.ema.model, checkpoint)
        self.updater.load_state_dict(training["updater"])
        self.meter.load_state_dict(training["meter"])
        self.timeline.load_state_dict(
            training["timeline"],
            same_length=_DECIDE_LENGTH.isdisjoint(changed),
            same_sizes=_DECIDE_SIZES.isdisjoint(changed),
        )
