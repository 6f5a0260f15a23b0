"""Rotated boxes, keypoints and masks in the files of COCO, YOLO, VOC and DOTA."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import arrays
from pycocotools import mask as rle
from pycocotools.coco import COCO

from detector.datasets import Dataset, Index, Record, load_dataset
from detector.datasets.checks import repeated_boxes
from detector.datasets.formats.seams import seamed, unseamed
from detector.datasets.problems import Kind
from detector.datasets.write import write_dataset
from detector.errors import DataError
from detector.polygons import Polygons, trace
from detector.standalone import rotated_corners
from detector.tasks import Skeleton
from tests.datasets.samples import HEIGHT, WIDTH, coco, counts, picture, write

ROTATED = (50, 40, 40, 10, math.radians(30))
"""Its right end is the lower one."""
CORNERS = rotated_corners(np.array([ROTATED]))[0]
TRIANGLE = [10, 20, 50, 30, 20, 60]
FACE = Skeleton.of(["nose", "left_ear", "right_ear"], [(0, 1), (0, 2)])
POINTS = [[30, 40, 2], [20, 25, 1], [0, 0, 0]]

PIXELS = np.zeros((HEIGHT, WIDTH), np.bool_)
"""A frame with an island in it, and another part."""
PIXELS[10:50, 10:50], PIXELS[20:40, 20:40], PIXELS[25:30, 25:35], PIXELS[60:70, 70:90] = 1, 0, 1, 1


@pytest.fixture
def load(tmp_path):
    return lambda files, task: load_dataset(write(tmp_path, {"images/a.jpg": picture()} | files), task=task)


def one_coco(category=None, **fields):
    document = coco("a")
    document["annotations"] = [document["annotations"][0] | fields]
    document["categories"][0] |= category or {}
    return {"result.json": document}


def one_yolo(rows, description=""):
    return {"data.yaml": f"train: images\nnames: [cat, dog]\n{description}", "labels/a.txt": rows}


def one_voc(shape):
    return {"Annotations/a.xml": f"<annotation><object><name>cat</name>{shape}</object></annotation>"}


def as_row(points, size=(1, 1)):
    return " ".join(map(str, (np.reshape(points, (-1, 2)) / size).ravel()))


def as_tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def coded(pixels):
    return {"size": [*pixels.shape], "counts": rle.encode(np.asfortranarray(pixels))["counts"].decode()}


def pixels_of(dataset):
    return dataset.splits["train"].outlines.rasterize(HEIGHT, WIDTH)


def written(tmp_path, to, classes=("cat",), skeleton=None, **fields):
    """Write one image's objects, and return the folder."""
    image = write(tmp_path, {"a.jpg": picture()}) / "a.jpg"
    boxes = fields.pop("boxes", None) or fields["outlines"].bounds()
    index = Index.from_records(
        classes, [Record(image, (HEIGHT, WIDTH), boxes, 0, **fields)], skeleton=skeleton
    )
    write_dataset(Dataset("", tmp_path, classes, {"train": index}), tmp_path / to, to, copy_images=True)
    return tmp_path / to


UPRIGHT = f"<bndbox>{as_tags(xmin=30, ymin=35, xmax=70, ymax=45)}</bndbox>"
ROTATED_FILES = {
    "roLabelImg": one_voc(f"<robndbox>{as_tags(cx=50, cy=40, w=40, h=10, angle=math.pi / 6)}</robndbox>"),
    "roLabelImg, tall": one_voc(
        f"<robndbox>{as_tags(cx=50, cy=40, w=10, h=40, angle=2 * math.pi / 3)}</robndbox>"
    ),
    "CVAT's VOC": one_voc(
        f"{UPRIGHT}<attributes><attribute>{as_tags(name='rotation', value=30)}</attribute></attributes>"
    ),
    "CVAT's COCO": one_coco(bbox=[30, 35, 40, 10], segmentation=[], attributes={"rotation": 30}),
    "COCO's polygon": one_coco(bbox=None, segmentation=[CORNERS.ravel().tolist()]),
    "YOLO": one_yolo(f"0 {as_row(CORNERS, (WIDTH, HEIGHT))}"),
    "DOTA": {"labelTxt/a.txt": f"imagesource:GoogleEarth\ngsd:0.1\n{as_row(CORNERS)} cat 0"},
    "DOTA, anticlockwise": {"labelTxt/a.txt": f"{as_row(CORNERS[::-1])} cat"},
}


@pytest.mark.parametrize("tool", ROTATED_FILES)
def test_each_tools_rotated_box_is_read_in_one_convention(load, tool):
    dataset = load(ROTATED_FILES[tool], "rotated")
    assert dataset.splits["train"].objects(0).shapes[0] == pytest.approx(ROTATED)
    assert dataset.problems == ()


