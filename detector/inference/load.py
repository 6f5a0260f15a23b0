"""The one loader of trained models: a checkpoint or an export becomes a `Detector`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from loguru import logger

from detector import distributed
from detector.checkpoint import Checkpoint, load_weights
from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.devices import Precision, claim_device
from detector.errors import CheckpointError, SettingError, UsageError, some_of
from detector.exp import Exp, resolve
from detector.exp.network import build_network, lay_out, read_checkpoint
from detector.exp.parse import Probability, convert
from detector.exp.settings import settings_of
from detector.inference.backends import Backend, TorchBackend
from detector.inference.detector import CONFIDENCE, Detector
from detector.inference.export_backend import ExportBackend
from detector.inference.postprocess import Thresholds
from detector.inference.runtimes import RUNTIMES, find_export
from detector.models import YOLOX
from detector.pixels import LEGACY_PIXELS, PixelFormat

ModelFile = Checkpoint | ExportBackend


def load(
    ckpt: str | os.PathLike[str],
    exp: Exp | None = None,
    *,
    confidence: float | Literal["best"] = CONFIDENCE,
    device: str | None = None,
    names: Sequence[str] | None = None,
) -> Detector:
    """Load a detector from a checkpoint, ours or YOLOX's, from "pretrained", or from an export.

    YOLOX's checkpoints and custom models need `exp`, which also sets `test_size`, `nmsthre` and the like. It is not
    changed. `names` are the classes in the order of their labels, in place of any that the file has.
    `confidence="best"` is the threshold with the best F1 on the validation data, which training stores.
    """
    exp = resolve.fresh_copy(exp or Exp(), device=device)
    given = None if confidence == "best" else convert("confidence", confidence, Probability)
    may_use_gpu = exp.device != "cpu" and torch.cuda.is_available()
    # The caller's GPU stays current.
    with torch.cuda.device(torch.cuda.current_device() if may_use_gpu else -1):
        place = claim_device(exp.device)
    file = open_model(ckpt if isinstance(ckpt, str) else Path(ckpt), exp, place)
    resolve.from_machine(exp, place)
    threshold = _best_confidence(file) if given is None else given
    return load_model(file, exp, _class_names(file, exp, names), place, threshold)


def open_model(ckpt: str | Path, exp: Exp, device: torch.device, shared: bool = False) -> ModelFile:
    """Read a model's file. What it says about itself stands in for the settings that `exp` leaves unset.

    With `shared`, all ranks call this together, and only rank 0 needs to have a checkpoint's file.
    """
    if find_export(Path(ckpt)):
        backend = ExportBackend(
            Path(ckpt), device, LEGACY_PIXELS if exp.legacy else PixelFormat(), exp.num_threads
        )
        check_export_fits(backend, exp)
        if backend.device != device:
            problem = f"{backend.runtime.name} cannot use {device} here."
            if backend.runtime is RUNTIMES["onnx"]:
                problem += " It needs onnxruntime-gpu, with its CUDA and cuDNN."
            if exp.device is not None:
                raise SettingError(f"{problem} Use device=cpu.")
            logger.warning(f"{problem} It runs on the CPU.")
        built = backend.description.thresholds
        thresholds = built.settings if built else {}
        resolve.from_trained_model(
            exp, {**backend.description.settings, **thresholds}, backend.description.size
        )
        return backend

    checkpoint = (
        distributed.on_main(lambda: read_checkpoint(ckpt, exp)) if shared else read_checkpoint(ckpt, exp)
    )
    if not checkpoint.settings and not resolve.names_a_model(exp):
        raise CheckpointError(
            f"{checkpoint.path} does not say which model it is. Name it with `exp`, such as yolox-s."
        )
    if checkpoint.custom_model and type(exp).get_model is Exp.get_model:
        raise CheckpointError(
            f"{checkpoint.path} is of a custom model. Give the experiment that builds it, with `exp`."
        )
    resolve.from_trained_model(exp, checkpoint.settings)
    return checkpoint


def load_model(
    file: ModelFile, exp: Exp, classes: tuple[str, ...], device: torch.device, confidence: float | None = None
) -> Detector:
    """Make a detector of a file that `open_model` has read. `confidence` defaults to evaluation's."""
    resolve.from_classes(exp, classes)
    if not isinstance(file, Checkpoint):
        return detector_of(file, exp, classes, file.path, confidence)
    with torch.random.fork_rng(devices=[]):  # The initial weights that are drawn are never used.
        model = build_network(exp, device, file)
    load_weights(model, file)
    backend = replace(torch_backend(model, exp, exp.precision), best_confidence=file.confidence)
    return detector_of(backend, exp, classes, file.path or Path(), confidence)


