"""Giving each record of a draft its image: the file, the true size and which way up it was labelled."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detector.datasets.checks import MAX_COORDINATE
from detector.datasets.discovery.draft import Draft, ImageSearch
from detector.datasets.discovery.finder import Finder, Match, as_uploaded, before_upload, fold, stem
from detector.datasets.discovery.folders import Folder, has_meaning
from detector.datasets.discovery.parts import Part
from detector.datasets.discovery.sizes import settle_orientations, settle_sizes
from detector.datasets.images.decode import (
    IMAGE_SUFFIXES,
    UNREAD_IMAGE_SUFFIXES,
    Header,
    UnreadableImage,
    read_header,
)
from detector.datasets.index import Index, Strings, base_name
from detector.datasets.problems import Kind, Problem
from detector.errors import DataError, some_of

MAX_UNREADABLE_SHARE = 0.1
MAX_UNREADABLE_IN_SMALL_SET = 5

_HEADER_THREADS = 8
_HEADERS_PER_ROUND = 2048
_HEADERS_TIMED = 64
_HEADERS_SAMPLED = 16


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

    def finder() -> Finder:
        if search.folders not in finders:
            finders[search.folders] = Finder(search.folders, IMAGE_SUFFIXES)
        return finders[search.folders]

    is_stale = not need_images and _sample_has_other_sizes(draft, finder, search.base_dirs)
    if not (need_images or is_stale or locate or search.whole or search.part or _in_doubt(draft.index).any()):
        return _in_pixels(draft)
    draft, matches = _locate(draft, search, finder())
    unsized = (draft.index.sizes == 0).any(axis=1)
    needed = need_images | (unsized & (need_sizes or draft.normalized))
    inspected = needed | is_stale | _in_doubt(draft.index)
    if len(draft.index.boxes) and not draft.implies_background:
        inspected[draft.unlabelled] = False  # They will be left out.
    faults = _inspect(draft, matches, np.flatnonzero(inspected).tolist())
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
    if lost and (not may_lose(len(lost), len(matches)) or (scored and not only_strays)):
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
    return _in_pixels(draft.without(lost))


def may_lose(lost: int, images: int) -> bool:
    """Tell whether a training split can do without so many of its images."""
    return lost <= min(max(MAX_UNREADABLE_SHARE * images, MAX_UNREADABLE_IN_SMALL_SET), images - 1)


def settle_headers(draft: Draft, headers: Mapping[int, Header]) -> dict[int, str]:
    """Bring the draft, in place, in line with these images' headers. Returns why some boxes cannot be placed."""
    misstated, oriented = {}, {}
    for i, header in headers.items():
        if tuple(draft.index.sizes[i].tolist()) != header.turned_size:
            misstated[i] = header
        if header.orientation > 1:
            oriented[i] = header
        if header.unused:
            draft.problems.append(Problem(Kind.UNUSED_PIXELS, draft.index.files[i], header.unused))
    lost = settle_sizes(draft, misstated)
    settle_orientations(draft, {i: header for i, header in oriented.items() if i not in lost})
    return lost


def with_distinct_ids(index: Index) -> Index:
    """Replace the ids that repeat, as the stems of several clips' frames do, with the images' whole names."""
    ids = list(index.ids)
    uses = Counter(ids)
    if len(uses) == len(ids):
        return index
    distinct = (name if uses[own] > 1 else own for own, name in zip(ids, index.names, strict=True))
    return replace(index, ids=Strings.pack(distinct))


