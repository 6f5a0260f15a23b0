from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.data import Augmentation, TrainDataset
from detector.data.augment import plan_sample
from detector.data.dataset import EvalDataset
from detector.data.render import compose, resample
from detector.data.samplers import StreamIndex
from detector.datasets import Index, Record
from detector.datasets.images.store import ImageStore
from detector.errors import DataError

NOTHING = Augmentation(mosaic_prob=0, hsv_prob=0, flip_prob=0)


def sample_of(store, augmentation, position, size=(128, 160), mosaic=True):
    index = StreamIndex.at(position % len(store.index), 0, position)
    return TrainDataset(store, size, augmentation)[size, index, mosaic]


def render(plan, read):
    return compose(plan, [resample(tile, *read(tile.index), plan.size) for tile in plan.all_tiles])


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
    vflip_prob=st.sampled_from([0, 0.5]),
    rot90_prob=st.sampled_from([0, 1]),
)
sizes = st.sampled_from([(128, 128), (96, 192), (160, 96)])


@settings(max_examples=300)
@given(augmentations, sizes, st.integers(0, 10**6))
def test_every_objects_pixels_lie_in_a_box_of_its_class(blocks, augmentation, size, position):
    sample = sample_of(blocks, augmentation, position, size)
    assert sample.image.shape == (*size, 3)
    assert sample.image.dtype == np.uint8
    boxes = sample.boxes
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
    for label, (x1, y1, x2, y2) in zip(sample.targets[:, 0], sample.boxes, strict=True):
        inside = sample.image[int(y1) + 4 : max(int(y2) - 3, 0), int(x1) + 4 : max(int(x2) - 3, 0)]
        assert (inside[..., int(label)] > 120).all()


def test_a_rotated_box_is_tight_to_within_a_pixel_or_so(blocks):
    turning = Augmentation(
        mosaic_scale=(0.4, 0.4), mosaic_pivot="centre", translate=0, degrees=10, mixup_prob=0, hsv_prob=0
    )
    slack = []
    for position in range(40):
        sample = sample_of(blocks, turning, position, (320, 320))
        thick = sample.targets[:, 3:].min(axis=1) > 12  # Resampling fades a sliver at a mosaic's edge.
        for label, (x1, y1, x2, y2) in zip(
            sample.labels[thick], sample.boxes[thick].round().astype(int), strict=True
        ):
            ys, xs = np.nonzero(pixels_of(sample.image[y1:y2, x1:x2], label, 60))
            slack.append(max(xs.min(), ys.min(), x2 - x1 - 1 - xs.max(), y2 - y1 - 1 - ys.max()))
    assert len(slack) > 250
    assert np.mean(np.array(slack) <= 1) > 0.95
    assert max(slack) <= 3


@pytest.mark.parametrize("image", range(8))
def test_an_unaugmented_sample_is_what_evaluation_sees(blocks, image):
    evaluated = EvalDataset(blocks, (128, 160))[None, image, False].image
    assert np.array_equal(sample_of(blocks, NOTHING, image).image, evaluated)
    assert np.array_equal(sample_of(blocks, replace(NOTHING, flip_prob=1), image).image, evaluated[:, ::-1])
    closed = sample_of(blocks, replace(NOTHING, mosaic_prob=1), image, mosaic=False)
    assert np.array_equal(closed.image, evaluated)


def assert_alike(sample, image, boxes):
    """Resampling in another direction rounds differently, which a shift of hue can magnify."""
    assert np.mean(np.abs(sample.image.astype(int) - image) > 8) < 0.002
    assert sample.boxes == pytest.approx(boxes, abs=1e-3)


@pytest.mark.parametrize("mosaic", [False, True])
def test_a_vertical_flip_turns_the_same_sample_upside_down(blocks, mosaic):
    for position in range(16):
        plain, flipped = (
            sample_of(blocks, Augmentation(vflip_prob=p), position, mosaic=mosaic) for p in (0, 1)
        )
        assert_alike(flipped, plain.image[::-1], abs(plain.boxes[:, [0, 3, 2, 1]] - (0, 128, 0, 128)))


