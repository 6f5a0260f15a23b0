"""Rotated boxes, keypoints and masks in the files of CVAT, LabelMe, Label Studio and VIA, as those tools write them."""

import base64
import math
from xml.sax.saxutils import escape

import cv2
import numpy as np
import pytest

from detector.datasets import load_dataset
from detector.datasets.problems import Kind
from detector.errors import DataError
from tests.datasets.formats.test_tools import brushed
from tests.datasets.samples import HEIGHT, WIDTH, counts, cvat, labelme, pictures, region, write

RING = np.zeros((HEIGHT, WIDTH), np.bool_)
RING[20:24, 10:15] = True
RING[21:23, 11] = RING[23, 14] = False
TRIANGLE = [[10, 20], [20, 60], [50, 30]]
"""It runs anticlockwise, as a hole would."""
COS, SIN = math.cos(math.radians(30)), math.sin(math.radians(30))
TILTED = [
    [50 + x * COS - y * SIN, 40 + x * SIN + y * COS] for x, y in [(-20, -5), (20, -5), (20, 5), (-20, 5)]
]
"""40 by 10 pixels around 50, 40, and turned clockwise by 30 degrees."""


def in_cvat(shapes, labels=""):
    return {"annotations.xml": cvat("a", shapes=shapes).replace("</labels>", f"{labels}</labels>")}


def in_labelme(*shapes):
    return {"images/a.json": labelme("a", [*shapes])}


def in_labelstudio(*results):
    return {"project.json": [{"data": {"image": "a.jpg"}, "annotations": [{"result": results}]}]}


def in_via(**shape):
    return {"via.json": {"a": {"filename": "a.jpg", "regions": [{"shape_attributes": shape}]}}}


def drawn(shape_type, points, label="cat", **more):
    return {"label": label, "shape_type": shape_type, "points": points} | more


def percent(x, y):
    return {"x": 100 * x / WIDTH, "y": 100 * y / HEIGHT}


def png(pixels):
    return base64.b64encode(cv2.imencode(".png", pixels.astype(np.uint8))[1]).decode()


@pytest.fixture
def load(tmp_path):
    return lambda files, task: load_dataset(write(tmp_path, files | pictures("images", "a")), task=task)


def cat(kind, **value):
    return region(value | {kind: ["cat"]}, kind)


ROTATED = {
    "CVAT": in_cvat('<box label="cat" xtl="30" ytl="35" xbr="70" ybr="45" rotation="30"/>'),
    "CVAT, on its side": in_cvat('<box label="cat" xtl="45" ytl="20" xbr="55" ybr="60" rotation="300"/>'),
    "X-AnyLabeling": in_labelme(drawn("rotation", TILTED, direction=math.radians(30))),
    "Label Studio": in_labelstudio(
        cat("rectanglelabels", **percent(*TILTED[0]), width=40, height=12.5, rotation=30)
    ),
}
ELLIPSES = {
    "CVAT": in_cvat('<ellipse label="cat" cx="50" cy="40" rx="20" ry="5" rotation="30"/>'),
    "Label Studio": in_labelstudio(cat("ellipselabels", x=50, y=50, radiusX=20, radiusY=6.25, rotation=30)),
    "VIA": in_via(name="ellipse", cx=50, cy=40, rx=20, ry=5, theta=math.radians(30)),
}
CIRCLES = {
    "LabelMe": in_labelme(drawn("circle", [[50, 40], [56, 48]])),
    "VIA": in_via(name="circle", cx=50, cy=40, r=10),
}
POLYGONS = {
    "CVAT": in_cvat('<polygon label="cat" points="10,20;20,60;50,30"/>'),
    "LabelMe": in_labelme(drawn("polygon", TRIANGLE)),
    "Label Studio": in_labelstudio(cat("polygonlabels", points=[[*percent(*p).values()] for p in TRIANGLE])),
    "VIA": in_via(name="polygon", all_points_x=[10, 20, 50], all_points_y=[20, 60, 30]),
}
MASK = '<mask label="cat" left="10" top="20" width="{}" height="{}" rle="0, 6, 1, 4, 1, 7, 1"/>'
MASKS = {
    "CVAT": in_cvat(MASK.format(5, 4)),
    "CVAT, with short sides": in_cvat(MASK.format(4, 3)),
    "LabelMe": in_labelme(drawn("mask", [[10.0, 20.0], [14.0, 23.0]], mask=png(RING[20:24, 10:15]))),
    "Label Studio": in_labelstudio(cat("brushlabels", rle=brushed(255 * RING.astype(np.uint8), False))),
}
DAMAGED = {
    "does not add up": in_cvat(MASK.format(7, 7)),
    "expected a number": in_cvat(MASK.format(5, 4).replace("6,", "six,")),
    "no PNG": in_labelme(drawn("mask", [[10, 20], [14, 23]], mask="not a picture")),
    "3 x but 2 y": in_via(name="polygon", all_points_x=[10, 20, 50], all_points_y=[20, 60]),
}