def torch_backend(model: YOLOX, exp: Exp, precision: Precision) -> TorchBackend:
    """Wrap a copy of the model with BatchNorm folded into its convolutions."""
    return TorchBackend(lay_out(model.fused(), exp), precision)


def detector_of(
    backend: Backend, exp: Exp, classes: tuple[str, ...], path: Path, confidence: float | None = None
) -> Detector:
    """Give a backend the experiment's size, tiles and thresholds, and warn where an export has others built in."""
    confidence = exp.test_conf if confidence is None else confidence
    thresholds = Thresholds(confidence, exp.nmsthre, exp.multi_label, exp.box_voting)
    if isinstance(backend, ExportBackend) and (built := backend.built_in_thresholds):
        if thresholds.settings != built.settings:
            logger.warning(
                f"{path} has NMS built in, so nmsthre stays {built.nms}, multi_label {built.multi_label} "
                f"and box_voting {built.box_voting}."
            )
        if thresholds.confidence < built.confidence:
            logger.warning(
                f"{path} drops scores below {built.confidence}. For {thresholds.confidence}, export it again."
            )
    settings, tile = settings_of(exp), exp.test_tile or None
    return Detector(backend, path, classes, exp.test_size, thresholds, exp.eval_batch_size, settings, tile)


def check_export_fits(backend: Backend, exp: Exp) -> None:
    """Refuse settings that an exported graph has fixed otherwise."""
    if not isinstance(backend, ExportBackend):
        return
    path, description = backend.path, backend.description
    if exp.test_size not in (None, description.size) or exp.rect_eval:
        wish = "rect_eval=true" if exp.rect_eval else f"test_size {exp.test_size}"
        raise SettingError(f"{path} takes only the size {description.size}, which rules out {wish}.")
    if exp.precision not in (None, "fp32"):
        raise SettingError(f"{path} runs in the precision that it was written in. Leave precision unset.")
    if exp.legacy and description.pixels != LEGACY_PIXELS:
        raise SettingError(f"{path} states its pixels, which are not the legacy ones. Leave legacy unset.")


def _best_confidence(file: ModelFile) -> float:
    """Return the threshold that validation chose. An export without one has the one that it was exported with."""
    best = file.confidence if isinstance(file, Checkpoint) else file.description.best_confidence
    if best is not None:
        logger.info(f"The confidence threshold is {best:.3g}, which had the best F1 on the validation data.")
        return best
    if not isinstance(file, Checkpoint) and (exported := file.description.thresholds):
        logger.warning(
            f"{file.path} holds no validated threshold, so it keeps the {exported.confidence:.3g} of its export."
        )
        return exported.confidence
    raise CheckpointError(
        f"{file.path} holds no validated confidence threshold: training stores one in best_ckpt.pth. "
        "Give a number, such as the one with the best F1 in an evaluation's report."
    )


def _class_names(file: ModelFile, exp: Exp, names: Sequence[str] | None) -> tuple[str, ...]:
    """Return those given, else the file's, else the experiment's, else COCO's, else numbers."""
    if (count := file.num_classes or exp.num_classes) is None:
        raise CheckpointError(f"{file.path} does not tell how many classes it has. Set num_classes.")
    if exp.num_classes not in (None, count):
        raise CheckpointError(f"{file.path} has {count} classes, but num_classes is {exp.num_classes}.")
    if names is not None:
        if isinstance(names, str) or len(names) != count:
            raise SettingError(f"{file.path} needs a list of {count} names, but got: {some_of(names)}.")
        return tuple(names)
    if file.classes is not None:
        if exp.classes and set(exp.classes) != set(file.classes):
            logger.warning(
                "classes chooses what to train on or to score. Every class of the model is detected."
            )
        return file.classes
    if len(classes := exp.classes or _classes_of_data(exp, count)) == count:
        return classes
    if classes:
        logger.warning(f"The experiment's {len(classes)} classes cannot name the {count} of {file.path}.")
    if count == len(COCO_CLASSES):
        return COCO_CLASSES
    logger.warning(f"{file.path} does not name its classes, so they are numbered. Give `names` or data_dir.")
    return tuple(map(str, range(count)))


def _classes_of_data(exp: Exp, count: int) -> tuple[str, ...]:
    """A model is often run where its data is not, so that is no error."""
    folders = [Path(folder) for folder in exp.sources or [exp.data_dir] if folder]
    # An experiment file may know where its data is. A preset would only find COCO, as YOLOX's own files would.
    finds_its_own = type(exp).find_data is not Exp.find_data and count != len(COCO_CLASSES)
    try:
        if not folders and finds_its_own:
            folders = [exp.find_data(["val"])]
        return tuple(
            dict.fromkeys(name for folder in folders for name in exp.get_data(folder, ["val"]).classes)
        )
    except UsageError as error:
        logger.warning(f"The class names cannot be taken from the experiment's data: {error}")
        return ()
