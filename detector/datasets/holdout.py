"""A validation split for data that comes without one, and the folds of cross-validation."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from detector.choices import SplitRule
from detector.datasets.analysis.copies import copies_among
from detector.datasets.analysis.groups import Groups, find_groups
from detector.datasets.analysis.near_duplicates import SIMILARITY, most_alike, signatures
from detector.datasets.discovery.finder import fold, stem
from detector.datasets.images.digests import image_digests
from detector.datasets.images.thumbnails import Thumbnails, thumbnails
from detector.datasets.index import Dataset, Index, join_indexes
from detector.datasets.unchanged import unchanged_prelabels
from detector.errors import DataError

SPLIT_RULE: ContextVar[SplitRule] = ContextVar("split_rule", default="group")
"""A run's `split_by`. It is no argument, since it must also reach the `load_dataset` in a custom `get_data`."""

# Changing any of these would move images between the splits of every existing run.
_SEED = b"hold-out 1"
LARGEST_GROUP, _FEWEST_FRAMES = 0.4, 20
"""A group with more than this share of the images, and at least so many, is split in time."""
_FIRST_PERIOD, _LEAST_GAP = 64, 3
_LARGE_IN_FOLD = 0.1

_Mask = NDArray[np.bool_]


@contextmanager
def splitting_by(rule: SplitRule) -> Iterator[None]:
    """Read datasets under this rule."""
    token = SPLIT_RULE.set(rule)
    try:
        yield
    finally:
        SPLIT_RULE.reset(token)


def hold_out(index: Index, fraction: float) -> tuple[Index, Index]:
    """Split an index into train and val, with about `fraction` of its groups in val, each whole.

    A group's side follows from the name of its clip or its first image, so adding other data does not change it. A
    group that is much of the data, or all of its main class, is split in stretches of time, and the frames in the gaps
    are in neither split. A side that would get no boxes is lent a group until it has its own. Unchanged pre-labels are
    never in val, which is empty if there are no others.
    """
    labelled, draws = _labelled(index), _draws(index)
    checked = ~unchanged_prelabels(index)
    if not checked.all() and not (labelled & checked).any():
        return index, index.select([])
    if SPLIT_RULE.get() == "name":
        held = _lowest(draws, fraction, labelled, labelled & checked) & checked
        return index.select(~held), index.select(held)
    if labelled.sum() < 2:
        raise _too_few()

    found = find_groups(index, largest=LARGEST_GROUP)
    draws = _draws_by_group(draws, found)
    held, gaps, whole = np.zeros_like(labelled), np.zeros_like(labelled), np.ones_like(labelled)
    for frames in _long_groups(index, found, labelled):
        wanted = (labelled & checked)[frames]
        held[frames], gaps[frames] = _in_stretches(found.photos[frames], wanted, fraction)
        gaps[frames] |= _revisits(thumbnails(index)[frames], held[frames])
        whole[frames] = False
    if (held & labelled & checked).any():
        held |= whole & (draws < fraction)
    else:
        held = _lowest(draws, fraction, labelled, labelled & checked)
        gaps[:] = False
    held &= np.isin(found.groups, found.groups[held & checked])
    if not (labelled & ~held & ~gaps).any():
        gaps[:] = False
    if not (labelled & ~held).any():
        raise _too_few()
    return index.select(~held & ~gaps), index.select(held & checked)


def with_fold(dataset: Dataset, which: Sequence[int], may_be_empty: bool) -> Dataset:
    """Deal train and val together into folds of whole groups, and validate on one: `which` is (2, 5) for 2 of 5.

    Unchanged pre-labels are always trained on. Unless folds `may_be_empty`, each must get boxes to score.
    """
    number, count = which
    train, val = dataset.splits["train"], dataset.splits["val"]
    trained = set(image_digests(train))
    index = join_indexes([train, val.select([digest not in trained for digest in image_digests(val)])])
    checked = ~unchanged_prelabels(index)
    draws = _draws(index)
    if SPLIT_RULE.get() == "group":
        draws = _draws_by_group(draws, find_groups(index, largest=LARGEST_GROUP))
    _, groups = np.unique(draws, return_inverse=True)
    sizes = np.bincount(groups[_labelled(index) & checked], minlength=groups.max() + 1)
    if (scored := np.count_nonzero(sizes)) < count and not may_be_empty:
        raise DataError(
            f"{dataset.root} has too few groups of labelled images for {count} folds: {scored}. A clip, a scene or a "
            "photo with its copies is one group. Take fewer folds, or add images."
        )
    held = (_dealt(sizes, count)[groups] == number - 1) & np.isin(groups, groups[checked])
    sides = {"train": index.select(~held), "val": index.select(held & checked)}
    return replace(dataset, splits=dataset.splits | sides, held_out=True, fold=(number, count))


