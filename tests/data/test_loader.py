import random
from itertools import islice
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from detector.data import (
    AspectRatioBatchSampler,
    Augmentation,
    DataLoader,
    DataPrefetcher,
    Fetcher,
    InfiniteSampler,
    MetaLoader,
    TrainDataset,
    YoloBatchSampler,
    random_resize,
)
from detector.data.dataset import collate
from detector.datasets import ImageStore

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def loader_of(blocks, batch_size=4, rank=0, world_size=1, **options):
    sampler = InfiniteSampler(len(blocks.index), seed=1, rank=rank, world_size=world_size)
    return DataLoader(TrainDataset(blocks, (64, 64)), YoloBatchSampler(sampler, batch_size, False), **options)


def assert_same(batches, others):
    for batch, other in zip(batches, others, strict=True):
        assert all(map(torch.equal, (*batch, batch.counts), (*other, other.counts)))


@pytest.mark.parametrize("workers", [1, 2])
def test_batches_do_not_depend_on_the_workers(blocks, workers):
    assert_same(islice(loader_of(blocks), 8), islice(loader_of(blocks, num_workers=workers), 8))


def test_a_batch_is_uint8_with_padded_and_counted_labels(blocks):
    images, targets = batch = next(iter(loader_of(blocks)))
    assert images.shape == (4, 3, 64, 64)
    assert images.dtype == torch.uint8
    assert targets.dtype == torch.float32
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert targets.shape[1] == batch.counts.max()
    assert torch.equal((targets[..., 3] > 0).sum(1), batch.counts)


def test_a_global_batch_holds_the_same_samples_at_any_world_size(blocks):
    whole = list(islice(loader_of(blocks, 6), 3))
    for rank in range(3):
        for share, batch in zip(loader_of(blocks, 2, rank, 3), whole, strict=False):
            assert torch.equal(share.images, batch.images[rank::3])


def test_a_late_start_gives_the_same_batches(blocks):
    late = loader_of(blocks)
    late.batch_sampler.set_start_iter(5)
    assert_same(islice(late, 3), islice(loader_of(blocks), 5, 8))


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_switches_land_on_the_next_batch_and_lose_no_image(blocks, workers, prefetch):
    loader = loader_of(blocks, num_workers=workers)
    batches = iter(DataPrefetcher(loader, "cpu") if prefetch else loader)
    seen = [next(batches), next(batches)]
    assert loader.change_input_dim((32, 48), (2, 2)) == (64, 96)
    seen.append(next(batches))
    loader.close_mosaic()
    seen += [next(batches), next(batches)]

    indices = iter(loader.sampler)
    states = [(None, True), (None, True), ((64, 96), True), ((64, 96), False), ((64, 96), False)]
    expected = [
        collate([loader.dataset[dim, i, mosaic] for i in islice(indices, 4)]) for dim, mosaic in states
    ]
    assert_same(seen, expected)


class Echo(torch.utils.data.Dataset):
    def __getitem__(self, item):
        return item[1], item[0][0]


def test_a_switch_keeps_the_order_of_a_sampler_that_cannot_seek_even_at_its_end():
    loader = DataLoader(
        Echo(), YoloBatchSampler(torch.utils.data.RandomSampler(range(9)), 2, False, (32, 32)), num_workers=1
    )
    for _ in range(2):
        loader.change_input_dim(32, None)
        seen = []
        for step, (indices, heights) in enumerate(loader, 1):
            assert heights.unique().tolist() == [32 * step]
            seen += indices.tolist()
            loader.change_input_dim(32 * (step + 1), None)
        assert sorted(seen) == list(range(9))


def test_the_prefetcher_gives_pairs_and_then_nones():
    batches = [(torch.full((2, 3), i), torch.tensor([i]), "info", i) for i in range(2)]
    prefetcher = DataPrefetcher(batches)
    assert [prefetcher.next()[1].item() for _ in range(2)] == [0, 1]
    assert prefetcher.next() == prefetcher.next() == (None, None)
    assert [batch[2:] for batch in prefetcher] == [("info", 0), ("info", 1)]
    assert len(prefetcher) == 2
    assert DataPrefetcher([]).next() == (None, None)


def test_the_prefetcher_is_one_batch_ahead_and_moves_nested_tensors():
    class Pair(NamedTuple):
        tensor: torch.Tensor
        name: str

    source = iter([{"pairs": [Pair(torch.zeros(1), f"batch {i}")]} for i in range(3)])
    [pair] = next(iter(DataPrefetcher(source, "meta")))["pairs"]
    assert pair.tensor.device.type == "meta"
    assert pair.name == "batch 0"
    assert next(source)["pairs"][0].name == "batch 2"