def each(samples):
    return pytest.mark.parametrize("files", samples.values(), ids=[*samples])


@each(ROTATED)
def test_each_tools_rotation_gives_the_same_box(load, files):
    shapes = load(files, "rotated").splits["train"].objects(0).shapes
    np.testing.assert_allclose(shapes, [[50, 40, 40, 10, math.radians(30)]], atol=1e-6)


@each(ELLIPSES)
def test_an_ellipse_keeps_its_area_and_its_angle(load, files):
    outlines = load(files, "masks").splits["train"].outlines
    assert outlines.areas() == pytest.approx([math.pi * 20 * 5], rel=0.01)
    assert outlines.rasterize(HEIGHT, WIDTH)[0, 48, 64]


@each(CIRCLES)
def test_a_circle_has_its_radius(load, files):
    points = load(files, "masks").splits["train"].outlines.points
    np.testing.assert_allclose(np.linalg.norm(points - (50, 40), axis=1), 10)


@each(POLYGONS)
def test_a_polygon_is_a_part_whichever_way_it_was_drawn(load, files):
    dataset = load(files, "masks")
    np.testing.assert_allclose(dataset.splits["train"].outlines.points, TRIANGLE[::-1])
    assert Kind.BOX_FROM_POLYGON not in counts(dataset)


@each(MASKS)
def test_a_mask_keeps_every_pixel_and_its_hole(load, files):
    assert np.array_equal(load(files, "masks").splits["train"].outlines.rasterize(HEIGHT, WIDTH)[0], RING)


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_shape_is_refused_only_where_it_is_wanted(load, cause):
    assert len(load(DAMAGED[cause], "boxes").splits["train"].boxes) == 1
    with pytest.raises(DataError, match=cause):
        load(DAMAGED[cause], "masks")


SVG = (
    '<line data-type="edge" data-node-from="7" data-node-to="9"></line>'
    '<circle data-node-id="7" data-label-name="nose"></circle>'
    '<circle data-node-id="9" data-label-name="right_ear"></circle>'
)
SKELETON_LABELS = f"<label><name>pose</name><type>skeleton</type><svg>{escape(SVG)}</svg></label>" + "".join(
    f"<label><name>{name}</name><type>points</type><parent>pose</parent></label>"
    for name in ("nose", "left_ear", "right_ear")
)
SKELETON = """<skeleton label="pose" group_id="4">
    <points label="right_ear" outside="0" occluded="1" points="40,25"/>
    <points label="left_ear" outside="1" occluded="0" points="3,3"/>
    <points label="nose" outside="0" occluded="0" points="20,50"/></skeleton>"""
BOX = '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60" group_id="{}"/>'


def test_a_cvat_skeleton_belongs_to_the_box_of_its_group(load):
    dataset = load(in_cvat(SKELETON + BOX.format(3) + BOX.format(4), SKELETON_LABELS), "keypoints")
    index = dataset.splits["train"]
    assert index.keypoints.tolist() == [[[0, 0, 0]] * 3, [[20, 50, 2], [0, 0, 0], [40, 25, 1]]]
    assert index.skeleton.names == ("nose", "left_ear", "right_ear")
    assert index.skeleton.edges == ((0, 2),)
    assert dataset.classes == ("cat", "dog")
    assert dataset.problems == ()


