"""The VGG Image Annotator's JSON, versions 1 and 2: its export, or its project file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from detector.datasets.formats.fields import class_field, state_class_field
from detector.datasets.formats.records import ONLY_CLASS, Collector, RecordReader, marks
from detector.datasets.formats.shapes import Corners, around_ellipse, around_points
from detector.datasets.parsing import is_set, peek, read_json
from detector.datasets.problems import Kind
from detector.errors import DataError


class _Shape(Struct, gc=False):
    name: str = ""
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    cx: float | None = None
    cy: float | None = None
    r: float | None = None
    rx: float | None = None
    ry: float | None = None
    theta: float = 0.0
    all_points_x: list[float] = []
    all_points_y: list[float] = []

    def __post_init__(self) -> None:
        self.name = self.name.strip().lower()


class _Region(Struct, gc=False):
    shape_attributes: _Shape
    region_attributes: dict[str, Any] = {}


class _Image(Struct, gc=False):
    filename: str
    regions: list[_Region | None] | dict[str, _Region | None]
    size: Any = None
    """The file's length, by which VIA tells images of one name apart."""

    def drawn(self) -> list[_Region]:
        """Return the regions, which version 1 numbers in an object."""
        return list(filter(None, self.regions.values() if isinstance(self.regions, dict) else self.regions))


class _Attribute(Struct):
    type: str = ""
    options: dict[str, Any] = {}

    def names(self) -> dict[str, str]:
        """Return what the options stand for, where they are mere numbers."""
        if self.type == "image" or not all(map(str.isdecimal, self.options)):
            return {}
        return {option: str(text) for option, text in self.options.items() if text}


class _Attributes(Struct):
    region: dict[str, _Attribute] = {}


class _Project(Struct):
    images: dict[str, _Image] = field(name="_via_img_metadata")
    attributes: _Attributes = field(name="_via_attributes", default_factory=_Attributes)


class ViaReader(RecordReader):
    """Reads VIA files. The class is one of a region's attributes, which the user has named."""

    lists_every_image = True

    def read_file(self, file: Path, collector: Collector) -> None:
        """Pass the file's images to the collector, with an upright box for each shape that has an inside."""
        declared: Mapping[str, _Attribute] = {}
        if '"_via_' in peek(file):
            project: _Project = read_json(file, _Project, "VIA")
            images, declared = list(project.images.values()), project.attributes.region
        else:
            document = read_json(file, dict[str, _Image] | list[_Image], "VIA")
            images = list(document.values()) if isinstance(document, dict) else document
        _refuse_namesakes(file, images)
        fields = _fields(images)
        attribute = class_field(fields, collector, any_name=True)
        state_class_field(attribute, fields, collector)
        names = declared.get(attribute or "", _Attribute()).names()
        for image in images:
            collector.image(image.filename)
            for region in image.drawn():
                shape, attributes = region.shape_attributes, region.region_attributes
                if (corners := _corners(shape, f"{file}, image {image.filename!r}")) is None:
                    collector.note(Kind.NOT_A_BOX, shape.name)
                    continue
                if shape.name != "rect":
                    collector.note(Kind.BOX_FROM_POLYGON)
                labels = [ONLY_CLASS] if attribute is None else _labels(attributes.get(attribute))
                for label in labels or [""]:
                    collector.box(names.get(label, label), corners, attributes)


def _refuse_namesakes(file: Path, images: Sequence[_Image]) -> None:
    sizes: dict[str, str] = {}
    for image in images:
        if sizes.setdefault(image.filename, str(image.size)) != str(image.size):
            raise DataError(
                f"{file} has two images called {image.filename!r}, of {sizes[image.filename]} and {image.size} "
                "bytes, so each would get the other's boxes. Add its folder to each filename, or remove one."
            )


def _fields(images: Sequence[_Image]) -> dict[str, set[str]]:
    """Return the values of each attribute that has any, other than the flags."""
    fields = defaultdict(set)
    for region in (region for image in images for region in image.drawn()):
        for name, value in region.region_attributes.items():
            fields[name].update(_labels(value))
    return {name: values for name, values in fields.items() if values and not any(marks({name: True}))}


def _labels(value: object) -> list[str]:
    """Return an attribute's text, or the options that are ticked."""
    if isinstance(value, dict):
        return [option for option, ticked in value.items() if is_set(ticked)]
    return [] if value in (None, "") else [str(value)]


def _corners(shape: _Shape, where: str) -> Corners | None:
    def numbers(*names: str) -> list[float]:
        if missing := [name for name in names if getattr(shape, name) is None]:
            raise DataError(f"{where}: a {shape.name} has no {missing[0]!r}. Correct or remove it.")
        return [getattr(shape, name) for name in names]

    match shape.name:
        case "rect":
            x, y, width, height = numbers("x", "y", "width", "height")
            return [x, y, x + width, y + height]
        case "circle":
            return around_ellipse(*numbers("cx", "cy", "r", "r"))
        case "ellipse":
            return around_ellipse(*numbers("cx", "cy", "rx", "ry", "theta"))
        case "polygon":
            return around_points(shape.all_points_x, shape.all_points_y)
    return None
