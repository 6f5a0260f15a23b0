from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.data import Augmentation, TrainDataset
from detector.data.augment import plan_sample
from detector.data.dataset import EvalDataset
from detector.data.render import render
from detector.data.samplers import StreamIndex
from detector.datasets import Index, Record
from detector.datasets.images.store import ImageStore
from detector.errors import DataError

NOTHING = Augmentation(mosaic_prob=0, hsv_prob=0, flip_prob=0)


def sample_of(store, augmentation, position, size=(128, 160), mosaic=True):
    index = StreamIndex.at(position % len(store.index), 0, position)
    return TrainDataset(store, size, augmentation)[size, index, mosaic]


def corners(targets):
    return np.hstack([targets[:, 1:3] - targets[:, 3:] / 2, targets[:, 1:3] + targets[:, 3:] / 2])


def pixels_of(image, label, margin):
    """Where this class's channel stands out, which survives blending, grey padding and colour shifts."""
    image = image.astype(int)
    return image[..., label] - np.delete(image, label, axis=2).min(axis=2) > margin


augmentations = st.builds(
    Augmentation,
    mosaic_prob=st.sampled_from([0, 1, 1, 1]),
    mosaic_scale=st.sampled_from([(0.3, 2.0), (1.0, 1.0)]),
    mosaic_pivot=st.sampled_from(["corner", "centre"]),
    degrees=st.sampled_from([0, 10, 180]),
    shear=st.sampled_from([0, 10]),
    mixup_prob=st.sampled_from([0, 1]),
)
sizes = st.sampled_from([(128, 128), (96, 192), (160, 96)])


@settings(max_examples=300)
@given(augmentations, sizes, st.integers(0, 10**6))
def test_every_objects_pixels_lie_in_a_box_of_its_class(blocks, augmentation, size, position):
    sample = sample_of(blocks, augmentation, position, size)
    assert (sample.image.shape, sample.image.dtype) == ((*size, 3), np.uint8)
    boxes = corners(sample.targets)
    assert (boxes > -1e-3).all()
    assert (boxes[:, 2:] < np.array(size[::-1]) + 1e-3).all()
    assert (sample.targets[:, 3:] > 1).all()
    for label in range(3):
        unlabelled = pixels_of(sample.image, label, 90).astype(np.uint8)
        for x1, y1, x2, y2 in boxes[sample.targets[:, 0] == label]:
            unlabelled[max(int(y1) - 1, 0) : int(y2) + 2, max(int(x1) - 1, 0) : int(x2) + 2] = 0
        # All that may remain are slivers, whose boxes of a pixel or less are dropped.
        assert not cv2.erode(unlabelled, np.ones((3, 3)), borderValue=0).any()


@settings(max_examples=300)
@given(augmentations, sizes, st.integers(0, 10**6))
def test_without_rotation_every_box_is_filled_by_its_object(blocks, augmentation, size, position):
    sample = sample_of(blocks, replace(augmentation, degrees=0, shear=0, hsv_prob=0), position, size)
    for label, (x1, y1, x2, y2) in zip(sample.targets[:, 0], corners(sample.targets), strict=True):
        inside = sample.image[int(y1) + 4 : max(int(y2) - 3, 0), int(x1) + 4 : max(int(x2) - 3, 0)]
        assert (inside[..., int(label)] > 120).all()


@given(st.integers(0, 10**6))
def test_a_rotated_box_is_tight_to_within_a_pixel_or_so(blocks, position):
    turning = Augmentation(
        mosaic_scale=(0.4, 0.4), mosaic_pivot="centre", translate=0, degrees=10, mixup_prob=0, hsv_prob=0
    )
    sample = sample_of(blocks, turning, position, (320, 320))
    for label in set(sample.targets[:, 0].astype(int)):
        # Opened, to leave out slivers at a mosaic's edge, whose boxes of a pixel or less are dropped.
        mask = pixels_of(sample.image, label, 60).astype(np.uint8)
        ys, xs = np.nonzero(cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((3, 3))))
        boxes = corners(sample.targets[sample.targets[:, 0] == label])
        if sample.targets[:, 3:].min() > 12:
            around_all = [*boxes[:, :2].min(0), *boxes[:, 2:].max(0)]
            assert around_all == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=3)


