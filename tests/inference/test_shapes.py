"""Rotated boxes, keypoints and masks through the search, against drawn truth."""

import tracemalloc
from dataclasses import dataclass, replace

import cv2
import numpy as np
import pytest

from detector.boxes import iou, to_centres
from detector.inference.backends import TorchBackend
from detector.polygons import Polygons
from detector.standalone import (
    PADDING,
    least_rectangle,
    letterbox,
    merge,
    postprocess,
    rotated_corners,
    rotated_hulls,
    rotated_iou,
)
from detector.tasks import Mask, Task
from tests.inference.samples import TASKS

H, V = "horizontal", "vertical"
SIZE = (240, 300)
BAR = [110, 90, 120, 24, 0.5]
LONG_BAR = [150, 120, 290, 16, 0.65]
NEIGHBOURS = [[140, 125, 110, 12, -0.8], [152, 137, 110, 12, -0.8]]
"""Their upright boxes have an IoU of 0.6."""
EVERY_TASK = pytest.mark.parametrize("task", TASKS)
AREA_TASKS = pytest.mark.parametrize("task", ["rotated", "masks"])


def pixels_of(bar, size=SIZE):
    return Polygons.of_corners(rotated_corners(np.array([bar], float))).rasterize(*size)[0]


def scene(*bars):
    """Each bar fills one colour channel."""
    image = np.zeros((*SIZE, 3), np.uint8)
    for channel, bar in enumerate(bars):
        image[pixels_of(bar), channel] = 255
    return image


def points_of(bar):
    """A bar's nose is at its upper end, and its ears are beside its centre, as left and right are seen."""
    width, height, angle = bar[2:]
    along = np.sign(angle) * np.array([np.cos(angle), np.sin(angle)])
    across = np.array([along[1], -along[0]]) * height / 2
    return np.array([-along * width / 2, -across, across]) + bar[:2]


@dataclass(frozen=True)
class FindsBars(TorchBackend):
    """Gives a network's outputs for the bar in each colour channel: two anchors each, which err in opposite ways."""

    task: Task = None
    error: float = 0.0
    labels: tuple[int, ...] = (0, 0, 0)
    sees_whole: bool = True
    """Whether it sees anything in an input with padding, which a square tile in a square input lacks."""
    angle: float | None = None
    """With this, a piece has its whole's angle, as training teaches it."""

    def rectangle(self, points):
        if self.angle is None:
            return least_rectangle(points)
        axes = cv2.getRotationMatrix2D((0, 0), np.degrees(self.angle), 1)[:, :2]
        along = points @ axes.T
        return [*(along.min(axis=0) + along.max(axis=0)) / 2 @ axes, *np.ptp(along, axis=0), self.angle]

    def detect(self, images, options):
        return [
            postprocess(self.outputs(each), options, self.task.geometry, each.shape[1:]) for each in images
        ]

    def outputs(self, image):
        rows, shapes, planes, is_padding = [], [], [], (image == PADDING).all(axis=0)
        shown = np.where(is_padding, 0, image).astype(np.float32)
        for channel, (plane, label) in enumerate(zip(shown, self.labels, strict=True)):
            points = np.argwhere(plane > 127)[:, ::-1] + 0.5
            is_seen = len(points) > 20 and (self.sees_whole or not is_padding.any())
            for error, score in ((self.error, 0.9), (-self.error, 0.89)):
                bar = np.add(self.rectangle(points), [error, 0, 0.5, 0.5, 0]) if is_seen else np.ones(5)
                box = rotated_hulls(bar[None])[0]
                if is_seen and self.task.name != "rotated":
                    box = np.hstack([points.min(axis=0) - 0.5, points.max(axis=0) + 0.5]) + [error, 0] * 2
                rows.append([*to_centres(box), is_seen * (score - channel / 10), *np.eye(3)[label]])
                turned = bar[[0, 1, 3, 2, 4]] + [0, 0, 0, 0, np.pi / 2]
                own = {
                    "rotated": bar if score == 0.9 else turned,
                    "keypoints": np.column_stack([points_of(bar), np.ones(3)]),
                    "masks": np.eye(6)[len(planes)],
                }
                shapes.append(own[self.task.name])
                soft = cv2.blur(np.roll(plane, round(error), axis=1), (1 + 4 * round(self.error), 1))
                planes.append(cv2.resize(soft, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) / 32 - 4)
        outputs = rows, shapes, planes
        return [np.array(each, np.float32) for each in outputs[: self.task.geometry.outputs]]