@pytest.mark.parametrize("tool", ROTATED_FILES)
def test_for_boxes_it_is_its_upright_box_and_the_task_that_learns_it_is_named(load, tool):
    dataset = load(ROTATED_FILES[tool], "boxes")
    assert dataset.splits["train"].boxes[0] == pytest.approx([*CORNERS.min(axis=0), *CORNERS.max(axis=0)])
    assert dataset.splits["train"].outlines is None
    assert "task=rotated" in dataset.problems[0].kind.value + dataset.problems[0].detail


@pytest.mark.parametrize("to", ["coco", "yolo", "voc", "dota"])
def test_rotated_boxes_come_back_even_if_they_overhang(tmp_path, to):
    boxes = np.array([ROTATED, (5, 70, 30, 12, -1.2), (50, 40, 20, 8, 0)])
    out = written(tmp_path, to, outlines=Polygons.of_corners(rotated_corners(boxes)))
    found = load_dataset(out, task="rotated").splits["train"].objects(0).shapes
    assert found == pytest.approx(boxes, abs=1e-4)


def test_the_cars_of_rolabelimg_fill_their_rotated_boxes(real_data):
    """Turned the other way, the boxes of parked cars would cross their neighbours'."""
    index = load_dataset(real_data / "rotated-cars", splits=["val"], task="rotated").splits["val"]
    images = np.argsort(np.diff(index.offsets))[-10:].tolist()

    def shared(sign):
        boxes = (index.objects(i).shapes * (1, 1, 1, 1, sign) for i in images)
        masks = (Polygons.of_corners(rotated_corners(each)).rasterize(512, 640) for each in boxes)
        return sum(int((each.sum(axis=0) > 1).sum()) for each in masks)

    assert 2 * shared(1) < shared(-1)


@pytest.mark.parametrize("classes", [("small vehicle", "ship"), ("0", "1"), ("飞机",)])
def test_dota_keeps_names_and_difficulty_in_rows_of_ten_words(tmp_path, classes):
    out = written(tmp_path, "dota", classes, boxes=[[1, 2, 30, 40]] * 2, difficult=[True, False])
    dataset = load_dataset(out)
    assert (dataset.layout, dataset.classes) == ("DOTA", classes)
    assert dataset.splits["train"].difficult.tolist() == [True, False]
    assert len((out / "train/labelTxt/a.txt").read_text("utf-8").splitlines()[-1].split()) == 10


def test_dota_keeps_any_four_corners_and_says_that_it_fits_other_outlines(tmp_path, load):
    skewed, pentagon = [10, 10, 50, 15, 45, 40, 12, 30], [*CORNERS.ravel(), *CORNERS[[3, 0]].mean(axis=0)]
    dataset = load(
        one_yolo("\n".join(f"0 {as_row(each, (WIDTH, HEIGHT))}" for each in (skewed, pentagon))), "all"
    )
    [loss] = write_dataset(dataset, tmp_path / "out", "dota", copy_images=True)
    index = load_dataset(tmp_path / "out", task="all").splits["train"]
    assert "least rectangles: 1" in loss
    assert index.outlines.rings(0)[0].ravel().tolist() == skewed
    assert index.outlines.areas()[1] == pytest.approx(400, abs=0.01)


def test_of_two_editions_of_dotas_labels_one_must_be_chosen(tmp_path):
    row = f"{as_row(CORNERS)} ship 0\n"
    files = {"train/labelTxt-v1.0/labelTxt/a.txt": row, "train/labelTxt-v1.5/DOTA-v1.5_train/a.txt": 2 * row}
    write(tmp_path, files | {"train/images/a.jpg": picture()})
    with pytest.raises(DataError, match="train_ann="):
        load_dataset(tmp_path)
    assert (
        len(load_dataset(tmp_path, annotations={"train": "train/labelTxt-v1.5"}).splits["train"].boxes) == 2
    )


def test_dotas_splits_are_its_folders(tmp_path):
    files = {f"{split}/images/{split}.jpg": picture(split) for split in ("train", "val")}
    files |= {
        "train/labelTxt/train.txt": f"{as_row(CORNERS)} ship 0",
        "val/labelTxt/val.txt": f"{as_row(CORNERS)} plane 2",
    }
    dataset = load_dataset(write(tmp_path, files), task="rotated")
    assert dataset.classes == ("ship", "plane")
    assert dataset.splits["val"].path(0).name == "val.jpg"
    assert dataset.problems == ()


