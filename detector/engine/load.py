"""Loading a detector to call."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from loguru import logger

from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.devices import claim_device
from detector.engine.stored import Stored, network_of, open_stored
from detector.errors import CheckpointError, SettingError, UsageError, some_of
from detector.exp import Exp
from detector.exp.checks import check_settings
from detector.inference.detector import CONFIDENCE, Detector
from detector.inference.postprocess import Thresholds


def load(
    ckpt: str | os.PathLike[str],
    exp: Exp | None = None,
    *,
    confidence: float = CONFIDENCE,
    device: str | None = None,
    names: Sequence[str] | None = None,
) -> Detector:
    """A detector from a checkpoint, ours or YOLOX's, from "pretrained", or from an ONNX file.

    YOLOX's checkpoints and home-made models need `exp`, which also sets `test_size`, `nmsthre` and the like. It is
    not changed. `names` are the classes in the order of their labels, in place of any that the file has.
    """
    exp = copy.copy(exp or Exp())
    exp.update(test_conf=confidence, device=device or exp.device)
    check_settings(exp)
    place = _choose_device(exp.device)
    stored = open_stored(ckpt if isinstance(ckpt, str) else Path(ckpt), exp, place)
    classes = _class_names(stored, exp, names)
    exp.num_classes = len(classes)
    network = network_of(stored, exp, place)
    return Detector(
        network,
        stored.path or Path(ckpt),
        classes,
        exp.test_size,
        Thresholds(exp.test_conf, exp.nmsthre, bool(exp.multi_label)),
        batch_size=exp.eval_batch_size or (4 if network.device.type == "cpu" else 16),
    )


def _choose_device(name: str | None) -> torch.device:
    """The caller's current GPU stays the current one."""
    may_use_gpu = name != "cpu" and torch.cuda.is_available()
    with torch.cuda.device(torch.cuda.current_device() if may_use_gpu else -1):
        return claim_device(name)


def _class_names(stored: Stored, exp: Exp, names: Sequence[str] | None) -> tuple[str, ...]:
    """Those given, else the file's, else the experiment's, else COCO's, else numbers."""
    if (count := stored.num_classes or exp.num_classes) is None:
        raise CheckpointError(f"{stored.path} does not tell how many classes it has. Set num_classes.")
    if exp.num_classes not in (None, count):
        raise CheckpointError(f"{stored.path} has {count} classes, but num_classes is {exp.num_classes}.")
    if names is not None:
        if isinstance(names, str) or len(names) != count:
            raise SettingError(f"{stored.path} needs a list of {count} names, but got: {some_of(names)}.")
        return tuple(names)
    if stored.classes is not None:
        if exp.classes and set(exp.classes) != set(stored.classes):
            logger.warning(
                "classes chooses what to train on or to score. Every class of the model is detected."
            )
        return stored.classes
    if len(classes := exp.classes or _classes_of_data(exp, count)) == count:
        return classes
    if classes:
        logger.warning(f"The experiment's {len(classes)} classes cannot name the {count} of {stored.path}.")
    if count == len(COCO_CLASSES):
        return COCO_CLASSES
    logger.warning(
        f"{stored.path} does not name its classes, so they are numbered. Give --names or data_dir."
    )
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
