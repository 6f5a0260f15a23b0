"""The last stage of loading, on the device: casting, normalising and erasing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from detector import distributed
from detector.data.erasing import EraseMode, RandomErasing
from detector.data.loader import find_part
from detector.data.prefetcher import DataPrefetcher
from detector.data.seeding import keyed_seed
from detector.errors import DataError, SettingError
from detector.pixels import IMAGENET_MEAN, IMAGENET_STD, standardize
from detector.structures import Batch


class Fetcher:
    """An iterable of a loader's batches on the device, with their images cast, normalised and randomly erased.

    A batch is a `Batch`, or a sequence that starts with (batch, channels, height, width) images and their targets.
    `mean` and `std` are on a 0–1 scale and apply to 0–255 pixels, after `flip_channels` has turned BGR into RGB if
    it is set. Images keep the loader's memory layout, which in a `Batch` is channels-last; `channels_last=False`
    makes them contiguous. Clips have one more axis, and `normalize_shape` tells which is the channels'.
    """

    def __init__(
        self,
        loader: Any,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        normalize: bool = True,
        normalize_shape: Sequence[int] = (1, 3, 1, 1),
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        re_prob: float = 0.0,
        re_mode: EraseMode = "const",
        re_count: int = 1,
        num_aug_splits: int = 0,
        *,
        flip_channels: bool = False,
        seed: int = 0,
        use_mp_loader: bool = False,
        channels_last: bool = True,
    ) -> None:
        if normalize and not len(mean) == len(std) == torch.Size(normalize_shape).numel():
            raise SettingError(f"mean {mean} and std {std} do not fit normalize_shape {normalize_shape}.")
        self.loader, self.dtype, self.flip_channels, self.seed = loader, dtype, flip_channels, seed
        self._statistics = (tuple(mean), tuple(std), tuple(normalize_shape)) if normalize else None
        self._erasing = RandomErasing(re_prob, re_mode, re_count, num_aug_splits)
        self._on_device = loader
        if use_mp_loader:
            self._on_device = _xla_loader(loader, device)
        elif not isinstance(loader, DataPrefetcher):
            self._on_device = DataPrefetcher(loader, device)
        parts: tuple[Any, ...] = _SwitchableCollate.attach(loader), self.dataset
        self._mixup_owners = [part for part in parts if hasattr(part, "mixup_enabled")]
        from_the_end = enumerate(normalize_shape, -len(normalize_shape))
        self._channel_axis = next((axis for axis, length in from_the_end if length > 1), 1)
        self.channels_last = channels_last
        self._passes = 0

    @property
    def sampler(self) -> Any:
        """The loader's sampler, or None."""
        return getattr(find_part(self.loader, "sampler"), "sampler", None)

    @property
    def dataset(self) -> Any:
        """The loader's dataset, or None."""
        return getattr(find_part(self.loader, "dataset"), "dataset", None)

    @property
    def mixup_enabled(self) -> bool:
        """Whether the loader's dataset or collate function uses mixup. Setting it reaches running workers."""
        return bool(self._mixup_owners and self._mixup_owners[0].mixup_enabled)

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        if enabled and not self._mixup_owners:
            raise SettingError("Neither the loader's dataset nor its collate_fn has a mixup_enabled switch.")
        if all(owner.mixup_enabled == enabled for owner in self._mixup_owners):
            return
        for owner in self._mixup_owners:
            owner.mixup_enabled = enabled
        if (loader := find_part(self.loader, "discard_prefetched")) is not None:
            loader.discard_prefetched()

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        # Batches that bring no seeds of their own are told apart by their sampler's epoch and their place in it.
        epoch = getattr(find_part(self.loader, "set_epoch"), "epoch", self._passes)
        first = getattr(find_part(self.loader, "set_start_iter"), "start_iter", 0)
        self._passes += 1
        for step, batch in enumerate(self._on_device, first):
            if isinstance(batch, tuple | list) and isinstance(batch[0], str):  # From a MetaLoader.
                yield batch[0], self._prepare(batch[1], epoch, step)
            else:
                yield self._prepare(batch, epoch, step)

    def _prepare(self, batch: Any, epoch: int, step: int) -> Any:
        if isinstance(batch, Mapping | Tensor):
            raise DataError(
                f"A Fetcher needs batches of (images, targets), not a {type(batch).__name__}. "
                "Give the loader a collate_fn that returns these, or use a DataPrefetcher alone."
            )
        images, targets, *rest = batch
        images = self._convert(images)
        if self._erasing.probability:
            seeds = getattr(batch, "seeds", None) or self._seeds(epoch, step, len(images))
            boxes = targets if isinstance(targets, Tensor) and targets.shape[2:] == (5,) else None
            channels_first = images.movedim(self._channel_axis, 1)
            erased = self._erasing(channels_first, boxes, seeds, normalized=self._statistics is not None)
            images = erased.movedim(1, self._channel_axis)
        return replace(batch, images=images) if isinstance(batch, Batch) else (images, targets, *rest)

    def _convert(self, images: Tensor) -> Tensor:
        if not self.channels_last:
            images = images.contiguous()
        if self.flip_channels:
            images = images.flip(self._channel_axis)
        if self._statistics is not None:
            images = standardize(images, *self._statistics)
        return images.to(self.dtype)

    def _seeds(self, epoch: int, step: int, count: int) -> list[int]:
        return [keyed_seed(self.seed, "fetcher", distributed.rank(), epoch, step, i) for i in range(count)]


class _SwitchableCollate:
    """Wraps a collate function with a `mixup_enabled` attribute, to keep the workers' copies of it in step."""

    def __init__(self, collate: Callable[[Any], Any], enabled: bool) -> None:
        self._collate: Any = collate
        self._enabled = torch.tensor(enabled).share_memory_()

    @classmethod
    def attach(cls, loader: Any) -> "_SwitchableCollate | None":
        """Wrap the loader's collate function in place and return the wrapper, or None if it has no switch."""
        owner = find_part(loader, "collate_fn")
        if owner is None or not hasattr(owner.collate_fn, "mixup_enabled"):
            return None
        if not isinstance(owner.collate_fn, cls):
            owner.collate_fn = cls(owner.collate_fn, bool(owner.collate_fn.mixup_enabled))
        return owner.collate_fn

    @property
    def mixup_enabled(self) -> bool:
        return bool(self._enabled)

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        self._enabled.fill_(enabled)
        self._collate.mixup_enabled = enabled

    def __call__(self, samples: Any) -> Any:
        if get_worker_info() is not None:
            self._collate.mixup_enabled = self.mixup_enabled
        return self._collate(samples)


def _xla_loader(loader: Any, device: torch.device | str | None) -> Any:
    try:
        torch_xla = import_module("torch_xla")
        parallel = import_module("torch_xla.distributed.parallel_loader")
    except ModuleNotFoundError as error:
        raise SettingError("use_mp_loader needs torch_xla, of the same version as torch.") from error
    return parallel.MpDeviceLoader(loader, torch_xla.device() if device is None else torch.device(device))
