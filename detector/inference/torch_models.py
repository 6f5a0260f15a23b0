"""The part of loading that needs torch: a network, or a checkpoint, as a `Detector`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from detector import distributed
from detector.checkpoint import load_weights
from detector.checkpoint.info import ModelInfo
from detector.devices import Precision, claim_device
from detector.errors import CheckpointError
from detector.exp import Exp
from detector.exp.data import folders_in
from detector.exp.inheritance import names_a_model
from detector.exp.network import build_network, lay_out, read_checkpoint
from detector.exp.settings import Scope, in_scope
from detector.exp.trained import resolve_for_model
from detector.inference.detector import Detector
from detector.inference.model_settings import (
    OPTION_OF_SETTING,
    SETTING_OF_FLIP,
    default_names,
    set_num_classes,
)
from detector.inference.torch_backend import TorchBackend
from detector.models import DetectionModel
from detector.standalone import InferenceOptions
from detector.tasks import Task

_CARRIED_SETTINGS = sorted({*in_scope(Scope.SCORING), *SETTING_OF_FLIP.values()})


def choose_device(name: str | None) -> torch.device:
    """Return the device of this name, or the best one. The caller's GPU stays current."""
    may_use_gpu = name != "cpu" and torch.cuda.is_available()
    with torch.cuda.device(torch.cuda.current_device() if may_use_gpu else -1):
        return claim_device(name)


def detector_of(
    model: DetectionModel, exp: Exp, task: Task, classes: tuple[str, ...], precision: Precision
) -> Detector:
    """Return a detector of a copy of the model, with BatchNorm folded, whose options are a resolved experiment's."""
    flips = tuple(flip for flip, name in SETTING_OF_FLIP.items() if getattr(exp, name))
    options = InferenceOptions(
        flips=flips, **{option: getattr(exp, name) for name, option in OPTION_OF_SETTING.items()}
    )
    backend = TorchBackend(lay_out(model.fused(), exp), precision, geometry=task.geometry)
    return Detector(
        backend, ModelInfo(classes, model.pixels, options, task=task), options, Path(), exp.eval_batch_size
    )


def open_checkpoint(
    ckpt: str | Path, given: Exp, place: torch.device | str, shared: bool
) -> tuple[Detector, Exp]:
    """Read a checkpoint and build its network. The arguments and the result are those of `open_model`."""
    device, read = torch.device(place), partial(read_checkpoint, ckpt, given)
    checkpoint = distributed.on_main(read) if shared else read()
    path = checkpoint.path or Path()
    if not checkpoint.settings and not names_a_model(given):
        raise CheckpointError(f"{path} does not say which model it is. Name it with `exp`, such as yolox-s.")
    if checkpoint.custom_model and type(given).get_model is Exp.get_model:
        raise CheckpointError(f"{path} is of a custom model. Give the experiment that builds it, with `exp`.")
    exp = resolve_for_model(given, checkpoint.settings, device.type)
    if (count := checkpoint.num_classes or exp.num_classes) is None:
        raise CheckpointError(f"{path} does not tell how many classes it has. Set num_classes.")
    classes = checkpoint.classes or default_names(count)
    set_num_classes(exp, path, count)
    with torch.random.fork_rng(devices=[]):  # The initial weights that are drawn are never used.
        model = build_network(exp, device, checkpoint, checkpoint.task)
    load_weights(model, checkpoint)
    detector = detector_of(model, exp, checkpoint.task, classes, exp.precision).with_options(
        class_groups=checkpoint.class_groups
    )
    info = replace(
        detector.info,
        options=detector.options,
        best_confidence=checkpoint.confidence,
        by_class=checkpoint.by_class,
        lineage=checkpoint.lineage,
        folders=folders_in(checkpoint.settings),
        settings={
            name: checkpoint.settings[name] for name in _CARRIED_SETTINGS if name in checkpoint.settings
        },
        names_classes=checkpoint.classes is not None,
    )
    return replace(detector, info=info, path=path), exp
