"""The VGG Image Annotator's JSON, versions 1 and 2: its export, or its project file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from detector.datasets.formats.fields import class_field, state_class_field
from detector.datasets.formats.outlines import Rings, ellipse, polygon
from detector.datasets.formats.records import ONLY_CLASS, Collector, RecordReader, marks
from detector.datasets.formats.shapes import Corners, around_ellipse, around_points
from detector.datasets.parsing import is_set, peek, read_json
from detector.datasets.problems import Kind
from detector.errors import DataError

_NUMBERS = {
    "rect": ("x", "y", "width", "height"),
    "circle": ("cx", "cy", "r", "r"),
    "ellipse": ("cx", "cy", "rx", "ry", "theta"),
}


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
        """Pass the file's images to the collector, with an object for each shape that has an inside."""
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
                where = f"{file}, image {image.filename!r}"
                if (corners := _corners(shape, where)) is None:
                    collector.note(Kind.NOT_A_BOX, shape.name)
                    continue
                outline = _outline(shape, where) if collector.wants_outlines else []
                if shape.name != "rect" and not outline:
                    collector.note(Kind.BOX_FROM_POLYGON)
                labels = [ONLY_CLASS] if attribute is None else _labels(attributes.get(attribute))
                for label in labels or [""]:
                    collector.box(names.get(label, label), corners, attributes, outline=outline)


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
    match shape.name:
        case "rect":
            x, y, width, height = _numbers(shape, where)
            return [x, y, x + width, y + height]
        case "circle" | "ellipse":
            return around_ellipse(*_numbers(shape, where))
        case "polygon":
            return around_points(shape.all_points_x, shape.all_points_y)
    return None


def _outline(shape: _Shape, where: str) -> Rings:
    xs, ys = shape.all_points_x, shape.all_points_y
    if shape.name != "polygon":
        return [] if shape.name == "rect" else ellipse(*_numbers(shape, where))
    if len(xs) != len(ys):
        raise DataError(f"{where}: a polygon has {len(xs)} x but {len(ys)} y. Correct or remove it.")
    return polygon([*zip(xs, ys, strict=True)])


def _numbers(shape: _Shape, where: str) -> list[float]:
    names = _NUMBERS[shape.name]
    if missing := [name for name in names if getattr(shape, name) is None]:
        raise DataError(f"{where}: a {shape.name} has no {missing[0]!r}. Correct or remove it.")
    return [getattr(shape, name) for name in names]
