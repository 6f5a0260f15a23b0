"""Images that belong together, so that one says much about the others: clips, scenes, and copies of a photo."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from detector.datasets.analysis.near_duplicates import SIMILARITY, most_alike, panned_similarities, signatures
from detector.datasets.discovery.finder import fold, stem
from detector.datasets.discovery.folders import has_meaning
from detector.datasets.images.digests import image_digests
from detector.datasets.images.thumbnails import Thumbnails, thumbnails
from detector.datasets.index import Index
from detector.datasets.index_cache import cached_strings

Labels = NDArray[np.int64]
"""(images,): for each image, the position of the first that belongs with it."""

_NEXT_FRAME = 0.5
"""The similarity from which an image continues the one that is numbered before it."""
_CLIP = 0.35
"""The median similarity of neighbours from which numbered images are a clip. Unrelated photos have about 0.15."""

_MOST_COPIES = 32

_EDITS = (
    r"aug(mented)?|[hv]?flip(ped)?|mirror(ed)?|rot(ated?)?|blur(red)?|noise|noisy|bright|dark|copy|crop|tile"
)
_EDITED = re.compile(rf"^(copy of |aug(mented)?[_-](\d+[_-](?=\D))?)|([ _.-]++({_EDITS})[ _()\d-]*?)+$")
_SUFFIXED = re.compile(r"(.*\d)[ _.-]+[^ _.-]+")
_ROBOFLOW = re.compile(r"(_(jpe?g|png|bmp|webp|tiff?))*\.rf\..*")
_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d+)(\D*)")
_VIDEO = re.compile(
    r"(?<![a-z])(((frame|clip|video)[a-z]?|vid|seq|sequence|mp4|mov|avi|mkv)(?![a-z])|(scene|shot|take)[ _-]?\d)"
)


@dataclass(frozen=True)
class Groups:
    """How the images of a split belong together."""

    groups: Labels
    photos: Labels
    """Copies of one photo, exact or named so. They are also in one group."""
    order: NDArray[np.int64]
    """The images by name, with numbers in their order, which in a clip is that of time."""
    clips: list[str]
    """The name of each image's clip, or "" if it is in none."""

    def members(self, fewest: int) -> list[NDArray[np.int64]]:
        """Return the images, in `order`, of each group that has at least so many."""
        images = self.order[np.argsort(self.groups[self.order], kind="stable")]
        each = np.split(images, np.flatnonzero(np.diff(self.groups[images])) + 1)
        return [group for group in each if len(group) >= fewest]


def find_groups(*indexes: Index, largest: float) -> Groups:
    """Group the images of all these indexes by content and by name; unreadable ones by name alone. It is cached.

    A clip with more than the share `largest` of the images counts as its scenes, if it has cuts.
    """
    names = [name for index in indexes for name in index.names]
    images = np.concatenate([*map(thumbnails, indexes)])
    readable = images.max(axis=(1, 2)) > 0
    digests = [each if readable[i] else i for i, each in enumerate(chain(*map(image_digests, indexes)))]

    def build() -> tuple[list[str], list[str]]:
        found = group_thumbnails(names, images, digests, largest)
        return [json.dumps(each, default=np.ndarray.tolist) for each in vars(found).values()], []

    key = f"{names} {digests} {hashlib.sha256(images.data).hexdigest()} {largest} groups"
    groups, photos, order, clips = map(json.loads, cached_strings(key, build))
    return Groups(np.array(groups), np.array(photos), np.array(order), clips)