@pytest.mark.cuda
def test_on_cuda_no_batch_is_overwritten_while_a_slow_step_reads_it():
    batches = [(torch.full((1 << 22,), float(i)), torch.tensor([i])) for i in range(30)]
    sums = []
    for images, _ in DataPrefetcher(batches, "cuda"):
        torch.cuda._sleep(20_000_000)
        sums.append(images.mean())
    assert torch.stack(sums).tolist() == list(range(30))


@pytest.mark.cuda
def test_on_cuda_our_batches_arrive_pinned_and_unchanged(blocks):
    loader = loader_of(blocks, num_workers=1, pin_memory=True)
    assert next(iter(loader)).images.is_pinned()
    for moved, batch in zip(DataPrefetcher(loader, "cuda"), islice(loader_of(blocks), 4), strict=False):
        assert moved.images.is_cuda
        assert torch.equal(moved.images.cpu(), batch.images)


def test_the_parts_compose_by_hand(blocks):
    halves = [ImageStore(blocks.index.select(part), (64, 64)) for part in (range(3), range(3, 8))]
    dataset = TrainDataset(halves, (64, 64), Augmentation(mosaic_prob=0))
    plain = torch.utils.data.DataLoader(dataset, batch_size=2, collate_fn=collate)
    assert [file for batch in plain for file in batch.files] == list(blocks.index.files)

    buckets = AspectRatioBatchSampler(blocks.index.sizes, 2, (64, 64), [(64, 128), (128, 64)])
    mix = Fetcher(MetaLoader({"plain": plain, "buckets": DataLoader(dataset, buckets)}), "cpu")
    seen = {(name, batch.images.shape[2:], batch.images.dtype) for name, batch in mix}
    sizes = [("plain", (64, 64)), ("buckets", (64, 128)), ("buckets", (128, 64))]
    assert seen == {(name, size, torch.float32) for name, size in sizes}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("attribute", ["input_dim", "new_input_dim", "input_dimension"])
def test_a_size_left_on_the_batch_sampler_reaches_the_next_batch(attribute, workers):
    sampler = YoloBatchSampler(InfiniteSampler(9, shuffle=False), 2, False, (32, 32))
    batches = iter(DataPrefetcher(DataLoader(Echo(), sampler, num_workers=workers), "cpu"))
    next(batches)
    setattr(sampler, attribute, (96, 64))
    seen = [[part.tolist() for part in next(batches)] for _ in range(2)]
    assert seen == [[[2, 3], [96, 96]], [[4, 5], [96, 96]]]
    assert sampler.input_dim == (96, 64)
    assert sampler.new_input_dim is None


def test_new_input_dim_waits_for_the_next_batch_of_torchs_loader():
    sampler = YoloBatchSampler(range(6), 2, False, (32, 32))
    batches = iter(torch.utils.data.DataLoader(Echo(), batch_sampler=sampler))
    next(batches)
    sampler.new_input_dim = [64, 64, 3]
    assert sampler.input_dim == (32, 32)
    assert [heights.tolist() for _, heights in batches] == [[64, 64]] * 2
    assert sampler.input_dim == (64, 64)


@pytest.mark.parametrize(("input_size", "held"), [(160, (160, 160)), ((160, 320), (160, 320))])
def test_random_resize_takes_any_object_that_states_its_sizes(input_size, held):
    exp = SimpleNamespace(max_epoch=30, input_size=input_size, random_size=(2, 4))
    loader = DataLoader(Echo(), YoloBatchSampler(InfiniteSampler(4), 2, False))
    batches, drawn = iter(loader), set()
    random.seed(0)
    for _ in range(20):
        drawn.add(size := random_resize(loader, exp, 20, 0, False))
        assert next(batches)[1].tolist() == [size[0]] * 2
    assert drawn == {(height, height * held[1] // held[0]) for height in (64, 96, 128)}
    assert random_resize(loader, exp, 21, 0, False) == held


def test_the_loader_tells_its_batch_size_and_workers(blocks):
    plain, buckets = loader_of(blocks, 3, num_workers=2), AspectRatioBatchSampler([(9, 9)], 5, (64, 64))
    assert plain.batch_size == 3
    assert plain.num_workers == 2
    assert DataLoader([], buckets).batch_size == 5
    assert DataLoader([], buckets).num_workers == 0


@pytest.mark.parametrize("items", [[{"image": torch.ones(3), "text": "a"}] * 4, [torch.ones(3)] * 4])
def test_the_prefetcher_returns_a_dict_or_a_lone_tensor_whole(items):
    loader = torch.utils.data.DataLoader(items, 2)
    prefetcher = DataPrefetcher(loader, "cpu")
    assert repr([prefetcher.next() for _ in range(4)]) == repr([*loader, None, None])