@pytest.fixture
def finder(small):
    def build(task, **behaviour):
        backend = FindsBars(small.backend.model, task=TASKS[task], **behaviour)
        model = replace(small, backend=backend, info=replace(small.info, task=TASKS[task]))
        return model.with_options(size=(256, 320), nms=0.65)

    return build


def errors(found, *bars, size=SIZE):
    """How far each detection is from its bar: 1 - IoU, or its worst point's distance as a share of the bar's length."""
    assert len(found) == len(bars)
    if found.rotated is not None:
        return 1 - rotated_iou(found.rotated, np.array(bars)).diagonal()
    if found.keypoints is not None:
        pairs = zip(found.keypoints[..., :2], bars, strict=True)
        return np.array([np.hypot(*(points - points_of(bar)).T).max() / bar[2] for points, bar in pairs])
    pairs = [(mask.to_array(), pixels_of(bar, size)) for mask, bar in zip(found.masks, bars, strict=True)]
    return np.array([1 - (one & other).sum() / (one | other).sum() for one, other in pairs])


ALLOWED = {"rotated": 0.1, "keypoints": 0.02, "masks": 0.1}


@EVERY_TASK
@pytest.mark.parametrize("tile", [None, 200])
@pytest.mark.parametrize("flips", [None, (), (H,)])
def test_every_view_puts_its_shape_back_on_the_object(finder, task, flips, tile):
    found = finder(task)(scene(BAR), channels="bgr", tile=tile, tta=flips is not None, flips=flips)
    assert errors(found, BAR).max() < ALLOWED[task]
    assert found.scores == pytest.approx([0.9])
    assert iou(found.boxes, rotated_hulls(np.array([BAR]))) > 0.9


@AREA_TASKS
@pytest.mark.parametrize("angle", [0.5, -1.2, np.pi / 2 - 0.004, 0])
def test_mirrored_views_agree_at_any_angle(finder, task, angle):
    bar = [*BAR[:4], angle]
    found = finder(task)(scene(bar), channels="bgr", tta=True, flips=(H, V))
    assert errors(found, bar).max() < ALLOWED[task]
    assert found.scores == pytest.approx([0.9])


def test_a_mirrored_view_that_kept_left_and_right_would_be_seen(finder):
    model = finder("keypoints")
    one_sided = replace(TASKS["keypoints"], own_skeleton=replace(model.info.task.skeleton, flips=(0, 1, 2)))
    model = replace(model, backend=replace(model.backend, task=one_sided))
    assert errors(model(scene(BAR), channels="bgr", tta=True, flips=(H,)), BAR) > 2 * ALLOWED["keypoints"]


@AREA_TASKS
@pytest.mark.parametrize("angle", [0.65, -0.65, 0.1])
@pytest.mark.parametrize("sees_whole", [True, False])
def test_the_pieces_of_a_slanted_object_become_one(finder, task, angle, sees_whole):
    bar = [*LONG_BAR[:4], angle]
    model = finder(task, sees_whole=sees_whole, angle=angle).with_options(size=(256, 256))
    found = model(scene(bar), channels="bgr", tile=128)
    assert errors(found, bar).max() < 0.15


@AREA_TASKS
@pytest.mark.parametrize("tile", [None, 128, 160])
def test_slanted_neighbours_stay_two(finder, task, tile):
    found = finder(task)(scene(*NEIGHBOURS), channels="bgr", tile=tile)
    assert errors(found, *NEIGHBOURS).max() < 0.2


@AREA_TASKS
def test_slanted_neighbours_of_which_each_window_sees_one_stay_two(finder, task):
    model = finder(task)
    whole, tile = (model.backend.detect(each, model.options)[0] for each in map(as_input, NEIGHBOURS))
    regions = [(0, 0, 320, 256), (0, 0, 300, 256)]
    assert len(merge([whole, tile], regions).scores) == 2
    assert len(merge([whole, whole], regions).scores) == 1


