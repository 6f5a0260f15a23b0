from collections import Counter
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from detector.data import (
    BucketBatchSampler,
    InfiniteSampler,
    IterLoader,
    MetaLoader,
    MetaLoader_rs,
    RankGroups,
    YoloBatchSampler,
)
from detector.data.mixing import apportion
from detector.errors import DataError, SettingError
from tests.processes import on_ranks


class Counting(list):
    """A dataset that notes what it was asked for."""

    def __init__(self, size):
        super().__init__(range(size))
        self.reads = 0

    def __getitem__(self, item):
        self.reads += 1
        return int(item[1] if isinstance(item, tuple) else item)


def loaders():
    """One that can only skip, one that can seek, and one that never ends."""
    return {
        "plain": DataLoader(Counting(6), 2, sampler=DistributedSampler(range(6), 1, 0), collate_fn=list),
        "buckets": DataLoader(Counting(10), batch_sampler=BucketBatchSampler("ab" * 5, 2), collate_fn=list),
        "endless": DataLoader(
            Counting(7), batch_sampler=YoloBatchSampler(InfiniteSampler(7), 2, False), collate_fn=list
        ),
    }


def test_each_loader_appears_as_often_as_it_has_batches():
    mix = MetaLoader(loaders())
    once, again = list(mix), list(mix)
    assert Counter(name for name, _ in once) == {"plain": 3, "buckets": 6, "endless": 4}
    assert sorted(i for name, batch in once if name == "plain" for i in batch) == list(range(6))
    assert [name for name, _ in once] != sorted((name for name, _ in once), key=list(loaders()).index)
    assert len(mix) == len(again) == 13
    assert once != again
    assert once == list(MetaLoader(loaders())) != list(MetaLoader(loaders(), seed=1))
    assert str(mix) == "3 sources, 13 batches a pass; plain: 3 (23%), buckets: 6 (46%), endless: 4 (31%)"


def test_weights_set_the_shares_and_short_loaders_start_again():
    mix = MetaLoader(loaders(), weights={"plain": 10, "buckets": 0, "endless": 3})
    assert Counter(name for name, _ in mix) == {"plain": 10, "endless": 3}


@pytest.mark.parametrize("weights", [None, {"plain": 5, "buckets": 1, "endless": 2}])
@pytest.mark.parametrize("skip", [0, 1, 7, 13, 14, 30])
def test_skipping_resumes_into_the_same_batches(skip, weights):
    whole = MetaLoader(loaders(), weights=weights)
    expected = [batch for _ in range(4) for batch in whole][skip:]
    resumed = MetaLoader(loaders(), skip, weights=weights)
    length, rest = len(resumed), list(resumed)
    assert length == len(rest) == (-skip % 13 if skip else 13)
    assert rest + list(resumed) == expected[: length + 13]


def test_a_sampler_that_can_seek_loads_nothing_that_is_skipped():
    sources = loaders()
    taken = Counter(name for name, _ in MetaLoader(sources, skip_num=9))
    assert [sources[name].dataset.reads for name in ("buckets", "endless")] == [
        2 * taken["buckets"],
        2 * taken["endless"],
    ]


def test_an_abandoned_pass_starts_again_and_the_callers_epoch_is_respected():
    mix = MetaLoader(loaders())
    assert list(islice(mix, 5)) == list(mix)[:5]
    later = loaders()["plain"]
    later.sampler.set_epoch(4)
    assert list(later) == [batch for _, batch in MetaLoader({"plain": later})]


@pytest.mark.parametrize(
    "make",
    [
        lambda: MetaLoader({}),
        lambda: MetaLoader({"a": []}),
        lambda: MetaLoader({"a": [1]}, weights={"b": 1}),
        lambda: MetaLoader({"a": [1]}, weights={"a": -1}),
        lambda: list(MetaLoader({"a": [1], "b": []}, weights={"a": 1, "b": 1})),
        lambda: next(IterLoader([])),
        lambda: list(islice(IterLoader(iter([1])), 2)),
        lambda: RankGroups({"a": 1, "b": 1}),
    ],
)
def test_what_cannot_be_mixed_or_repeated_is_an_error(make):
    with pytest.raises((SettingError, DataError)):
        make()


def test_an_iter_loader_reshuffles_each_epoch_from_the_one_given():
    loader, expected = loaders()["plain"], []
    for epoch in (3, 4, 5):
        loader.sampler.set_epoch(epoch)
        expected += [(batch, epoch) for batch in loader]
    endless = IterLoader(dataloader=loader, use_distributed=True, epoch=3)
    assert [(next(endless), endless.epoch) for _ in range(9)] == expected
    assert len(endless) == 3


