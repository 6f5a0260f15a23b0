"""Giving each record of a draft its image: the file, the true size and which way up it was labelled."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detector.datasets.checks import MAX_COORDINATE
from detector.datasets.discovery.draft import Draft, ImageSearch
from detector.datasets.discovery.finder import Finder, Match, as_uploaded, fold, stem
from detector.datasets.discovery.folders import Folder, has_meaning
from detector.datasets.images.decode import (
    IMAGE_SUFFIXES,
    UNREAD_IMAGE_SUFFIXES,
    Header,
    UnreadableImage,
    read_header,
)
from detector.datasets.index import Index, Strings
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of

MAX_UNREADABLE_SHARE = 0.1
MAX_UNREADABLE_IN_SMALL_SET = 5

_HEADER_THREADS = 8
_HEADERS_PER_ROUND = 2048
_HEADERS_TIMED = 64


class MissingImages(DataError):
    """Too many of a split's images are missing or unreadable."""


def pair(
    draft: Draft,
    search: ImageSearch,
    finders: dict[tuple[Folder, ...], Finder],
    need_images: bool,
    need_sizes: bool,
    *,
    scored: bool,
    locate: bool = False,
) -> Draft:
    """Return the draft with its images' files and sizes, and without the images that cannot be read.

    Raises `MissingImages` if too many are lost. A `scored` split may lose none, since its AP would then be
    another dataset's. With `locate`, the files are looked for even if nothing else calls for it.
    `finders` gains any listing of images that is made, since a thousand label files may share one.
    """
    draft = replace(draft, index=replace(draft.index, files=Strings.pack(_presumed_files(draft, search))))
    if not (need_images or locate or search.whole or _in_doubt(draft.index).any()):
        return _in_pixels(draft)
    if search.folders not in finders:
        finders[search.folders] = Finder(search.folders, IMAGE_SUFFIXES)
    draft, matches = _locate(draft, search, finders[search.folders])
    unsized = (draft.index.sizes == 0).any(axis=1)
    needed = need_images | (unsized & (need_sizes or draft.normalized))
    faults = _inspect(draft, matches, np.flatnonzero(needed | _in_doubt(draft.index)).tolist())
    lost = {i: fault for i, fault in faults.items() if needed[i]}
    lost |= _in_unread_formats({i: draft.index.names[i] for i in lost if not matches[i].fits}, search)
    draft.problems += [Problem(Kind.UNREADABLE_IMAGE, draft.origins[i], fault) for i, fault in lost.items()]
    for i in faults:
        if unsized[i] and not needed[i]:
            draft.index.sizes[i] = _enclosing_size(draft.index, i)
    # YOLO's split is its folder of images, so a label file left behind there loses the score nothing.
    only_strays = (
        draft.normalized and draft.named_by_labels and search.whole and not any(matches[i].fits for i in lost)
    )
    allowed = min(max(MAX_UNREADABLE_SHARE * len(matches), MAX_UNREADABLE_IN_SMALL_SET), len(matches) - 1)
    if lost and (len(lost) > allowed or (scored and not only_strays)):
        labels_were_read = f"The labels were read, and hold {len(draft.index.boxes):,} boxes. "
        raise MissingImages(
            f"{len(lost):,} of {len(matches):,} images are missing or unreadable in "
            f"{some_of((folder.path for folder in search.folders), 3)}: {some_of(lost.values(), 3)}. "
            + (labels_were_read if len(lost) == len(matches) else "")
            + ("" if need_images else "The labels state no sizes, so the images are needed. ")
            + "Restore them, remove their labels, or name the images' folder with `images`."
            + draft.hint
        )
    # Outside the folders that are watched already, a missing image may yet turn up at its exact path.
    draft.watched += [str(base_dir / draft.index.names[i]) for i in faults for base_dir in search.base_dirs]
    if lost:
        kept = [i for i in range(len(matches)) if i not in lost]
        draft = replace(draft, index=draft.index.select(kept), origins=[draft.origins[i] for i in kept])
    return _in_pixels(draft)


def with_distinct_ids(index: Index) -> Index:
    """Replace the ids that repeat, as the stems of several clips' frames do, with the images' whole names."""
    ids = list(index.ids)
    uses = Counter(ids)
    if len(uses) == len(ids):
        return index
    distinct = (name if uses[own] > 1 else own for own, name in zip(ids, index.names, strict=True))
    return replace(index, ids=Strings.pack(distinct))