@pytest.mark.parametrize(
    "row", ["1 1 9 1 9 9 ship 0", "1 1 9 1 9 9 1 9", "1 1 9 1 9 9 1 9 5 5 ship 0", "1 1 9 1 9 x 1 9 ship 0"]
)
def test_a_wrong_row_of_dotas_is_refused_with_its_line(load, row):
    with pytest.raises(DataError, match=r"a\.txt, line 2"):
        load({"labelTxt/a.txt": f"{as_row(CORNERS)} cat 0\n{row}"}, "rotated")


RUNS = np.diff(
    np.flatnonzero(np.diff(PIXELS.T.ravel(), prepend=False)), prepend=0, append=PIXELS.size
).tolist()
MASK_FILES = {
    "compressed": one_coco(segmentation=coded(PIXELS)),
    "runs": one_coco(segmentation={"size": [HEIGHT, WIDTH], "counts": RUNS}),
    "runs with decimals": one_coco(segmentation={"size": [HEIGHT, WIDTH], "counts": [*map(float, RUNS)]}),
    "no box": one_coco(segmentation=coded(PIXELS), bbox=None),
    "NaN elsewhere": {
        "result.json": json.dumps(one_coco(segmentation=coded(PIXELS), area=math.nan)["result.json"])
    },
    "seams": one_yolo(f"0 {as_row(seamed(trace(PIXELS)), (WIDTH, HEIGHT))}"),
    "seams, all one way": one_yolo(
        f"0 {as_row(seamed(Polygons.pack([trace(PIXELS)]).clockwise().rings(0)), (WIDTH, HEIGHT))}"
    ),
}


@pytest.mark.parametrize("kind", MASK_FILES)
def test_a_mask_is_read_to_the_pixel_with_its_parts_and_holes(load, kind):
    dataset = load(MASK_FILES[kind], "masks")
    assert np.array_equal(pixels_of(dataset)[0], PIXELS)
    assert dataset.splits["train"].areas[0] == pytest.approx(PIXELS.sum())
    assert dataset.problems == ()


@pytest.mark.parametrize(
    "files",
    [
        one_coco(segmentation=[TRIANGLE]),
        one_coco(segmentation=TRIANGLE),
        one_coco(segmentation=[[20, 60], [50, 30], [10, 20]]),
        one_yolo(f"0 {as_row(TRIANGLE, (WIDTH, HEIGHT))}"),
        one_voc(f"<polygon>{as_tags(x1=10, y1=20, x2=50, y2=30, x3=20, y3=60)}</polygon>"),
        one_voc(f"{UPRIGHT}<polygon>{as_tags(x1=20, y1=60, x2=50, y2=30, x3=10, y3=20)}</polygon>"),
    ],
)
def test_a_polygon_runs_clockwise_however_it_is_written(load, files):
    assert load(files, "masks").splits["train"].outlines.ring_areas() == pytest.approx([750])


def test_cocos_parts_are_never_holes_and_its_stated_area_is_kept(load):
    files = one_coco(segmentation=[TRIANGLE, [60, 10, 60, 20, 70, 10]], area=123)
    index = load(files, "masks").splits["train"]
    assert index.outlines.ring_areas().tolist() == [750, 50]
    assert index.areas.tolist() == [123]


@pytest.mark.parametrize(
    "segmentation",
    [
        [[1, 2, 3, 4, 5]],
        [[1, 2, 3, 4]],
        [[1, 1, 2, 2, 3, 3]],
        [[1, 2, None, 4, 5, 9]],
        [[1, 2, 1e300, 4, 5, 9]],
        "text",
        7,
        {"size": [HEIGHT, WIDTH]},
        {"size": [HEIGHT, WIDTH], "counts": [5, 10**6]},
        coded(PIXELS.T),
    ],
    ids=range(10),
)
def test_a_malformed_outline_is_counted_and_its_box_kept(load, segmentation):
    dataset = load(one_coco(segmentation=segmentation), "masks")
    assert counts(dataset) == {Kind.BAD_OUTLINE: 1}
    assert dataset.splits["train"].outlines.counts().tolist() == [0]
    assert dataset.splits["train"].areas.tolist() == [1600]


@pytest.mark.parametrize("to", ["coco", "yolo"])
def test_masks_come_back_and_an_object_without_one_keeps_its_box(tmp_path, to):
    outlines = Polygons.pack([trace(PIXELS), [TRIANGLE], []])
    boxes = [*outlines.bounds()[:2].tolist(), [5, 5, 20, 30]]
    dataset = load_dataset(written(tmp_path, to, boxes=boxes, outlines=outlines), task="masks")
    assert dataset.splits["train"].outlines.areas() == pytest.approx(outlines.areas())
    assert np.array_equal(pixels_of(dataset)[0], PIXELS)
    assert dataset.splits["train"].boxes == pytest.approx(np.array(boxes))


