"""What is known of a trained model besides its weights, whether it comes from a checkpoint or from an export."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from detector.datasets.images.digests import DIGEST_LENGTH
from detector.pixels import PixelFormat
from detector.standalone import InferenceOptions
from detector.tasks import BOXES, Skeleton, Task, task_named


@dataclass(frozen=True)
class Lineage:
    """The images that a model has met, as digests of their content, so they are known under any name and path."""

    trained: frozenset[str] = field(default=frozenset(), repr=False)
    """Those that it or any of its ancestors was trained on."""
    validated: frozenset[str] = field(default=frozenset(), repr=False)
    """Those that its own run was validated on."""

    def to_stored(self) -> dict[str, str]:
        """Return each set as one string."""
        return {name: "".join(sorted(digests)) for name, digests in vars(self).items()}

    @classmethod
    def from_stored(cls, stored: Mapping[str, str]) -> Self:
        """Read what `to_stored` gave."""
        texts = stored["trained"], stored["validated"]
        return cls(
            *(
                frozenset(text[i : i + DIGEST_LENGTH] for i in range(0, len(text), DIGEST_LENGTH))
                for text in texts
            )
        )


@dataclass(frozen=True)
class ModelInfo:
    """What a trained model detects, how it is fed and run, and where it comes from."""

    classes: tuple[str, ...]
    pixels: PixelFormat
    options: InferenceOptions
    """How it is run unless a caller says otherwise."""
    best_confidence: float | None = None
    """The confidence threshold with the best F1 on the validation data, if these weights were validated."""
    by_class: Mapping[str, Any] | None = field(default=None, repr=False)
    """Lists with an entry for each label: its best `confidence` threshold, its validation `boxes`, and its
    `true_positives` among those at each threshold from 0 to 1, in steps of 0.01."""
    lineage: Lineage | None = field(default_factory=Lineage)
    """None if its file is one of ours that does not record it."""
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Those that say what it is scored on and how, and how it was flipped in training."""
    folders: tuple[Path, ...] = ()
    """Where its training data was. An export does not say."""
    names_classes: bool = True
    """Whether `classes` are known, and not numbers or a guess."""
    task: Task = BOXES


def store_model(
    task: Task,
    classes: tuple[str, ...] | None,
    pixels: PixelFormat | None,
    settings: Mapping[str, Any],
    lineage: Lineage | None,
) -> dict[str, Any]:
    """Return the entries that checkpoints and exports have alike, as plain values."""
    return {
        **task.to_stored(),
        "classes": classes and list(classes),
        "pixels": pixels and asdict(pixels),
        "settings": dict(settings),
        "lineage": lineage and lineage.to_stored(),
    }


def restore_model(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that `store_model` was given, by name. JSON has turned their tuples into lists."""
    pixels: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in (stored["pixels"] or {}).items()
    }
    return {
        "task": task_named(stored["task"], stored["skeleton"] and Skeleton.from_stored(stored["skeleton"])),
        "classes": tuple(stored["classes"]) if stored["classes"] else None,
        "pixels": PixelFormat(**pixels) if pixels else None,
        "settings": stored["settings"],
        "lineage": stored["lineage"] and Lineage.from_stored(stored["lineage"]),
    }