@given(st.integers(4, 64), st.lists(st.floats(0.001, 100), min_size=1, max_size=4))
def test_shares_add_up_and_nobody_gets_nothing(total, weights):
    shares = apportion(total, weights)
    assert sum(shares) == total
    assert min(shares) >= 1
    assert all(abs(n - total * w / sum(weights)) < len(weights) for n, w in zip(shares, weights, strict=True))


@pytest.mark.parametrize(
    ("total", "weights", "shares"),
    [
        (8, [3, 1], [6, 2]),
        (10, [0.46, 0.33, 0.21], [5, 3, 2]),
        (4, [100, 1, 1], [2, 1, 1]),
        (3, [1, 0], [3, 0]),
    ],
)
def test_shares_are_the_nearest_whole_numbers(total, weights, shares):
    assert apportion(total, weights) == shares


def mix_on_a_rank():
    order = [name for name, _ in MetaLoader({"a": range(9), "b": range(9)}, seed=dist.get_rank())]
    groups = RankGroups({"stills": 0.7, "video": 0.3})
    return order, groups.name, list(islice(groups.sampler(8), 8 // groups.world_size))


def test_ranks_share_one_order_and_each_group_shards_its_own_source():
    orders, names, indices = zip(*on_ranks(3, mix_on_a_rank), strict=True)
    assert orders[0] == orders[1] == orders[2]
    assert names == ("stills", "stills", "video")
    assert sorted(indices[0] + indices[1]) == sorted(indices[2]) == list(range(8))


@pytest.mark.parametrize("skip", [4, 13, 30])
def test_an_iter_loader_begins_where_its_loader_was_told_to(skip):
    whole = list(islice(IterLoader(MetaLoader(loaders())), skip + 20))
    assert list(islice(IterLoader(MetaLoader(loaders(), skip)), 20)) == whole[skip:]
    for name in ("buckets", "endless"):
        late = loaders()[name]
        late.batch_sampler.set_start_iter(2)
        assert list(islice(IterLoader(late), 9)) == list(islice(IterLoader(loaders()[name]), 2, 11))


class KeepsItsStart:
    """A sampler for batches of two that starts late, and counts its length from there, until told otherwise."""

    def __init__(self, size):
        self.size, self.start = size, 0

    def set_start_iter(self, batches):
        self.start = 2 * batches

    def __iter__(self):
        return iter(range(self.start, self.size))

    def __len__(self):
        return self.size - self.start


@pytest.mark.parametrize("again", ["the same mix", "a new mix", "an endless loader"])
def test_after_a_resume_a_sampler_that_keeps_its_start_shows_its_first_images_again(again):
    sources = {name: DataLoader(range(8), 2, sampler=KeepsItsStart(8), collate_fn=list) for name in "ab"}
    whole = list(MetaLoader(sources))
    resumed = MetaLoader_rs(sources, skip_num=5)
    assert resumed.iter_order == [name for name, _ in whole[5:]]
    assert list(resumed) == whole[5:]
    if again == "an endless loader":
        endless = IterLoader(sources["a"])
        endless.set_start_iter(3)
        assert list(islice(endless, 3)) == [[6, 7], [0, 1], [2, 3]]
    else:
        assert list(resumed if again == "the same mix" else MetaLoader(sources)) == whole


def shuffling(kind):
    torch.manual_seed(0)
    options = {
        "global generator": {"shuffle": True},
        "shared generator": {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
        "weighted": {"sampler": WeightedRandomSampler([1] * 8, 8, replacement=False)},
        "persistent workers": {"shuffle": True, "num_workers": 1, "persistent_workers": True},
    }
    return {name: DataLoader(range(8), 2, collate_fn=list, **options[kind]) for name in "abc"}


@pytest.mark.parametrize("kind", ["global generator", "shared generator", "weighted", "persistent workers"])
def test_under_one_seed_skipping_resumes_into_the_same_batches_of_shuffling_loaders(kind):
    whole = list(islice(IterLoader(MetaLoader(shuffling(kind))), 36))
    assert whole[:12] != whole[12:24]
    assert sorted(i for name, batch in whole[12:24] if name == "b" for i in batch) == list(range(8))
    for skip in (1, 5, 17):
        resumed = IterLoader(MetaLoader(shuffling(kind), skip))
        torch.rand(skip)  # As a training step would.
        assert list(islice(resumed, 36 - skip)) == whole[skip:]


def test_a_new_mix_of_shuffling_loaders_shuffles_anew_and_leaves_them_as_they_were():
    sources = shuffling("global generator")
    first, second = list(MetaLoader(sources)), list(MetaLoader(sources))
    torch.manual_seed(0)
    assert list(MetaLoader(sources)) == first != second