@pytest.mark.parametrize("mosaic", [False, True])
@pytest.mark.parametrize("size", [(128, 128), (96, 160)])
def test_a_quarter_turn_is_the_same_sample_turned_whole(blocks, size, mosaic):
    seen = Counter()
    for position in range(24):
        turned = sample_of(blocks, Augmentation(rot90_prob=1), position, size, mosaic)
        candidates = {}
        for turns in (1, 2, 3):
            plain = sample_of(blocks, Augmentation(), position, size[::-1] if turns % 2 else size, mosaic)
            image, (x1, y1, x2, y2) = plain.image, plain.boxes.T
            for _ in range(turns):
                width = image.shape[1]
                image, x1, y1, x2, y2 = np.rot90(image), y1, width - x2, y2, width - x1
            candidates[turns] = image, np.column_stack([x1, y1, x2, y2])
        turns = min(candidates, key=lambda k: np.abs(candidates[k][0] - turned.image.astype(int)).mean())
        assert_alike(turned, *candidates[turns])
        seen[turns] += 1
    assert min(seen[turns] for turns in (1, 2, 3)) >= 3


def plans_of(blocks, count=200, **settings):
    augmentation = Augmentation(**settings)
    return [
        plan_sample(blocks.index, 0, (64, 64), True, augmentation, np.random.default_rng(i))
        for i in range(count)
    ]


def test_blur_and_noise_follow_their_probabilities_and_change_no_other_draw(blocks):
    plain, blurred = plans_of(blocks, vflip_prob=0.5), plans_of(blocks, vflip_prob=0.5, blur_prob=0.25)
    both = plans_of(blocks, vflip_prob=0.5, blur_prob=0.25, noise_prob=0.75)
    assert not any(plan.blur_sigma or plan.noise_std for plan in plain)
    assert np.mean([plan.blur_sigma > 0 for plan in both]) == pytest.approx(0.25, abs=0.08)
    assert np.mean([plan.noise_std > 0 for plan in both]) == pytest.approx(0.75, abs=0.08)
    assert [plan.blur_sigma for plan in blurred] == [plan.blur_sigma for plan in both]
    assert [(p.hsv, p.objects.boxes.tolist()) for p in plain] == [
        (p.hsv, p.objects.boxes.tolist()) for p in both
    ]


def test_blur_softens_edges_and_noise_is_new_for_each_sample_and_never_wraps(blocks):
    plain = sample_of(blocks, NOTHING, 2).image.astype(int)
    blurred = sample_of(blocks, replace(NOTHING, blur_prob=1), 2).image.astype(int)
    assert np.square(np.diff(blurred, axis=1)).sum() < 0.9 * np.square(np.diff(plain, axis=1)).sum()
    assert blurred.mean() == pytest.approx(plain.mean(), abs=0.5)

    noisy = replace(NOTHING, noise_prob=1)
    once, again, later = (sample_of(blocks, noisy, position).image - plain for position in (2, 2, 10))
    assert np.array_equal(once, again)
    grey = plain == 114
    assert abs(once[grey].mean()) < 0.5
    assert 1.9 < once[grey].std() < 15.5
    assert abs(np.corrcoef(once[grey], later[grey])[0, 1]) < 0.05
    assert np.abs(once).max() < 100


def test_hsv_strength_bounds_each_shift(blocks):
    shifts = np.array([plan.hsv for plan in plans_of(blocks, hsv_strength=(40, 0, 100))])
    assert shifts.max(axis=0) == pytest.approx([38, 0, 95], rel=0.06)
    assert shifts.min(axis=0) == pytest.approx([-38, 0, -95], rel=0.06)


def test_the_images_that_are_read_are_those_that_show():
    """Image i is solid in its own colour. A tile may show so little that no pixel has its pure colour."""
    index = Index.from_records(["a"], [Record(str(i), (48, 64)) for i in range(100)])
    plain = Augmentation(mixup_prob=0, hsv_prob=0)
    read, shown = [], []

    def solid(i):
        read.append(i)
        return np.full((48, 64, 3), (i, 255, 0), np.uint8), (48, 64)

    for seed in range(100):
        image = render(plan_sample(index, 0, (64, 64), True, plain, np.random.default_rng(seed)), solid)
        shown += set(image[(image[..., 1] == 255) & (image[..., 2] == 0), 0].tolist())
    assert len(read) < 300  # Of 400 in the mosaics.
    assert sum((Counter(read) - Counter(shown)).values()) < 0.1 * len(read)