def _dealt(sizes: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Return the fold of each group, given their sizes in the order of their draws.

    Large groups go first, each to the emptiest fold. The others fill the folds up one after another, so that a new
    image moves only those at a border. Groups without labels are spread evenly.
    """
    folds, filled = np.arange(len(sizes)) * count // len(sizes), np.zeros(count)
    is_large = sizes > _LARGE_IN_FOLD * sizes.sum() / count
    for group in np.argsort(-sizes, kind="stable")[: is_large.sum()]:
        folds[group] = filled.argmin()
        filled[folds[group]] += sizes[group]
    if (small := ~is_large & (sizes > 0)).any():
        even = (sizes[small].sum() + np.sort(filled).cumsum()) / np.arange(1, count + 1)
        room = (even.min() - filled).clip(min=0)
        folds[small] = np.searchsorted(room.cumsum(), sizes[small].cumsum() - sizes[small] / 2)
    return folds


def keep_sides(folders: Sequence[Dataset], first_added: int) -> list[Dataset]:
    """Let a group keep the side that it has in earlier folders, in those from `first_added` on.

    More frames of a held-out clip are not trained on, and more frames of a training clip are not held out.
    """
    if first_added == len(folders) or not any(dataset.held_out for dataset in folders):
        return list(folders)
    indexes = [dataset.splits[split] for dataset in folders for split in ("train", "val")]
    groups = find_groups(*indexes, largest=LARGEST_GROUP).groups
    of_each = np.split(groups, np.cumsum([*map(len, indexes)])[:-1])
    kept = []
    trained, held = np.zeros((2, len(groups)), np.bool_)
    for number, dataset in enumerate(folders):
        in_train, in_val = of_each[2 * number : 2 * number + 2]
        is_added = number >= first_added
        unused = (held & ~trained)[in_train] & is_added
        moved = (trained & ~held)[in_val] & (is_added and dataset.held_out)
        trained[in_train[~unused]] = True
        held[in_val[~moved]] |= dataset.held_out
        kept.append(_with_sides(dataset, unused, moved))
    return kept


def _with_sides(dataset: Dataset, unused: _Mask, moved: _Mask) -> Dataset:
    """Leave out the `unused` training images, and train on the `moved` validation images."""
    train, val = dataset.splits["train"], dataset.splits["val"]
    if unused.any():
        logger.info(
            f"{dataset.root}: {unused.sum():,} images are of clips or scenes that an earlier folder holds out, and "
            "are not trained on."
        )
        train = train.select(~unused)
    if moved.any():
        logger.info(
            f"{dataset.root}: {moved.sum():,} images are of clips or scenes that an earlier folder trains on, and "
            "are not held out."
        )
        train, val = join_indexes([train, val.select(moved)]), val.select(~moved)
    return replace(dataset, splits=dataset.splits | {"train": train, "val": val})


def pooled_if_same(train: Index, val: Index) -> Index | None:
    """Return the images of both splits, once each, if most training images are in `val`, which is then no split."""
    if 2 * len(val) <= len(train) or 2 * copies_among(train, val).sum() <= len(train):
        return None
    return join_indexes([train, val.select(~copies_among(val, train))])


def _labelled(index: Index) -> _Mask:
    return np.bincount(index.owners()[~index.crowd], minlength=len(index)) > 0


def _draws(index: Index) -> NDArray[np.float64]:
    """Images from code go by their content, since their names may be mere row numbers."""
    digests = index.digests or [""] * len(index)
    keys = (
        digest or fold(stem(name)).partition(".rf.")[0]
        for name, digest in zip(index.names, digests, strict=True)
    )
    return np.array([*map(_draw, keys)])


def _draws_by_group(draws: NDArray[np.float64], found: Groups) -> NDArray[np.float64]:
    """Give each image the draw of its clip, or of its group's first image."""
    draws = draws.copy()
    groups, firsts = np.unique(found.groups[found.order], return_index=True)
    for group, first in zip(groups, found.order[firsts], strict=True):
        draws[group] = _draw(found.clips[first]) if found.clips[first] else draws[first]
    return draws[found.groups]


def _lowest(draws: NDArray[np.float64], fraction: float, labelled: _Mask, fit_for_val: _Mask) -> _Mask:
    """Return the images whose draws are below `fraction`. However few they are, each side gets one with boxes."""
    if len(np.unique(draws[labelled])) < 2:
        raise _too_few()
    return (draws < min(fraction, draws[labelled].max())) | (draws == draws[fit_for_val].min())


def _long_groups(index: Index, found: Groups, labelled: _Mask) -> Iterator[NDArray[np.int64]]:
    """Yield the frames of each group that neither side could do without: it is much of the data, or all of a class."""
    is_alone = len(np.unique(found.groups[labelled])) == 1
    totals = np.bincount(index.labels, minlength=len(index.classes))
    for frames in found.members(1 if is_alone else _FEWEST_FRAMES):
        own = np.bincount(np.concatenate([index.labels[index.rows(i)] for i in frames]))
        is_much = labelled[frames].sum() > LARGEST_GROUP * labelled.sum()
        if not own.size or not (is_much or own.max() == totals[own.argmax()]):
            continue
        if len(np.unique(found.photos[frames])) >= (2 if is_alone else _FEWEST_FRAMES):
            yield frames


def _in_stretches(photos: NDArray[np.int64], wanted: _Mask, fraction: float) -> tuple[_Mask, _Mask]:
    """Return which of a group's frames, in their order, are held out, and which lie in the gaps around those.

    Time is cut into periods that double in length, and the middle of each is held out. So frames that are appended
    move no other, and a long clip gets long gaps. If no `wanted` frame is held out thus, the last ones are.
    """
    _, firsts, photo = np.unique(photos, return_index=True, return_inverse=True)
    times = firsts.argsort().argsort()[photo]
    starts = 2.0 ** np.floor(np.log2(times.clip(1))) * (times >= _FIRST_PERIOD)
    periods = starts.clip(_FIRST_PERIOD)
    lengths = np.maximum(fraction * periods, 1)
    beyond = np.abs(times + 0.25 - starts - periods / 2) - lengths / 2
    if wanted.any() and (not (wanted & (beyond < 0)).any() or (beyond < 0).all()):
        lengths = np.full(len(times), np.clip(round(fraction * len(firsts)), 1, len(firsts) - 1))
        beyond = np.abs(times - times[wanted].max() + (lengths - 1) / 2) - lengths / 2
    gap = np.maximum(
        min(fraction, (1 - fraction) / 4) / fraction * lengths / 2, min(_LEAST_GAP, len(firsts) // 4)
    )
    return beyond < 0, (beyond >= 0) & (beyond < gap)


def _revisits(frames: Thumbnails, held: _Mask) -> _Mask:
    """Return the frames that are near-duplicates of held-out ones, unless most are, as with a fixed camera."""
    if not held.any():
        return held
    alike = ~held & (most_alike(frames, signatures(frames[held]))[1].max(axis=1) >= SIMILARITY)
    return alike & (3 * alike.sum() <= 2 * (~held).sum())


def _too_few() -> DataError:
    return DataError(
        "There is no validation split, and too few labelled images to hold some out. Copies count as one. "
        "Add images, or a validation split."
    )


def _draw(name: str) -> float:
    """Hash a name to [0, 1)."""
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=6, key=_SEED).digest()
    return int.from_bytes(digest) / 2**48
