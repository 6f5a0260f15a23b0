"""Which flips, turns and colour shifts a dataset's labels survive, measured in seconds and without a model.

Each box is looked up among the boxes of other images by its gradient histogram, once as they are and once
transformed. Where the data does not tell the two apart, either holds the closer match as often as the other.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from detector.datasets.analysis.near_duplicates import SIGNATURE_LENGTH, are_near_duplicates, signature
from detector.datasets.images.decode import UnreadableImage
from detector.datasets.images.store import ImageStore
from detector.datasets.index import Index
from detector.images import Image

Pair = tuple[str, str]
_Crops = NDArray[np.uint8]
"""(boxes, side, side, 3) BGR."""
_Labels = NDArray[np.int64]

_SYMMETRIC_BELOW, _ASYMMETRIC_ABOVE = 0.67, 0.63
"""For the ends of the margin. Sets that look symmetric have a preference of up to 0.6, and the others from 0.7."""
_SHARP = 0.95
"""The preference against scrambled crops from which the boxes are alike enough for a match to mean something."""

_MOST_IMAGES, _MOST_PIXELS, _BOXES_PER_IMAGE = 400, 400_000_000, 4
_SIDE, _CELL, _BINS = 32, 8, 6
_COPIES = 2
"""So many of a box's best matches are passed over: they may be augmented copies, which pass for other scenes."""
_LEAST_PER_CLASS, _ENOUGH_PER_CLASS = 3, 10
"""A class with fewer boxes than the second needs a clearer majority."""

_BETWEEN_WORDS = r"[\W_]+|(?<=[a-z])(?=[A-Z]|left|right)|(?<=left)(?=[a-z])|(?<=right)(?=[a-z])"
_COLOURS = ("red orange yellow amber green blue purple pink brown",)
_SIDEWAYS, _UPRIGHT = (
    ("left right", "l r", "east west", "cw ccw", "clockwise anticlockwise counterclockwise"),
    ("up down", "upper lower", "top bottom"),
)


@dataclass(frozen=True)
class Evidence:
    """What speaks for or against one transform. With few or motley boxes, it is neither harmful nor harmless."""

    preference: float
    """How often the untransformed boxes hold the closer match: 0.5 where the data is symmetric, and at most 1."""
    margin: float
    """Two standard errors of `preference`."""
    sharp: bool
    """Whether an asymmetry would have shown."""
    pair: Pair | None
    """Two classes that the transform turns into each other, going by their names or their looks."""
    at_all_angles: bool = False
    """Whether the labels show objects at all angles. A `preference` then only shows which roads were flown over."""

    @property
    def harmful(self) -> bool:
        """Whether the data surely tells the transform apart."""
        is_preferred = self.preference - self.margin > _ASYMMETRIC_ABOVE
        return self.pair is not None or (is_preferred and not self.at_all_angles)

    @property
    def harmless(self) -> bool:
        """Whether the data surely looks the same after the transform."""
        is_even = self.sharp and max(self.preference, 0.5) + self.margin < _SYMMETRIC_BELOW
        return not self.harmful and (is_even or self.at_all_angles)


@dataclass(frozen=True)
class Symmetry:
    """The evidence on each transform."""

    flip: Evidence
    vflip: Evidence
    rot90: Evidence
    colour_pair: Pair | None
    """Two classes whose names differ by a colour alone."""


class _Sample(NamedTuple):
    crops: _Crops
    labels: _Labels
    places: NDArray[np.float64]
    """(boxes, 4) corners, as fractions of the image's sides."""
    images: _Labels
    """Each box's row in `signatures`."""
    signatures: NDArray[np.float32]


