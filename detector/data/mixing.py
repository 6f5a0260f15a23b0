"""Training on several datasets: one after another by step, or side by side by rank."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from detector import distributed
from detector.data.loader import IterLoader, find_part, parts_of, seek
from detector.data.samplers import InfiniteSampler, resolve_rank
from detector.data.seeding import keyed_rng, keyed_seed
from detector.errors import DataError, SettingError


class MetaLoader:
    """A loader that mixes several, yielding `(name, batch)` in a shuffled order that is the same on every rank.

    In one pass each loader appears as often as it has batches, or in proportion to `weights`, starting again
    when it runs out. A later pass repeats the order of sources with the batches that come next.
    `skip_num` leaves out that many batches at the start, as on resuming.
    """

    def __init__(
        self,
        name2loader: Mapping[str, Any],
        skip_num: int = 0,
        *,
        weights: Mapping[str, float] | None = None,
        seed: int = 0,
    ) -> None:
        self.name2loader = dict(name2loader)
        self.names = list(self.name2loader)
        if skip_num < 0:
            raise SettingError(f"skip_num cannot be negative, but is {skip_num}.")
        loaders = self.name2loader.values()
        for loader in loaders:
            # A sampler may have kept the start of an earlier mix, and count its length from there.
            seek(loader, 0)
        self._order = distributed.on_main(lambda: self._draw_order(weights, seed))
        self._counts = np.bincount(self._order, minlength=len(self.names))
        # A sampler whose epoch the caller has already set goes on from there.
        self._streams = [
            IterLoader(loader, epoch=getattr(find_part(loader, "set_epoch"), "epoch", 0))
            for loader in map(_ShuffledByEpoch.wrap, loaders)
        ]
        self.epoch = 0
        self._passes_skipped = max(skip_num - 1, 0) // len(self._order)
        self.start_iter = skip_num - self._passes_skipped * len(self._order)

    @property
    def iter_order(self) -> list[str]:
        """The name of the source of each batch of the coming pass."""
        return [self.names[source] for source in self._order[self.start_iter :]]

    def __len__(self) -> int:
        """Count the batches of the coming pass."""
        return len(self._order) - self.start_iter

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        skipped = np.bincount(self._order[: self.start_iter], minlength=len(self.names))
        used = (self._passes_skipped + self.epoch) * self._counts + skipped
        for stream, batches in zip(self._streams, used.tolist(), strict=True):
            stream.set_start_iter(batches)
        for source in self._order[self.start_iter :]:
            yield self.names[source], next(self._streams[source])
        self.epoch, self.start_iter = self.epoch + 1, 0

    def __repr__(self) -> str:
        total = len(self._order)
        shares = (f"{name}: {n} ({n / total:.0%})" for name, n in zip(self.names, self._counts, strict=True))
        return f"{len(self.names)} sources, {total} batches a pass; {', '.join(shares)}"

    def set_epoch(self, epoch: int) -> None:
        """Choose which pass comes next, counted from the one that `skip_num` led into."""
        self.epoch = epoch

    def set_start_iter(self, batches: int) -> None:
        """Begin this many batches into the pass, until a pass has been completed."""
        self.start_iter = batches

    def _draw_order(self, weights: Mapping[str, float] | None, seed: int) -> np.ndarray:
        counts = [len(loader) for loader in self.name2loader.values()]
        if sum(counts) == 0:
            raise DataError("There is nothing to mix: no loader has a batch.")
        if weights is not None:
            if set(weights) != set(self.names):
                raise SettingError(f"The weights are for {list(weights)}, but the loaders are {self.names}.")
            counts = apportion(sum(counts), [weights[name] for name in self.names])
        return keyed_rng(seed, "sources").permutation(np.repeat(np.arange(len(counts)), counts))


MetaLoader_rs = MetaLoader
"""The name under which code elsewhere knows a `MetaLoader` that resumes."""


class _ShuffledByEpoch:
    """Makes the shuffles of a loader with one of torch's random samplers a function of the epoch.

    Such a sampler draws from a generator when a pass begins, so its order would depend on everything that drew before:
    on which source came first, and on the passes that were skipped. Here that generator gives one seed, at once.
    """

    def __init__(self, loader: Any, sampler: Any) -> None:
        self.loader, self._sampler, self.epoch = loader, sampler, 0
        self._seed = int(torch.randint(2**62, (), generator=sampler.generator))

    @classmethod
    def wrap(cls, loader: Any) -> Any:
        """Return the loader, wrapped if it needs this."""
        *_, sampler = parts_of(loader)
        is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        return cls(loader, sampler) if is_random and find_part(loader, "set_epoch") is None else loader

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        own = self._sampler.generator
        self._sampler.generator = torch.Generator().manual_seed(keyed_seed(self._seed, "shuffle", self.epoch))
        try:
            batches = iter(self.loader)
            first = list(itertools.islice(batches, 1))
        finally:
            self._sampler.generator = own
        return itertools.chain(first, batches)


class RankGroups:
    """A division of the ranks among sources, at least one each, in proportion to `shares` and in their order.

    `name` is this rank's source; `rank` and `world_size` are its place in that source's group.
    """

    def __init__(
        self, shares: Mapping[str, float], rank: int | None = None, world_size: int | None = None
    ) -> None:
        rank, world_size = resolve_rank(rank, world_size)
        if len(shares) < 2 or min(shares.values()) <= 0:
            raise SettingError(f"Rank groups need two sources or more with shares above 0, but got {shares}.")
        if world_size < len(shares):
            raise SettingError(
                f"Rank groups need a rank for each of the {len(shares)} sources, but the world size is "
                f"{world_size}. Start more ranks, or mix by step."
            )
        self.sizes = dict(zip(shares, apportion(world_size, list(shares.values())), strict=True))
        places = [(name, place) for name, size in self.sizes.items() for place in range(size)]
        self.name, self.rank = places[rank]
        self.world_size = self.sizes[self.name]

    def __str__(self) -> str:
        return "ranks per source: " + ", ".join(f"{name}: {size}" for name, size in self.sizes.items())

    def sampler(self, size: int, shuffle: bool = True, seed: int = 0) -> InfiniteSampler:
        """Return this rank's stream of its source's `size` images, sharded over its group alone."""
        source = list(self.sizes).index(self.name)
        sampler = InfiniteSampler(size, shuffle, keyed_seed(seed, "source", source))
        # Set afterwards, since the constructor would take a group of one for "ask the process group".
        sampler.rank, sampler.world_size = self.rank, self.world_size
        return sampler


def apportion(total: int, weights: list[float]) -> list[int]:
    """Divide `total` into whole shares in proportion to the weights, with at least one for each above zero."""
    if not all(0 <= weight < math.inf for weight in weights) or sum(weights) == 0:
        raise SettingError(f"Weights must be finite, not negative and not all zero, but are {weights}.")
    exact = total * np.array(weights) / sum(weights)
    shares = np.maximum(exact.astype(int), exact > 0)
    while shares.sum() < total:
        shares[np.argmax(exact - shares)] += 1
    while shares.sum() > total and shares.max() > 1:
        shares[np.argmin(np.where(shares > 1, exact - shares, np.inf))] -= 1
    return shares.tolist()