def group_thumbnails(
    names: Sequence[str], images: Thumbnails, digests: Sequence[Hashable], largest: float
) -> Groups:
    """Do the work of `find_groups`, in time and memory that grow in step with the images."""
    stems = [fold(stem(name)) for name in names]
    originals = _originals(stems)
    paths = [*map(_path, names, originals)]
    copied = {path for path, own, original in zip(paths, stems, originals, strict=True) if own != original}
    by_name = [path if path in copied else i for i, path in enumerate(paths)]
    photos = _joined(np.arange(len(names)), _links(by_name), _links(digests))
    order = np.array(sorted(range(len(names)), key=lambda i: (_padded(paths[i]), len(stems[i]), stems[i])))

    known = signatures(images)
    rows, alike = most_alike(images, known)
    near = np.nonzero(alike >= SIMILARITY)
    previous, sequences = np.arange(len(names)), _sequences(paths, order)
    for frames in sequences.values():
        previous[frames[1:]] = frames[:-1]
    continuity = panned_similarities(images, known, previous[:, None])[:, 0]
    follows = np.flatnonzero(continuity >= _NEXT_FRAME)
    scenes = _joined(photos, np.stack([near[0], rows[near]]), np.stack([follows, previous[follows]]))

    clips = [""] * len(names)
    for name, frames in sequences.items():
        steps = [continuity[i] for i in frames if photos[i] != photos[previous[i]]]
        folder, _, pattern = name.partition("/")
        if not _VIDEO.search(folder if pattern == "#" else pattern) and not (
            steps and np.median(steps) >= _CLIP
        ):
            continue
        # Scenes of a frame or two are no cuts, but a video that was sampled sparsely.
        cuts = np.count_nonzero(np.diff(scenes[frames]))
        if len(frames) > largest * len(names) and 0 < cuts < len(steps) / 3:
            continue
        for i in frames:
            clips[i] = name
    groups = _joined(scenes, _links([clip or i for i, clip in enumerate(clips)]))
    return Groups(groups, photos, order, clips)


def independent_parts(index: Index) -> Labels:
    """Number the parts of a split that vary independently: its groups, or stretches of time if it is nearly all one."""
    found = find_groups(index, largest=0.8)
    parts, frames = found.groups.copy(), max(found.members(1), key=len)
    if len(frames) > 0.8 * len(index):
        for stretch in np.array_split(frames, round(len(frames) ** 0.5)):
            parts[stretch] = stretch[0]
        parts = parts[found.photos]
    return np.unique(parts, return_inverse=True)[1]


def plain_stem(name: str) -> str:
    """Return what is left of an image's name in any labelling tool's export."""
    return _ROBOFLOW.sub("", fold(stem(name)))


def _originals(stems: Sequence[str]) -> list[str]:
    """Return the name of the photo that each image was made from, as `7` is for `7_flip` and `7_jpg.rf.3fa`.

    `leaf_rot_7` is no turned `leaf`: an original has a number or is there itself, and has only so many copies.
    """
    plain = [_ROBOFLOW.sub("", each) or each for each in stems]
    present = set(plain)

    def original(name: str) -> str:
        if (base := _EDITED.sub("", name)) != name and (base in present or re.search(r"\d", base)):
            return base
        parts = _SUFFIXED.fullmatch(name)
        return parts[1] if parts and parts[1] in present else name

    originals = [*map(original, plain)]
    copies = Counter(originals)
    return [
        base if copies[base] <= _MOST_COPIES else name for name, base in zip(plain, originals, strict=True)
    ]


def _path(name: str, original: str) -> str:
    """Put in front the last folder that is not just part of the layout, as `images` and `train` are.

    A name with two numbers, as of a clip and a frame, needs none, and so is the same in any folder.
    """
    folders = [] if re.search(r"\d\D+\d", original) else fold(name).replace("\\", "/").split("/")[:-1]
    own = (each for each in reversed(folders) if not has_meaning(each) and each != "img1")
    return f"{next(own, '')}/{original}"


def _padded(text: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), text)


def _sequences(paths: Sequence[str], order: NDArray[np.int64]) -> dict[str, list[int]]:
    """Return the images whose paths differ only in the last number of the file's name, in `order`."""
    sequences = defaultdict(list)
    for i in order.tolist():
        folder, _, name = paths[i].rpartition("/")
        if parts := _NUMBERED.fullmatch(name):
            sequences[f"{folder}/{parts[1]}#{parts[3]}"].append(i)
    return sequences


def _links(keys: Iterable[Hashable]) -> NDArray[np.int64]:
    """Return (2, images) links, from each image to the first with its key."""
    first: dict[Hashable, int] = {}
    return np.array([(i, first.setdefault(key, i)) for i, key in enumerate(keys)]).T


def _joined(labels: Labels, *links: NDArray[np.integer]) -> Labels:
    """Return the connected components, after joining the images at both ends of the (2, n) links."""
    labels, ends = labels.copy(), np.hstack(links)
    while (ends := ends[:, labels[ends[0]] != labels[ends[1]]]).size:
        np.minimum.at(labels, labels[ends].max(axis=0), labels[ends].min(axis=0))
        while (labels[labels] != labels).any():
            labels = labels[labels]
    return labels
