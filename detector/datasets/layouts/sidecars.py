"""Splitting label files that each belong to one image: by folders, by lists of names, and as VOC does."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from detector.datasets.discovery.draft import ImageSearch, SplitReader
from detector.datasets.discovery.folders import Folder
from detector.datasets.discovery.layout import Layout, Request
from detector.datasets.formats.dota import DotaReader
from detector.datasets.formats.sidecars import Sidecars, read_class_names
from detector.datasets.formats.voc import VocReader
from detector.datasets.parsing import peek
from detector.errors import DataError, some_of

_YEAR = re.compile(r"voc\d{4}", re.IGNORECASE)
_DOTA_EDITION = re.compile(r"v\d\.\d|task\d|hbb", re.IGNORECASE)

_LIST_NAMES = {
    "train": ("train.txt", "trainval.txt", "default.txt"),
    "val": ("val.txt", "valid.txt", "validation.txt"),
    "test": ("test.txt",),
}
SplitPaths = Mapping[str, Sequence[Folder | Path]]
"""Each split's label folders, or its files that list names."""


def by_folder(request: Request, folders: Sequence[Folder]) -> dict[str, list[Folder]]:
    """Group folders by the split that their path names. Those that name none are train, unless another is."""
    groups: dict[str | None, list[Folder]] = {}
    for folder in folders:
        groups.setdefault(request.split_of(folder.path), []).append(folder)
    splitless = groups.pop(None, [])
    named = {split: group for split, group in groups.items() if split}
    # Reading a folder reads those below it, which here belong to splits of their own.
    stray = [f for f in splitless if "train" in named or any(_is_below(g, f) for g in named.values())]
    if rest := [folder for folder in splitless if folder not in stray]:
        named["train"] = rest
    return named


def arrange(
    request: Request,
    everywhere: Sequence[Folder],
    parts: SplitPaths,
    reader: Callable[[ImageSearch, Sidecars], SplitReader],
) -> dict[str, SplitReader]:
    """Return a `reader` for each split, of its images and label files.

    The user's paths replace `parts`. Names in lists are looked for in the label folders `everywhere`.
    """
    parts = {**parts, **{s: [Folder(p) if p.is_dir() else p] for s, p in request.annotations.items()}}
    lists = {split: tuple(item for item in part if isinstance(item, Path)) for split, part in parts.items()}
    arranged = {}
    for split, part in parts.items():
        folders = tuple(item for item in part if isinstance(item, Folder))
        if folders and lists[split]:
            raise DataError(f"{request.root.path}: {split} mixes folders with lists. Use one or the other.")
        if folders:
            search = request.search(split, folders, request.split_of(folders[0].path) or "")
            arranged[split] = replace(search, whole=True), Sidecars(request.root.path, folders)
        else:
            folders = tuple(everywhere) or (request.root,)
            search = request.search(split, folders)
            if search.base_dirs:
                base_dirs = (search.base_dirs[-1], *(file.parent for file in lists[split]))
                search = replace(search, base_dirs=base_dirs)
            others = tuple(file for s, files in lists.items() if s != split for file in files)
            arranged[split] = search, Sidecars(request.root.path, folders, lists[split], others)
    for split, (search, sidecars) in arranged.items():
        theirs = [folder for s, (other, _) in arranged.items() if s != split for folder in other.folders]
        if any(_is_below(theirs, mine) for mine in search.folders):  # An unlabelled image may be theirs.
            arranged[split] = replace(search, whole=False), sidecars
    return {split: reader(*found) for split, found in arranged.items()}


def loose_files(request: Request, files: Sequence[str], split: str | None) -> tuple[ImageSearch, Sidecars]:
    """Return where the images are for some label files of one folder, and those files."""
    folder = request.root.at(Path(files[0]).parent)
    search = request.search(split or "train", [folder], split or "")
    is_own = split is not None and all(request.split_of(each.path) == split for each in search.folders)
    return replace(search, whole=is_own), Sidecars(request.root.path, (folder,), only=tuple(files))


def declared_classes(*folders: Folder) -> tuple[str, ...]:
    """Return the names in the first `classes.txt` of these folders, or none."""
    file = next(filter(None, (folder.file("classes.txt") for folder in folders)), None)
    return read_class_names(file) if file else ()


def _is_below(folders: Iterable[Folder], top: Folder) -> bool:
    return any(folder.path.is_relative_to(top.path) for folder in folders)


def find_voc(request: Request) -> Layout | None:
    """Find folders of VOC files, split by the lists in `ImageSets` or else by their names."""
    root = request.root
    years = [year for year in (root.child("vocdevkit") or root).folders if _YEAR.fullmatch(year.name)]
    folders = [
        folder for top in years or [root] for folder in request.inventory.label_folders(top, "VOC", ".xml")
    ]
    given = [Folder(path) for path in request.annotations.values() if path.is_dir()]
    if not folders and not any(request.inventory.label_folders(folder, "VOC", ".xml") for folder in given):
        return None
    lists = _published_lists(years) or _lists(years or [root])
    reader = partial(VocReader, declared=declared_classes(root))
    found = arrange(request, folders, lists or by_folder(request, folders), reader)
    return Layout("VOC", root.path, found, described_by="the lists of names make up" if lists else "")


def voc_readers(request: Request, files: Sequence[str], split: str | None) -> dict[str, SplitReader]:
    """Return a reader for some XML files of one folder, whose path names `split` or none."""
    return {split or "train": VocReader(*loose_files(request, files, split), declared_classes(request.root))}


def find_dota(request: Request) -> Layout | None:
    """Find folders of DOTA's files, split by their names."""
    root = request.root
    folders = request.inventory.label_folders(root, "DOTA", ".txt")
    given = [Folder(path) for path in request.annotations.values() if path.is_dir()]
    if not folders and not any(request.inventory.label_folders(folder, "DOTA", ".txt") for folder in given):
        return None
    parts = by_folder(request, folders)
    for split, own in parts.items():
        editions = {tuple(_DOTA_EDITION.findall(folder.path.as_posix())) for folder in own}
        if len(editions) > 1 and split not in request.annotations:
            raise DataError(
                f"{root.path} has several editions of the labels for {split}: "
                f"{some_of(folder.path for folder in own)}. Choose one with {split}_ann=FOLDER."
            )
    reader = partial(DotaReader, declared=declared_classes(root))
    return Layout("DOTA", root.path, arrange(request, folders, parts, reader))


def dota_readers(request: Request, files: Sequence[str], split: str | None) -> dict[str, SplitReader]:
    """Return a reader for some of DOTA's files in one folder, whose path names `split` or none."""
    return {split or "train": DotaReader(*loose_files(request, files, split), declared_classes(request.root))}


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
