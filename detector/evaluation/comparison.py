"""The outcome of comparing models on the same images: as values, in words, as a table and as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detector.errors import some_of
from detector.evaluation.analysis.analyze import DEFAULT_THRESHOLD
from detector.evaluation.analysis.bootstrap import Difference
from detector.evaluation.results import Floats
from detector.privacy import holds_path, short_names
from detector.tasks import BOXES, Task
from detector.text import printable, table

_METRICS = {"ap50": "AP50", "precision": "Precision", "recall": "Recall", "f1": "F1"}
_NEGLIGIBLE = 0.0005
"""A difference in AP that vanishes at three decimals, as between a checkpoint and its export."""

Rows = list[list[str]]


@dataclass(frozen=True)
class ComparedModel:
    """One model's figures. They mean what those of `Results` do."""

    name: str
    """A, B and so on, in the order given."""
    path: Path
    ap: float
    ap50: float
    box_ap: float
    per_class: dict[str, float | None]
    """The AP of each of the data's classes that the model knows. The others count as 0 in `ap`."""
    confidence: float | None
    precision: float | None
    recall: float | None
    f1: float | None
    trained_on: int
    """How many of the scored images it is known to have been trained on."""
    settings: Mapping[str, Any] = field(repr=False)
    precision_curve: Floats = field(repr=False, compare=False)
    """(101,): the mean precision at each level of recall, at an IoU of 0.5."""
    history: Sequence[Mapping[str, Any]] = field(repr=False)
    difference: Difference | None = None
    """Its AP against the first model's."""
    shared_difference: Difference | None = None
    """The same over the classes that both know, if they know different ones."""
    left_out: int = 0
    """How many images these differences leave out, because only one of the two models was trained on them."""


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns. Every model after the first is held against the first."""

    data: str
    """Which images were scored, in words."""
    boxes: dict[str, int]
    """The number of ground-truth boxes of each class."""
    models: Sequence[ComparedModel]
    task: Task = BOXES
    """What was scored."""

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """The settings that differ, each with its value for every model that states it."""
        differing = {}
        for setting in dict.fromkeys(name for model in self.models for name in model.settings):
            values = {
                model.name: model.settings[setting] for model in self.models if setting in model.settings
            }
            first, *others = values.values()
            if any(value != first for value in others):
                differing[setting] = _with_short_paths(values)
        return differing

    def verdicts(self) -> list[str]:
        """Say in words whether each difference is real, and which classes only one model knows."""
        first, lines = self.models[0], []
        for model in self.models[1:]:
            if model.difference:
                lines.append(_verdict(model.difference, first.name, model.name))
            if model.left_out:
                outcome = "That leaves out" if model.difference else "There is no verdict without"
                lines.append(
                    f"{outcome} the {model.left_out:,} images that only one of {first.name} and {model.name} "
                    "was trained on."
                )
            for one, other in ((first, model), (model, first)):
                only = [name for name in one.per_class if name not in other.per_class and self.boxes[name]]
                if only:
                    lines.append(
                        f"{one.name} knows {some_of(only, 10)}; {other.name} does not, and scores 0 there."
                    )
            if model.shared_difference:
                verdict = _verdict(model.shared_difference, first.name, model.name)
                lines.append(f"On the classes that both know, {verdict}")
        return lines

    def warnings(self) -> list[str]:
        """Name the models whose scores are flattered by having been trained on these images."""
        return [
            f"{model.name} was trained on {model.trained_on:,} of these images, which flatters it."
            for model in self.models
            if model.trained_on
        ]

    def metric_rows(self) -> Rows:
        """Return the overall figures as rows of text, under a heading row."""
        rows = [["", *self._headings()]]
        labels = {"ap": self.task.ap_name} | ({} if self.task == BOXES else {"box_ap": "box AP"}) | _METRICS
        rows += [[label, *_cells([getattr(m, name) for m in self.models])] for name, label in labels.items()]
        thresholds = [
            f"{DEFAULT_THRESHOLD} (default)" if m.confidence is None else f"{m.confidence:.2f}"
            for m in self.models
        ]
        return [*rows, ["at confidence", *thresholds, *[""] * (len(self.models) - 1)]]

    def class_rows(self) -> Rows:
        """Return each class's AP and its changes as rows of text, under a heading row."""
        rows = [["Class", "Boxes", *self._headings()]]
        for name, boxes in self.boxes.items():
            cells = _cells([model.per_class.get(name) for model in self.models])
            for column, model in enumerate(self.models):
                if name not in model.per_class:
                    cells[column] = "unknown"
            rows.append([name, f"{boxes:,}", *cells])
        return rows

    def setting_rows(self) -> Rows:
        """Return the settings that differ as rows of text, under a heading row."""
        names = [model.name for model in self.models]
        rows = [
            [setting, *(_setting(values[name]) if name in values else "-" for name in names)]
            for setting, values in self.settings.items()
        ]
        return [["Setting", *names], *rows]

    def table(self) -> str:
        """Return the whole comparison as text."""
        heading = [*(f"{model.name}: {model.path}" for model in self.models), f"Images: {self.data}"]
        parts = ["\n".join(map(printable, heading)), table(self.metric_rows()), table(self.class_rows())]
        if self.settings:
            parts.append(table(self.setting_rows()))
        return "\n\n".join([*parts, "\n".join(map(printable, self.verdicts() + self.warnings()))])

    def to_json(self) -> dict[str, Any]:
        """Return the comparison as a dictionary that `json.dumps` takes."""
        figures = ("ap", "box_ap", *_METRICS, "confidence", "per_class", "trained_on")
        models = [
            {
                "name": model.name,
                "path": str(model.path),
                **{name: getattr(model, name) for name in figures},
                "difference": model.difference and model.difference.to_json(),
                "shared_difference": model.shared_difference and model.shared_difference.to_json(),
            }
            for model in self.models
        ]
        words = {"verdicts": self.verdicts(), "warnings": self.warnings()}
        scored = {"data": self.data, "task": self.task.name, "boxes": self.boxes}
        return {**scored, "models": models, "settings": self.settings, **words}

    def _headings(self) -> list[str]:
        first, *others = (model.name for model in self.models)
        return [first, *others, *(f"{other} - {first}" for other in others)]


