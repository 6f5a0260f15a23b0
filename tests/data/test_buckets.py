import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from detector.data import AspectRatioBatchSampler, BucketBatchSampler, LengthBatchSampler, YoloBatchSampler
from detector.data.buckets import derive_bucket_sizes, evaluation_batches
from tests.processes import on_ranks

SHAPES = [(480, 640)] * 9 + [(1080, 1920)] * 5 + [(900, 500)] * 3 + [(300, 300)]


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=60), st.integers(1, 4), st.integers(1, 3))
def test_batches_are_pure_and_full_and_no_image_is_starved(keys, batch_size, world_size):
    samplers = [
        BucketBatchSampler(keys, batch_size, rank=r, world_size=world_size) for r in range(world_size)
    ]
    alone = list(BucketBatchSampler(keys, batch_size * world_size))
    for rank, sampler in enumerate(samplers):
        assert list(sampler) == [batch[rank::world_size] for batch in alone]
        assert len(sampler) == len(alone)
    assert all(
        len({keys[i] for i in batch}) == 1 and len(batch) == batch_size * world_size for batch in alone
    )
    assert {i for batch in alone for i in batch} == set(range(len(keys)))
    assert sorted(i.position for batch in alone for i in batch) == list(range(len(alone) * len(alone[0])))


def test_epochs_differ_and_can_be_entered_anywhere():
    sampler = BucketBatchSampler([i % 3 for i in range(40)], 4)
    first = list(sampler)
    sampler.set_epoch(1)
    second = list(sampler)
    sampler.set_start_iter(5)
    assert list(sampler) == second[5:]
    assert list(sampler) == second != first
    assert second[0][0].position == 4 * len(first)


def test_each_aspect_bucket_chooses_its_dim_under_multiscale():
    buckets = AspectRatioBatchSampler(SHAPES, 2, (512, 512), [(512, 512), (384, 640), (640, 384)])
    for drawn, expected in [
        ((512, 512), [(384, 640), (384, 640), (640, 384), (512, 512)]),
        ((256, 256), [(192, 320), (192, 320), (320, 192), (256, 256)]),
    ]:
        dims = {
            SHAPES[i]: dim for batch in YoloBatchSampler(buckets, None, False, drawn) for dim, i, _ in batch
        }
        assert dims == dict(zip(dict.fromkeys(SHAPES), expected, strict=True))


def test_derived_sizes_fit_the_common_shapes():
    assert derive_bucket_sizes(SHAPES, (640, 640)) == [(352, 640), (480, 640), (640, 352)]
    assert derive_bucket_sizes([(10, 4000)], (640, 640)) == [(64, 640)]


def test_lengths_beyond_the_maximum_share_its_bucket():
    frames = [1, 2, 3, 4, 8, 30, 100]
    assert {k: v.tolist() for k, v in LengthBatchSampler(frames, 2, 8, 2).buckets.items()} == {
        1: [0, 1],
        2: [2, 3],
        4: [4, 5, 6],
    }


def test_rectangular_evaluation_pads_less_and_sees_each_image_once():
    square, fitted = (evaluation_batches(np.array(SHAPES), (416, 416), 4, rect) for rect in (False, True))
    assert {batch[0][0] for batch in square} == {(416, 416)}
    assert [batch[0][0] for batch in fitted] == [(416, 416), (320, 416), (320, 416), (320, 416), (256, 416)]
    for batches in (square, fitted):
        assert sorted(i for batch in batches for _, i, _ in batch) == list(range(len(SHAPES)))


def bucket_on_a_rank():
    return list(
        YoloBatchSampler(
            AspectRatioBatchSampler(SHAPES[:8] + SHAPES[9:13], 2, (640, 640)), None, False, (640, 640)
        )
    )


def test_two_ranks_take_the_same_bucket_and_different_images():
    mine, yours = on_ranks(2, bucket_on_a_rank)
    assert [batch[0][0] for batch in mine] == [batch[0][0] for batch in yours]
    assert sorted(i for batch in mine + yours for _, i, _ in batch) == list(range(12))
