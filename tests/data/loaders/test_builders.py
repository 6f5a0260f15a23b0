from itertools import islice

import pytest
import torch
import torch.distributed as dist

from detector.data import (
    create_image_text_dataloaders,
    create_length_grouped_video_text_dataloader,
    create_mixed_dataloaders,
)
from detector.errors import DataError, SettingError
from tests.processes import on_ranks

SIZES = [(16, 16), (12, 20), (20, 12)]
SHAPES = [(16, 16), (30, 31), (12, 20), (25, 40), (50, 28), (20, 12)] * 2
LENGTHS = [2, 3, 5, 9] * 3


class Items:
    """A plain dataset that counts its reads. Each picture is filled with its item's number."""

    def __init__(self, shapes, **told):
        self.shapes, self.reads = shapes, 0
        vars(self).update(told)

    def __len__(self):
        return len(self.shapes)

    def __getitem__(self, index):
        self.reads += 1
        picture = torch.full(self.shapes[index], index, dtype=torch.uint8)
        return {"id": int(index), "tokens": torch.arange(9), "picture": picture, "text": f"item {index}"}


def images(**told):
    return Items([(3, *shape) for shape in SHAPES], **told)


def one_epoch(loader):
    return list(islice(loader, len(loader)))


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


@pytest.mark.parametrize(("workers", "told"), [(0, {}), (1, {"image_sizes": SHAPES})])
def test_images_are_batched_at_the_size_nearest_in_shape_for_ever(workers, told):
    dataset = images(**told)
    loader = create_image_text_dataloaders(dataset, 2, workers, sizes=SIZES)
    assert dataset.reads == (0 if told else 12)
    first, second = one_epoch(loader), one_epoch(loader)
    assert sorted(ids(first)) == sorted(ids(second)) == list(range(12))
    assert ids(first) != ids(second)
    assert loader.epoch == 1
    for batch in first:
        for number, picture, text in zip(batch["id"].tolist(), batch["picture"], batch["text"], strict=True):
            assert torch.equal(picture, torch.full((3, *SIZES[number % 6 // 2]), number))
            assert text == f"item {number}"
    assert ids(one_epoch(create_image_text_dataloaders(dataset, 2, 0, True, 1, SIZES))) == ids(second)


def test_without_aspect_ratios_or_distribution_a_rank_gets_every_item_as_it_is():
    loader = create_image_text_dataloaders(Items([(3, 5, 7)] * 6), 2, 0, False, 0, SIZES, False, 2, 1)
    batches = one_epoch(loader)
    assert sorted(ids(batches)) == list(range(6))
    assert batches[0]["picture"].shape == (2, 3, 5, 7)


@pytest.mark.parametrize(
    ("shape", "told"),
    [
        (lambda frames: (3, frames, 4, 4), {}),
        (lambda frames: (frames, 8), {}),
        (lambda frames: (frames, 3, 4, 4), {"lengths": LENGTHS}),
        (lambda frames: (3, min(frames, 4), 4, 4), {"lengths": LENGTHS}),
    ],
)
def test_clips_are_batched_by_length_and_cut_to_the_limit(shape, told):
    loader = create_length_grouped_video_text_dataloader(Items([*map(shape, LENGTHS)], **told), 3, 0, 4)
    batches = one_epoch(loader)
    assert sorted(ids(batches)) == sorted(ids(one_epoch(loader))) == list(range(12))
    for batch in batches:
        assert {shape(min(LENGTHS[number], 4)) for number in ids([batch])} == {batch["picture"].shape[1:]}
        assert batch["tokens"].shape == (3, 9)


@pytest.mark.parametrize(
    ("world_size", "ratio", "mixed", "groups"),
    [
        (8, 0.25, True, [6, 2]),
        (4, 0.1, True, [3, 1]),
        (7, 0.5, True, [4, 3]),
        (1, 0.1, True, [1]),
        (4, 0.5, False, [4]),
    ],
)
def test_each_group_of_ranks_shares_one_whole_dataset(world_size, ratio, mixed, groups):
    shares = (
        ids(one_epoch(create_mixed_dataloaders(Items([(1,)] * 24), 2, 0, world_size, rank, 3, ratio, mixed)))
        for rank in range(world_size)
    )
    for ranks in groups:
        assert sorted(number for share in islice(shares, ranks) for number in share) == list(range(24))


def load_on_a_rank():
    clips = Items([(3, frames, 2, 2) for frames in (2, 5) * 6])
    loaders = (
        create_image_text_dataloaders(images(), 1, 0, sizes=SIZES[1:2] + SIZES[:1]),
        create_length_grouped_video_text_dataloader(clips, 2, 0, 4, use_distributed=True),
        create_mixed_dataloaders(Items([(1,)] * (4 if dist.get_rank() == 2 else 12)), 2, 0),
    )
    epochs = [one_epoch(loader) for loader in loaders]
    return [(ids(batches), [tuple(batch["picture"].shape) for batch in batches]) for batches in epochs]


def test_in_a_process_group_ranks_take_shares_of_one_shape_at_each_step():
    by_aspect, by_length, mixed = zip(*on_ranks(3, load_on_a_rank), strict=True)
    for shares in (by_aspect, by_length):
        assert {number for numbers, _ in shares for number in numbers} == set(range(12))
        assert all(len(numbers) < 6 and shapes == shares[0][1] for numbers, shapes in shares)
    assert sorted(mixed[0][0] + mixed[1][0]) == list(range(12))
    assert sorted(mixed[2][0]) == list(range(4))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: create_image_text_dataloaders([], 2, 0), "at least one item"),
        (lambda: create_image_text_dataloaders(["a.jpg"], 2, 0), "Give the dataset `image_sizes`"),
        (lambda: create_image_text_dataloaders(images(image_sizes=SIZES), 2, 0), "12 items and 3"),
        (lambda: create_image_text_dataloaders(images(), 2, 0, sizes=[512, 384]), "pairs"),
        (lambda: create_image_text_dataloaders(images(), 2, 0, sizes=[]), "pairs"),
        (lambda: create_length_grouped_video_text_dataloader(images(), 2, 0, 0), "max_frames"),
        (lambda: create_mixed_dataloaders(images(), 2, 0, 2, 2), "rank"),
        (lambda: create_mixed_dataloaders(images(), 2, 0, image_mix_ratio=10), "image_mix_ratio"),
        (lambda: create_mixed_dataloaders(images(), 0, 0), "batch_size"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((DataError, SettingError), match=message):
        build()