def _in_doubt(index: Index) -> NDArray[np.bool_]:
    """Mark the images with no stated size, or with one that would cost them a box if it were wrong."""
    doubtful: NDArray[np.bool_] = (index.sizes == 0).any(axis=1)
    owners = index.owners()
    doubtful[owners[(index.boxes[:, :2] >= index.sizes[owners, ::-1]).any(axis=1)]] = True
    return doubtful


def _enclosing_size(index: Index, i: int) -> NDArray[np.float64]:
    """A stand-in size that leaves every box inside its image."""
    ends = index.boxes[index.rows(i), :1:-1]
    return np.ceil(ends.max(axis=0, where=ends < MAX_COORDINATE, initial=1))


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


def _locate(draft: Draft, search: ImageSearch, finder: Finder) -> tuple[Draft, list[Match]]:
    """The draft with the files that were found and the images that have no labels, and how each matched."""
    matches = _match(draft, finder, search.base_dirs)
    files = [match.file or presumed for match, presumed in zip(matches, draft.index.files, strict=True)]
    background = _unlabelled(finder, matches, search) if search.whole else []
    index = _with_background(draft.index, [finder.files[file] for file in background])
    located = replace(
        draft,
        index=replace(index, files=Strings.pack(files + background)),
        origins=draft.origins + background,
        watched=list(draft.watched),
        problems=list(draft.problems),
    )
    return located, matches + [Match([file], exact=True) for file in background]


def _match(draft: Draft, finder: Finder, base_dirs: Sequence[Path]) -> list[Match]:
    matches = finder.find_all(list(draft.index.names), base_dirs)
    taken = {match.file for match in matches}
    retried = [i for i in draft.aliases if matches[i].file is None]
    by_alias = finder.find_all([draft.aliases[i] for i in retried], base_dirs)
    for i, match in zip(retried, by_alias, strict=True):
        if match.file and match.file not in taken:
            matches[i] = match
            taken.add(match.file)
    if lost := [i for i in retried if matches[i].file is None]:
        uploads = defaultdict(list)
        for file in finder.files.keys() - taken:
            uploads[as_uploaded(file)].append(file)
        for i in lost:
            if len(files := uploads.pop(draft.aliases[i], [])) == 1:
                matches[i] = Match(files)
    return matches


def _unlabelled(finder: Finder, matches: Sequence[Match], search: ImageSearch) -> list[str]:
    """Background images. In a folder that is not just for images, only those that lie among labelled ones."""
    claimed = {file for match in matches for file in match.fits}
    homes = {file.rpartition(os.sep)[0] for file in claimed}
    anywhere = all(has_meaning(folder.name) for folder in search.folders)
    return [file for file in finder.take(None if anywhere else homes) if file not in claimed]


def _with_background(index: Index, names: Sequence[str]) -> Index:
    """The index with more images, of unknown size and without boxes."""
    added = len(names)
    return replace(
        index,
        names=Strings.pack([*index.names, *names]),
        ids=Strings.pack([*index.ids, *map(stem, names)]),
        id_is_number=np.pad(index.id_is_number, (0, added)),
        sizes=np.pad(index.sizes, ((0, added), (0, 0))),
        apply_exif=np.pad(index.apply_exif, (0, added), constant_values=True),
        offsets=np.pad(index.offsets, (0, added), mode="edge"),
    )


def _inspect(draft: Draft, matches: Sequence[Match], images: Sequence[int]) -> dict[int, str]:
    """Bring the draft, in place, in line with these images' headers. Returns what is wrong with the rest."""
    found = {i: file for i in images if (file := matches[i].file)}
    headers = dict(zip(found, _read_headers(list(found.values())), strict=True))
    draft.watched += found.values()
    names, lost, sideways = list(draft.index.names), {}, {}
    for i in images:
        if len(matches[i].fits) > 1:
            lost[i] = f"{names[i]!r} could be any of {some_of(matches[i].fits, 3)}"
        elif isinstance(header := headers.get(i, f"no image fits {names[i]!r}"), str):
            lost[i] = header
        else:
            if not matches[i].exact and not draft.named_by_labels:
                draft.note(Kind.RENAMED_IMAGE, i, f"{names[i]} is {found[i]}")
            _settle_size(draft, i, found[i], header)
            if header.turned_size != (header.height, header.width):
                sideways[i] = header
    _settle_orientations(draft, sideways)
    return lost


