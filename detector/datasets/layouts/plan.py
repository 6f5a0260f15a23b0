"""The rule that every file in the inventory is read, or listed with the reason why not.

The first format that has a whole layout in the folder gives the main one. Of the files that it leaves, those that
might add to a split become its supplements, on which `merging` decides once their boxes are known.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detector.datasets.discovery.draft import SplitReader
from detector.datasets.discovery.finder import fold, stem
from detector.datasets.discovery.folders import MAX_SET_FILES, Folder, has_meaning
from detector.datasets.discovery.inventory import Inventory, LabelFile
from detector.datasets.discovery.layout import Layout, Request, Supplement
from detector.datasets.discovery.signatures import format_of
from detector.datasets.formats import ANNOTATION_SUFFIXES, FORMATS, Format
from detector.datasets.formats.records import RecordReader
from detector.datasets.layouts.parts import divided, with_exclusive_folders
from detector.datasets.layouts.sidecars import (
    declared_classes,
    dota_readers,
    find_dota,
    find_voc,
    voc_readers,
)
from detector.datasets.layouts.split_files import (
    KEYPOINTS,
    TASKS_WITHOUT_BOXES,
    find_coco,
    find_cvat,
    other_task,
)
from detector.datasets.layouts.yolo import find_described, find_yolo, yolo_readers
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of

_BY_NAME = {format.name: format for format in FORMATS.values()}
_LAYOUTS = {"COCO": find_coco, "CVAT": find_cvat, "VOC": find_voc, "YOLO": find_yolo, "DOTA": find_dota}
"""The formats that have a layout of their own, in order of preference."""
_SIDECAR_READERS = {"VOC": voc_readers, "YOLO": yolo_readers, "DOTA": dota_readers}
_CORRECTED_IN = {"LabelMe": _BY_NAME.keys() - {"LabelMe"}, "VOC": {"YOLO"}}
"""The formats that labelling tools save beside an image, and those in which its pre-labels may have come."""
_MAX_WRAPPERS = 3

_Source = tuple[Format, list[str], str | None]
"""Files that are read together, and the split that their path names."""


def find_layout(request: Request) -> Layout:
    """Return the readers of all that can be read under the request's folder, and a problem for all else.

    Raises `DataError`, with what was seen, if nothing can be read.
    """
    request = _unwrapped(request)
    if request.file and (layout := _given(request, request.file, None)):
        return layout
    given = {s: layout for s, path in request.annotations.items() if (layout := _given(request, path, s))}
    rest = {split: path for split, path in request.annotations.items() if split not in given}
    main = replace(request, annotations=rest)
    found = next(filter(None, (find(main) for find in _LAYOUTS.values())), None)
    layout = _prefer_yolo(main, found) if found else Layout("", request.root.path, {})
    for split, own in given.items():
        layout = replace(
            layout,
            name=layout.name or own.name,
            readers={**layout.readers, **own.readers},
            supplements={**layout.supplements, split: own.supplements.get(split, ())},
        )
    if request.file and layout.name in ("COCO", "CVAT"):  # The user asked for this file, not for a folder.
        return divided(request, layout)
    layout = _account(request, layout)
    if not layout.readers:
        raise DataError(_nothing_to_read(request, layout.problems))
    layout = divided(request, layout)
    return layout if request.file or request.annotations else with_exclusive_folders(layout)


def unread_summary(problems: Iterable[Problem]) -> str:
    """Return a sentence for each reason why label files were not read, with a few of the files."""
    files = defaultdict(list)
    for problem in problems:
        if problem.kind is Kind.UNREAD_LABELS:
            files[problem.detail].append(problem.file)
    return "".join(f" Not read: {some_of(some, 3)}: {reason.rstrip('.')}." for reason, some in files.items())


def _given(request: Request, path: Path, split: str | None) -> Layout | None:
    """Return the layout of a path that the user gave, if its format is one without a layout of its own."""
    if not (path.is_file() or Folder(path).holds((".json", *FORMATS["csv"].suffixes))):
        return None
    sources = _sources(request, request.inventory.at(path))
    if not sources or any(format.name in _LAYOUTS for format, _, _ in sources):
        return None
    readers: list[tuple[str, SplitReader]] = []
    for format, files, named in sources:
        readers += _readers(format, request, files, split or named).items()
    return request.layout(sources[0][0].name, readers)


def _prefer_yolo(request: Request, layout: Layout) -> Layout:
    """Return YOLO's layout in the two cases where another format's files are by-products of it.

    A `data.yaml` says that the VOC files beside it were converted. And Ultralytics keeps a COCO file of val
    alone beside the YOLO labels of every split.
    """
    if layout.name == "VOC":
        return find_described(request) or layout
    if layout.name == "COCO" and "train" not in layout.readers and not (request.file or request.annotations):
        with suppress(DataError):
            if (other := find_yolo(request)) and "train" in other.readers:
                return other
    return layout


def _unwrapped(request: Request) -> Request:
    """Step into the lone folders that unpacking an archive leaves around a dataset."""
    root = request.root
    for _ in range(_MAX_WRAPPERS):
        # A `runs/` that holds only our own output looks empty.
        folders = [each for each in root.folders if has_meaning(each.name) or not each.is_empty()]
        has_labels = any(map(_may_be_labels, root.files(*ANNOTATION_SUFFIXES)))
        if has_labels or len(folders) != 1 or has_meaning(folders[0].name):
            break
        root = folders[0]
    return replace(request, inventory=Inventory(root))


def _may_be_labels(file: Path) -> bool:
    if file.suffix.lower() in FORMATS["csv"].suffixes:
        return bool(format_of(file))
    return not file.name.lower().startswith(("readme", "licen"))


def _readers(
    format: Format, request: Request, files: Sequence[str], split: str | None
) -> Mapping[str, SplitReader]:
    """Return each split's reader for some files of one folder, whose path names `split` or none."""
    if format.name in _SIDECAR_READERS:
        return _SIDECAR_READERS[format.name](request, files, split)
    if not issubclass(format.reader, RecordReader):
        layout = _LAYOUTS[format.name](replace(request, file=Path(files[0]), annotations={}))
        return layout.readers if layout else {}
    folder, readers = request.root.at(Path(files[0]).parent), {}
    declared = declared_classes(folder, request.root)
    for own, fields in format.reader.splits_in(request, files, split).items():
        search = request.search(own or "train", [folder], own or "")
        # A folder that several splits draw on may hold the unlabelled images of any.
        is_own = all(request.split_of(each.path) == own for each in search.folders)
        search = replace(search, whole=is_own and not format.reader.lists_every_image and not request.file)
        readers[own or "train"] = format.reader(search, request.root.path, tuple(files), declared, **fields)
    return readers


