"""Predictions as YOLO's label files."""

from collections.abc import Sequence
from pathlib import Path

from detector.datasets import Index, Record
from detector.datasets.formats.output import require_plain_names
from detector.datasets.formats.sidecars import read_class_names
from detector.datasets.formats.yolo import row_values
from detector.inference.frames import Prediction
from detector.inference.inputs import Input
from detector.inference.writers import OVERWRITE, Writer, write_bytes
from detector.outputs import check_outputs, recorded


class YoloWriter(Writer):
    """Writes labels in YOLO's format, with shapes: a file for each image, and a folder of them for each video."""

    def __init__(self, folder: Path, classes: Sequence[str], overwrite: bool) -> None:
        self._folder = folder
        self._source: Input | None = None
        require_plain_names(classes, "YOLO")
        self._names_file = file = folder / "classes.txt"
        self._names = "".join(f"{name}\n" for name in classes)
        self._has_names = file.is_file() and read_class_names(file) == tuple(classes)
        if not self._has_names:  # Others would change the meaning of the labels that are there.
            check_outputs("The results", [file])
            if not overwrite:
                check_outputs("The results", [file], lambda _: "lists other classes", remedy=OVERWRITE)

    def path_for(self, source: Input) -> Path:
        return self._folder / (f"{source.name}.txt" if source.kind == "image" else f"{source.name}.frames")

    def replaces(self, source: Input) -> list[Path]:
        path = self.path_for(source)
        if source.kind == "image" or path.is_symlink() or not path.is_dir():
            return [path]
        return [file for file in path.glob("*.txt") if file.stem.isdecimal()]

    def write(self, prediction: Prediction) -> None:
        found, path = prediction.to_label, self.path_for(prediction.source)
        if not self._has_names:
            with recorded(self._names_file):
                write_bytes(self._names_file, self._names.encode(errors="backslashreplace"))
            self._has_names = True
        if prediction.number is not None:
            if prediction.source is not self._source:
                # An earlier run's labels may be of a longer video or another stride.
                for earlier in self.replaces(prediction.source):
                    earlier.unlink(missing_ok=True)
            path /= f"{prediction.number:06d}.txt"
        self._source = prediction.source
        shapes = found.task.as_labels(found.shapes)
        record = Record(path, prediction.image.shape[:2], found.boxes, found.labels, **shapes)
        values = zip(found.labels, row_values(Index.from_records(found.classes, [record]), 0), strict=True)
        rows = (f"{label} {' '.join(f'{value:.6f}' for value in row)}\n" for label, row in values)
        with recorded(path):
            write_bytes(path, "".join(rows).encode())
