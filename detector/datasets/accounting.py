"""The rule that every file under a dataset's folder that looks like labels is read, or named with the reason.

A format's own search finds the main layout. Here the files that it leaves are sorted: those that might add to
a split become its supplements, on which `merging` decides once their boxes are known, and the rest are named.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from detector.datasets.discovery.finder import fold, places, stem
from detector.datasets.discovery.folders import MAX_SET_FILES, Folder, split_of, suffix_of
from detector.datasets.discovery.layout import Layout, Request, SplitReader, Supplement
from detector.datasets.discovery.signatures import LABEL_SUFFIXES, UNKNOWN, Signature, has_numbers, identify
from detector.datasets.formats import FORMATS, Format, coco, find_main_layout, unwrapped
from detector.datasets.formats.records import RecordReader
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.index import Index
from detector.datasets.index_cache import cached_strings
from detector.datasets.parsing import peek
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of

_BY_NAME = {format.name: format for format in FORMATS.values()}
_SUFFIXES = LABEL_SUFFIXES | {".rtf", ".dat", ".ann", ".pts", ".yml"}
_METADATA = re.compile(r"\.aux\.xml$|metadata\.json$")
"""What GDAL and Google Photos leave beside an image."""
_SPLIT_LIST = re.compile(r"(?i)(val|valid|validation|test)(_list)?\.txt")

_Found = dict[str, tuple[str, str]]
"""Label files, each with its format's name and, if that is not read, the remedy."""
_Source = tuple[Format, list[str], str | None]
"""Files that are read together, and the split that their path names."""


def find_layout(request: Request) -> Layout:
    """Return the readers of all that can be read under the request's folder, and a problem for all else.

    Raises `DataError`, with what was seen, if nothing can be read.
    """
    request = unwrapped(request)
    if request.file and (layout := _given(request, request.file, None)):
        return layout
    given = {s: layout for s, path in request.annotations.items() if (layout := _given(request, path, s))}
    rest = {split: path for split, path in request.annotations.items() if split not in given}
    layout = find_main_layout(replace(request, annotations=rest)) or Layout("", request.root.path, {})
    for split, own in given.items():
        layout = replace(
            layout,
            name=layout.name or own.name,
            readers={**layout.readers, **own.readers},
            supplements={**layout.supplements, split: own.supplements.get(split, ())},
        )
    if request.file and layout.name in ("COCO", "CVAT"):  # The user asked for this file, not for a folder.
        return layout
    layout = _account(request, layout, _survey(request.root, layout))
    if not layout.readers:
        raise DataError(_nothing_to_read(request, layout.problems))
    return layout


def unread_summary(problems: Iterable[Problem]) -> str:
    """Return a sentence for each reason why label files were not read, with a few of the files."""
    files = defaultdict(list)
    for problem in problems:
        if problem.kind is Kind.UNREAD_LABELS:
            files[problem.detail].append(problem.file)
    return "".join(f" Not read: {some_of(some, 3)}: {reason.rstrip('.')}." for reason, some in files.items())


def false_backgrounds(splits: Mapping[str, Index], problems: Sequence[Problem]) -> list[Problem]:
    """Return a problem for each image without boxes that has an unread label file of its own name."""

    def key(file: str) -> tuple[str, ...]:
        return *places(file), fold(stem(stem(file)))  # The labels of a.jpg may be in a.jpg.txt.

    unread = {key(problem.file): problem.file for problem in problems if problem.kind is Kind.UNREAD_LABELS}
    if not unread:
        return []
    named = {problem.file for problem in problems if problem.kind is Kind.FALSE_BACKGROUND}
    return [
        Problem(Kind.FALSE_BACKGROUND, file, f"labelled in {unread[key(file)]}", split=split)
        for split, index in splits.items()
        for file in index.files.select(np.flatnonzero(np.diff(index.offsets) == 0))
        if key(file) in unread and file not in named
    ]


def _given(request: Request, path: Path, split: str | None) -> Layout | None:
    """Return the layout of a path that the user gave, if its format is one that has no search of its own."""
    if path.is_file():
        found = _describe([(str(path), identify(path))])
    elif (folder := Folder(path)).holds((".json", *FORMATS["csv"].suffixes)):
        found = _identified(list(folder.walk()), set())
    else:
        return None
    sources = _sources(request, found)
    if not sources or any(format.find_layout for format, _, _ in sources):
        return None
    readers = (
        each
        for format, files, named in sources
        for each in format.readers(request, files, split or named).items()
    )
    return request.layout(sources[0][0].name, readers)


