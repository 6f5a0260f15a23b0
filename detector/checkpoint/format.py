"""What a checkpoint holds, and reading one without running any code from it."""

import io
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detector import __version__
from detector.checkpoint import openmmlab
from detector.checkpoint.info import Lineage, restore_model, store_model
from detector.checkpoint.paths import recall_paths
from detector.checkpoint.upgrade import FORMAT_VERSION, upgrade
from detector.data.prefetcher import map_tensors
from detector.errors import CheckpointError
from detector.files import atomic_write
from detector.models.foundation import Foundation
from detector.pixels import PixelFormat
from detector.tasks import BOXES, Task

BEST, LATEST = "best_ckpt.pth", "latest_ckpt.pth"
"""The names of a run's checkpoints: the weights with the best validation AP, and the one to resume."""

_STORED_AS_THEY_ARE = (
    "custom_model",
    "step",
    "confidence",
    "by_class",
    "class_groups",
    "fingerprints",
    "given",
    "paths_id",
    "training",
)

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
"""What DistributedDataParallel and torch.compile add to a state dict's keys."""

# YOLOX stores its AP as a NumPy scalar. Rebuilding one runs no code, under NumPy 1's name or NumPy 2's.
_SCALAR = np.float64(0).__reduce__()[0]
NUMPY_SCALARS: list[Any] = [
    (_SCALAR, "numpy.core.multiarray.scalar"),
    (_SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64", "bool")),
]

_HEADS_OF_OTHERS = {
    "bbox_head": "MMDetection or MMYOLO",
    "roi_head": "MMDetection",
    "roi_heads": "Detectron2 or torchvision",
}
_PACKAGES_OF_OTHERS = {
    "ultralytics": "Ultralytics",
    "models": "YOLOv5 or a fork",
}


class DamagedCheckpoint(CheckpointError):
    """The file is cut off or corrupted, as opposed to whole but unusable."""


@dataclass(frozen=True)
class Checkpoint:
    """What a checkpoint file holds. A YOLOX checkpoint has only `model` and `yolox_run`; the rest is what ours add."""

    model: Mapping[str, Tensor]
    """The weights to deploy, under YOLOX's key names."""
    classes: tuple[str, ...] | None = None
    pixels: PixelFormat | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    custom_model: bool = False
    """Whether the settings alone cannot rebuild the network."""
    step: int = 0
    training: Mapping[str, Any] | None = None
    """Everything else that resuming needs."""
    path: Path | None = None
    yolox_run: Mapping[str, Any] = field(default_factory=dict)
    """What there is of YOLOX's `start_epoch`, `optimizer` and `best_ap`. It is read, never written."""
    confidence: float | None = None
    """The confidence threshold with the best F1 on the validation data, if these weights were validated."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """`Index.fingerprint` of the data that it was trained with, under keys such as "pets/train" and "pets/val"."""
    lineage: Lineage | None = field(default_factory=Lineage)
    """The images that it has met. None if the file does not record them."""
    given: tuple[str, ...] = ()
    """Those of `settings` that the user gave."""
    by_class: Mapping[str, Any] | None = None
    """What validation measured of each class, as `ModelInfo` has it."""
    class_groups: tuple[int, ...] | None = None
    """Which classes share objects in the training labels, as `InferenceOptions` has it."""
    paths_id: str | None = None
    """If `settings` lack their paths, what `recall_paths` knows those by. Loading puts them back where it can."""
    foundation: Foundation | None = None
    """The frozen transformer of the setting `foundation`. Its weights are not among `model`'s."""
    task: Task = BOXES

    @property
    def num_classes(self) -> int | None:
        """How many classes it scores. For a YOLOX checkpoint, which names none, its head tells."""
        if self.classes is not None:
            return len(self.classes)
        bias = self.model.get("head.cls_preds.0.bias")
        return None if bias is None else len(bias)


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write a checkpoint, atomically and durably. Its tensors are saved on the CPU, so that any machine opens it."""
    content = {
        "format_version": FORMAT_VERSION,
        "detector_version": __version__,
        "model": {key: tensor.cpu().contiguous() for key, tensor in checkpoint.model.items()},
        **store_model(
            checkpoint.task, checkpoint.classes, checkpoint.pixels, checkpoint.settings, checkpoint.lineage
        ),
        "custom_model": checkpoint.custom_model,
        "given": checkpoint.given,
        "paths_id": checkpoint.paths_id,
        "step": checkpoint.step,
        "confidence": checkpoint.confidence,
        "by_class": checkpoint.by_class,
        "class_groups": checkpoint.class_groups,
        "fingerprints": dict(checkpoint.fingerprints),
        "training": map_tensors(Tensor.cpu, checkpoint.training),
    }
    if checkpoint.foundation is not None:
        content["foundation"] = _store_foundation(checkpoint.foundation, path, bool(checkpoint.training))
    _write(content, path)


def _write(content: Mapping[str, Any], path: Path) -> None:
    # Through memory, because torch reports a failed write as an obscure error of its own.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def checkpoint_in(path: Path, name: str = BEST) -> Path:
    """Return the checkpoint of this name if `path` is a run's folder, and any other path as it is."""
    if path.is_dir() and not (path / name).is_file():
        raise CheckpointError(f"{path} is a folder that has no {name}. Give a checkpoint file.")
    return path / name if path.is_dir() else path


def load_checkpoint(path: str | Path) -> Checkpoint:
    """Read a checkpoint of ours, the best of a run's folder, YOLOX's, OpenMMLab's, or a state dict. No code runs."""
    path = checkpoint_in(Path(path))
    content = _read(path)
    is_openmmlab = openmmlab.is_openmmlab(content)
    if not is_openmmlab and (maker := _other_framework(content)):
        raise _not_yolox(path, maker)
    weights = (
        content.get("model", content.get("state_dict", content)) if isinstance(content, Mapping) else None
    )
    if not (
        weights and isinstance(weights, Mapping) and all(isinstance(v, Tensor) for v in weights.values())
    ):
        raise CheckpointError(f"{path} holds no weights: expected a state dict, alone or under 'model'.")
    weights = {_WRAPPERS.sub("", str(key)): tensor for key, tensor in weights.items()}
    if is_openmmlab:
        return Checkpoint(path=path, **openmmlab.translate(weights, content.get("meta"), path))
    if "format_version" not in content:
        run = {key: content[key] for key in ("start_epoch", "optimizer", "best_ap") if key in content}
        return Checkpoint(weights, path=path, yolox_run=run)
    if content["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"{path} has format {content['format_version']}, but this version of detector reads formats up to "
            f"{FORMAT_VERSION}. Upgrade detector."
        )
    try:
        content = upgrade(content)
        if content["paths_id"] and (paths := recall_paths(content["paths_id"], path.parent)):
            content |= {"settings": content["settings"] | paths, "paths_id": None}
        stored = {key: content[key] for key in _STORED_AS_THEY_ARE}
        if "foundation" in content:
            stored["foundation"] = foundation = _restore_foundation(content["foundation"], path)
            # It was a path, which deployable files leave behind.
            if not content["settings"].get("foundation"):
                content["settings"] |= {"foundation": foundation.name}
        return Checkpoint(weights, path=path, **restore_model(content), **stored)
    except KeyError as error:
        raise DamagedCheckpoint(f"{path} is not a whole checkpoint: it has no {error}.") from None


def _store_foundation(foundation: Foundation, path: Path, is_resumable: bool) -> dict[str, Any]:
    """A run's resumable checkpoints share one file of the frozen weights, beside them."""
    if not is_resumable:
        return vars(foundation)
    if foundation.weights is not None and not (shared := _shared_file(foundation, path)).exists():
        _write(foundation.weights, shared)
    return vars(foundation) | {"weights": None}


def _restore_foundation(stored: Mapping[str, Any], path: Path) -> Foundation:
    """Without the shared file it has no weights, and is read again from its hub or folder."""
    foundation = Foundation(**stored)
    if foundation.weights is None:
        with suppress(CheckpointError):
            return replace(foundation, weights=_read(_shared_file(foundation, path)))
    return foundation


def _shared_file(foundation: Foundation, checkpoint: Path) -> Path:
    return checkpoint.parent / f"foundation_{foundation.digest[:8]}.pth"


def _other_framework(content: Any) -> str | None:
    """Name the framework whose checkpoint this is, if it is a well-known other one."""
    state = content.get("state_dict", content.get("model", content)) if isinstance(content, Mapping) else None
    parts = (
        {str(key).removeprefix("module.").partition(".")[0] for key in state}
        if isinstance(state, Mapping)
        else set()
    )
    return next((maker for part, maker in _HEADS_OF_OTHERS.items() if part in parts), None)


def _not_yolox(path: Path, maker: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is a checkpoint of {maker}, whose layers are not ours. Only the weights of a YOLOX "
        "can be loaded: start from `pretrained`, and train on your labels."
    )


def _read(path: Path) -> Any:
    if not path.is_file():
        raise CheckpointError(f"There is no checkpoint file {path}.")
    with path.open("rb") as file:
        try:
            _verify_checksums(file)
            return _unpickle(file)
        except MemoryError:
            raise
        except Exception as error:  # A damaged file can make the unpickler raise anything.
            needed = re.search(r"GLOBAL (\S+)", str(error))
            if isinstance(error, pickle.UnpicklingError) and needed:
                if maker := _PACKAGES_OF_OTHERS.get(needed[1].partition(".")[0]):
                    raise _not_yolox(path, maker) from None
                raise CheckpointError(
                    f"{path} is refused: loading it would run code ({needed[1]}). If you trust the file, load "
                    "it yourself and save only its state dict."
                ) from None
            raise DamagedCheckpoint(f"{path} is damaged, cut off or not a PyTorch checkpoint.") from error


def _unpickle(file: io.BufferedReader) -> Any:
    """Only OpenMMLab's files, which keep nothing of use in their objects, may have them replaced."""
    try:
        return _load_with(NUMPY_SCALARS, file)
    except pickle.UnpicklingError:
        with suppress(pickle.UnpicklingError):
            content = _load_with([*NUMPY_SCALARS, *openmmlab.PLACEHOLDERS], file)
            if openmmlab.is_openmmlab(content) or _other_framework(content):
                return content
        raise


def _load_with(names: Sequence[Any], file: io.BufferedReader) -> Any:
    file.seek(0)
    # On leaving, torch withdraws all that it was given, even what the caller had allowed before.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in names if each not in allowed]):
        return torch.load(file, map_location="cpu", weights_only=True)


def _verify_checksums(file: io.BufferedReader) -> None:
    """torch writes a checksum for every tensor, but does not read them back."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if any(entry.CRC for entry in archive.infolist()) and (entry := archive.testzip()):
                raise zipfile.BadZipFile(f"wrong checksum for {entry}")