def test_pycocotools_finds_the_pixels_that_were_written(tmp_path):
    steps = np.tri(HEIGHT, WIDTH, -30, np.bool_)
    outlines = Polygons.pack([trace(PIXELS), trace(steps), [TRIANGLE], [TRIANGLE]])
    out = written(tmp_path, "coco", outlines=outlines, crowd=[False, False, True, False])
    peer = COCO(out / "annotations/instances_train.json")
    annotations = peer.dataset["annotations"]
    assert [type(each["segmentation"]) for each in annotations] == [dict, dict, dict, list]
    assert [peer.annToRLE(each)["counts"] for each in annotations[:2]] == [
        coded(each)["counts"] for each in (PIXELS, steps)
    ]


@settings(max_examples=60)
@given(arrays(np.bool_, (7, 7)))
def test_any_mask_survives_its_seams(pixels):
    ring = seamed(rings).ravel().tolist() if (rings := trace(pixels)) else []
    assert np.array_equal(unseamed([ring]).rasterize(7, 7)[0], pixels)


NAMES = "kpt_names: {0: [nose, left_ear, right_ear]}\n"
POSE = "0 .3 .5 .4 .5 .3 .5 2 .2 .3125 1 0 0 0"
CATEGORY = {"keypoints": FACE.names, "skeleton": [[1, 2], [1, 3]]}


@pytest.mark.parametrize(
    "files",
    [
        one_coco(CATEGORY, keypoints=[30, 40, 2, 20, 25, 1, 7, 7, 0]),
        one_coco(CATEGORY | {"skeleton": [[0, 1], [0, 2]]}, keypoints=POINTS),
        one_yolo(POSE, f"kpt_shape: [3, 3]\n{NAMES}kpt_edges: [[0, 1], [0, 2]]"),
        one_yolo(POSE, f"{NAMES}kpt_edges: [[0, 1], [0, 2]]"),
    ],
)
def test_keypoints_are_read_with_their_names_visibility_and_skeleton(load, files):
    dataset = load(files, "keypoints")
    index = dataset.splits["train"]
    assert index.keypoints[0] == pytest.approx(np.array(POINTS))
    assert index.skeleton == FACE
    assert index.areas[0] == pytest.approx(0.53 * 1600)
    assert dataset.problems == ()


def test_yolos_points_without_visibility_are_unlabelled_at_zero_or_below(load):
    files = one_yolo("0 .3 .5 .4 .5 .3 .5 0 0 -1 -1\n1 .5 .5 .2 .2", "kpt_shape: [3, 2]\nflip_idx: [0, 2, 1]")
    index = load(files, "keypoints").splits["train"]
    assert index.keypoints[..., 2].tolist() == [[2, 0, 0], [0, 0, 0]]
    assert index.skeleton.flips == (0, 2, 1)


def test_classes_with_different_points_are_joined_by_name(load):
    document = coco("a")
    document["categories"][0] |= {"keypoints": ["nose", "tail"], "skeleton": [[1, 2]]}
    document["categories"][1] |= {"keypoints": ["paw", "nose"], "skeleton": [[1, 2]]}
    for annotation in document["annotations"]:
        annotation["keypoints"] = [1, 1, 2, 5, 5, 2]
    index = load({"result.json": document}, "keypoints").splits["train"]
    assert index.skeleton.names == ("nose", "tail", "paw")
    assert index.skeleton.edges == ((0, 1), (2, 0))
    assert index.keypoints[..., 0].tolist() == [[1, 5, 0], [5, 0, 1]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (one_coco(CATEGORY, keypoints=[1, 2, 2]), r"result\.json.*annotations\[0\].*3 numbers.*3 keypoints"),
        (one_coco(CATEGORY, keypoints=["a"] * 9), r"annotations\[0\].*not numbers"),
        (one_coco({"keypoints": ["a", "a"]}), r"result\.json.*'cat'.*one name"),
        (
            one_yolo(f"{POSE}\n{POSE} .1 .1 2", "kpt_shape: [3, 3]"),
            r"a\.txt, line 2.*12 numbers.*3 keypoints",
        ),
        (one_yolo(f"{POSE}\n{POSE}\n{POSE} .1 .1 2"), r"a\.txt, line 3.*12 numbers.*3 keypoints"),
        (one_yolo("0 .3 .5 .4 .5 30 40", "kpt_shape: [1, 2]"), r"a\.txt, line 1.*pixels"),
        (one_yolo(POSE, "kpt_shape: three"), r"data\.yaml.*kpt_shape"),
        (one_yolo(POSE, "kpt_shape: [1, 9]"), r"data\.yaml.*kpt_shape"),
        (one_yolo(POSE, "kpt_shape: [3, 3]\nflip_idx: [1, 0]"), r"data\.yaml.*flip_idx"),
        (one_yolo(POSE, "kpt_shape: [3, 3]\nkpt_names: [a]"), r"data\.yaml.*1 names for 3"),
    ],
)
def test_wrong_keypoints_are_refused_where_they_stand_but_do_not_stop_boxes(load, files, message):
    with pytest.raises(DataError, match=message):
        load(files, "keypoints")
    assert len(load(files, "boxes").splits["train"].boxes)


