"""A reader for each format, and telling from a folder which one applies."""

from contextlib import suppress
from dataclasses import replace

from detector.datasets.discovery.folders import has_meaning
from detector.datasets.discovery.layout import Layout, Request
from detector.datasets.formats import coco, cvat, voc, yolo
from detector.errors import DataError, some_of

# Where a folder holds several formats, files that describe a whole data set come before loose labels.
_DETECTORS = (coco.detect, cvat.detect, yolo.detect_described, voc.detect, yolo.detect_loose)
ANNOTATION_SUFFIXES = (".json", ".xml", ".yaml", ".yml", ".data", ".names", ".txt")
_MAX_WRAPPERS = 3


def find_layout(request: Request) -> Layout:
    request = _unwrapped(request)
    for detect in _DETECTORS:
        if layout := detect(request):
            return _trainable(request, layout)
    root = request.root
    seen = some_of(
        [*root.file_names(ANNOTATION_SUFFIXES), *(f"{folder.name}/" for folder in root.folders)], 8
    )
    raise DataError(
        f"No labels found in {request.file or root.path} (seen: {seen or 'nothing'}). Looked for COCO "
        "JSON, CVAT XML, VOC XML and YOLO text files there, in annotations/, labels/ and each split's "
        "folder. Give the data set's own folder, or its annotation file."
    )


def _trainable(request: Request, layout: Layout) -> Layout:
    """Ultralytics keeps a COCO JSON of val alone beside the YOLO labels of every split."""
    if layout.name == "COCO" and "train" not in layout.sources and not (request.file or request.annotations):
        with suppress(DataError):
            other = yolo.detect_described(request) or yolo.detect_loose(request)
            if other and "train" in other.sources:
                return other
    return layout


def _unwrapped(request: Request) -> Request:
    """Step into the lone folders that unpacking an archive leaves around a data set."""
    root = request.root
    for _ in range(_MAX_WRAPPERS):
        # A `runs/` that holds only our own output looks empty.
        folders = [each for each in root.folders if has_meaning(each.name) or not each.is_empty()]
        if len(folders) != 1 or has_meaning(folders[0].name):
            break
        if any(
            not name.lower().startswith(("readme", "licen")) for name in root.file_names(ANNOTATION_SUFFIXES)
        ):
            break
        root = folders[0]
    return replace(request, root=root)