def _sources(request: Request, found: Iterable[LabelFile]) -> list[_Source]:
    """Group the readable files: a folder's files for single images together, and any other file alone.

    The groups come in the order of `FORMATS`, and those that name a split first.
    """
    groups = defaultdict(list)
    for file, name, remedy in found:
        if not remedy:
            groups[name, file.rpartition(os.sep)[0]].append(file)

    def are_for_single_images(files: Sequence[str]) -> bool:
        return len(files) > MAX_SET_FILES or all(
            fold(stem(file)) in request.inventory.image_stems for file in files
        )

    sources: list[_Source] = []
    for (name, place), files in groups.items():
        format, folder = _BY_NAME[name], request.root.at(Path(place))
        if format.per_image or (name not in _LAYOUTS and are_for_single_images(files)):
            sources.append((format, files, request.split_of(folder.path)))
        else:
            sources += [(format, [file], request.split_of(Path(file))) for file in files]
    order = list(_BY_NAME)
    return sorted(sources, key=lambda source: (order.index(source[0].name), source[2] is None))


class _Plan:
    """A main layout, which grows by each source that it leaves: a split, a supplement or a problem."""

    def __init__(self, request: Request, main: Layout) -> None:
        self._request, self._main, self._name = request, main, main.name
        self._readers, self._problems, self._optional = dict(main.readers), list(main.problems), set[str]()
        self._supplements = {split: list(some) for split, some in main.supplements.items()}
        self._formats = dict.fromkeys(main.readers, main.name)
        self._is_named = {
            split: split in request.annotations or bool(request.split_of(reader.place))
            for split, reader in main.readers.items()
        }

    def list_unread(self, files: Iterable[str], reason: str) -> None:
        """Report files as not read."""
        self._problems += [Problem(Kind.UNREAD_LABELS, file, reason) for file in files]

    def add(self, format: Format, files: list[str], named: str | None) -> None:
        """Find a place for files that are read together, and whose path names the split `named` or none."""
        main = self._main
        if main.described_by and format.name == main.name and not _among_images(files[0], main.readers):
            self.list_unread(files, f"it is in none of the splits that {main.described_by}")
            return
        try:
            readers = _readers(format, self._request, files, named)
        except DataError as error:
            if not self._readers:
                raise
            self.list_unread(files, str(error))
            return
        for split, reader in readers.items():
            if split in self._request.annotations:
                self.list_unread(files, f"other annotations were given for {split}")
            else:
                self._place(format, reader, split, is_named=bool(named) or len(readers) > 1)

    def layout(self) -> Layout:
        """Return the layout with all that was added."""
        readers = dict(self._readers)
        train = readers.get("train")
        if len(readers) > 1 and isinstance(train, RecordReader) and not self._is_named["train"]:
            readers["train"] = _without_backgrounds(train)  # They may be another split's images.
        return replace(
            self._main,
            name=self._name,
            readers=readers,
            problems=self._problems,
            supplements=self._supplements,
            optional=self._optional,
        )

    def _place(self, format: Format, reader: SplitReader, split: str, is_named: bool) -> None:
        is_described = bool(self._main.described_by)
        self._name = self._name or format.name
        # A format with a layout of its own has had its turn: what that left is second best.
        is_main = format.name == self._name and not (self._main.name and format.name in _LAYOUTS)
        # Where the main labels name no split, another format's "val" is some of their images over again.
        if split not in self._readers and not is_described and (is_main or all(self._is_named.values())):
            self._readers[split], self._formats[split], self._is_named[split] = reader, format.name, is_named
            if not is_main:
                self._optional.add(split)
            return
        home = split if split in self._readers else "train"
        if home not in self._readers:
            self.list_unread(reader.label_files(), f"the dataset has no {split} split")
            return
        may_add = not is_described and home == split and self._is_named[home] == is_named
        is_peer = may_add and is_main and self._formats[home] == format.name
        if not self._readers[home].images.whole:
            reader = _without_backgrounds(reader)
        is_edited = self._formats[home] in _CORRECTED_IN.get(format.name, ())
        self._supplements.setdefault(home, []).append(Supplement(reader, may_add, is_peer, is_edited))