def measure_symmetry(indexes: Sequence[Index]) -> Symmetry:
    """Measure an evenly spread sample of the boxes of indexes that share their classes. Nothing is random."""
    classes, skeleton, sample = indexes[0].classes, indexes[0].task.skeleton, _sample(indexes)
    crops, labels = sample.crops, sample.labels
    features, (are_others, count) = _gradient_histograms(crops), _other_objects(sample)

    def matches(candidates: _Crops) -> tuple[NDArray[np.float32], _Labels]:
        """Return how close each box comes to the candidates, and the class of its best match."""
        similarities = np.where(are_others, features @ _gradient_histograms(candidates).T, 0)
        ranked = np.argsort(-similarities, axis=1)[:, : _COPIES + 1]
        return np.take_along_axis(similarities, ranked[:, -1:], axis=1).ravel(), labels[ranked[:, :1]].ravel()

    closeness, matched = matches(crops)

    def preference(changed: NDArray[np.float32]) -> float:
        # A tie counts half.
        return 0.5 + float(np.sign((closeness - changed).round(5)).sum()) / (2 * max(len(crops), 1))

    sharp = preference(matches(np.roll(crops, _SIDE // 2, axis=(1, 2)))[0]) >= _SHARP
    at_all_angles = all(index.task.lie_at_all_angles(index) for index in indexes)

    def evidence(transformed: _Crops, words: Sequence[str]) -> Evidence:
        changed, rematched = matches(transformed)
        # A flip swaps the keypoints' left and right, but not their top and bottom.
        points = _named_pairs(
            skeleton.names if skeleton else (), [each for each in words if each in _UPRIGHT]
        )
        pairs = [*_named_pairs(classes, words), *points, *_swapped_pairs(classes, labels, matched, rematched)]
        return Evidence(
            preference(changed), 1 / math.sqrt(count), sharp, next(iter(pairs), None), at_all_angles
        )

    flip, vflip = evidence(crops[:, :, ::-1], _SIDEWAYS), evidence(crops[:, ::-1], _UPRIGHT)
    if at_all_angles:  # Either flip then turns a left arrow into a right one.
        vflip = replace(vflip, pair=vflip.pair or flip.pair)
    return Symmetry(
        flip=flip,
        vflip=vflip,
        rot90=evidence(np.rot90(crops, axes=(1, 2)), (*_SIDEWAYS, *_UPRIGHT)),
        colour_pair=next(_named_pairs(classes, _COLOURS), None),
    )


def _other_objects(sample: _Sample) -> tuple[NDArray[np.bool_], float]:
    """Return which pairs of boxes show different objects, and how many independent boxes there are.

    An object's next frame always matches it best as it is. So boxes are matched across scenes, which are chains of
    near-duplicates. If one scene is most of the data, as with a fixed camera, they are matched across time and place.
    """
    images, count = sample.images, len(sample.signatures)
    linked = are_near_duplicates(sample.signatures, sample.signatures) | np.eye(count, dtype=np.bool_)
    for _ in range(count.bit_length()):
        linked = linked.astype(np.float32) @ linked.astype(np.float32) > 0
    frames = linked.sum(axis=1)[images]
    is_most = frames > count / 2
    starts, ends = sample.places[:, :2], sample.places[:, 2:]
    centres = ((starts + ends) / 2)[:, None]
    in_place = ((starts <= centres) & (centres <= ends)).all(axis=2)
    elsewhere = is_most & ~in_place & (abs(images[:, None] - images) > count // 10)
    independent = float(np.where(is_most, 1, 1 / frames).sum())
    return ~linked[images][:, images] | elsewhere, max(independent, 1)


def _sample(indexes: Sequence[Index]) -> _Sample:
    """Take a few boxes of each of some images. An image gives its rarest classes first."""
    crops: list[Image] = []
    labels, places, images = [], [], []
    signatures: list[NDArray[np.float32]] = []
    for index in indexes:
        store, counts = ImageStore(index, (1024, 1024)), np.bincount(index.labels)
        labelled = np.flatnonzero(np.diff(index.offsets))
        pixels_in_all = float(index.sizes[labelled].prod(axis=1, dtype=np.float64).sum())
        surplus = len(indexes) * max(len(labelled) / _MOST_IMAGES, pixels_in_all / _MOST_PIXELS)
        for i in labelled[:: max(math.ceil(surplus), 1)].tolist():
            boxes, classes = index.targets(i)
            with suppress(UnreadableImage):  # Training reports it.
                pixels = store.read(i)
                for row in np.argsort(counts[classes], kind="stable")[:_BOXES_PER_IMAGE]:
                    crops.append(_crop(pixels, boxes[row] * pixels.shape[0] / index.sizes[i, 0]))
                    labels.append(classes[row])
                    places.append(boxes[row] / np.tile(index.sizes[i, ::-1], 2))
                    images.append(len(signatures))
                signatures.append(signature(pixels))
    return _Sample(
        crops=np.array(crops, np.uint8).reshape(-1, _SIDE, _SIDE, 3),
        labels=np.array(labels, np.int64),
        places=np.array(places, np.float64).reshape(-1, 4),
        images=np.array(images, np.int64),
        signatures=np.array(signatures, np.float32).reshape(-1, SIGNATURE_LENGTH),
    )


def _crop(pixels: Image, box: NDArray[np.floating]) -> Image:
    size = np.maximum((box[2:] - box[:2]).round(), 2).astype(int).tolist()
    inside = cv2.getRectSubPix(pixels, size, ((box[:2] + box[2:]) / 2 - 0.5).tolist())
    return np.asarray(cv2.resize(inside, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA))


def _gradient_histograms(crops: _Crops) -> NDArray[np.float32]:
    """Return (boxes, features) of unit length: how strong the edges of each orientation are in each cell.

    Edges have no sign, so that the side that the light comes from does not count.
    """
    down, right = np.gradient(crops.mean(axis=3, dtype=np.float32), axis=(1, 2))
    strength, cells = np.hypot(right, down) + 1e-3, _SIDE // _CELL
    bins = []
    for angle in np.linspace(0, np.pi, _BINS, endpoint=False, dtype=np.float32):
        # A high power of the cosine is a smooth bin, which favours neither direction of a flip.
        agreement = np.square((right * np.cos(angle) + down * np.sin(angle)) / strength)
        votes = strength * np.square(np.square(agreement))
        bins.append(votes.reshape(-1, cells, _CELL, cells, _CELL).sum(axis=(2, 4)))
    features = np.sqrt(np.stack(bins, axis=1).reshape(len(crops), _BINS * cells**2))
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)


def _swapped_pairs(
    classes: Sequence[str], labels: _Labels, matched: _Labels, rematched: _Labels
) -> Iterator[Pair]:
    """Yield two classes whose boxes mostly match their own class, but each other's once those are transformed."""
    becomes = {}
    for label in np.flatnonzero(np.bincount(labels) >= _LEAST_PER_CLASS).tolist():
        own = labels == label
        votes = np.bincount(rematched[own]) / own.sum()
        majority = 0.5 if own.sum() >= _ENOUGH_PER_CLASS else 0.65
        if (matched[own] == label).mean() > majority and votes.max() > majority:
            becomes[label] = int(votes.argmax())
    for one, other in becomes.items():
        if one < other and becomes.get(other) == one:
            yield classes[one], classes[other]


def _named_pairs(classes: Sequence[str], groups: Sequence[str]) -> Iterator[Pair]:
    """Yield two names that are the same but for words of one group, as `turn_l` and `turn_r` are."""
    names = {name: re.split(_BETWEEN_WORDS, name) for name in classes}
    for group in map(str.split, groups):
        first_of: dict[tuple[str | None, ...], str] = {}
        for name, words in names.items():
            rest = tuple(None if word.lower() in group else word.lower() for word in words)
            if None in rest and first_of.setdefault(rest, name) != name:
                yield first_of[rest], name
