"""What a model's file says about its training, and whether a dataset is the one that it was trained on."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from detector.checkpoint import Checkpoint
from detector.datasets import Dataset, Index
from detector.datasets.index import base_name
from detector.engine.run_dir import RunDir
from detector.errors import UsageError
from detector.exp import Exp, resolve
from detector.inference.load import ModelFile


@dataclass(frozen=True)
class Provenance:
    """Where a model comes from. Exports and YOLOX's checkpoints have no `settings`, so their data is unknown."""

    path: Path
    settings: Mapping[str, Any] = field(default_factory=dict)
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    confidence: float | None = None
    """The confidence threshold that validation chose."""
    names_classes: bool = True

    @classmethod
    def of(cls, file: ModelFile) -> "Provenance":
        """Read it from a checkpoint or an export."""
        named = file.classes is not None
        if isinstance(file, Checkpoint):
            return cls(file.path or Path(), file.settings, file.fingerprints, file.confidence, named)
        return cls(file.path, confidence=file.description.best_confidence, names_classes=named)

    @property
    def folders(self) -> list[Path]:
        """The datasets that it was trained on, where they were then."""
        settings = self.settings
        named = [*settings.get("sources", ()), settings.get("data_dir"), *settings.get("extra_data", ())]
        return [Path(folder) for folder in named if folder]

    def was_trained_on(self, folder: Path, dataset: Dataset) -> bool:
        """Whether `dataset`, with train and val as read from `folder`, is its data: moved, copied or corrected.

        In doubt the answer is yes, because a hold-out is the smaller mistake: training images flatter AP.
        """
        if folder.resolve() in {own.resolve() for own in self.folders}:
            return True
        held_out, val = self._held_out(), dataset.splits["val"]
        if not set(held_out).isdisjoint(val.files):  # This is all that speaks for an export.
            return True
        chosen = [name for name in dict.fromkeys(self.settings.get("classes", ())) if name in dataset.classes]
        indexes = [index.with_classes(chosen or dataset.classes) for index in dataset.splits.values()]
        if {index.fingerprint() for index in indexes} & set(self.fingerprints.values()):
            return True
        # Names are evidence only where the files are gone: every camera has an IMG_0001.jpg.
        if gone := [own.name for own in self.folders if not own.exists()]:
            names = {base_name(file) for file in held_out if not Path(file).exists()}
            if 2 * len(names.intersection(map(base_name, val.files))) > min(len(names), len(val)):
                return True
            if not names and folder.name in gone:
                return True
        train = dataset.splits["train"]
        return 2 * self.count_trained_on(train) > min(len(train), len(self._training_files)) > 0

    def count_trained_on(self, index: Index) -> int:
        """Count the images of `index` that are its training images, or exact copies of them under any name."""
        splits = {fingerprint: key.rpartition("/")[2] for key, fingerprint in self.fingerprints.items()}
        if split := splits.get(index.fingerprint()):
            return len(index) if split == "train" else 0
        if not self._training_files:
            return 0
        sizes = _file_sizes(index.files)
        shared = set(sizes.values()) & set(self._training_files.values())
        known = {_digest(file) for file, size in self._training_files.items() if size in shared}
        return sum(_digest(file) in known for file, size in sizes.items() if size in shared)

    @cached_property
    def _training_files(self) -> dict[str, int]:
        """The size in bytes of each training image that is still where it was."""
        resolve.from_trained_model(exp := Exp(), self.settings)
        files: list[str] = []
        for folder in self.folders:
            with suppress(UsageError):  # A model is often evaluated where its training data is not.
                files += exp.get_data(folder, ["train"]).splits["train"].files
        return _file_sizes(files)

    def _held_out(self) -> list[str]:
        """The images that its run held out, if it still lies in the run's folder."""
        path = RunDir(self.path.parent).held_out
        return path.read_text(encoding="utf-8", errors="replace").splitlines() if path.is_file() else []


def _file_sizes(files: Iterable[str]) -> dict[str, int]:
    sizes = {}
    for file in files:
        with suppress(OSError):  # Images that come from code have no files.
            sizes[file] = Path(file).stat().st_size
    return sizes


def _digest(file: str) -> bytes | str:
    """Return a hash of the file's content. One that cannot be read is the same as itself only."""
    try:
        return hashlib.blake2b(Path(file).read_bytes()).digest()
    except OSError:
        return file