def _account(request: Request, main: Layout) -> Layout:
    """Return the layout with each file that it leaves as a reader, a supplement or a problem."""
    plan = _Plan(request, main)
    supplements = (each.reader for some in main.supplements.values() for each in some)
    has_poses = request.for_keypoints and main.name == "COCO"
    has_poses = has_poses and any(other_task(reader.place) == KEYPOINTS for reader in main.readers.values())
    readable = []
    for found in request.inventory.besides([*main.readers.values(), *supplements]):
        file, name, remedy = found
        task = other_task(Path(file)) if name == "COCO" else ""
        if remedy:
            plan.list_unread([file], f"it is {name}; to use it, {remedy}")
        elif has_poses and Path(file).name.lower().startswith("instances"):
            plan.list_unread([file], "it is COCO's file for other tasks (boxes and masks)")
        elif task == KEYPOINTS and not request.for_keypoints:
            plan.list_unread(
                [file], f"it is COCO's file for another task ({task}), which task=keypoints reads"
            )
        elif not task:
            readable.append(found)
        elif task not in TASKS_WITHOUT_BOXES:
            plan.list_unread([file], f"it is COCO's file for another task ({task})")
    for source in _sources(request, readable):
        plan.add(*source)
    return plan.layout()


def _without_backgrounds(reader: SplitReader) -> SplitReader:
    return replace(reader, images=replace(reader.images, whole=False))


def _among_images(file: str, readers: Mapping[str, SplitReader]) -> bool:
    """Tell whether a label file lies in a folder all of whose images belong to a split."""
    searches = (reader.images for reader in readers.values() if reader.images.whole)
    return any(Path(file).is_relative_to(folder.path) for search in searches for folder in search.folders)


def _nothing_to_read(request: Request, problems: Sequence[Problem]) -> str:
    place, root = request.file or request.root.path, request.root
    formats = ", ".join(_BY_NAME)
    if unread := unread_summary(problems):
        return f"No labels that can be read are in {place}.{unread} The formats that are read: {formats}."
    seen = [*map(_contents, root.folders), *root.all_file_names]
    return (
        f"No labels found in {place} ({f'seen: {some_of(seen, 8)}' if seen else 'it is empty'}). "
        f"Looked for {formats} files there and below. Give the dataset's own folder, or its annotation file."
    )


def _contents(top: Folder) -> str:
    """Describe a folder by its commonest kinds of file, as in "masks/ with 30 .png"."""
    folders = [] if top.is_closed() else top.walk(skip_closed=True)
    kinds = Counter(Path(name).suffix for folder in folders for name in folder.all_file_names)
    counts = " + ".join(f"{total:,} {suffix or 'files'}" for suffix, total in kinds.most_common(3))
    return f"{top.name}/ with {counts}" if counts else f"{top.name}/"
