import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from detector.data import DataLoader, InfiniteSampler, YoloBatchSampler, random_resize
from detector.data.multiscale import plan_sizes
from detector.data.samplers import StepPlan
from detector.errors import SettingError
from detector.exp import Exp, Nano, S
from tests.processes import on_ranks


def first(count, iterable):
    return list(islice(iterable, count))


def test_the_stream_is_one_new_shuffle_after_another():
    laps = np.reshape(first(60, InfiniteSampler(20)), (3, 20)).tolist()
    assert all(sorted(lap) == list(range(20)) for lap in laps)
    assert len({tuple(lap) for lap in laps}) == 3
    assert first(7, InfiniteSampler(3, shuffle=False)) == [0, 1, 2, 0, 1, 2, 0]


def test_neighbouring_seeds_share_no_shuffle():
    laps = [
        tuple(lap)
        for seed in range(4)
        for lap in np.reshape(first(80, InfiniteSampler(20, seed=seed)), (4, 20))
    ]
    assert len(set(laps)) == 16


@given(st.integers(1, 30), st.integers(1, 7), st.integers(0, 100))
def test_ranks_deal_out_one_stream_from_any_position(size, world_size, start):
    whole = first(start + 20 * world_size, InfiniteSampler(size, seed=5))
    for rank in range(world_size):
        sampler = InfiniteSampler(size, seed=5, rank=rank, world_size=world_size, start=start)
        expected = [(index, p) for p, index in enumerate(whole) if p >= start and p % world_size == rank]
        assert [(index, index.position) for index in first(20, sampler)] == expected
        assert len(sampler) == size // world_size


def test_a_far_position_is_reached_without_replaying():
    batches = YoloBatchSampler(InfiniteSampler(10), 4, False)
    batches.set_start_iter(10**15)
    assert [index.position for _, index, _ in next(iter(batches))] == [4 * 10**15 + i for i in range(4)]


def test_an_index_keeps_its_place_on_the_way_to_a_worker():
    index = pickle.loads(pickle.dumps(first(4, InfiniteSampler(9, seed=3))[-1]))
    assert index.seed == 3
    assert index.position == 3


@pytest.mark.parametrize(
    "arguments", [{"size": 0}, {"size": 5, "rank": 2, "world_size": 2}, {"size": 5, "start": -1}]
)
def test_a_sampler_that_could_yield_nothing_is_refused(arguments):
    with pytest.raises(SettingError):
        InfiniteSampler(**arguments)


@pytest.mark.parametrize(
    ("drop_last", "expected"), [(False, [[0, 1], [2, 3], [4]]), (True, [[0, 1], [2, 3]])]
)
def test_batches_hold_dim_index_and_mosaic(drop_last, expected):
    batches = YoloBatchSampler(range(5), 2, drop_last, (64, 96), mosaic=False)
    assert list(batches) == [[((64, 96), index, False) for index in batch] for batch in expected]
    assert len(batches) == len(expected)
    batches.set_start_iter(1)
    assert len(list(batches)) == len(expected) - 1
    assert len(list(batches)) == len(expected)


def test_a_plan_is_looked_up_by_step():
    plan = StepPlan(np.array([[64, 64], [96, 128], [32, 32]], np.int16), mosaic_steps=2)
    batches = YoloBatchSampler(InfiniteSampler(5), 2, False, plan=plan)
    batches.set_start_iter(1)
    assert [batch[0][::2] for batch in first(3, batches)] == [((96, 128), True), *[((32, 32), False)] * 2]


@pytest.mark.parametrize(
    ("exp", "heights"),
    [
        (S().update(recipe="yolox"), range(480, 801, 32)),
        (Nano().update(recipe="yolox"), range(320, 641, 32)),
        (Nano().update(recipe="yolox", input_size=64), [64, 96]),
        (S().update(input_size=96, multiscale_range=5), range(64, 257, 32)),
        (S().update(random_size="11,15"), range(352, 481, 32)),
    ],
)
def test_sizes_cover_their_range_and_end_at_the_input_size(exp, heights):
    sizes = plan_sizes(exp, seed=0, epochs=300, steps_per_epoch=17, interval=10)
    drawn, held = sizes[: 290 * 17], sizes[290 * 17 :]
    assert sorted(set(drawn[:, 0].tolist())) == list(heights)
    assert (np.flatnonzero(np.diff(drawn[:, 0])) % 10 == 9).all()
    assert len(held) == 170
    assert (held == exp.input_size).all()
    assert not exp.holds_input_size(289)


def test_random_resize_keeps_the_inputs_shape_and_can_be_overridden():
    class Odd(Exp):
        def get_random_size(self, epoch, rng):
            return 64 + epoch, 64

    loader = DataLoader([], YoloBatchSampler(InfiniteSampler(4), 2, False))
    wide = Exp().update(input_size="384x640", random_size=(10, 10))
    assert random_resize(loader, wide, 0, 0, False) == loader.batch_sampler.input_dimension == (320, 512)
    assert random_resize(loader, wide, 295, 0, False) == (384, 640)
    assert random_resize(loader, Odd(), 32, 0, False) == (96, 64)
    with pytest.raises(SettingError, match="multiples of 32"):
        random_resize(loader, Odd(), 1, 0, False)


def sample_on_a_rank():
    rank = dist.get_rank()
    random.seed(rank)
    sampler = InfiniteSampler(10, seed=None)
    loader = DataLoader([], YoloBatchSampler(sampler, 2, False))
    sizes = [random_resize(loader, S(), 0, rank, True) for _ in range(10)]
    planned = plan_sizes(S(), seed=rank, epochs=30, steps_per_epoch=5, interval=1).tolist()
    return (
        first(5, sampler),
        len(sampler),
        (sampler.seed, sizes, loader.batch_sampler.input_dimension, planned),
    )


def test_a_process_group_shards_the_stream_and_shares_seed_and_sizes():
    (mine, length, shared), (yours, _, also_shared) = on_ranks(2, sample_on_a_rank)
    assert sorted(mine + yours) == list(range(10))
    assert length == 5
    assert shared == also_shared
    assert len(set(shared[1])) > 1