def _survey(root: Folder, layout: Layout) -> _Found:
    """Find the label files under `root` that the layout does not read. The result is cached on disk."""
    readers = [
        *layout.readers.values(),
        *(each.reader for some in layout.supplements.values() for each in some),
    ]

    def build() -> tuple[list[str], list[str]]:
        folders = list(root.walk(skip_closed=True))
        read = {file for reader in readers for file in reader.label_files()}
        found = _identified(folders, read)
        unread = (file for folder in folders for file in _candidates(folder) if file not in read)
        watched = [*(str(folder.path) for folder in folders), *unread]
        return [text for file, format in found.items() for text in (file, *format)], watched

    texts = cached_strings(f"{root!r} {readers!r} survey", build)
    return {
        file: (name, remedy) for file, name, remedy in zip(*(texts[at::3] for at in range(3)), strict=True)
    }


def _candidates(folder: Folder) -> list[str]:
    prefix = f"{folder.path}{os.sep}"
    names = (name for name in folder.all_file_names if suffix_of(name) in _SUFFIXES or "." not in name)
    return [prefix + name for name in names]


def _identified(folders: Sequence[Folder], read: set[str]) -> _Found:
    """Return the files in these folders that look like labels, besides those that are `read`."""
    image_stems = cache(lambda: _image_stems(folders))

    def is_about_an_image(file: str) -> bool:
        """Tell whether a file in no known format has an image's name, and numbers that may be its boxes."""
        name = Path(file).stem
        if _METADATA.search(file) or image_stems().isdisjoint((fold(name), fold(stem(name)))):
            return False
        return has_numbers(Path(file))

    found: _Found = {}
    for folder in folders:
        signatures = {file: identify(Path(file)) for file in _candidates(folder) if file not in read}
        # A file beside an image of its name, among label files, is one too, however damaged it is.
        usual = {suffix_of(file) for file, signature in signatures.items() if signature} - {".txt"}
        images = {stem(name) for name in folder.file_names(IMAGE_SUFFIXES)} if usual else set()
        in_own_folder = not images and Counter(map(bool, signatures.values()))[True] > len(signatures) / 2
        for file, signature in signatures.items():
            if signature:
                continue
            is_among_labels = suffix_of(file) in usual and (in_own_folder or stem(file) in images)
            if is_among_labels or is_about_an_image(file):
                signatures[file] = UNKNOWN
        found |= _describe(signatures.items())
    return found


def _describe(signatures: Iterable[tuple[str, Signature | None]]) -> _Found:
    return {file: (signature.name, signature.remedy) for file, signature in signatures if signature}


def _sources(request: Request, found: _Found) -> list[_Source]:
    """Group the readable files: a folder's files for single images together, and any other file alone.

    The groups come in the order of `FORMATS`, and those that name a split first.
    """
    groups = defaultdict(list)
    for file, (name, remedy) in found.items():
        if not remedy:
            groups[name, file.rpartition(os.sep)[0]].append(file)
    image_stems = cache(lambda: _image_stems(request.root.walk(skip_closed=True)))

    def are_for_single_images(files: Sequence[str]) -> bool:
        return len(files) > MAX_SET_FILES or all(fold(stem(file)) in image_stems() for file in files)

    sources: list[_Source] = []
    for (name, place), files in groups.items():
        format, folder = _BY_NAME[name], request.root.at(Path(place))
        if format.per_image or (not format.find_layout and are_for_single_images(files)):
            sources.append((format, files, request.split_of(folder.path)))
        else:
            sources += [(format, [file], request.split_of(Path(file))) for file in files]
    order = list(_BY_NAME)
    return sorted(sources, key=lambda source: (order.index(source[0].name), source[2] is None))


def _image_stems(folders: Iterable[Folder]) -> set[str]:
    return {fold(stem(name)) for folder in folders for name in folder.file_names(IMAGE_SUFFIXES)}