def _sample_has_other_sizes(draft: Draft, finder: Callable[[], Finder], base_dirs: Sequence[Path]) -> bool:
    """Tell from a few headers whether the images were resized, so that scoring must scale the boxes too."""
    index = draft.index
    sample = [i for i in range(0, len(index), len(index) // _HEADERS_SAMPLED + 1) if index.sizes[i].all()]
    files = [index.files[i] for i in sample]
    if not all(map(os.path.isfile, files)):
        matches = finder().find_all([index.names[i] for i in sample], base_dirs)
        files = [match.file or file for match, file in zip(matches, files, strict=True)]
    draft.watched = [*draft.watched, *files]
    headers = zip(sample, map(_header_or_fault, files), strict=True)
    return any(
        isinstance(h, Header) and {h.height, h.width} != set(index.sizes[i].tolist()) for i, h in headers
    )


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
    matches = match_images(draft, finder, search.base_dirs)
    draft = replace(draft, watched=list(draft.watched), problems=list(draft.problems))
    if draft.extract_image:
        for i, match in enumerate(matches):
            if not match.fits and (file := draft.extract_image(draft.origins[i])):
                matches[i] = Match([file], exact=True)
                draft.note(Kind.EMBEDDED_IMAGE, i, "")
    files = [match.file or presumed for match, presumed in zip(matches, draft.index.files, strict=True)]
    others = []
    if search.whole or (search.exclusive and len(finder.files) > len(matches)):
        others = _unclaimed(finder, matches, search)
    if not search.whole:
        draft.omitted, others = others, []
    index = _with_background(draft.index, [finder.files[file] for file in others])
    located = replace(
        draft,
        index=replace(index, files=Strings.pack(files + others)),
        origins=draft.origins + others,
        unlabelled=[*draft.unlabelled, *range(len(files), len(index))],
    )
    matches += [Match([file], exact=True) for file in others]
    return _own_part(located, matches, search.part, finder) if search.part else (located, matches)


def _own_part(draft: Draft, matches: list[Match], part: Part, finder: Finder) -> tuple[Draft, list[Match]]:
    """Keep one split's images. What was found in the labels as a whole is counted once, for train."""
    splits = part.splits(list(draft.index.names), matches, finder)
    draft.watched += [str(file) for _, file in part.lists]
    if part.split == "train":
        for i in sorted({i for i, split in enumerate(splits) if not split} - set(draft.unlabelled)):
            draft.note(Kind.UNLISTED_IMAGE, i, draft.index.files[i])
    else:
        draft.problems = [problem for problem in draft.problems if problem.kind is Kind.PREDICTED_BOX]
    own = [match for match, split in zip(matches, splits, strict=True) if split == part.split]
    return draft.without([i for i, split in enumerate(splits) if split != part.split]), own


def match_images(draft: Draft, finder: Finder, base_dirs: Sequence[Path]) -> list[Match]:
    """Match each image by its name, or else by its alias, or else by the name that it had before an upload."""
    names = list(draft.index.names)
    matches = finder.find_all(names, base_dirs)
    if not (missing := [i for i, match in enumerate(matches) if len(match.fits) != 1]):
        return matches
    taken = {match.file for match in matches}

    def retry(others: Mapping[int, str], find: Callable[[list[str]], list[Match]]) -> None:
        others = {i: name for i, name in others.items() if matches[i].file is None}
        found = find(list(others.values()))
        claims = Counter(match.file for match in found)
        for i, match in zip(others, found, strict=True):
            if match.file and match.file not in taken and claims[match.file] == 1:
                matches[i] = Match([match.file], match.exact and i in draft.aliases)
                taken.add(match.file)

    def find_uploads(wanted: list[str]) -> list[Match]:
        uploads = defaultdict(list)
        for file in finder.files.keys() - taken if wanted else ():
            uploads[stem(as_uploaded(file))].append(file)
        return [Match(uploads[stem(name)]) for name in wanted]

    plain = {i: name for i in missing if (name := before_upload(names[i])) != base_name(names[i])}
    for others in (draft.aliases, plain):
        retry(others, partial(finder.find_all, base_dirs=base_dirs))
    retry(draft.aliases | plain, find_uploads)
    return matches


def _unclaimed(finder: Finder, matches: Sequence[Match], search: ImageSearch) -> list[str]:
    """Return the other images. In a folder that is not just for images, only those that lie among labelled ones."""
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
    names, lost, readable = list(draft.index.names), {}, {}
    for i in images:
        if len(matches[i].fits) > 1:
            lost[i] = f"{names[i]!r} could be any of {some_of(matches[i].fits, 3)}"
        elif isinstance(header := headers.get(i, f"no image fits {names[i]!r}"), str):
            lost[i] = header
        else:
            if not matches[i].exact and not draft.named_by_labels:
                draft.note(Kind.RENAMED_IMAGE, i, f"{names[i]} is {found[i]}")
            readable[i] = header
    return lost | settle_headers(draft, readable)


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


def _in_pixels(draft: Draft) -> Draft:
    index = draft.index
    if not draft.normalized:
        return draft
    scales = index.sizes[index.owners(), ::-1].astype(np.float64)
    outlines, keypoints = index.outlines, index.keypoints
    with np.errstate(over="ignore", invalid="ignore"):  # The boxes are not checked yet.
        boxes, areas = index.boxes * np.tile(scales, 2), index.areas * scales.prod(axis=1)
        if outlines is not None:
            outlines = replace(outlines, points=outlines.points * scales[outlines.owners()])
        if keypoints is not None:
            keypoints = keypoints * np.column_stack([scales, np.ones(len(scales))])[:, None]
    return replace(
        draft, index=replace(index, boxes=boxes, areas=areas, outlines=outlines, keypoints=keypoints)
    )