@pytest.mark.parametrize("image", range(8))
def test_an_unaugmented_sample_is_what_evaluation_sees(blocks, image):
    evaluated = EvalDataset(blocks, (128, 160))[None, image, False].image
    assert np.array_equal(sample_of(blocks, NOTHING, image).image, evaluated)
    assert np.array_equal(sample_of(blocks, replace(NOTHING, flip_prob=1), image).image, evaluated[:, ::-1])
    closed = sample_of(blocks, replace(NOTHING, mosaic_prob=1), image, mosaic=False)
    assert np.array_equal(closed.image, evaluated)


def test_only_tiles_that_show_are_read_and_as_many_show_as_in_the_reference(blocks):
    square = Index.from_records(
        ["a"], [Record("x", (480, 640)), Record("y", (640, 480)), Record("z", (427, 640))]
    )
    plans = [
        plan_sample(square, i % 3, (640, 640), True, Augmentation(), np.random.default_rng(i))
        for i in range(1500)
    ]
    assert np.mean([len(plan.tiles) for plan in plans]) == pytest.approx(2.4, abs=0.15)
    assert all(len(plan.blended) == 1 for plan in plans)


@pytest.mark.parametrize("shift", [(5, 30, -30), (-5, -30, 30), (0, 7, 0)])
def test_hue_wraps_and_the_other_channels_saturate(blocks, shift):
    plan = plan_sample(blocks.index, 2, (64, 64), False, NOTHING, np.random.default_rng(0))
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV) + np.array(shift)
    hsv[..., 0] %= 180
    expected = cv2.cvtColor(hsv.clip(0, 255).astype(np.uint8), cv2.COLOR_HSV2BGR)
    errors = np.abs(render(replace(plan, hsv=shift), lambda _: (image, (64, 64))) - expected.astype(int))
    assert errors.mean() < 0.2
    assert errors.max() <= 9  # One step of hue, where rounding falls the other way.


@given(st.integers(0, 10**6))
def test_tiles_meet_without_a_seam(blocks, seed):
    covering = Augmentation(mosaic_pivot="centre", mosaic_scale=(3, 3), degrees=30, mixup_prob=0, hsv_prob=0)
    plan = plan_sample(blocks.index.select([2]), 0, (64, 64), True, covering, np.random.default_rng(seed))
    image = render(plan, lambda _: (np.full((64, 64, 3), 200, np.uint8), (64, 64)))
    assert image.max() <= 203  # OpenCV 4 rounds positions to 1/32 of a pixel.
    assert (image[8:-8, 8:-8] < 190).mean() < 0.1


def test_mostly_hidden_boxes_can_be_left_out(blocks):
    counts = [
        sum(len(sample_of(blocks, Augmentation(min_visibility=share), i).targets) for i in range(30))
        for share in (0, 0.5, 0.99)
    ]
    assert counts[0] > counts[1] > counts[2] > 0


def test_a_crowded_image_keeps_every_box(blocks):
    boxes = [(x * 16, y * 15, x * 16 + 12, y * 15 + 12) for x in range(50) for y in range(40)]
    index = Index.from_records(["a"], [Record(blocks.index.path(4), (600, 800), boxes, 0)])
    assert len(sample_of(ImageStore(index, (192, 192)), NOTHING, 0, (192, 192)).targets) == 2000


def test_a_damaged_image_is_replaced_the_same_way_every_time(blocks, tmp_path):
    (tmp_path / "cut.png").write_bytes(blocks.index.path(0).read_bytes()[:100])
    records = [
        Record(tmp_path / "cut.png", (90, 120)),
        Record(blocks.index.path(1), (120, 90), [(0, 0, 50, 50)], 0),
    ]
    store = ImageStore(Index.from_records(["a"], records), (128, 160))
    once, again = (sample_of(store, NOTHING, 0) for _ in range(2))
    assert np.array_equal(once.image, again.image)
    assert (once.files, len(once.targets)) == ((str(blocks.index.path(1)),), 1)
    assert "cut.png" in once.unreadable[0]
    with pytest.raises(DataError, match=r"cut\.png"):
        sample_of(ImageStore(store.index.select([0]), (64, 64)), NOTHING, 0)
    with pytest.raises(DataError, match=r"cut\.png"):
        EvalDataset(store, (64, 64))[None, 0, False]
