"""Rotated boxes, keypoints and masks through the search and into the results, against drawn truth."""

import json
import tracemalloc
from dataclasses import dataclass, replace

import cv2
import numpy as np
import pytest
import supervision

from detector.boxes import iou, to_centres
from detector.datasets import ImageStore, Index, Record
from detector.inference.frames import Frame, Prediction
from detector.inference.inputs import Input
from detector.inference.torch_backend import TorchBackend
from detector.inference.tracking import Tracker
from detector.inference.writers import JsonWriter
from detector.inference.yolo_labels import YoloWriter
from detector.polygons import Polygons
from detector.reporting.preview import prediction_sheet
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
from tests.inference.samples import CLASSES, TASKS

H, V = "horizontal", "vertical"
SIZE = (240, 300)
BAR = [110, 90, 120, 24, 0.5]
LONG_BAR = [150, 120, 290, 16, 0.65]
NEIGHBOURS = [[140, 125, 110, 12, -0.8], [152, 137, 110, 12, -0.8]]
"""Their upright boxes have an IoU of 0.6."""
COLUMNS = {"rotated": (5,), "keypoints": (3, 3), "masks": (6,)}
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
    error: int = 0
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
        is_padding = (image == PADDING).all(axis=0)
        rows, shapes, planes = [], [], np.zeros((6, image.shape[1] // 2, image.shape[2] // 2))
        for channel, plane in enumerate(image * ~is_padding * (self.sees_whole or not is_padding.any())):
            if np.count_nonzero(plane > 127) < 20:
                continue
            points = cv2.convexHull(cv2.findNonZero(np.uint8(plane > 127))).reshape(-1, 2) + 0.5
            for error, score in ((self.error, 0.9), (-self.error, 0.89)):
                bar = np.add(self.rectangle(points), [error, 0, 0.5, 0.5, 0])
                box = np.hstack([points.min(axis=0) - 0.5, points.max(axis=0) + 0.5]) + [error, 0] * 2
                if self.task.name == "rotated":  # The weaker anchor has the other way to write the box.
                    [box] = rotated_hulls(bar[None])
                    shapes.append(bar if score == 0.9 else [*bar[[0, 1, 3, 2]], bar[4] + np.pi / 2])
                elif self.task.name == "keypoints":
                    shapes.append(np.column_stack([points_of(bar), np.ones(3)]))
                else:
                    shapes.append(np.eye(6)[len(rows)])
                    soft = cv2.blur(np.roll(plane, error, axis=1), (1 + 4 * self.error, 1))
                    planes[len(rows)] = cv2.resize(soft, None, fx=0.5, fy=0.5) / 32 - 4
                rows.append([*to_centres(box), score - channel / 10, *np.eye(3)[self.labels[channel]]])
        outputs = np.reshape(rows, (-1, 8)), np.reshape(shapes, (-1, *COLUMNS[self.task.name])), planes
        return [each.astype(np.float32) for each in outputs[: self.task.geometry.outputs]]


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


@pytest.mark.parametrize("seed", range(12))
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


def written(found, folder):
    """The rows of the JSON, and those of the YOLO text."""
    for writer in (JsonWriter(folder / "a.json"), YoloWriter(folder, CLASSES, overwrite=False)):
        writer.write(Prediction(Input("image", "a", "a", "a"), scene(), None, detections=found))
        writer.close()
    lines = (folder / "a.txt").read_text().splitlines()
    return json.loads((folder / "a.json").read_text()), [np.array(line.split(), float) for line in lines]


def test_rotated_boxes_are_written_with_their_angle_and_as_corners(finder, tmp_path):
    [row], [line] = written(finder("rotated", labels=(1,))(scene(BAR), channels="bgr"), tmp_path)
    assert row["name"] == CLASSES[1]
    assert row["rotated"] == pytest.approx(BAR, rel=0.08)
    assert line[0] == 1
    np.testing.assert_allclose(
        line[1:].reshape(4, 2) * SIZE[::-1], rotated_corners(np.array([BAR]))[0], atol=1.5
    )


def test_keypoints_are_written_after_their_box_and_unseen_ones_as_unlabelled(finder, tmp_path):
    found = finder("keypoints")(scene(BAR), channels="bgr")
    found.keypoints[0, 2, 2] = 0.25
    [row], [line] = written(found, tmp_path)
    np.testing.assert_allclose(np.reshape(row["keypoints"], (3, 3)), found.keypoints[0], atol=0.01)
    assert line[1:3] * SIZE[::-1] == pytest.approx(BAR[:2], abs=1)
    np.testing.assert_allclose(line[5:].reshape(3, 3)[:2, :2] * SIZE[::-1], points_of(BAR)[:2], atol=1.5)
    assert line[7::3].tolist() == [2, 2, 0]


def test_a_mask_is_written_to_the_pixel_with_its_hole(finder, tmp_path):
    found = finder("masks")(cv2.circle(scene(BAR), BAR[:2], 6, 0, cv2.FILLED), channels="bgr")
    pixels = found.masks[0].to_array()
    assert not pixels[BAR[1], BAR[0]]
    [row], [line] = written(found, tmp_path)
    assert Mask.from_rle(row["segmentation"]) == found.masks[0]
    np.testing.assert_array_equal(
        Polygons.pack([[line[1:].reshape(-1, 2) * SIZE[::-1]]]).rasterize(*SIZE)[0], pixels
    )


@EVERY_TASK
def test_nothing_found_is_written_and_converted(finder, tmp_path, task):
    found = finder(task)(scene(), channels="bgr")
    assert written(found, tmp_path) == ([], [])
    assert len(found.to_supervision()) == 0


def test_supervision_reads_rotated_boxes_and_keypoints(finder):
    rotated, points = (finder(task)(scene(BAR), channels="bgr") for task in ("rotated", "keypoints"))
    corners = rotated.to_supervision().data[supervision.config.ORIENTED_BOX_COORDINATES]
    np.testing.assert_allclose(corners, rotated_corners(np.array([BAR])), atol=1.5)
    converted = supervision.KeyPoints.from_detections(points.to_supervision())
    np.testing.assert_allclose(converted.xy, [points_of(BAR)], atol=1.5)


@pytest.mark.parametrize("is_old", [False, True])
def test_supervision_gets_masks_as_compactly_as_it_can(finder, monkeypatch, is_old):
    found = finder("masks")(scene(*NEIGHBOURS), channels="bgr")
    if is_old:
        monkeypatch.delattr(supervision, "CompactMask")
    masks = found.to_supervision().mask
    assert isinstance(masks, np.ndarray) == is_old
    np.testing.assert_array_equal(masks, [mask.to_array() for mask in found.masks])


@EVERY_TASK
def test_tracking_keeps_the_shapes_and_never_decodes_a_mask(finder, monkeypatch, task):
    found, tracker = finder(task)(scene(*NEIGHBOURS), channels="bgr"), Tracker([0.85] * 3)
    with monkeypatch.context() as patched:
        patched.delattr(Mask, "to_rle")
        for number in range(2):
            tracked = tracker.update(Frame(Input("video", "a", "a", "a"), scene(), number), found)
    assert tracked.track_ids.tolist() == [1]
    assert errors(tracked, NEIGHBOURS[0]).max() < 0.2


@EVERY_TASK
def test_a_sheet_of_predictions_shows_shapes_at_its_own_size(finder, tmp_path, task):
    cv2.imwrite(tmp_path / "a.png", scene())
    store = ImageStore(Index.from_records(CLASSES, [Record(tmp_path / "a.png", SIZE)]), SIZE)
    sheet = prediction_sheet(store, [finder(task)(scene(BAR), channels="bgr")])
    # On a long side, and inside its upright box.
    x, y = (points_of(BAR)[2] * sheet.shape[1] / SIZE[1]).astype(int)
    assert sheet[y - 2 : y + 3, x - 2 : x + 3].any()
    assert not sheet[y - 25 : y - 10, x : x + 15].any()
