"""Giving each record of a draft its image: the file, the true size and which way up it was labelled."""

import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from detector.datasets.finder import Finder, Match, stem
from detector.datasets.folders import has_meaning
from detector.datasets.images import IMAGE_SUFFIXES, Header, UnreadableImage, read_header
from detector.datasets.index import Index, Strings
from detector.datasets.layout import Draft, ImageSearch
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of

MAX_UNREADABLE_SHARE = 0.1
MAX_UNREADABLE_IN_SMALL_SET = 5

_HEADER_THREADS = 4
_HEADERS_PER_TASK = 512


class MissingImages(DataError):
    """Too many of a split's images are missing or unreadable."""


def pair(draft: Draft, search: ImageSearch, *, need_images: bool, scored: bool) -> Draft:
    """The draft with files and sizes, and without the images that cannot be read.

    A `scored` split may lose none, since its AP would then be another data set's.
    """
    presumed = _presumed_files(draft, search)
    if not need_images and not search.whole and draft.index.sizes.all():
        return replace(draft, index=replace(draft.index, files=Strings.pack(presumed)))

    finder = Finder(search.folders, IMAGE_SUFFIXES, search.anchors)
    matches = _match(draft, finder)
    background = _unlabelled(finder, matches, search) if search.whole else []
    names = [*draft.index.names, *(finder.files[file] for file in background)]
    files = [match.file or guess for match, guess in zip(matches, presumed, strict=True)] + background
    matches += [Match([file], exact=True) for file in background]
    origins = draft.origins + background
    index = replace(_with_background(draft.index, names), files=Strings.pack(files))

    opened = [i for i in range(len(index)) if need_images or not index.sizes[i].all()]
    found = [i for i in opened if matches[i].file]
    headers = dict(zip(found, _read_headers([files[i] for i in found]), strict=True))
    problems, lost = list(draft.problems), {}
    for i in opened:
        header = headers.get(i) or _why_not_found(names[i], matches[i])
        if isinstance(header, str):
            lost[i] = header
            problems.append(Problem(Kind.UNREADABLE_IMAGE, origins[i], header))
            continue
        if not matches[i].exact and not draft.named_by_labels:
            problems.append(Problem(Kind.RENAMED_IMAGE, origins[i], f"{names[i]} is {files[i]}"))
        if finding := _settle_size(index, i, header):
            problems.append(Problem(finding[0], origins[i], f"{files[i]}: {finding[1]}"))

    # YOLO's split is its folder of images, so a label file left behind there loses the score nothing.
    strays = [i for i in lost if not matches[i].fits] if draft.fractions and search.whole else []
    _refuse_losses(lost, len(index), scored and len(lost) > len(strays), search, need_images)
    kept = [i for i in range(len(index)) if i not in lost]
    index = index.select(kept) if lost else index
    if draft.fractions:
        with np.errstate(over="ignore", invalid="ignore"):
            scale = index.sizes[index.owners()].astype(np.float64)
            index = replace(
                index, boxes=index.boxes * scale[:, [1, 0, 1, 0]], areas=index.areas * scale.prod(1)
            )
    watched = [
        *draft.watched,
        *finder.listed,
        *(files[i] for i in found),
        *_places_to_appear(lost, names, search),
    ]
    return Draft(index, [origins[i] for i in kept], watched, problems, fractions=draft.fractions)


def with_distinct_ids(index: Index) -> Index:
    """Where ids are file stems, those that repeat (frames of several clips) give way to the whole name."""
    ids = list(index.ids)
    uses = Counter(ids)
    if len(uses) == len(ids):
        return index
    distinct = (
        name if uses[image_id] > 1 else image_id for image_id, name in zip(ids, index.names, strict=True)
    )
    return replace(index, ids=Strings.pack(distinct))


def _presumed_files(draft: Draft, search: ImageSearch) -> list[str]:
    """Where the images would be, without looking."""
    prefix = f"{search.folders[0].path}{os.sep}"
    if not draft.named_by_labels:
        return [prefix + name for name in draft.index.names]
    suffixes = (Path(draft.aliases.get(i, "")).suffix.lower() for i in range(len(draft.index)))
    return [
        prefix + stem(name) + (suffix if suffix in IMAGE_SUFFIXES else ".jpg")
        for name, suffix in zip(draft.index.names, suffixes, strict=True)
    ]