def _in_unread_formats(names: Mapping[int, str], search: ImageSearch) -> dict[int, str]:
    """Return the true cause for those of the missing images that are there, but as HEIC, DICOM or the like."""
    if not names:
        return {}
    folders = (folder for top in search.folders for folder in top.walk(skip_closed=True))
    files = (file for folder in folders for file in folder.files(*UNREAD_IMAGE_SUFFIXES))
    by_name = {fold(key): file for file in files for key in (file.name, file.stem)}
    return {
        i: f"{file} is in a format that cannot be read; convert it to JPEG or PNG"
        for i, name in names.items()
        if (file := by_name.get(fold(stem(name))))
    }


def _read_headers(files: Sequence[str]) -> list[Header | str]:
    """Read each file's header, or say what is wrong with it.

    Threads are used only while the disk is slow: they hide the wait for a cold or remote one, but on a warm
    one they fight over the GIL.
    """
    headers: list[Header | str] = []
    with ThreadPoolExecutor(_HEADER_THREADS) as pool:
        for start in range(0, len(files), _HEADERS_PER_ROUND):
            batch = files[start : start + _HEADERS_PER_ROUND]
            wall, cpu = time.perf_counter(), time.process_time()
            headers += map(_header_or_fault, batch[:_HEADERS_TIMED])
            waited = time.perf_counter() - wall > 3 * (time.process_time() - cpu)
            headers += (pool.map if waited else map)(_header_or_fault, batch[_HEADERS_TIMED:])
    return headers


def _header_or_fault(file: str) -> Header | str:
    try:
        return read_header(Path(file))
    except UnreadableImage as error:
        return str(error).rstrip(".")


def _settle_size(draft: Draft, i: int, file: str, header: Header) -> None:
    """Give image `i` its true size. It stays unturned if its stated size fits it only as stored."""
    height, width = stated = tuple(draft.index.sizes[i].tolist())
    if stated == header.turned_size:
        return
    if stated == (header.height, header.width):
        draft.index.apply_exif[i] = False
        return
    draft.index.sizes[i] = real_height, real_width = header.turned_size
    if height and width:
        detail = f"{file}: stated {width} × {height}, really {real_width} × {real_height}"
        draft.note(Kind.WRONG_SIZE, i, detail)


def _settle_orientations(draft: Draft, sideways: Mapping[int, Header]) -> None:
    """Let the boxes overrule the stated size of the images that EXIF turns on their side, and report them.

    Some tools show the turned image but state the stored size. If some boxes fit only turned images and none
    only stored ones, that holds for all, also those whose boxes would fit either way.
    """
    index, evidence = draft.index, {}
    for i, header in sideways.items():
        ends = index.boxes[index.rows(i), :1:-1]
        limits = np.multiply(header.turned_size, 1.02)
        fits_turned, fits_stored = (ends <= limits).all(), (ends <= limits[::-1]).all()
        if fits_turned != fits_stored and not draft.normalized:
            evidence[i] = "turned" if fits_turned else "stored"
    unturned = {evidence[i] for i in evidence if not index.apply_exif[i]}
    for i, header in sideways.items():
        if index.apply_exif[i]:
            kind = Kind.EXIF_CONFLICT if evidence.get(i) == "stored" else None
        elif evidence.get(i) == "turned" or unturned == {"turned"}:
            kind, index.apply_exif[i], index.sizes[i] = Kind.TURNED_IMAGE, True, header.turned_size
        else:
            kind = Kind.UNTURNED_IMAGE
        if kind:
            draft.note(kind, i, f"{index.files[i]}: orientation {header.orientation}")


def _in_pixels(draft: Draft) -> Draft:
    index = draft.index
    if not draft.normalized:
        return draft
    sizes = index.sizes[index.owners()].astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):  # The boxes are not checked yet.
        boxes, areas = index.boxes * sizes[:, [1, 0, 1, 0]], index.areas * sizes.prod(axis=1)
    return replace(draft, index=replace(index, boxes=boxes, areas=areas))
