"""The one loader of trained models: a checkpoint, a run's folder or an export becomes a `Detector`.

Only a checkpoint or a GPU makes it import torch, which takes many times as long as an export needs for a photo.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.checkpoint.info import Lineage, ModelInfo, restore_model
from detector.datasets.index import join_classes
from detector.errors import CheckpointError, SettingError, UsageError, some_of
from detector.exp import Exp
from detector.exp.derived import as_given, derive
from detector.exp.settings import DATA_PATHS, is_given
from detector.exp.trained import resolve_for_model
from detector.inference.detector import Detector
from detector.inference.export_backend import ExportBackend, can_use_gpu
from detector.inference.model_settings import (
    OPTION_OF_SETTING,
    SETTING_OF_FLIP,
    default_names,
    set_num_classes,
)
from detector.pixels import LEGACY_PIXELS
from detector.standalone import RUNTIMES, Confidence, find_export

if TYPE_CHECKING:
    import torch

AnyModel = str | os.PathLike[str] | Detector
"""A checkpoint, a run's folder, "pretrained", an export, or a model that is loaded already."""


def load(
    ckpt: str | os.PathLike[str],
    exp: Exp | None = None,
    *,
    confidence: Confidence | None = None,
    recall: float | None = None,
    device: str | None = None,
    names: Sequence[str] | None = None,
) -> Detector:
    """Load a detector from a checkpoint, ours or YOLOX's, from a run's folder, "pretrained", or an export.

    YOLOX's checkpoints and custom models need `exp`, which also sets `test_size`, `nmsthre` and the like. It is not
    changed. `names` are the classes in the order of their labels, in place of any that the file has. `confidence` is
    by default 0.25, or what an export was made with. A mapping sets it for some classes, and "best" gives each the
    one with the best F1 on the validation data. `recall` gives each the highest that found this share of its boxes.
    """
    exp = as_given(exp or Exp(), device=device)
    detector, resolved = open_model(ckpt, exp, _device_for(Path(ckpt), exp.device), names)
    if is_given(exp, "data_dir") or is_given(exp, "sources"):  # `evaluate` and `export` then use this data.
        data = {name: getattr(resolved, name) for name in DATA_PATHS}
        detector = replace(detector, info=replace(detector.info, settings={**detector.info.settings, **data}))
    if not detector.info.names_classes:
        detector = replace(detector, info=replace(detector.info, classes=_guess_names(detector, resolved)))
    elif names is None and exp.classes and set(exp.classes) != set(detector.classes):
        logger.warning("classes chooses what to train on or to score. Every class of the model is detected.")
    detector = detector.with_options(confidence=confidence, recall=recall)
    if detector.options.class_confidence or confidence == "best":
        listed = (f"{name} {threshold:.3g}" for name, threshold in detector.thresholds.items())
        logger.info(f"The confidence thresholds are: {some_of(listed, 20)}")
    return detector


def open_model(
    model: AnyModel,
    given: Exp,
    device: torch.device | str,
    names: Sequence[str] | None = None,
    shared: bool = False,
) -> tuple[Detector, Exp]:
    """Return any kind of model as a detector, with the experiment that results for it.

    The settings that were given override the model's options, and its own settings stand in for the others.
    With `shared`, all ranks call this together, and only rank 0 needs to have a checkpoint's file.
    """
    if not isinstance(model, Detector) and find_export(Path(model)):
        model = _open_export(Path(model), given, str(device))
    if isinstance(model, Detector):
        detector, exp = model, resolve_for_model(given, model.info.settings, str(device).partition(":")[0])
    else:
        from detector.inference.torch_models import open_checkpoint  # noqa: PLC0415

        detector, exp = open_checkpoint(
            model if isinstance(model, str) else Path(model), given, device, shared
        )

    count, info = len(detector.classes), detector.info
    set_num_classes(exp, detector.path, count)
    if not is_given(exp, "task"):
        derive(exp, task=detector.task)
    elif exp.task not in (detector.task, "boxes"):
        raise CheckpointError(
            f"{detector.path} was trained for task={detector.task}, not {exp.task}. "
            "To teach it that, train with it as `ckpt`."
        )
    if names is not None:
        if isinstance(names, str) or len(names) != count:
            raise SettingError(f"{detector.path} needs a list of {count} names, but got: {some_of(names)}.")
        info = replace(info, classes=tuple(names), names_classes=True)
    if isinstance(detector.backend, ExportBackend):
        _check_export_fits(detector, exp)
    overrides = {
        option: getattr(exp, name) for name, option in OPTION_OF_SETTING.items() if is_given(exp, name)
    }
    overrides["flips"] = tuple(
        flip
        for flip, name in SETTING_OF_FLIP.items()
        if (getattr(exp, name) if is_given(exp, name) else flip in detector.options.flips)
        and info.task.can_mirror
    )
    return replace(detector, info=info, batch_size=exp.eval_batch_size).with_options(**overrides), exp