def _verdict(difference: Difference, first: str, other: str) -> str:
    figures = f"AP {difference.before:.3f} to {difference.after:.3f}, {difference.change:+.3f}"
    if difference.interval is None:
        return f"{other} against {first}: {figures}. There are too few images or clips to tell whether that is real."
    low, high = difference.interval
    if max(-low, high) < _NEGLIGIBLE:
        return f"{other} scores the same as {first}: AP {difference.after:.3f}."
    figures += f", with a 95% interval of {low:+.3f} to {high:+.3f}"
    if difference.is_real:
        direction = "better" if difference.change > 0 else "worse"
        return f"{other} is {direction} than {first}: {figures}. The difference is real."
    return (
        f"{other} and {first} cannot be told apart on these images: {figures}. The difference may be chance."
    )


def _cells(values: Sequence[float | None]) -> list[str]:
    """Format each model's value, then each later model's change from the first."""
    first, *others = values
    changes = ["-" if first is None or other is None else f"{other - first:+.4f}" for other in others]
    return [*("-" if value is None else f"{value:.4f}" for value in values), *changes]


def _setting(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(_setting, value)) or "none"
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else str(value)


def _with_short_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Shorten the paths among several models' values of one setting."""
    items = (
        item for value in values.values() for item in (value if isinstance(value, tuple | list) else [value])
    )
    names = short_names(item for item in items if isinstance(item, str) and holds_path(item))

    def shorten(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(shorten, value))
        return names.get(value, value)

    return {model: shorten(value) for model, value in values.items()}