class _Plan:
    """A main layout, which grows by each source that it leaves: a split, a supplement or a problem."""

    def __init__(self, request: Request, main: Layout) -> None:
        self._request, self._main, self._name = request, main, main.name
        self._readers, self._problems, self._tentative = dict(main.readers), list(main.problems), set[str]()
        self._supplements = {split: list(some) for split, some in main.supplements.items()}
        self._formats = dict.fromkeys(main.readers, main.name)
        self._is_named = {
            split: split in request.annotations or bool(request.split_of(reader.place))
            for split, reader in main.readers.items()
        }

    def name_unread(self, files: Iterable[str], reason: str) -> None:
        """Report files as not read."""
        self._problems += [Problem(Kind.UNREAD_LABELS, file, reason) for file in files]

    def add(self, format: Format, files: list[str], named: str | None) -> None:
        """Find a place for files that are read together, and whose path names the split `named` or none."""
        main = self._main
        if main.described_by and format.name == main.name and not _among_images(files[0], main.readers):
            self.name_unread(files, f"it is in none of the splits that {main.described_by}")
            return
        try:
            readers = format.readers(self._request, files, named)
        except DataError as error:
            if not self._readers:
                raise
            self.name_unread(files, str(error))
            return
        for split, reader in readers.items():
            if split in self._request.annotations:
                self.name_unread(files, f"other annotations were given for {split}")
            else:
                self._place(format, reader, split, is_named=bool(named) or len(readers) > 1)

    def layout(self) -> Layout:
        """Return the layout with all that was added."""
        readers = dict(self._readers)
        if (
            len(readers) > 1
            and isinstance(readers.get("train"), RecordReader)
            and not self._is_named["train"]
        ):
            readers["train"] = _without_backgrounds(readers["train"])  # They may be another split's images.
        return replace(
            self._main,
            name=self._name,
            readers=readers,
            problems=self._problems,
            supplements=self._supplements,
            tentative=self._tentative,
        )

    def _place(self, format: Format, reader: SplitReader, split: str, is_named: bool) -> None:
        is_described = bool(self._main.described_by)
        self._name = self._name or format.name
        # A format with a search of its own has had its turn: what that search left is second best.
        is_main = format.name == self._name and not (self._main.name and format.find_layout)
        # Where the main labels name no split, another format's "val" is some of their images over again.
        if split not in self._readers and not is_described and (is_main or all(self._is_named.values())):
            self._readers[split], self._formats[split], self._is_named[split] = reader, format.name, is_named
            if not is_main:
                self._tentative.add(split)
            return
        home = split if split in self._readers else "train"
        if home not in self._readers:
            self.name_unread(reader.label_files(), f"the dataset has no {split} split")
            return
        may_add = not is_described and home == split and self._is_named[home] == is_named
        is_rival = may_add and is_main and self._formats[home] == format.name
        if not self._readers[home].images.whole:
            reader = _without_backgrounds(reader)
        self._supplements.setdefault(home, []).append(Supplement(reader, may_add, is_rival))


def _account(request: Request, main: Layout, found: _Found) -> Layout:
    """Return the layout with each file that was `found` as a reader, a supplement or a problem."""
    plan = _Plan(request, main)
    readable: _Found = {}
    for file, (name, remedy) in found.items():
        task = coco.other_task(Path(file)) if name == "COCO" else ""
        if remedy:
            plan.name_unread([file], f"it is {name}; to use it, {remedy}")
        elif not task:
            readable[file] = name, remedy
        elif task not in coco.TASKS_WITHOUT_BOXES:
            plan.name_unread([file], f"it is COCO's file for another task ({task})")
    for source in _sources(request, readable):
        plan.add(*source)
    layout = plan.layout()
    return replace(layout, problems=[*layout.problems, *_unused_lists(request.root, layout)])


def _unused_lists(root: Folder, layout: Layout) -> list[Problem]:
    """Return a problem for each list of images, such as `val.txt`, whose split the layout lacks."""
    lists = ((split_of(file.stem), file) for file in root.files(".txt") if _SPLIT_LIST.fullmatch(file.name))
    reason = "lists of images split only VOC and YOLO labels; give each split a folder or a label file"
    return [
        Problem(Kind.UNREAD_SPLIT, str(file), reason)
        for split, file in lists
        if layout.name not in ("VOC", "YOLO")
        and split not in layout.readers
        and not identify(file)
        and peek(file)
    ]


def _without_backgrounds(reader: SplitReader) -> SplitReader:
    return replace(reader, images=replace(reader.images, whole=False))


def _among_images(file: str, readers: Mapping[str, SplitReader]) -> bool:
    """Tell whether a label file lies in a folder all of whose images belong to a split."""
    folders = (
        folder for reader in readers.values() if reader.images.whole for folder in reader.images.folders
    )
    return any(Path(file).is_relative_to(folder.path) for folder in folders)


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
