"""The report of an evaluation: one page that needs no other file, with its plots and tables beside it."""

import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from detector import __version__
from detector.datasets.index import Index
from detector.evaluation.analysis.analyze import Analysis
from detector.evaluation.report import gallery, tables
from detector.evaluation.report.folder import replace_files
from detector.evaluation.report.plots import History, evaluation_plots, history_plots
from detector.evaluation.scores import Scores
from detector.privacy import short_names
from detector.reporting.metrics import flat
from detector.structures import Detections
from detector.text import printable

PAGE = "index.html"


@dataclass(frozen=True)
class Evaluated:
    """One split, the detections of each of its images, and what they scored."""

    index: Index
    detections: Sequence[Detections]
    scores: Scores
    is_validation: bool = True
    """Whether the report may choose confidence thresholds on it."""
    confidence: float | None = None
    """The common threshold that is deployed. Without one, validation data chooses its own."""
    class_confidence: Mapping[str, float] = field(default_factory=dict)
    root: Path | None = None
    """The dataset's folder, from which the report names the images."""


def write_report(
    folder: Path,
    title: str,
    sources: Mapping[str, Evaluated],
    history: History = (),
    facts: Mapping[str, str] = {},
) -> Path:
    """Replace the report in `folder`, and return the path of its page.

    `history` holds the rows of `metrics.jsonl`, and `facts` the labelled lines at the head of the page.
    """
    sections = [
        _Section(name, evaluated, prefix=f"{number}-{_slug(name)}-" if len(sources) > 1 else "")
        for number, (name, evaluated) in enumerate(sources.items(), 1)
    ]
    plots = history_plots(history)
    files = _files(plots, {"history": [flat(row) for row in history]})
    for section in sections:
        files |= _files(section.plots, section.tables, section.prefix)
    best = max((row for row in history if row.get("ap") is not None), key=lambda row: row["ap"], default=None)
    page = template("report.html").render(
        title=title, facts=facts, sections=sections, history_plots=plots, best=best
    )
    files[PAGE] = page.encode()
    replace_files(folder, files)
    return folder / PAGE


class _Section:
    """What the report shows of one source. Its files' names start with `prefix`."""

    def __init__(self, name: str, evaluated: Evaluated, prefix: str) -> None:
        index, scores = evaluated.index, evaluated.scores
        analysis = Analysis(index, evaluated.detections, scores.max_detections)
        if evaluated.confidence is not None or not evaluated.is_validation:
            analysis = analysis.at(evaluated.confidence, evaluated.class_confidence, evaluated.is_validation)
        confusion = analysis.confusion()
        self.file_names = short_names(index.files, evaluated.root)
        self.name, self.prefix, self.scores, self.analysis = name, prefix, scores, analysis
        self.plots = evaluation_plots(analysis, scores, confusion)
        self.tables = {
            "summary": [tables.summary(analysis, scores)],
            "classes": tables.classes(analysis, scores),
            "precision-recall": tables.precision_recall(analysis),
            "thresholds": tables.thresholds(analysis),
            "errors": tables.errors(analysis),
            "confusion": tables.confusion(confusion, index.classes),
            "worst-images": tables.worst_images(analysis, self.file_names),
        }
        self.worst_images = list(gallery.worst_images(analysis))


def _files(
    plots: Mapping[str, bytes], rows: Mapping[str, list[tables.Row]], prefix: str = ""
) -> dict[str, bytes]:
    files = {f"{prefix}{name}.png": plot for name, plot in plots.items()}
    return files | {f"{prefix}{name}.csv": tables.to_csv(table) for name, table in rows.items() if table}


def _slug(name: str) -> str:
    """Safe in a file's name on any system."""
    return "-".join(re.findall("[a-z0-9]+", name.lower()[:40])) or "source"


@cache
def template(name: str) -> Template:
    """Load a page's template, in which users' text stays text."""
    environment = Environment(
        loader=PackageLoader("detector.evaluation.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        base64=lambda content: b64encode(content).decode(),
        fixed=lambda value, digits=3: "–" if value is None else f"{value:.{digits}f}",
        percent=lambda share: f"{100 * share:.2f}%",
        number=lambda count: f"{count:,}",
        counted=lambda count, one, many=None: f"{count:,} {one if count == 1 else many or one + 's'}",
    )
    return environment.get_template(name, globals={"version": __version__})
