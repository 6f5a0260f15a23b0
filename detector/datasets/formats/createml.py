"""Apple's CreateML JSON: one file for a split, or one for each image as labelImg writes it."""

from pathlib import Path

from msgspec import Struct

from detector.datasets.formats.records import Collector, RecordReader
from detector.datasets.formats.shapes import around_centre
from detector.datasets.parsing import near_miss, read_json
from detector.errors import DataError


class _Coordinates(Struct, gc=False):
    x: float
    y: float
    width: float
    height: float


class _Annotation(Struct, gc=False):
    label: str | int | None
    coordinates: _Coordinates


class _Image(Struct, gc=False):
    # Apple's documentation has used both spellings of each.
    image: str = ""
    imagefilename: str = ""
    annotations: list[_Annotation] | None = None
    annotation: list[_Annotation] | None = None


class CreateMLReader(RecordReader):
    """Reads CreateML files, whose boxes are a centre and a size in pixels."""

    def read_file(self, file: Path, collector: Collector) -> None:
        document = read_json(file, list[_Image] | _Image, "CreateML")
        for position, image in enumerate(document if isinstance(document, list) else [document]):
            name = image.image or image.imagefilename
            annotations = image.annotation if image.annotations is None else image.annotations
            if not name or annotations is None:
                key = "annotations" if name else "image"
                raise DataError(
                    f"{file}: record {position} has no {key!r}.{near_miss(file, key)} Correct it."
                )
            collector.image(name)
            for annotation in annotations:
                box = annotation.coordinates
                collector.box(annotation.label, around_centre(box.x, box.y, box.width, box.height))