@pytest.mark.parametrize("task", ["boxes", "keypoints"])
def test_a_file_of_skeletons_alone_gives_the_boxes_around_their_points(load, task):
    dataset = load(in_cvat(SKELETON, SKELETON_LABELS), task)
    assert dataset.splits["train"].boxes.tolist() == [[20, 25, 40, 50]]
    assert dataset.classes[dataset.splits["train"].labels[0]] == "pose"
    assert counts(dataset) == {Kind.BOX_FROM_POINTS: 1}


def test_a_skeleton_beside_boxes_adds_no_box_to_the_task_of_boxes(load):
    files = in_cvat(SKELETON + BOX.format(0), SKELETON_LABELS)
    assert len(load(files, "boxes").splits["train"].boxes) == 1
    assert len(load(files, "keypoints").splits["train"].boxes) == 2


def labelme_points(*points):
    boxes = (
        drawn("rectangle", [[50, 60], [10, 20]], group_id=1),
        drawn("rectangle", [[40, 8], [90, 72]], group_id=2),
    )
    return in_labelme(
        *(drawn("point", [[x, y]], name, group_id=group) for name, x, y, group in points), *boxes
    )


def labelstudio_points(*points):
    boxes = [
        cat("rectanglelabels", **percent(10, 20), width=40, height=50) | {"id": "1"},
        cat("rectanglelabels", **percent(40, 8), width=50, height=80) | {"id": "2"},
    ]
    regions = (
        region(
            percent(x, y) | {"width": 0.3, "keypointlabels": [name]},
            "keypointlabels",
            parentID=group and str(group),
        )
        for name, x, y, group in points
    )
    return in_labelstudio(*regions, *boxes)


@pytest.mark.parametrize("tool", [labelme_points, labelstudio_points])
def test_a_point_goes_to_its_group_or_else_to_the_one_box_that_holds_it(load, tool):
    dataset = load(tool(("nose", 45, 40, 2), ("nose", 20, 30, None), ("tail", 80, 30, 1)), "keypoints")
    index = dataset.splits["train"]
    assert index.skeleton.names == ("nose", "tail")
    np.testing.assert_allclose(index.keypoints, [[[20, 30, 2], [80, 30, 2]], [[45, 40, 2], [0, 0, 0]]])
    assert dataset.problems == ()


@pytest.mark.parametrize("tool", [labelme_points, labelstudio_points])
@pytest.mark.parametrize(
    ("stray", "reason"),
    [
        (("tail", 45, 40, None), "in 2 boxes"),
        (("tail", 2, 2, None), "in no boxes"),
        (("nose", 30, 30, None), "more than once"),
    ],
)
def test_a_point_is_never_given_to_a_box_by_a_guess(load, tool, stray, reason):
    dataset = load(tool(stray, ("nose", 20, 30, 1)), "keypoints")
    np.testing.assert_allclose(dataset.splits["train"].keypoints, [[[20, 30, 2]], [[0, 0, 0]]])
    [problem] = dataset.problems
    assert problem.kind is Kind.STRAY_POINT
    assert reason in problem.detail


def test_the_points_of_a_dropped_box_go_to_no_other(load):
    files = labelme_points(("nose", 45, 40, 1), ("tail", 80, 30, 2))
    files["images/a.json"]["shapes"][2]["label"] = ""
    assert load(files, "keypoints").splits["train"].skeleton.names == ("tail",)


@pytest.mark.parametrize("mark", [{"difficult": True}, {"flags": {"Occluded": True}}])
def test_a_labelme_point_may_be_hidden(load, mark):
    files = in_labelme(drawn("rectangle", [[10, 20], [50, 60]]), drawn("point", [[20, 30]], "nose", **mark))
    assert load(files, "keypoints").splits["train"].keypoints.tolist() == [[[20, 30, 1]]]
