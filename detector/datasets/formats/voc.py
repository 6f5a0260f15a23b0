"""Pascal VOC: an XML file for each image."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.folders import LABEL_FOLDERS, Folder
from detector.datasets.discovery.layout import Draft, Layout, Request, Source
from detector.datasets.formats.sidecars import (
    Sheet,
    Sidecars,
    arrange,
    by_folder,
    label_folders,
    read_class_names,
)
from detector.datasets.index import Index, Record
from detector.datasets.parsing import class_name, number, peek, read_xml, side
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError

_ROOT_TAG = re.compile(r"<annotation[\s>/]")
_YEAR = re.compile(r"voc\d{4}", re.IGNORECASE)
_LIST_NAMES = {
    "train": ("train.txt", "trainval.txt", "default.txt"),
    "val": ("val.txt", "valid.txt", "validation.txt"),
    "test": ("test.txt",),
}


def detect(request: Request) -> Layout | None:
    root = request.root
    years = [year for year in (root.child("vocdevkit") or root).folders if _YEAR.fullmatch(year.name)]
    folders = [folder for top in years or [root] for folder in label_folders(top, _holds_voc)]
    given = [Folder(path) for path in request.annotations.values() if path.is_dir()]
    if not folders and not any(label_folders(folder, _holds_voc) for folder in given):
        return None
    parts: Mapping[str, Sequence[Folder | Path]]
    parts, problems = _published_lists(years) or _lists(years or [root]), list[Problem]()
    if not parts:
        parts, problems = by_folder(request, folders)
    names = root.file("classes.txt")
    declared = read_class_names(names) if names else ()
    sources = {
        split: VocSource(search, sidecars, declared)
        for split, (search, sidecars) in arrange(request, folders, parts).items()
    }
    return Layout("VOC", root.path, sources, problems)


def _holds_voc(folder: Folder) -> bool:
    if folder.name.lower() in LABEL_FOLDERS and folder.file_names([".xml"]):
        return True  # Even if the files are broken: reading them says how.
    return any(_ROOT_TAG.search(peek(file)) for file in islice(folder.files(".xml"), 10))


def _list_file(top: Folder, *names: str) -> Path | None:
    folder = top.descend(["imagesets", "main"]) or top.child("imagesets") or top
    return folder.file(*names)


def _lists(tops: Sequence[Folder]) -> dict[str, list[Path]]:
    found = {s: [f for top in tops if (f := _list_file(top, *names))] for s, names in _LIST_NAMES.items()}
    return {split: files for split, files in found.items() if any(peek(file) for file in files)}


def _published_lists(years: Sequence[Folder]) -> dict[str, list[Path]]:
    """The protocol behind published figures: train on every year's trainval, validate on 2007's test."""
    trainval = [file for year in years if (file := _list_file(year, "trainval.txt"))]
    test = [file for year in years if year.name[3:] == "2007" and (file := _list_file(year, "test.txt"))]
    complete = len(trainval) == len(years) and any(peek(file) for file in test)
    return {"train": trainval, "val": test} if complete else {}


class _Page(NamedTuple):
    record: Record
    names: list[str]
    filename: str


@dataclass(frozen=True)
class VocSource(Source):
    sidecars: Sidecars
    declared: tuple[str, ...]
    """Classes that come first, in this order. The rest follow alphabetically."""

    @property
    def location(self) -> str:
        return self.sidecars.location

    def read(self) -> Draft:
        sheets, origins, watched, problems = self.sidecars.gather(".xml")
        pages = [_read_page(sheet, problems) for sheet in sheets]
        classes = list(dict.fromkeys([*self.declared, *sorted({n for page in pages for n in page.names})]))
        label_of = {name: label for label, name in enumerate(classes)}
        records = (replace(page.record, labels=[label_of[name] for name in page.names]) for page in pages)
        # The XML file's own name comes first, because `filename` goes stale when files are renamed.
        aliases = {i: page.filename for i, page in enumerate(pages) if page.filename}
        index = Index.from_records(classes, records)
        return Draft(index, origins, watched, problems, aliases, named_by_labels=True)


def _read_page(sheet: Sheet, problems: list[Problem]) -> _Page:
    if sheet.file is None:
        return _Page(Record(sheet.name, (0, 0), image_id=stem(sheet.name)), [], "")
    root = read_xml(Path(sheet.file))
    if root.tag != "annotation":
        raise DataError(f"{sheet.file} starts with <{root.tag}>, not VOC's <annotation>. Move it elsewhere.")
    names, boxes, difficult = [], [], []
    for position, element in enumerate(root.findall("object") + root.findall("objects/object"), 1):
        name, box = class_name(element.findtext("name")), element.find("bndbox")
        if box is None or not name:
            kind = Kind.NOT_A_BOX if box is None else Kind.UNNAMED_BOX
            problems.append(Problem(kind, sheet.file, f"object {position}"))
            continue
        where = f"{sheet.file}, object {position}"
        names.append(name)
        boxes.append([number(box.findtext(t), f"{where}, <{t}>") for t in ("xmin", "ymin", "xmax", "ymax")])
        difficult.append(element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true", "yes"))
    size = side(root.findtext("size/height")), side(root.findtext("size/width"))
    record = Record(sheet.name, size, boxes, image_id=stem(sheet.name), difficult=difficult)
    return _Page(record, names, root.findtext("filename", "").strip())
