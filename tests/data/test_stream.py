"""Mosaic and mixup partners that are shared among neighbours in the stream."""

import tracemalloc
from collections import Counter
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest

from detector import distributed
from detector.data import Augmentation, Crops, TrainDataset
from detector.data.samplers import StepPlan
from detector.data.stream import Bucketing, training_batches
from detector.datasets import ImageStore, Index, Record

SIZE = (64, 64)
PLAN = StepPlan(np.array([SIZE], np.int16), mosaic_steps=10**6)
CENTRED = Augmentation(mosaic_pivot="centre", mosaic_scale=(0.5, 1.0))


class Painter:
    """Stands for image files: it paints each in a colour of its own, always into one buffer, and counts the reads."""

    def __init__(self):
        self.reads, self._buffer = Counter(), np.empty((48, 64, 3), np.uint8)

    def __call__(self, name):
        self.reads[name] += 1
        self._buffer[:] = int(name), 255 - int(name), 0
        return self._buffer


def painted(images, labelled=range(256)):
    records = [
        Record(str(i), (48, 64), [(8, 8, 40, 40)] * (1 + i % 3) if i in labelled else [], 0) for i in images
    ]
    index = Index.from_records(["a"], records)
    return Index(**vars(index) | {"reader": Painter()})


def batches_of(indexes, batch_size, window, buckets="none", start=0):
    sampler = training_batches(
        {str(number): index for number, index in enumerate(indexes)},
        None,
        batch_size=batch_size,
        seed=3,
        plan=PLAN,
        bucketing=Bucketing(buckets, SIZE),
        rank_groups=False,
        window=window,
    )
    sampler.set_start_iter(start)
    return iter(sampler)


def dataset_of(indexes, augmentation=CENTRED):
    return TrainDataset([ImageStore(index, SIZE) for index in indexes], SIZE, augmentation)


def as_rank(monkeypatch, rank, world_size):
    """Give the samplers a rank. Nothing is communicated."""
    monkeypatch.setattr(distributed, "is_active", lambda: True)
    monkeypatch.setattr(distributed, "rank", lambda: rank)
    monkeypatch.setattr(distributed, "world_size", lambda: world_size)
    monkeypatch.setattr(distributed, "on_main", lambda work: work())


@pytest.mark.parametrize("window", [4, 8, 20])
@pytest.mark.parametrize(
    ("sizes", "buckets"), [([21], "none"), ([5], "none"), ([21], "boxes"), ([21, 9], "none")]
)
def test_a_sample_depends_on_neither_ranks_nor_what_was_rendered_before(monkeypatch, sizes, buckets, window):
    indexes = [painted(range(100 * source, 100 * source + size)) for source, size in enumerate(sizes)]
    dataset = dataset_of(indexes)
    whole = [
        [dataset[item] for item in batch] for batch in islice(batches_of(indexes, 8, window, buckets), 8)
    ]
    for rank, step in [(0, 3), (1, 7), (3, 5)]:
        as_rank(monkeypatch, rank, 4)
        items = next(batches_of(indexes, 2, window, buckets, start=step))
        for item, expected in zip(items, whole[step][rank::4], strict=True):
            sample = dataset_of(indexes)[item]
            assert np.array_equal(sample.image, expected.image)
            assert np.array_equal(sample.targets, expected.targets)


@pytest.mark.parametrize("buckets", ["none", "aspect"])
@pytest.mark.parametrize(
    ("global_batch", "ranks", "workers"), [(16, 1, 3), (32, 2, 2), (64, 4, 1), (4, 1, 1)]
)
def test_an_epoch_reads_each_image_once(monkeypatch, global_batch, ranks, workers, buckets):
    index = painted(range(128))
    for rank in range(ranks):
        as_rank(monkeypatch, rank, ranks)
        datasets = [dataset_of([index]) for _ in range(workers)]
        batches = batches_of([index], global_batch // ranks, 16, buckets)
        for step, items in enumerate(islice(batches, 128 // global_batch)):
            for item in items:
                datasets[step % workers][item]
    assert index.reader.reads == dict.fromkeys(map(str, range(128)), 1)


def test_decoded_images_are_forgotten_with_their_window():
    index = painted(range(32))
    dataset = dataset_of([index])
    for items in islice(batches_of([index], 8, 8), 8):
        for item in items:
            dataset[item]
    assert index.reader.reads.total() > 60  # Of 64 in two epochs.


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_holds_the_samples_that_its_items_give_alone(tmp_path, threads):
    records = [Record(tmp_path / f"{i}.png", (40 + i, 64), [(8, 8, 30, 30)], 0) for i in range(9)]
    for i, record in enumerate(records[2:]):  # The first two are missing.
        cv2.imwrite(
            str(record.path), np.random.default_rng(i).integers(256, size=(*record.size, 3), dtype=np.uint8)
        )
    indexes = [Index.from_records(["a"], records)]
    for items in islice(batches_of(indexes, 4, 8), 6):
        for item, sample in zip(items, dataset_of(indexes).samples(items, threads), strict=True):
            alone = dataset_of(indexes)[item]
            assert np.array_equal(sample.image, alone.image)
            assert np.array_equal(sample.targets, alone.targets)
            assert sample.unreadable == alone.unreadable


@pytest.mark.parametrize("window", [0, 8, 32])
@pytest.mark.parametrize("threads", [1, 8])
def test_large_frames_are_decoded_once_for_a_batch_and_held_within_the_budgets(
    tmp_path, monkeypatch, window, threads
):
    size, decodes = (1000, 1000), []
    frame = 3 * size[0] * size[1]
    monkeypatch.setattr("detector.data.dataset.WINDOW_BYTES", frame)
    monkeypatch.setattr("detector.datasets.images.threads.BUDGET", 4 * frame)
    monkeypatch.setattr(
        ImageStore, "_decode", lambda _, i: decodes.append(i) or np.zeros((*size, 3), np.uint8)
    )
    index = Index.from_records(["a"], [Record(f"{i}.jpg", size, [(8, 8, 40, 40)], 0) for i in range(32)])
    dataset = TrainDataset(ImageStore(index, size), SIZE, CENTRED, crops=Crops(SIZE, size))
    items = next(batches_of([index], 8, window))
    tracemalloc.start()
    try:
        dataset.samples(items, threads)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(decodes) == len(set(decodes)) >= 8
    assert peak < 4 * frame


def test_a_mosaic_has_four_different_images_and_all_are_partners_equally_often():
    index = painted(range(16))
    dataset = dataset_of([index], Augmentation(mosaic_pivot="centre", mosaic_scale=(0.3, 0.3), mixup_prob=0))
    mosaics = [dataset[item].files for items in islice(batches_of([index], 8, 8), 40) for item in items]
    assert {len(set(files)) for files in mosaics} == {4}
    partners = Counter(file for files in mosaics for file in files[1:])
    assert list(partners.values()) == pytest.approx([60] * 16, abs=24)


def test_mixup_finds_a_labelled_image_where_its_window_has_none():
    index = painted(range(32), labelled=range(8))
    dataset = dataset_of([index])
    blended = [dataset[item].files[-1] for items in islice(batches_of([index], 4, 4), 16) for item in items]
    assert np.mean([int(Path(file).name) < 8 for file in blended]) > 0.95
