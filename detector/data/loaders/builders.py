"""Endless loaders over a plain dataset, in one call each: by aspect ratio, by clip length, and by rank group.

An item is a tensor, or a tuple, list or dict with some. Its picture is the first of those with the most axes.
`batch_size` is one rank's. `epoch` is the first epoch, and decides the shuffle.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from loguru import logger
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset

from detector.data.buckets import AspectRatioBatchSampler, BucketBatchSampler, LengthBatchSampler
from detector.data.loader import IterLoader, torch_loader
from detector.data.prefetcher import map_tensors
from detector.data.samplers import resolve_rank
from detector.errors import DataError, SettingError
from detector.images import Size


def create_image_text_dataloaders(
    dataset: Any,
    batch_size: int,
    num_workers: int,
    multi_aspect_ratio: bool = True,
    epoch: int = 0,
    sizes: Sequence[Size] = ((512, 512), (384, 640), (640, 384)),
    use_distributed: bool = True,
    world_size: int | None = None,
    rank: int | None = None,
) -> IterLoader:
    """Return an endless loader whose batches hold images of like shape, resized to the nearest of `sizes` in shape.

    `dataset.image_sizes` gives each item's (height, width). Without it, every item is read once to measure it.
    Without `multi_aspect_ratio`, items are shuffled and batched as they are.
    """
    ranks = _ranks(use_distributed, rank, world_size)
    if not multi_aspect_ratio:
        return _shuffled(dataset, batch_size, num_workers, epoch, ranks)
    if len(sizes) == 0 or np.shape(sizes)[1:] != (2,) or np.min(sizes) < 1:
        raise SettingError(f"sizes must be pairs of a height and a width above 0, but is {sizes}.")
    image_sizes = _measure(dataset, "image_sizes", lambda image: tuple(image.shape[-2:]))
    sampler = AspectRatioBatchSampler(image_sizes, batch_size, sizes[0], sizes, **ranks)
    return _endless(_Resized(dataset), sampler, num_workers, epoch)


def create_length_grouped_video_text_dataloader(
    dataset: Any,
    batch_size: int,
    num_workers: int,
    max_frames: int,
    world_size: int | None = None,
    rank: int | None = None,
    epoch: int = 0,
    use_distributed: bool = False,
) -> IterLoader:
    """Return an endless loader whose batches hold clips of one length. Longer ones are cut to `max_frames`.

    `dataset.lengths` gives each item's number of frames. Without it, every item is read once to measure it, as
    (channels, frames, height, width), or as (frames, ...) if it has fewer axes.
    """
    if max_frames < 1:
        raise SettingError(f"max_frames must be at least 1, but is {max_frames}.")
    lengths = _measure(dataset, "lengths", lambda clip: clip.shape[_usual_frame_axis(clip)])
    sampler = LengthBatchSampler(lengths, batch_size, max_frames, **_ranks(use_distributed, rank, world_size))
    return _endless(_Shortened(dataset, lengths, max_frames), sampler, num_workers, epoch)


def create_mixed_dataloaders(
    dataset: Any,
    batch_size: int,
    num_workers: int,
    world_size: int | None = None,
    rank: int | None = None,
    epoch: int = 0,
    image_mix_ratio: float = 0.1,
    use_image_video_mixed_training: bool = True,
) -> IterLoader:
    """Return an endless loader of this rank's share of `dataset`, sharded over the rank's group alone.

    The last max(1, floor(world_size × image_mix_ratio)) ranks are the image group, and the others the video group.
    Each rank passes its own group's dataset. Without mixed training, all ranks are one group.
    """
    if not 0 <= image_mix_ratio <= 1:
        raise SettingError(f"image_mix_ratio must lie between 0 and 1, but is {image_mix_ratio}.")
    rank, world_size = resolve_rank(rank, world_size)
    image_ranks = max(1, int(world_size * image_mix_ratio)) if use_image_video_mixed_training else 0
    video_ranks = world_size - image_ranks
    if rank < video_ranks:
        group = {"rank": rank, "world_size": video_ranks}
    else:
        group = {"rank": rank - video_ranks, "world_size": image_ranks}
    return _shuffled(dataset, batch_size, num_workers, epoch, group)


@dataclass
class _Resized(Dataset[Any]):
    """Resizes each item's picture to its bucket's size."""

    dataset: Any

    def __getitem__(self, index: Any) -> Any:
        size, _ = index.bucket

        def resize(image: Tensor) -> Tensor:
            if image.ndim < 2 or image.shape[-2:] == size:
                return image
            planes = image.reshape(1, -1, *image.shape[-2:]).float()
            resized = interpolate(planes, size, mode="bilinear", antialias=True).view(
                *image.shape[:-2], *size
            )
            return (resized if image.is_floating_point() else resized.round()).to(image.dtype)

        return _map_picture(resize, self.dataset[index])


@dataclass
class _Shortened(Dataset[Any]):
    """Cuts each item's clip to `max_frames`, along the axis that has the clip's length."""

    dataset: Any
    lengths: NDArray[np.int64]
    max_frames: int

    def __getitem__(self, index: int) -> Any:
        def cut(clip: Tensor) -> Tensor:
            for axis in (_usual_frame_axis(clip), 0):
                if clip.shape[axis] == self.lengths[index] > self.max_frames:
                    return clip.narrow(axis, 0, self.max_frames)
            return clip

        return _map_picture(cut, self.dataset[index])


def _ranks(use_distributed: bool, rank: int | None, world_size: int | None) -> dict[str, Any]:
    return {"rank": rank, "world_size": world_size} if use_distributed else {"rank": 0, "world_size": 1}


def _shuffled(dataset: Any, batch_size: int, workers: int, epoch: int, ranks: dict[str, Any]) -> IterLoader:
    return _endless(dataset, BucketBatchSampler([0] * len(dataset), batch_size, **ranks), workers, epoch)


def _endless(dataset: Any, sampler: BucketBatchSampler, workers: int, epoch: int) -> IterLoader:
    return IterLoader(torch_loader(dataset, sampler, num_workers=workers), epoch=epoch)


def _measure(dataset: Any, attribute: str, measure: Callable[[Tensor], Any]) -> NDArray[np.int64]:
    """Return what the dataset tells of each item under this name, or else what `measure` finds in its picture."""
    values = getattr(dataset, attribute, None)
    if values is None:
        logger.info(
            f"The dataset has no `{attribute}`, so its {len(dataset):,} items are read to measure them."
        )
        values = []
        for index in range(len(dataset)):
            if (picture := _picture(dataset[index])) is None:
                raise DataError(f"Item {index} holds no tensor to measure. Give the dataset `{attribute}`.")
            values.append(measure(picture))
    if not 0 < len(values) == len(dataset):
        raise DataError(
            f"The dataset has {len(dataset):,} items and {len(values):,} `{attribute}`. "
            "It needs at least one item, and a value for each."
        )
    return np.asarray(values, np.int64)


def _picture(item: Any) -> Tensor | None:
    tensors: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(note, item)
    return max((tensor for tensor in tensors if tensor.ndim), key=Tensor.dim, default=None)


def _map_picture(function: Callable[[Tensor], Tensor], item: Any) -> Any:
    picture = _picture(item)
    return map_tensors(lambda tensor: function(tensor) if tensor is picture else tensor, item)


def _usual_frame_axis(clip: Tensor) -> int:
    return -3 if clip.ndim > 3 else 0
