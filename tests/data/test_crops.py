import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.data import Augmentation, TrainDataset
from detector.data.crops import Crops
from detector.data.samplers import StreamIndex
from detector.datasets import Index, Record
from detector.datasets.images.store import ImageStore

SIZE, FRAME = (64, 64), (384, 640)
PLAIN = Augmentation(mosaic_prob=0, hsv_prob=0, flip_prob=0)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """Large black frames with 12-pixel squares far apart: nine blue ones, and one that is green."""
    folder, rng, records = tmp_path_factory.mktemp("frames"), np.random.default_rng(0), []
    for number in range(4):
        image, labels = np.zeros((*FRAME, 3), np.uint8), rng.permutation([1] + [0] * 9).tolist()
        boxes = [(x, y, x + 12, y + 12) for x in range(0, 640, 157) for y in (3 * number, 300)]
        for (x1, y1, x2, y2), label in zip(boxes, labels, strict=True):
            image[y1:y2, x1:x2, label] = 255
        cv2.imwrite(str(path := folder / f"{number}.png"), image)
        records.append(Record(path, FRAME, boxes, labels))
    return ImageStore(Index.from_records(["common", "rare"], records), FRAME)


def sample_of(store, augmentation, crops, position, size=SIZE, mosaic=True):
    dataset = TrainDataset(store, SIZE, augmentation, crops=crops)
    return dataset[size, StreamIndex.at(position % 4, 0, position), mosaic]


@given(st.sampled_from([0, 1]), st.sampled_from([0, 1]), st.sampled_from([0, 1]), st.integers(0, 10**6))
def test_the_boxes_of_a_crop_are_where_its_objects_are(frames, mosaic, mixup, turn, position):
    augmentation = Augmentation(
        mosaic_prob=mosaic,
        mosaic_scale=(0.5, 1.5),
        degrees=0,
        shear=0,
        mixup_prob=mixup,
        hsv_prob=0,
        rot90_prob=turn,
        min_visibility=0,
    )
    sample = sample_of(frames, augmentation, Crops(SIZE, FRAME), position, (64, 96))
    colours = sample.image[..., :2].astype(int) - sample.image[..., 2:]
    for (x1, y1, x2, y2), label in zip(sample.boxes, sample.targets[:, 0].astype(int), strict=True):
        assert colours[int((y1 + y2) / 2), int((x1 + x2) / 2), label] > 30
    for (x1, y1, x2, y2), label in zip(sample.boxes, sample.targets[:, 0].astype(int), strict=True):
        colours[max(int(y1) - 1, 0) : int(y2) + 2, max(int(x1) - 1, 0) : int(x2) + 2, label] = 0
    assert not cv2.erode((colours > 60).astype(np.uint8), np.ones((3, 3)), borderValue=0).any()


@pytest.mark.parametrize(
    ("crops", "size", "side"),
    [
        pytest.param(Crops(SIZE, FRAME), SIZE, 12, id="whole"),
        pytest.param(Crops(SIZE, (192, 320)), SIZE, 6, id="halved"),
        pytest.param(Crops(SIZE, (96, 96), test_tile=128), SIZE, 9, id="tiled"),
        pytest.param(Crops(SIZE, FRAME), (96, 96), 18, id="multiscale"),
        pytest.param(Crops(SIZE, FRAME), (32, 64), 12, id="bucket"),
    ],
)
def test_the_final_phase_shows_objects_as_large_as_evaluation_does(frames, crops, size, side):
    samples = [
        sample_of(frames, Augmentation(), crops, position, size, mosaic=False) for position in range(20)
    ]
    assert np.median(np.concatenate([sample.targets[:, 3:] for sample in samples])) == pytest.approx(side)


def test_crops_favour_objects_and_rare_ones_above_all_but_keep_some_background(frames):
    labels = [sample_of(frames, PLAIN, Crops(SIZE, FRAME), i).targets[:, 0].tolist() for i in range(400)]
    empty, common, rare = (labels.count(each) / 400 for each in ([], [0], [1]))
    assert 0.1 < empty < 0.25
    assert min(common, rare) > 0.33
