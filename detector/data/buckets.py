"""Bucket samplers: batches of like images, formed from the index before anything is decoded."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Sampler

from detector.data.samplers import Item, StreamIndex, resolve_rank
from detector.data.seeding import keyed_rng
from detector.errors import SettingError
from detector.images import MAX_STRIDE, Size, snap_to_stride
from detector.standalone import fitted_size


class BucketBatchSampler(Sampler[list[int]]):
    """A batch sampler whose batches hold images that share a key. `keys` has one for each image.

    Every image appears in every epoch: a bucket's last batch is filled up with repeats from that bucket.
    All ranks take `batch_size` images from the same bucket at each step. Call `set_epoch` to reshuffle.
    """

    def __init__(
        self,
        keys: Iterable[Hashable],
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        members = defaultdict(list)
        for index, key in enumerate(keys):
            members[key].append(index)
        if batch_size < 1 or not members:
            raise SettingError("Buckets need at least one image, and a batch_size of at least 1.")
        self.buckets = {key: np.array(indices) for key, indices in members.items()}
        self.batch_size, self.shuffle, self.seed = batch_size, shuffle, seed
        self.rank, self.world_size = resolve_rank(rank, world_size)
        self.epoch = self.start_iter = 0

    def __len__(self) -> int:
        return sum(self._batches_in(indices) for indices in self.buckets.values())

    def __iter__(self) -> Iterator[list[int]]:
        batches = self.lap(self.epoch).reshape(-1, self.batch_size * self.world_size)
        slots = range(self.rank, batches.shape[1], self.world_size)
        for step in range(self.start_iter, len(batches)):
            first_position = self.epoch * batches.size + step * batches.shape[1]
            yield [self._place(batches[step, slot], first_position + slot) for slot in slots]
        self.start_iter = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle of the coming passes."""
        self.epoch = epoch

    def set_start_iter(self, batches: int) -> None:
        """Begin this many batches into the epoch, until a pass has been completed."""
        self.start_iter = batches

    def lap(self, number: int) -> NDArray[np.int64]:
        """Return the images of one epoch, in the order of the stream that all ranks share."""
        rng = keyed_rng(self.seed, "buckets", number)
        filled = []
        for bucket in self.buckets.values():
            indices = rng.permutation(bucket) if self.shuffle else bucket
            filled.append(np.resize(indices, (self._batches_in(bucket), self.batch_size * self.world_size)))
        batches = np.concatenate(filled)
        return (rng.permutation(batches) if self.shuffle else batches).ravel()

    def _place(self, index: int, position: int) -> StreamIndex:
        return StreamIndex.at(index, self.seed, position)

    def _batches_in(self, indices: NDArray[np.int64]) -> int:
        return math.ceil(len(indices) / (self.batch_size * self.world_size))


class AspectRatioBatchSampler(BucketBatchSampler):
    """A batch sampler that groups images by aspect ratio, so that less of the input is padding.

    `image_sizes` is (images, 2): height and width. Each image goes under the nearest in shape of `sizes`, which are
    derived if not given. Inside a `YoloBatchSampler`, a batch's dim is its bucket's size, scaled as multiscale
    scales `input_size`.
    """

    def __init__(
        self,
        image_sizes: ArrayLike,
        batch_size: int,
        input_size: Size,
        sizes: Sequence[Size] | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.input_size = input_size
        self.sizes = [(h, w) for h, w in sizes or derive_bucket_sizes(image_sizes, input_size)]
        self._nearest = _nearest_shape(image_sizes, self.sizes)
        keys = (self.sizes[bucket] for bucket in self._nearest)
        super().__init__(keys, batch_size, shuffle=shuffle, seed=seed, rank=rank, world_size=world_size)

    def _place(self, index: int, position: int) -> StreamIndex:
        placed = super()._place(index, position)
        placed.bucket = self.sizes[self._nearest[index]], self.input_size
        return placed


class LengthBatchSampler(BucketBatchSampler):
    """A batch sampler that groups images by a count each, such as frames in a clip or boxes in an image.

    Lengths above `max_length` count as `max_length`, and each bucket spans `bucket_width` lengths.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int,
        max_length: int | None = None,
        bucket_width: int = 1,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if bucket_width < 1:
            raise SettingError(f"bucket_width must be at least 1, but is {bucket_width}.")
        keys = np.ceil(np.clip(np.asarray(lengths), 0, max_length) / bucket_width).astype(int).tolist()
        super().__init__(keys, batch_size, shuffle=shuffle, seed=seed, rank=rank, world_size=world_size)


def derive_bucket_sizes(image_sizes: ArrayLike, input_size: Size, min_share: float = 0.1) -> list[Size]:
    """Return the sizes that the images take in `input_size`, less those that under `min_share` would use."""
    shapes, counts = np.unique(np.asarray(image_sizes), axis=0, return_counts=True)
    fitted = (fitted_size(shape, input_size) for shape in shapes.tolist())
    sizes = sorted({(snap_to_stride(height), snap_to_stride(width)) for height, width in fitted})
    while True:
        images_per_size = np.bincount(_nearest_shape(shapes, sizes), counts, len(sizes))
        if images_per_size.min() >= min_share * counts.sum():
            return sizes
        del sizes[images_per_size.argmin()]


def evaluation_batches(
    image_sizes: NDArray[np.integer], size: Size, batch_size: int, rectangular: bool
) -> list[list[Item]]:
    """Batch every image once. Rectangular batches hold like shapes, and are padded no more than they need."""
    order = np.arange(len(image_sizes))
    if rectangular:
        order = np.argsort(_log_aspects(image_sizes), kind="stable")
    batches: list[list[Item]] = []
    for first in range(0, len(order), batch_size):
        images, dim = order[first : first + batch_size].tolist(), size
        if rectangular:
            needed = np.max([fitted_size(image_sizes[image].tolist(), size) for image in images], axis=0)
            dim = tuple((np.ceil(needed / MAX_STRIDE).astype(int) * MAX_STRIDE).tolist())
        batches.append([(dim, image, False) for image in images])
    return batches


def _log_aspects(sizes: ArrayLike) -> NDArray[np.float64]:
    heights, widths = np.asarray(sizes, np.float64).T
    return np.log(widths / heights)


def _nearest_shape(image_sizes: ArrayLike, sizes: Sequence[Size]) -> NDArray[np.intp]:
    """Return, for each image, the position in `sizes` of the nearest aspect ratio."""
    return np.abs(_log_aspects(image_sizes)[:, None] - _log_aspects(sizes)).argmin(axis=1)