def _match(draft: Draft, finder: Finder) -> list[Match]:
    matches = finder.find_all(list(draft.index.names))
    taken = {match.file for match in matches}
    retried = [i for i in draft.aliases if matches[i].file is None]
    for i, match in zip(retried, finder.find_all([draft.aliases[i] for i in retried]), strict=True):
        if match.file and match.file not in taken:
            matches[i] = match
            taken.add(match.file)
    return matches


def _unlabelled(finder: Finder, matches: Sequence[Match], search: ImageSearch) -> list[str]:
    """Background images. In a folder that is not just for images, only those that lie among labelled ones."""
    claimed = {file for match in matches for file in match.fits}
    homes = {file.rpartition(os.sep)[0] for file in claimed}
    anywhere = all(has_meaning(folder.name) for folder in search.folders)
    return [f for f in finder.files if f not in claimed and (anywhere or f.rpartition(os.sep)[0] in homes)]


def _with_background(index: Index, names: Sequence[str]) -> Index:
    """The index with a record for each name past its own. Its sizes and flags are fresh, to be filled in."""
    added = len(names) - len(index)
    return replace(
        index,
        names=Strings.pack(names),
        ids=Strings.pack([*index.ids, *map(stem, names[len(index) :])]),
        id_is_number=np.pad(index.id_is_number, (0, added)),
        sizes=np.pad(index.sizes, ((0, added), (0, 0))),
        apply_exif=np.ones(len(names), np.bool_),
        offsets=np.pad(index.offsets, (0, added), mode="edge"),
    )


def _read_headers(files: Sequence[str]) -> list[Header | str]:
    """A header, or why there is none. Threads hide the wait for a cold or remote disk."""

    def attempt(file: str) -> Header | str:
        try:
            return read_header(Path(file))
        except UnreadableImage as error:
            return str(error).rstrip(".")

    tasks = (files[start : start + _HEADERS_PER_TASK] for start in range(0, len(files), _HEADERS_PER_TASK))
    with ThreadPoolExecutor(_HEADER_THREADS) as pool:
        return list(chain.from_iterable(pool.map(lambda task: [attempt(file) for file in task], tasks)))


def _settle_size(index: Index, i: int, header: Header) -> tuple[Kind, str] | None:
    """Pixels follow the labels: a stated size that fits only the stored image means that it stays unturned."""
    height, width = stated = tuple(index.sizes[i].tolist())
    if stated == header.turned_size:
        return None
    if stated == (header.height, header.width):
        index.apply_exif[i] = False
        return Kind.UNTURNED_IMAGE, f"orientation {header.orientation}"
    index.sizes[i] = real_height, real_width = header.turned_size
    if height and width:
        return Kind.WRONG_SIZE, f"stated {width} × {height}, really {real_width} × {real_height}"
    return None


def _why_not_found(name: str, match: Match) -> str:
    return f"{name!r} could be any of {some_of(match.fits, 3)}" if match.fits else f"no image fits {name!r}"


def _places_to_appear(lost: dict[int, str], names: Sequence[str], search: ImageSearch) -> list[str]:
    """Paths outside the searched folders at which a missing image may yet turn up."""
    return [str(anchor / names[i]) for i in lost for anchor in search.anchors]


def _refuse_losses(
    lost: dict[int, str], total: int, scored: bool, search: ImageSearch, need_images: bool
) -> None:
    allowed = 0 if scored else min(max(MAX_UNREADABLE_SHARE * total, MAX_UNREADABLE_IN_SMALL_SET), total - 1)
    if not lost or len(lost) <= allowed:
        return
    why = "" if need_images else " The labels state no sizes, so the images are needed."
    raise MissingImages(
        f"{len(lost):,} of {total:,} images are missing or unreadable in "
        f"{some_of((folder.path for folder in search.folders), 3)}: {some_of(lost.values(), 3)}.{why} "
        "Restore them, remove their labels, or name the images' folder (--images DIR)."
    )
