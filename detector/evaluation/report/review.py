"""Likely mistakes in the labels, as rows for JSON and as one page that needs no other file."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detector.datasets.index import Index, to_xywh
from detector.evaluation.analysis.mistakes import Finding
from detector.evaluation.report.folder import replace_files
from detector.evaluation.report.gallery import close_up
from detector.evaluation.report.tables import Row
from detector.evaluation.report.writing import PAGE, template
from detector.evaluation.results import DetectionTable
from detector.privacy import short_names
from detector.progress import progress

_MOST_CROPS = 1000
"""They make a page of 10 to 30 MB."""


@dataclass(frozen=True)
class Case:
    """A finding, with the labels and the detections whose rows it gives."""

    finding: Finding
    index: Index
    results: DetectionTable

    def to_json(self) -> Row:
        """Return the doubted label's box and name, or the model's if it is missing, and what the model suggests."""
        finding = self.finding
        suggested = None if finding.detection is None else self._object(self.results, finding.detection)
        doubted = {} if finding.box is None else self._object(self.index, finding.box)
        verdict = {"kind": finding.kind, "score": round(finding.score, 4), "suggested": suggested}
        return {"file": self.index.files[finding.image], **(suggested or {}), **doubted, **verdict}

    def _object(self, table: Index | DetectionTable, row: int) -> dict[str, Any]:
        [bbox] = to_xywh(table.boxes[[row]]).round(2).tolist()
        return {"bbox": bbox, "name": self.index.classes[table.labels[row]]}


def write_review(
    folder: Path, title: str, facts: Mapping[str, str], cases: Sequence[Case], root: Path
) -> Path:
    """Replace the report in `folder` by the first of these cases, and return its page. Files are named from `root`."""
    shown, photos = cases[:_MOST_CROPS], []
    with progress("Cropping", len(shown)) as advance:
        for case in shown:
            photos.append(close_up(case.index, case.results, case.finding))
            advance(1)
    rows = [case.to_json() for case in shown]
    # A wrong class is found under both of its names.
    names = [{row["name"], (row["suggested"] or row)["name"]} for row in rows]
    classes = dict(sorted(Counter(name for each in names for name in each).items()))
    number = {name: i for i, name in enumerate(classes)}
    page = template("review.html").render(
        title=title,
        facts=facts,
        total=len(cases),
        kinds=dict(Counter(row["kind"] for row in rows).most_common()),
        classes=classes,
        cards=[*zip(rows, photos, (sorted(map(number.__getitem__, each)) for each in names), strict=True)],
        file_names=short_names((photo.path for photo in photos), root),
    )
    replace_files(folder, {PAGE: page.encode()})
    return folder / PAGE
