"""Whatever moves the pixels must move the shapes alike. A picture shows a slanted bar, with a spot at each end."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from detector.boxes import hulls
from detector.data import Augmentation, Crops, TrainDataset
from detector.data.dataset import collate
from detector.data.samplers import StreamIndex
from detector.datasets import ImageStore, Index, Record
from detector.datasets.analysis.findings import survives_rotation, symmetry_findings
from detector.errors import SettingError
from detector.objects import Objects
from detector.polygons import Polygons
from detector.standalone import rotated_corners, rotated_hulls
from detector.tasks import Skeleton, task_named

SIZE, TASKS = (128, 160), ("rotated", "keypoints", "masks")
SKELETON = Skeleton.of(["red", "green"], flips=[0, 1])
EVERYTHING = Augmentation(
    mosaic_scale=(0.9, 1.6), degrees=180, mixup_prob=0, hsv_prob=0, vflip_prob=0.5, rot90_prob=0.5
)


def bars(task, angles=(0.3, -0.9, 1.2, 2.4)):
    pictures, records = {}, []
    for number, angle in enumerate(angles):
        box = np.array([[100, 80, 120, 44, angle]])
        ends = box[:, :2] + [[-40], [40]] * np.array([np.cos(angle), np.sin(angle)])
        [bar] = Polygons.of_corners(corners := rotated_corners(box)).rasterize(160, 200)
        picture = np.full((160, 200, 3), 114, np.uint8)
        picture[bar] = 255, 0, 0
        for end, colour in zip(ends.astype(int).tolist(), [(255, 0, 255), (255, 255, 0)], strict=True):
            cv2.circle(picture, end, 8, colour, -1)
        pictures[str(number)] = picture
        points = np.c_[ends, [2, 2]][None]
        records.append(
            Record(str(number), (160, 200), rotated_hulls(box), [0], outlines=[corners], keypoints=points)
        )
    index = replace(Index.from_records(["bar"], records, skeleton=SKELETON), reader=pictures.__getitem__)
    return index.for_task(task_named(task, SKELETON))


def samples(task, transform=None, crops=None, count=24):
    dataset = TrainDataset(ImageStore(bars(task), (256, 320)), SIZE, EVERYTHING, transform, crops=crops)
    return [dataset[SIZE, StreamIndex.at(place % 4, 0, place), place % 3 > 0] for place in range(count)]


def warp(sample, rng):
    """A mirror and a shift, as a user would write them."""
    image = np.full_like(sample.image, 114)
    image[20:] = sample.image[:-20, ::-1]
    return sample.replace(image=image, points=sample.points * (-1, 1) + (SIZE[1], 20))


WAYS = {"built in": {}, "crops": {"crops": Crops(SIZE, (160, 192))}, "custom": {"transform": warp}}


def painted(sample):
    return sample.image[..., 0] > 184


@pytest.mark.parametrize("way", WAYS)
def test_masks_cover_their_pixels_and_give_the_boxes(way):
    for sample in samples("masks", **WAYS[way]):
        assert (sample.shapes.rasterize(*SIZE).any(axis=0) != painted(sample)).mean() < 0.012
        np.testing.assert_allclose(sample.boxes, sample.shapes.bounds(), atol=1e-3)


@pytest.mark.parametrize("way", WAYS)
def test_rotated_boxes_fit_their_pixels(way):
    covered = extra = total = 0
    for sample in samples("rotated", **WAYS[way]):
        inside, bar = (
            Polygons.of_corners(rotated_corners(sample.shapes)).rasterize(*SIZE).any(axis=0),
            painted(sample),
        )
        covered, extra, total = (
            covered + (inside & bar).sum(),
            extra + (inside & ~bar).sum(),
            total + bar.sum(),
        )
    assert covered > 0.96 * total
    assert extra < 0.16 * total  # Where a border cuts a bar aslant, its box has an empty corner.


@pytest.mark.parametrize("way", WAYS)
def test_labelled_keypoints_lie_on_their_spots(way):
    hits = [
        sample.image[min(int(y), SIZE[0] - 1), min(int(x), SIZE[1] - 1), 2 - point] > 150
        for sample in samples("keypoints", **WAYS[way])
        for points in sample.shapes
        for point, (x, y, visibility) in enumerate(points)
        if visibility
    ]
    assert len(hits) > 12
    assert all(hits)


@pytest.mark.parametrize("task", TASKS)
def test_a_transform_may_drop_objects_and_their_shapes_go_with_them(task):
    def last_only(sample, rng):
        return sample.replace(boxes=sample.boxes[-1:], labels=sample.labels[-1:])

    for whole, rest in zip(samples(task), samples(task, last_only), strict=True):
        np.testing.assert_allclose(rest.points[4:], whole.task.points(whole.shapes[-1:])[0], atol=1e-3)


def write_into_targets(sample, rng):
    sample.targets[:, 1] -= 3
    return sample


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "transform", [lambda sample, rng: sample.replace(boxes=sample.boxes / 2), write_into_targets]
)
def test_a_transform_that_moves_only_the_boxes_is_refused(task, transform):
    with pytest.raises(SettingError, match=r"sample\.points"):
        samples(task, transform)


@pytest.mark.parametrize(("task", "columns"), [("rotated", (5,)), ("keypoints", (2, 3)), ("masks", (32, 32))])
def test_a_batch_pads_the_shapes_as_it_does_the_boxes(task, columns):
    some = samples(task, count=3)
    batch = collate([*some, some[0].replace(boxes=[], labels=[])])
    assert batch.shapes.shape == (*batch.targets.shape[:2], *columns)
    assert not batch.shapes[-1].any()


def settings_for(index):
    return {name: value for finding in symmetry_findings([index]) for name, value in finding.settings.items()}


def test_rotated_boxes_at_all_angles_get_free_rotation_and_those_near_the_axes_do_not():
    assert settings_for(bars("rotated", np.linspace(0, 3, 40)))["degrees"] == 180
    assert "degrees" not in settings_for(bars("rotated", np.linspace(-0.2, 0.2, 40)))


def test_free_rotation_needs_masks_on_nearly_all_objects():
    index = bars("masks")
    assert survives_rotation(index)
    assert not survives_rotation(
        replace(index, outlines=Polygons.join([index.outlines[:2], Polygons.none(2)]))
    )
    assert not survives_rotation(bars("boxes"))


def test_at_all_angles_classes_that_mirror_each_other_forbid_both_flips():
    index = bars("rotated", np.linspace(0, 3, 40))
    settings = settings_for(replace(index, classes=("turn_left", "turn_right"), labels=np.arange(40) % 2))
    assert settings["flip_prob"] == 0
    assert "vflip_prob" not in settings


@pytest.mark.parametrize("task", TASKS)
def test_a_transform_may_leave_the_points_where_they_are(task):
    unmoved = samples(task, lambda sample, rng: sample.replace(points=sample.points), count=60)
    for before, after in zip(samples(task, count=60), unmoved, strict=True):
        np.testing.assert_allclose(after.boxes, before.boxes, atol=0.01)


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize(
    ("rings", "box"),
    [
        ([[(-9, -9), (5, -9), (5, -5), (-5, -5), (-5, 4), (3, 4), (3, 6), (-9, 6)]], (0, 4, 3, 6)),
        ([[(-9, -9), (5, -9), (5, 6), (-9, 6)]], (0, 0, 5, 6)),
        ([[(0, 0), (15, 3), (15, 6)]], (0, 0, 10, 4)),
        ([[(-9, -9), (19, -9), (19, 19), (-9, 19)], [(-5, -5), (-5, 15), (8, 15), (8, -5)]], (8, 0, 10, 10)),
        ([[(-9, -9), (19, -9), (19, 19), (-9, 19)], [(-5, -5), (-5, 15), (15, 15), (15, -5)]], None),
    ],
    ids=["around a corner", "over a corner", "from a corner", "a hole over two corners", "a hole over all"],
)
def test_a_cut_mask_has_the_box_of_what_is_left(rings, box, turns):
    shapes, turn = Polygons.pack([rings]), np.linalg.matrix_power([[0, 1, 0], [-1, 0, 10], [0, 0, 1]], turns)
    whole = Objects(shapes.bounds(), np.zeros(1, int), shapes=shapes, task=task_named("masks"))
    [left] = whole.moved(turn).clipped(np.array([0, 0, 10, 10])).boxes
    np.testing.assert_allclose(left, hulls(np.array(box), turn) if box else 0, atol=1e-6)