def test_as_many_tiles_show_as_in_yolox():
    square = Index.from_records(
        ["a"], [Record("x", (480, 640)), Record("y", (640, 480)), Record("z", (427, 640))]
    )
    plans = [
        plan_sample(square, i % 3, (640, 640), True, Augmentation(), np.random.default_rng(i))
        for i in range(1500)
    ]
    assert np.mean([len(plan.tiles) for plan in plans]) == pytest.approx(2.4, abs=0.15)
    assert all(len(plan.blended) == 1 for plan in plans)


@pytest.mark.parametrize(
    "shift", [(5, 30, -30), (-5, -30, 30), (0, 7, 0), (75, 0, 0), (90, 0, 0), (-170, 9, 0)]
)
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


@pytest.mark.parametrize(
    ("augmentation", "count", "means"),
    [
        (Augmentation(), 281, [0.9751, 85.4299, 53.1729, 32.034, 18.6854]),
        (
            Augmentation(mosaic_prob=0.5, mosaic_pivot="centre", min_visibility=0.3, hsv_prob=0.5),
            208,
            [1.0433, 80.3893, 56.4781, 37.5443, 20.6429],
        ),
        (Augmentation(mosaic_prob=0), 105, [1.0, 81.0992, 50.6668, 44.3823, 21.5325]),
        (Augmentation(degrees=0, shear=0, mixup_prob=0.5), 216, [0.9537, 85.7905, 56.9236, 27.0402, 15.1376]),
    ],
)
def test_seeded_boxes_are_those_that_stored_runs_were_trained_on(blocks, augmentation, count, means):
    """The figures were recorded from the first release. A changed draw would change a resumed run's batches."""
    targets = np.concatenate([sample_of(blocks, augmentation, position).targets for position in range(40)])
    assert len(targets) == count
    assert targets.mean(axis=0, dtype=float) == pytest.approx(means, abs=1e-3)


def test_seeded_colour_shifts_are_those_that_stored_runs_were_trained_on(blocks):
    plans = (
        plan_sample(blocks.index, 0, (64, 64), False, Augmentation(), np.random.default_rng(i))
        for i in range(4)
    )
    assert [list(plan.hsv) for plan in plans] == [[0, -27, -29], [0, 0, 26], [0, 18, -24], [0, 0, 0]]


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
    assert once.files == (str(blocks.index.path(1)),)
    assert len(once.targets) == 1
    assert "cut.png" in once.unreadable[0]
    with pytest.raises(DataError, match=r"cut\.png"):
        sample_of(ImageStore(store.index.select([0]), (64, 64)), NOTHING, 0)
    with pytest.raises(DataError, match=r"cut\.png"):
        EvalDataset(store, (64, 64))[None, 0, False]


CENTRED = Augmentation(0.5, mosaic_pivot="centre", min_visibility=0.2, degrees=0, shear=0, mixup_prob=0)


@pytest.mark.parametrize(
    ("augmentation", "boxes", "mean_target", "mean_colour"),
    [
        (Augmentation(), 281, [0.9751, 85.4299, 53.1729, 32.034, 18.6854], [60.46, 59.41, 59.47]),
        (CENTRED, 147, [1.0408, 82.3717, 58.6666, 33.3474, 18.0485], [39.6, 38.49, 39.47]),
    ],
)
def test_stored_runs_keep_the_samples_of_the_first_release(
    blocks, augmentation, boxes, mean_target, mean_colour
):
    samples = [sample_of(blocks, augmentation, position) for position in range(40)]
    targets = np.concatenate([sample.targets for sample in samples])
    assert len(targets) == boxes
    assert targets.mean(0, dtype=float) == pytest.approx(mean_target, abs=1e-4)
    # OpenCV's versions round differently.
    assert np.mean([sample.image for sample in samples], (0, 1, 2)) == pytest.approx(mean_colour, abs=0.3)


@pytest.mark.parametrize(
    ("settings", "mirrors"),
    [
        ({"flip_prob": 0}, False),
        ({"flip_prob": 1e-9}, True),
        ({"flip_prob": 0, "mixup_flip_prob": 0.5}, True),
    ],
)
def test_without_flips_no_image_is_mirrored(settings, mirrors):
    index = Index.from_records(["a"], [Record("x", (64, 64), [(8, 8, 40, 40)], [0])] * 4)
    aug = Augmentation(**settings)
    plans = [plan_sample(index, 0, (64, 64), True, aug, np.random.default_rng(seed)) for seed in range(20)]
    tiles = [tile for plan in plans for tile in (*plan.tiles, *plan.blended)]
    assert any(np.linalg.det(tile.matrix) < 0 for tile in tiles) == mirrors
