"""The table of annotation formats. A format is one file in this package, which only parses and writes, and one row.

Its `SplitReader` turns one split's files into a `Draft`. A `RecordReader` needs only to parse one file. Extend
`FileReader` where one file declares a split's classes, and `SidecarReader` for a file beside each image.

A row of `discovery.signatures` recognises its files in the inventory, and `layouts` says which of them make up each
split. Finding the images, checking the boxes and caching follow in `load`, and are the same for every format.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from detector.datasets.discovery.draft import SplitReader
from detector.datasets.formats import coco, createml, cvat, dota, labelme, labelstudio, table, via, voc, yolo
from detector.datasets.formats.output import OutputSplit
from detector.datasets.index import Dataset
from detector.tasks import TaskName


class Format(NamedTuple):
    """How to read and write one annotation format."""

    name: str
    suffixes: tuple[str, ...]
    """The suffixes of its annotation files."""
    reader: type[SplitReader]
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
    shapes: tuple[TaskName, ...] = ()
    """The tasks whose shapes its writer keeps. It is given no others."""
    fits_rectangles: bool = False
    """Whether it is given masks too, since every object becomes four corners."""
    mixes_shapes: bool = True
    """Whether a dataset may have both keypoints and outlines."""
    skeleton_fields: tuple[str, ...] = ()
    """Which of "edges" and "flips" it can say about keypoints."""
    has_brush: bool = False
    """Whether its tool edits a mask as pixels. In the others, people move a polygon's points."""


_ALL: tuple[TaskName, ...] = ("rotated", "keypoints", "masks")


FORMATS = {
    "coco": Format(
        "COCO",
        (".json",),
        coco.CocoReader,
        coco.write,
        marks=("crowd", "difficult"),
        shapes=_ALL,
        skeleton_fields=("edges", "flips"),
    ),
    "cvat": Format(
        "CVAT",
        (".xml",),
        cvat.CvatReader,
        cvat.write,
        needs_splits=False,
        shapes=_ALL,
        skeleton_fields=("edges",),
        has_brush=True,
    ),
    "voc": Format(
        "VOC",
        (".xml", ".txt"),
        voc.VocReader,
        voc.write,
        "JPEGImages",
        marks=("difficult",),
        per_image=True,
        shapes=("rotated",),
    ),
    "yolo": Format(
        "YOLO",
        (".yaml", ".yml", ".data", ".names", ".txt"),
        yolo.YoloReader,
        yolo.write,
        per_image=True,
        shapes=_ALL,
        mixes_shapes=False,
        skeleton_fields=("edges", "flips"),
    ),
    "dota": Format(
        "DOTA",
        (".txt",),
        dota.DotaReader,
        dota.write,
        "{split}/images",
        marks=("difficult",),
        per_image=True,
        shapes=("rotated",),
        fits_rectangles=True,
    ),
    "labelme": Format(
        "LabelMe",
        (".json",),
        labelme.LabelMeReader,
        labelme.write,
        marks=("difficult",),
        needs_splits=False,
        per_image=True,
        shapes=_ALL,
    ),
    "labelstudio": Format(
        "Label Studio",
        (".json",),
        labelstudio.LabelStudioReader,
        labelstudio.write,
        needs_splits=False,
        shapes=_ALL,
        has_brush=True,
    ),
    "via": Format("VIA", (".json",), via.ViaReader),
    "createml": Format("CreateML", (".json",), createml.CreateMLReader),
    "csv": Format("CSV", (".csv", ".tsv"), table.CsvReader),
}
"""In order of preference, where a folder has several."""

WRITABLE = [name for name, format in FORMATS.items() if format.write]
ANNOTATION_SUFFIXES = sorted({suffix for format in FORMATS.values() for suffix in format.suffixes})
