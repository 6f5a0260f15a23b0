"""Pascal VOC: an XML file for each image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

from detector.datasets.discovery.finder import stem
from detector.datasets.discovery.folders import LABEL_FOLDERS, Folder
from detector.datasets.discovery.layout import Draft, Layout, Request, SplitReader, index_by_class_name
from detector.datasets.formats.output import (
    OutputSplit,
    add_element,
    format_number,
    require_plain_names,
    write_class_names,
    write_file,
    write_xml,
)
from detector.datasets.formats.sidecars import (
    Sidecars,
    arrange,
    by_folder,
    label_folders,
    read_class_names,
)
from detector.datasets.index import Dataset, Record
from detector.datasets.parsing import class_name, number, peek, read_xml, stated_side
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError

_ROOT_TAG = re.compile(r"<annotation[\s>/]")
_YEAR = re.compile(r"voc\d{4}", re.IGNORECASE)
_LIST_NAMES = {
    "train": ("train.txt", "trainval.txt", "default.txt"),
    "val": ("val.txt", "valid.txt", "validation.txt"),
    "test": ("test.txt",),
}


def find_layout(request: Request) -> Layout | None:
    """Find folders of VOC files, split by the lists in `ImageSets` or else by their names."""
    root = request.root
    years = [year for year in (root.child("vocdevkit") or root).folders if _YEAR.fullmatch(year.name)]
    folders = [folder for top in years or [root] for folder in label_folders(top, _holds_voc)]
    given = [Folder(path) for path in request.annotations.values() if path.is_dir()]
    if not folders and not any(label_folders(folder, _holds_voc) for folder in given):
        return None
    lists = _published_lists(years) or _lists(years or [root])
    parts, problems = (lists, []) if lists else by_folder(request, folders)
    names = root.file("classes.txt")
    declared = read_class_names(names) if names else ()
    readers = arrange(request, folders, parts, partial(VocReader, declared=declared))
    return Layout("VOC", root.path, readers, problems)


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
    """Return the lists behind published figures: every year's trainval as train, and 2007's test as val."""
    trainval = [file for year in years if (file := _list_file(year, "trainval.txt"))]
    test = [file for year in years if year.name[3:] == "2007" and (file := _list_file(year, "test.txt"))]
    complete = len(trainval) == len(years) and any(peek(file) for file in test)
    return {"train": trainval, "val": test} if complete else {}


@dataclass(frozen=True)
class VocReader(SplitReader):
    """Reads the XML files of one split."""

    sidecars: Sidecars
    declared: tuple[str, ...]
    """Classes that come first, in this order. The rest follow alphabetically."""

    @property
    def location(self) -> str:
        """The split's lists or folders."""
        return self.sidecars.location

    def read(self) -> Draft:
        """Read every file's objects. An object's parts are not objects."""
        files, origins, watched, problems = self.sidecars.gather(".xml")
        parsed = [_read_file(name, file, problems) for name, file in files]
        index = index_by_class_name([record for record, _ in parsed], self.declared)
        # The XML file's own name comes first, because `filename` goes stale when files are renamed.
        aliases = {i: filename for i, (_, filename) in enumerate(parsed) if filename}
        return Draft(index, origins, watched, problems, aliases, named_by_labels=True)


def _read_file(image: str, file: str | None, problems: list[Problem]) -> tuple[Record, str]:
    """Return an image's record, with class names as its labels, and the `filename` that the XML states."""
    if file is None:
        return Record(image, (0, 0), image_id=stem(image)), ""
    root = read_xml(Path(file))
    if root.tag != "annotation":
        raise DataError(f"{file} starts with <{root.tag}>, not VOC's <annotation>. Move it elsewhere.")
    names, boxes, difficult = [], [], []
    for position, element in enumerate(root.findall("object") + root.findall("objects/object"), 1):
        name, box = class_name(element.findtext("name")), element.find("bndbox")
        if box is None or not name:
            kind = Kind.NOT_A_BOX if box is None else Kind.UNNAMED_BOX
            problems.append(Problem(kind, file, f"object {position}"))
            continue
        where = f"{file}, object {position}"
        names.append(name)
        boxes.append([number(box.findtext(t), f"{where}, <{t}>") for t in ("xmin", "ymin", "xmax", "ymax")])
        difficult.append(element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true", "yes"))
    size = stated_side(root.findtext("size/height")), stated_side(root.findtext("size/width"))
    record = Record(image, size, boxes, names, stem(image), difficult=difficult)
    return record, root.findtext("filename", "").strip()


def write(dataset: Dataset, splits: Sequence[OutputSplit], out: Path) -> None:
    """Write an XML file for each image, a list for each split, and `classes.txt`."""
    require_plain_names(dataset.classes, "VOC")
    write_class_names(out, dataset.classes)
    for split in splits:
        listed = "".join(f"{stem(name)}\n" for name in split.file_names)
        write_file(out / "ImageSets" / "Main" / f"{split.name or 'default'}.txt", listed)
        for i, name in enumerate(split.file_names):
            height, width = split.index.sizes[i]
            root = ElementTree.Element("annotation")
            add_element(root, "filename").text = name
            add_element(root, "size", width=width, height=height, depth=3)
            for box in split.boxes(i):
                element = add_element(root, "object", name=box.name, difficult=int(box.difficult))
                xmin, ymin, xmax, ymax = map(format_number, box.corners)
                add_element(element, "bndbox", xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
                if box.score is not None:
                    add_element(element, "score").text = format_number(box.score)
            write_xml(out / "Annotations" / f"{stem(name)}.xml", root)
