"""The table of annotation formats, and the choice among them for a folder.

A format is one file in this package and one row of `FORMATS`. The file holds:

- `find_layout(request)`, which says which files make up each split, or None if the folder has none of them;
- a `SplitReader`, which turns one split's files into a `Draft`. Extend `FileReader` where one file holds a
  split, and use `sidecars` where each image has a label file;
- `write(dataset, splits, out)`, if the format can be written.

Finding the images, checking the boxes and caching follow in `load`, and are the same for every format.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from detector.datasets.discovery.folders import has_meaning
from detector.datasets.discovery.layout import Layout, Request
from detector.datasets.formats import coco, cvat, labelme, labelstudio, voc, yolo
from detector.datasets.formats.output import OutputSplit
from detector.datasets.index import Dataset
from detector.errors import DataError, some_of


class Format(NamedTuple):
    """How to find and write one annotation format."""

    name: str
    suffixes: tuple[str, ...]
    """The suffixes of its annotation files."""
    find_layout: Callable[[Request], Layout | None] | None
    write: Callable[[Dataset, Sequence[OutputSplit], Path], None] | None = None
    """Writes a dataset's labels into a folder."""
    image_folder: str = "images/{split}"
    """Where a written dataset keeps its images."""
    marks: tuple[str, ...] = ()
    """Which of "crowd" and "difficult" it can say about a box."""
    needs_splits: bool = True
    """Whether a lone training split keeps its name. A labelling tool opens a plain folder."""


FORMATS = {
    "coco": Format("COCO", (".json",), coco.find_layout, coco.write, marks=("crowd", "difficult")),
    "cvat": Format("CVAT", (".xml",), cvat.find_layout, cvat.write, needs_splits=False),
    "voc": Format("VOC", (".xml", ".txt"), voc.find_layout, voc.write, "JPEGImages", marks=("difficult",)),
    "yolo": Format("YOLO", (".yaml", ".yml", ".data", ".names", ".txt"), yolo.find_layout, yolo.write),
    "labelme": Format("LabelMe", (".json",), None, labelme.write, marks=("difficult",), needs_splits=False),
    "labelstudio": Format("Label Studio", (".json",), None, labelstudio.write, needs_splits=False),
}
"""Tried in this order: files that describe a whole dataset come before a label file for each image."""

ANNOTATION_SUFFIXES = sorted({suffix for format in FORMATS.values() for suffix in format.suffixes})
_MAX_WRAPPERS = 3


def find_layout(request: Request) -> Layout:
    """Return the layout of the first format that is found. Raises `DataError` if there is none."""
    request = _unwrapped(request)
    for format in FORMATS.values():
        if format.find_layout and (layout := format.find_layout(request)):
            return _prefer_yolo(request, layout)
    root = request.root
    seen = [*root.file_names(ANNOTATION_SUFFIXES), *(f"{folder.name}/" for folder in root.folders)]
    raise DataError(
        f"No labels found in {request.file or root.path} (seen: {some_of(seen, 8) or 'nothing'}). Looked for "
        f"{', '.join(format.name for format in FORMATS.values())} files there, in annotations/, labels/ and "
        "each split's folder. Give the dataset's own folder, or its annotation file."
    )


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


def _unwrapped(request: Request) -> Request:
    """Step into the lone folders that unpacking an archive leaves around a dataset."""
    root = request.root
    for _ in range(_MAX_WRAPPERS):
        # A `runs/` that holds only our own output looks empty.
        folders = [each for each in root.folders if has_meaning(each.name) or not each.is_empty()]
        files = root.file_names(ANNOTATION_SUFFIXES)
        has_labels = any(not name.lower().startswith(("readme", "licen")) for name in files)
        if has_labels or len(folders) != 1 or has_meaning(folders[0].name):
            break
        root = folders[0]
    return replace(request, root=root)
