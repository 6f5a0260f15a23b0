"""The table of annotation formats, and the choice among them for a folder.

A format is one file in this package and one row of `FORMATS`. The file holds:

- a `SplitReader`, which turns one split's files into a `Draft`. A `RecordReader` needs only to parse one file.
  Extend `FileReader` where one file declares a split's classes, and use `sidecars` for lists of label files;
- `find_layout(request)`, if the format has a layout of its own that says which files make up each split;
- `write(dataset, splits, out)`, if the format can be written.

Its files are recognised by a row of `discovery.signatures`. Finding the images, checking the boxes and caching
follow in `load`, and are the same for every format.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from detector.datasets.discovery.folders import has_meaning
from detector.datasets.discovery.layout import Layout, Request, SplitReader
from detector.datasets.discovery.signatures import format_of
from detector.datasets.formats import coco, createml, cvat, labelme, labelstudio, table, via, voc, yolo
from detector.datasets.formats.output import OutputSplit
from detector.datasets.index import Dataset
from detector.errors import DataError

_FindLayout = Callable[[Request], Layout | None]
_Readers = Callable[[Request, Sequence[str], str | None], Mapping[str, SplitReader]]


class Format(NamedTuple):
    """How to find, read and write one annotation format."""

    name: str
    suffixes: tuple[str, ...]
    """The suffixes of its annotation files."""
    readers: _Readers
    """Returns each split's reader for some files, given the split that their path names."""
    find_layout: _FindLayout | None = None
    write: Callable[[Dataset, Sequence[OutputSplit], Path], None] | None = None
    """Writes a dataset's labels into a folder."""
    image_folder: str = "images/{split}"
    """Where a written dataset keeps its images."""
    marks: tuple[str, ...] = ()
    """Which of "crowd" and "difficult" it can say about a box."""
    needs_splits: bool = True
    """Whether a lone training split keeps its name. A labelling tool opens a plain folder."""
    per_image: bool = False
    """Whether each file always holds one image's labels."""


def _of_one_file(find_layout: _FindLayout) -> _Readers:
    """Return the `readers` of a format that can find the layout of a single file."""

    def readers(request: Request, files: Sequence[str], split: str | None) -> Mapping[str, SplitReader]:
        layout = find_layout(replace(request, file=Path(files[0]), annotations={}))
        return layout.readers if layout else {}

    return readers


FORMATS = {
    "coco": Format(
        "COCO",
        (".json",),
        _of_one_file(coco.find_layout),
        coco.find_layout,
        coco.write,
        marks=("crowd", "difficult"),
    ),
    "cvat": Format(
        "CVAT", (".xml",), _of_one_file(cvat.find_layout), cvat.find_layout, cvat.write, needs_splits=False
    ),
    "voc": Format(
        "VOC",
        (".xml", ".txt"),
        voc.readers,
        voc.find_layout,
        voc.write,
        "JPEGImages",
        marks=("difficult",),
        per_image=True,
    ),
    "yolo": Format(
        "YOLO",
        (".yaml", ".yml", ".data", ".names", ".txt"),
        yolo.readers,
        yolo.find_layout,
        yolo.write,
        per_image=True,
    ),
    "labelme": Format(
        "LabelMe",
        (".json",),
        labelme.LabelMeReader.for_files,
        write=labelme.write,
        marks=("difficult",),
        needs_splits=False,
        per_image=True,
    ),
    "labelstudio": Format(
        "Label Studio",
        (".json",),
        labelstudio.LabelStudioReader.for_files,
        write=labelstudio.write,
        needs_splits=False,
    ),
    "via": Format("VIA", (".json",), via.ViaReader.for_files),
    "createml": Format("CreateML", (".json",), createml.CreateMLReader.for_files),
    "csv": Format("CSV", (".csv", ".tsv"), table.CsvReader.for_files),
}
"""In order of preference, where a folder has several."""

WRITABLE = [name for name, format in FORMATS.items() if format.write]
ANNOTATION_SUFFIXES = sorted({suffix for format in FORMATS.values() for suffix in format.suffixes})
_MAX_WRAPPERS = 3


def find_main_layout(request: Request) -> Layout | None:
    """Return the layout of the first format whose own search finds one."""
    for format in FORMATS.values():
        if format.find_layout and (layout := format.find_layout(request)):
            return _prefer_yolo(request, layout)
    return None


def _prefer_yolo(request: Request, layout: Layout) -> Layout:
    """Return YOLO's layout in the two cases where another format's files are by-products of it.

    A `data.yaml` says that the VOC files beside it were converted. And Ultralytics keeps a COCO file of val
    alone beside the YOLO labels of every split.
    """
    if layout.name == "VOC":
        return yolo.find_described(request) or layout
    if layout.name == "COCO" and "train" not in layout.readers and not (request.file or request.annotations):
        with suppress(DataError):
            if (other := yolo.find_layout(request)) and "train" in other.readers:
                return other
    return layout


def unwrapped(request: Request) -> Request:
    """Step into the lone folders that unpacking an archive leaves around a dataset."""
    root = request.root
    for _ in range(_MAX_WRAPPERS):
        # A `runs/` that holds only our own output looks empty.
        folders = [each for each in root.folders if has_meaning(each.name) or not each.is_empty()]
        has_labels = any(map(_may_be_labels, root.files(*ANNOTATION_SUFFIXES)))
        if has_labels or len(folders) != 1 or has_meaning(folders[0].name):
            break
        root = folders[0]
    return replace(request, root=root)


def _may_be_labels(file: Path) -> bool:
    if file.suffix.lower() in FORMATS["csv"].suffixes:
        return bool(format_of(file))
    return not file.name.lower().startswith(("readme", "licen"))