def _device_for(model: Path, name: str | None) -> torch.device | str:
    """torch is asked unless the answer can only be the CPU. It also loads the CUDA libraries for ONNX Runtime."""
    if name == "cpu":
        return name
    if name is None and (export := find_export(model)) and not can_use_gpu(model):
        if export[0] == "onnx" and shutil.which("nvidia-smi"):
            logger.info("This ONNX Runtime runs on the CPU. For an NVIDIA GPU, install onnxruntime-gpu.")
        return "cpu"
    from detector.inference.torch_models import choose_device  # noqa: PLC0415

    return choose_device(name)


def _open_export(path: Path, given: Exp, device: str) -> Detector:
    kind, _, number = device.partition(":")
    gpu = int(number or 0) if kind == "cuda" else None
    backend = ExportBackend(path, gpu, LEGACY_PIXELS if given.legacy else None, given.num_threads or 0)
    if kind != "cpu" and backend.gpu is None:
        problem = f"{backend.runtime.name} cannot use {device} here."
        if backend.runtime is RUNTIMES["onnx"] and kind == "cuda":
            problem += " It needs onnxruntime-gpu, with its CUDA and cuDNN."
        if given.device is not None:
            raise SettingError(f"{problem} Use device=cpu.")
        logger.log("WARNING" if kind == "cuda" else "INFO", f"{problem} It runs on the CPU.")
    stored, is_ours = restore_model(backend.metadata), backend.session.metadata is not None
    if not is_ours:
        stored |= {"classes": default_names(len(backend.classes)), "lineage": Lineage()}
    stored["settings"] = {
        name: tuple(v) if isinstance(v, list) else v for name, v in stored["settings"].items()
    }
    stored |= {name: backend.metadata.get(name) for name in ("best_confidence", "by_class")}
    info = ModelInfo(options=backend.options, names_classes=is_ours, **stored)
    return Detector(backend, info, info.options, path, batch_size=1)


def _check_export_fits(export: Detector, exp: Exp) -> None:
    """Refuse settings that an exported graph has fixed otherwise."""
    if exp.rect_eval:
        raise SettingError(
            f"{export.path} takes only the size {export.size}, which rules out rect_eval=true."
        )
    if exp.precision != "fp32":
        raise SettingError(
            f"{export.path} runs in the precision that it was written in. Leave precision unset."
        )
    if exp.legacy and export.info.pixels != LEGACY_PIXELS:
        raise SettingError(
            f"{export.path} states its pixels, which are not the legacy ones. Leave legacy unset."
        )


def _guess_names(detector: Detector, exp: Exp) -> tuple[str, ...]:
    """Return the experiment's classes, else its data's, else the default ones."""
    count = len(detector.classes)
    if len(classes := exp.classes or _classes_of_data(exp, count)) == count:
        return classes
    if classes:
        logger.warning(f"The experiment's {len(classes)} classes cannot name the {count} of {detector.path}.")
    if count != len(COCO_CLASSES):
        logger.warning(
            f"{detector.path} does not name its classes, so they are numbered. Give `names` or data_dir."
        )
    return detector.classes


def _classes_of_data(exp: Exp, count: int) -> tuple[str, ...]:
    """A model is often run where its data is not, so that is no error."""
    folders = [Path(folder) for folder in exp.sources or [exp.data_dir] if folder]
    # An experiment file may know where its data is. A preset would only find COCO, as YOLOX's own files would.
    finds_its_own = type(exp).find_data is not Exp.find_data and count != len(COCO_CLASSES)
    try:
        if not folders and finds_its_own:
            folders = [exp.find_data(["val"])]
        return join_classes(exp.get_data(folder, ["val"]).classes for folder in folders)
    except UsageError as error:
        logger.warning(f"The class names cannot be taken from the experiment's data: {error}")
        return ()
