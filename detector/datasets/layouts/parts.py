"""Dividing one set of labels among the splits that lists such as `val.txt`, or the images' folders, state."""

from dataclasses import replace
from pathlib import Path

from detector.datasets.discovery.draft import FileReader, SplitReader
from detector.datasets.discovery.finder import Finder
from detector.datasets.discovery.folders import SPLITS, Folder, has_meaning, split_of
from detector.datasets.discovery.layout import Layout, Request
from detector.datasets.discovery.pairing import match_images
from detector.datasets.discovery.parts import Part
from detector.datasets.discovery.signatures import identify
from detector.datasets.formats.records import RecordReader
from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.datasets.index_cache import cached_strings
from detector.datasets.parsing import peek
from detector.datasets.problems import Kind, Problem

_LIST_STEMS = ("train", "val", "valid", "validation", "test")
_FOLDER_DEPTH = 3


def divided(request: Request, layout: Layout) -> Layout:
    """Return the layout with the splits that it lacks taken out of train, where lists or folders state them."""
    train = layout.readers.get("train")
    if train is None or layout.described_by or "train" in (*request.annotations, *request.image_dirs):
        return layout
    lists = {s: file for s, file in _lists(request.root).items() if s == "train" or s not in layout.readers}
    tops: tuple[Path, ...] = ()
    if len(layout.readers) == 1 and not request.split_of(train.place):
        tops = tuple(top.path for top in train.images.folders if _has_split_folders(top))
    if not tops and lists.keys() <= {"train"}:
        return layout
    part = Part("train", tuple(lists.items()), tops)
    supplements = layout.supplements.get("train", ())
    found = {
        split
        for reader in (train, *(s.reader for s in supplements if s.is_peer))
        for split in _splits(reader, part)
    }
    reason = "it names no labelled image, or leaves none to train on"
    splits = [split for split in SPLITS if split in found] if "train" in found else []
    unused = [Problem(Kind.UNREAD_SPLIT, str(file), reason) for s, file in lists.items() if s not in splits]
    layout = replace(layout, problems=[*layout.problems, *unused])
    if len(splits) < 2:
        return layout

    def share(reader: SplitReader, split: str) -> SplitReader:
        return replace(reader, images=replace(reader.images, part=replace(part, split=split)))

    shared = {
        split: [each._replace(reader=share(each.reader, split)) for each in supplements] for split in splits
    }
    readers = {split: share(train, split) for split in splits}
    return replace(
        layout, readers={**layout.readers, **readers}, supplements={**layout.supplements, **shared}
    )


def with_exclusive_folders(layout: Layout) -> Layout:
    """Mark the splits whose folders of images no other split draws on, so that what their labels omit is counted."""
    readers = dict(layout.readers)
    for split, reader in layout.readers.items():
        others = [other for s, other in layout.readers.items() if s != split]
        if split == "train":  # It counts for the splits that were taken out of it.
            others = [other for other in others if not other.images.part]
        theirs = [folder.path for other in others for folder in other.images.folders]
        mine = [folder.path for folder in reader.images.folders]
        is_shared = any(a.is_relative_to(b) or b.is_relative_to(a) for a in mine for b in theirs)
        if isinstance(reader, FileReader | RecordReader) and not is_shared:
            readers[split] = replace(reader, images=replace(reader.images, exclusive=True))
    return replace(layout, readers=readers)


def _lists(root: Folder) -> dict[str, Path]:
    """Return each split's list of names, with train first."""
    folder = root.descend(["imagesets", "main"]) or root.child("imagesets", "splits") or root
    files = ((stem, folder.file(f"{stem}.txt", f"{stem}_list.txt")) for stem in _LIST_STEMS)
    return {
        split_of(stem) or stem: file for stem, file in files if file and peek(file) and not identify(file)
    }


def _has_split_folders(top: Folder) -> bool:
    below = (folder for folder in top.walk(_FOLDER_DEPTH, skip_closed=True) if folder is not top)
    return any(has_meaning(folder.name) and split_of(folder.name) in ("val", "test") for folder in below)


def _splits(reader: SplitReader, part: Part) -> list[str]:
    """Return the splits that get some of a reader's boxes. The result is cached on disk."""

    def build() -> tuple[list[str], list[str]]:
        draft, finder = reader.read(), Finder(reader.images.folders, IMAGE_SUFFIXES)
        matches = match_images(draft, finder, reader.images.base_dirs)
        splits = part.splits(list(draft.index.names), matches, finder)
        found = {splits[i] for i in set(draft.index.owners().tolist())}
        return sorted(found), [*draft.watched, *finder.listed, *(str(file) for _, file in part.lists)]

    return cached_strings(f"{reader!r} {part!r} splits", build)