def as_input(bar):
    return letterbox(scene(bar), SIZE, (256, 320)).transpose(2, 0, 1)[None]


@EVERY_TASK
def test_voting_averages_the_shapes(finder, task):
    bar = [150, 120, 160, 90, 0.3]
    model = finder(task, error=3)
    plain, voted = (errors(model(scene(bar), channels="bgr", box_voting=on), bar) for on in (False, True))
    assert voted < 0.6 * plain


@EVERY_TASK
@pytest.mark.parametrize("options", [{}, {"tile": 128, "tta": True, "box_voting": True}, {"agnostic": True}])
def test_nothing_found_is_still_of_the_task(finder, task, options):
    found = finder(task)(scene(), channels="bgr", **options)
    assert found.task == TASKS[task]
    assert found.shapes.shape == {"rotated": (0, 5), "keypoints": (0, 3, 3), "masks": (0,)}[task]
    assert found.to_dicts() == []
    assert not found.draw(scene(), channels="bgr").any()


@EVERY_TASK
@pytest.mark.parametrize("tile", [None, 200])
def test_shapes_stay_with_their_objects_when_classes_are_chosen(finder, task, tile):
    other = [240, 190, 70, 20, -0.9]
    found = finder(task, labels=(0, 2, 1))(scene(BAR, other), channels="bgr", classes=2, tile=tile)
    assert errors(found, other).max() < 1.5 * ALLOWED[task]


@EVERY_TASK
@pytest.mark.parametrize(("agnostic", "labels"), [(None, [0]), (True, [0]), (False, [0, 1])])
def test_an_object_of_two_classes_keeps_its_shape(finder, task, agnostic, labels):
    found = finder(task, labels=(0, 1, 2))(scene(BAR, BAR), channels="bgr", agnostic=agnostic)
    assert found.labels.tolist() == labels
    assert errors(found, *[BAR] * len(labels)).max() < ALLOWED[task]


def test_agnostic_nms_goes_by_the_rotated_overlap(finder):
    found = finder("rotated", labels=(0, 1, 2))(scene(*NEIGHBOURS), channels="bgr", agnostic=True, nms=0.3)
    assert found.labels.tolist() == [0, 1]


@EVERY_TASK
def test_shapes_come_at_the_size_that_is_asked_for(finder, task):
    size = 3 * SIZE[0], 3 * SIZE[1]
    [found] = finder(task).search([scene(BAR)], sizes=[size])
    assert errors(found, [*np.multiply(BAR[:4], 3), BAR[4]], size=size).max() < ALLOWED[task]


def test_a_small_mask_in_a_huge_image_never_takes_the_images_size(finder):
    model = finder("masks")
    tracemalloc.start()
    [found] = model.search([scene([20, 20, 12, 6, 0.5])], sizes=[(16_000, 20_000)])
    [mask] = found.masks
    pixels, rings = mask.to_crop()[2], mask.to_polygons()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert pixels.sum() == mask.area == Polygons.pack([rings]).areas()[0] > 100_000
    assert peak < 30e6


@pytest.mark.parametrize("seed", range(20))
def test_a_masks_crop_is_that_of_its_array(seed):
    random = np.random.default_rng(seed)
    pixels = np.zeros((50, 70), bool)
    (top, bottom), (left, right) = (
        np.sort(random.integers(-20, side + 20, 2).clip(0, side)) for side in (50, 70)
    )
    pixels[top:bottom, left:right] = random.random((bottom - top, right - left)) < random.choice(
        [0.1, 0.9, 1]
    )
    mask = Mask.from_array(pixels)
    x, y, width, height = cv2.boundingRect(pixels.view(np.uint8))
    np.testing.assert_array_equal(mask.to_array(), pixels)
    assert mask.to_crop()[:2] == (x, y)
    np.testing.assert_array_equal(mask.to_crop()[2], pixels[y : y + height, x : x + width])