def test_a_keypoint_that_is_not_finite_is_counted_and_unlabelled(load):
    dataset = load(one_coco(CATEGORY, keypoints=[30, 40, 2, None, 25, 1, None, None, 0]), "keypoints")
    assert counts(dataset) == {Kind.BAD_KEYPOINT: 1}
    assert dataset.splits["train"].keypoints[0].tolist() == [[30, 40, 2], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    "skeleton", [FACE, Skeleton.of(3), Skeleton.of(["a", "b", "c"], flips=[1, 0, 2])], ids=str
)
@pytest.mark.parametrize("to", ["coco", "yolo"])
def test_keypoints_come_back_with_their_skeleton(tmp_path, to, skeleton):
    keypoints = np.array([POINTS, np.zeros((3, 3))])
    out = written(tmp_path, to, skeleton=skeleton, boxes=[[10, 20, 50, 60]] * 2, keypoints=keypoints)
    index = load_dataset(out, task="keypoints").splits["train"]
    assert index.keypoints == pytest.approx(keypoints)
    assert index.skeleton == skeleton


@pytest.mark.parametrize(("task", "boxes", "unread"), [("masks", 2, "person"), ("keypoints", 1, "instances")])
def test_the_task_chooses_between_cocos_own_files(load, task, boxes, unread):
    poses = one_coco(CATEGORY, keypoints=POINTS)["result.json"]
    files = {
        "annotations/instances_train2017.json": coco("a"),
        "annotations/person_keypoints_train2017.json": poses,
    }
    dataset = load(files, task)
    assert len(dataset.splits["train"].boxes) == boxes
    [problem] = dataset.problems
    assert f"annotations/{unread}" in problem.file.replace("\\", "/")


def test_shapes_are_scaled_with_a_resized_image(load):
    files = one_coco(CATEGORY, keypoints=POINTS, segmentation=[TRIANGLE])
    index = load(files | {"images/a.jpg": picture(size=(WIDTH // 2, HEIGHT // 2))}, "all").splits["train"]
    assert (2 * index.outlines.points).ravel().tolist() == TRIANGLE
    assert index.keypoints[0, 0].tolist() == [15, 20, 2]


@pytest.mark.parametrize(
    ("other", "repeats"), [(CORNERS * (1, -1) + (0, 80), 0), (np.roll(CORNERS, 1, axis=0), 1)]
)
def test_rotated_boxes_that_only_share_their_upright_box_are_no_duplicates(load, other, repeats):
    rows = "\n".join(f"{as_row(corners.round())} cat 0" for corners in (CORNERS, other))
    assert len(repeated_boxes(load({"labelTxt/a.txt": rows}, "all").splits)) == repeats


def test_a_correction_that_moves_no_box_still_corrects_the_shape(load):
    corrected = one_voc(f"<polygon>{as_tags(x1=10, y1=20, x2=50, y2=50, x3=20, y3=60)}</polygon>")[
        "Annotations/a.xml"
    ]
    dataset = load(one_yolo(f"0 {as_row(TRIANGLE, (WIDTH, HEIGHT))}") | {"images/a.xml": corrected}, "masks")
    assert dataset.splits["train"].outlines.areas().tolist() == [650]
    assert counts(dataset) == {Kind.CORRECTED_IMAGE: 1}


def test_cocos_real_masks_are_those_of_pycocotools(real_data):
    file = real_data / "coco/annotations/instances_val2017.json"
    index, peer = load_dataset(file, need_images=False, task="masks").splits["val"], COCO(file)
    assert index.outlines.areas()[~index.crowd] == pytest.approx(index.areas[~index.crowd], rel=0.01, abs=1)
    crowds = [rle.area(peer.annToRLE(each)) for each in peer.dataset["annotations"] if each["iscrowd"]]
    assert crowds
    assert sorted(index.outlines.areas()[index.crowd]) == sorted(crowds)
