"""Shapes on their way out: converted, turned, and as pre-labels."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from detector.datasets import Dataset, Index, Record, load_dataset
from detector.datasets.formats import FORMATS, WRITABLE
from detector.datasets.images.decode import read_image
from detector.datasets.unchanged import unchanged_prelabels
from detector.datasets.write import write_dataset
from detector.inference.frames import Prediction
from detector.inference.inputs import Input
from detector.inference.prelabels import DatasetWriter
from detector.polygons import Polygons, trace
from detector.standalone import rotated_corners, rotated_hulls
from detector.structures import Detections
from detector.tasks import Mask, Skeleton
from tests.datasets.samples import HEIGHT, WIDTH, picture, write

TOOLS = ["cvat", "labelme", "labelstudio"]
SIZE = HEIGHT, WIDTH
SKELETON = Skeleton.of(["nose", "left_ear", "right_ear"], [(0, 1), (0, 2)])
POSES = np.array(
    [[[20, 30, 2], [45, 25, 1], [30.5, 50, 2]], [[0, 0, 0], [45, 30, 2], [0, 0, 0]], [[0, 0, 0]] * 3]
)
POSE_BOXES = np.array([[10, 20, 50, 60], [12, 8, 90, 72], [1, 1, 9, 9]], float)
ROTATED = np.array(
    [[50, 40, 40, 10, angle] for angle in (-1.5, -0.9, -0.2, 0, 0.3, 1.2)] + [[6, 5, 30, 8, 0.7]]
)


def disc(x, y, radius):
    return cv2.circle(np.zeros(SIZE, np.uint8), (x, y), radius, 1, -1).astype(bool)


MASKS = np.array(
    [
        disc(30, 30, 20),
        disc(50, 40, 30) & ~disc(45, 40, 12) | disc(45, 40, 4),
        disc(0, 0, 15) | disc(99, 79, 15),
    ]
)
OUTLINES = Polygons.pack([*map(trace, MASKS), [[(10.5, 20), (50, 30.25), (20, 60)]], []])


def dataset_of(root, boxes, orientation=None, skeleton=None, **shapes):
    write(root, {"a.jpg": picture(orientation=orientation)})
    index = Index.from_records(["cat"], [Record(root / "a.jpg", SIZE, boxes, 0, **shapes)], skeleton=skeleton)
    return Dataset("", root, ("cat",), {"train": replace(index, apply_exif=np.array([not orientation]))})


def masked(root, **more):
    boxes = np.vstack([OUTLINES.bounds()[:-1], [1, 2, 30, 40]])
    return dataset_of(root, boxes, outlines=OUTLINES, **more)


def read_back(dataset, to, task):
    write_dataset(dataset, dataset.root / "out", to, copy_images=True)
    return load_dataset(dataset.root / "out", task=task).splits["train"]


@pytest.mark.parametrize("to", TOOLS)
def test_rotated_boxes_come_back(tmp_path, to):
    dataset = dataset_of(
        tmp_path, rotated_hulls(ROTATED), outlines=Polygons.of_corners(rotated_corners(ROTATED))
    )
    np.testing.assert_allclose(read_back(dataset, to, "rotated").objects(0).shapes, ROTATED, atol=1e-4)


@pytest.mark.parametrize("to", TOOLS)
def test_masks_come_back_with_their_holes_and_parts(tmp_path, to):
    dataset = masked(tmp_path)
    index = read_back(dataset, to, "masks")
    assert np.array_equal(index.outlines.rasterize(*SIZE), OUTLINES.rasterize(*SIZE))
    np.testing.assert_allclose(index.outlines.rings(3), OUTLINES.rings(3))
    np.testing.assert_allclose(index.boxes, dataset.splits["train"].boxes)


@pytest.mark.parametrize("to", TOOLS)
def test_a_mask_that_fills_its_box_stays_a_mask(tmp_path, to):
    outlines = Polygons.pack([trace(MASKS[0]), trace(np.ones((5, 8)), 2, 3)])
    index = read_back(dataset_of(tmp_path, outlines.bounds(), outlines=outlines), to, "masks")
    assert index.outlines.areas()[1] == pytest.approx(40)


@pytest.mark.parametrize("to", TOOLS)
def test_keypoints_come_back_with_their_names_and_visibility(tmp_path, to):
    index = read_back(dataset_of(tmp_path, POSE_BOXES, skeleton=SKELETON, keypoints=POSES), to, "keypoints")
    np.testing.assert_allclose(index.keypoints, POSES)
    np.testing.assert_allclose(index.boxes, POSE_BOXES)
    assert index.skeleton == (SKELETON if to == "cvat" else replace(SKELETON, edges=()))
    assert index.classes == ("cat",)


@pytest.mark.parametrize("to", TOOLS)
def test_an_object_keeps_both_its_mask_and_its_keypoints(tmp_path, to):
    poses = POSES[[0, 1, 0, 1, 0]]
    index = read_back(masked(tmp_path, skeleton=SKELETON, keypoints=poses), to, "all")
    np.testing.assert_allclose(index.keypoints, poses)
    np.testing.assert_allclose(index.outlines.areas(), OUTLINES.areas())
    assert load_dataset(tmp_path / "out", task="all").problems == ()


def test_label_studios_interface_has_a_control_for_every_region(tmp_path):
    read_back(masked(tmp_path, skeleton=SKELETON, keypoints=POSES[[0] * 5]), "labelstudio", "all")
    view = ElementTree.parse(tmp_path / "out/label_config.xml").getroot()
    offered = {(each.get("name"), each.tag.lower(), label.get("value")) for each in view for label in each}
    [task] = json.loads((tmp_path / "out/tasks.json").read_text())
    regions = task["annotations"][0]["result"]
    assert {(each["from_name"], each["type"], *each["value"][each["type"]]) for each in regions} == offered


@pytest.mark.parametrize("orientation", range(2, 9))
def test_shapes_turn_with_an_image_that_was_labelled_as_stored(tmp_path, orientation):
    dataset = masked(
        tmp_path, orientation=orientation, skeleton=SKELETON, keypoints=POSES[[0] * 5] + (0.25, 0.25, 0)
    )
    index = read_back(dataset, "labelme", "all")

    def turned(pixels):
        pixels = pixels.T if orientation >= 5 else pixels
        return pixels[
            :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1
        ]

    assert index.sizes[0].tolist() == [*read_image(index.path(0)).shape[:2]]
    assert np.array_equal(index.outlines.rasterize(*index.sizes[0])[:3], [*map(turned, MASKS)])
    ear = "right_ear" if orientation in (2, 4, 5, 7) else "left_ear"
    x, y, _ = index.keypoints[0, index.skeleton.names.index(ear)].astype(int)
    assert turned(disc(45, 25, 0))[y, x]


@pytest.mark.parametrize(
    ("to", "lost"),
    [
        ("coco", []),
        ("cvat", ["flip_idx=0,1,2"]),
        ("labelme", ["lines between", "flip_idx=0,1,2"]),
        (
            "voc",
            [
                "polygons and masks. Objects written without them: 4",
                "keypoints. Objects written without them: 5",
            ],
        ),
        ("yolo", ["masks beside keypoints. Objects written without them: 4"]),
    ],
)
def test_what_a_format_cannot_hold_is_said(tmp_path, to, lost):
    dataset = masked(tmp_path, skeleton=replace(SKELETON, flips=(0, 1, 2)), keypoints=POSES[[0] * 5])
    losses = write_dataset(dataset, tmp_path / "out", to, copy_images=False)
    assert [fact in line for fact, line in zip(lost, losses, strict=True)] == [True] * len(lost)


def test_convert_carries_shapes_from_one_tool_to_another(cli, tmp_path):
    write_dataset(masked(tmp_path), tmp_path / "in", "cvat", copy_images=True)
    assert cli("convert", tmp_path / "in", tmp_path / "out", "--to", "labelstudio").returncode == 0
    areas = load_dataset(tmp_path / "out", task="masks").splits["train"].outlines.areas()
    np.testing.assert_allclose(areas, OUTLINES.areas())


def detections(task):
    shapes = {
        "rotated": {"boxes": rotated_hulls(ROTATED[:6]), "rotated": ROTATED[:6]},
        "keypoints": {"boxes": POSE_BOXES, "keypoints": POSES * (1, 1, 0.5), "skeleton": SKELETON},
        "masks": {"boxes": POSE_BOXES, "masks": np.fromiter(map(Mask.from_array, MASKS), object)},
    }[task]
    count = len(shapes["boxes"])
    return Detections(scores=np.full(count, 0.9), labels=np.zeros(count, int), **shapes)


def prelabelled(root, to, task, found=None):
    found = found or detections(task)
    source = Input("image", str(write(root, {"a.jpg": picture()}) / "a.jpg"), "a", "photos")
    writer = DatasetWriter(root / "round", to, ["cat"], [source], found.task)
    writer.write(
        Prediction(source=source, number=None, image=np.zeros((*SIZE, 3), np.uint8), detections=found)
    )
    writer.finish()
    return load_dataset(root / "round", task=task).splits["train"]


def test_an_empty_mask_makes_no_label_and_a_box_among_outlines_is_reported(tmp_path):
    found = detections("masks")
    found.masks[0] = Mask.from_array(np.zeros(SIZE, bool))
    assert len(prelabelled(tmp_path, "yolo", "masks", found).boxes) == len(found) - 1
    mixed = dataset_of(tmp_path, POSE_BOXES[:2], outlines=[[], trace(MASKS[1])])
    [loss] = write_dataset(mixed, tmp_path / "mixed", "yolo", copy_images=False)
    assert "Ultralytics" in loss


def corrected(index):
    """Return it with one shape changed, and every box as it was."""
    if index.keypoints is not None:
        return replace(index, keypoints=np.add(index.keypoints, (3, 0, 0)))
    (x1, _, x2, _), rings = index.boxes[1], [index.outlines.rings(i) for i in range(len(index.boxes))]
    rings[1] = [ring * (-1, 1) + (x1 + x2, 0) for ring in rings[1]]
    return replace(index, outlines=Polygons.pack(rings))


@pytest.mark.parametrize(("to", "task"), [(to, task) for to in WRITABLE for task in FORMATS[to].shapes])
def test_a_prelabel_is_unchanged_until_its_shape_is_corrected(tmp_path, to, task):
    index = prelabelled(tmp_path, to, task)
    assert index.task.labelled(index).any()
    assert unchanged_prelabels(index).all()
    assert unchanged_prelabels(load_dataset(tmp_path / "round").splits["train"]).all()
    assert not unchanged_prelabels(corrected(index)).any()


@pytest.mark.parametrize("to", TOOLS)
def test_predicted_masks_are_pixels_for_a_brush_and_else_polygons_of_few_points(tmp_path, to):
    outlines = prelabelled(tmp_path, to, "masks").outlines
    pixels = outlines.rasterize(*SIZE)
    overlaps = (pixels & MASKS).sum(axis=(1, 2)) / (pixels | MASKS).sum(axis=(1, 2))
    assert overlaps.min() >= (0.9 if to == "labelme" else 1)
    assert (outlines.counts()[0] < OUTLINES.counts()[0] / 2) == (to == "labelme")
