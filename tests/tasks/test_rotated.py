import cv2
import numpy as np
import pytest
import torch

from detector.models import ARCHITECTURES, Grid, build_model
from detector.polygons import Polygons
from detector.standalone import (
    Found,
    RotatedGeometry,
    rotated_corners,
    rotated_from_corners,
    rotated_iou,
    suppress,
)
from detector.tasks.rotated import Rotated, are_rectangles, rectangles_around
from detector.tasks.rotated.branch import RotatedBranch, RotatedLoss, gaussian_overlap


def random_boxes(seed, count=60):
    """Half of them lie on a grid and at multiples of 45 degrees, so that edges coincide."""
    rng = np.random.default_rng(seed)
    boxes = rng.uniform((0, 0, 2, 2, -4), (40, 40, 40, 25, 4), (count, 5))
    boxes[::2] = np.ceil(boxes[::2] / (5, 5, 10, 10, np.pi / 4)) * (5, 5, 10, 10, np.pi / 4)
    return boxes


def iou_by_opencv(first, second):
    """A hair of jitter keeps OpenCV from coinciding edges, which it gets wrong."""
    one, other = (((x, y), (w, h), np.degrees(angle)) for x, y, w, h, angle in (first, second + 3e-4))
    shared = cv2.intersectConvexConvex(cv2.boxPoints(one), cv2.boxPoints(other))[0]
    return shared / (first[2] * first[3] + second[2] * second[3] - shared)


@pytest.mark.parametrize("seed", range(4))
def test_the_overlap_is_opencvs(seed):
    boxes = random_boxes(seed)
    expected = [[iou_by_opencv(first, second) for second in boxes] for first in boxes]
    np.testing.assert_allclose(rotated_iou(boxes, boxes), expected, atol=3e-3)
    np.testing.assert_allclose(rotated_iou(boxes, boxes).diagonal(), 1, atol=1e-9)


def test_with_a_crowd_the_overlap_is_the_share_inside():
    small, large = np.array([[20, 20, 4, 2, 1.0]]), np.array([[20, 20, 30, 30, 0.3]])
    assert rotated_iou(small, large, crowds=np.array([True])) == pytest.approx(1)


def test_the_angle_turns_the_longer_side_clockwise_from_the_x_axis():
    down_right = np.array([[(0, 1), (1, 0), (11, 10), (10, 11)]], float)
    np.testing.assert_allclose(rotated_from_corners(down_right), [[5.5, 5.5, 200**0.5, 2**0.5, np.pi / 4]])
    boxes = rotated_from_corners(rotated_corners(given := random_boxes(0)))
    assert (boxes[:, 2] >= boxes[:, 3] - 1e-9).all()
    assert (abs(boxes[:, 4]) <= np.pi / 2).all()
    np.testing.assert_allclose(rotated_iou(boxes, given).diagonal(), 1, atol=1e-9)


def test_a_polygon_becomes_its_least_rectangle():
    [corners] = rotated_corners(box := np.array([[30, 20, 24, 8, 0.4]]))
    dented = np.vstack([corners[:1], box[:, :2], corners[1:]])
    outlines = Polygons.pack([[corners], [dented], [[(0, 0), (9, 0), (14, 5), (5, 5)]]])
    assert are_rectangles(outlines).tolist() == [True, False, False]
    np.testing.assert_allclose(rectangles_around(outlines)[:2], box.repeat(2, axis=0), atol=1e-4)


def test_a_cut_box_keeps_its_angle_and_shrinks_to_what_is_left():
    boxes = np.array([[0, 50, 80, 10, 0.3], [50, 50, 20, 10, 1.0], [-50, 50, 20, 10, 0.5]])
    hulls, cut = Rotated().clipped(np.zeros((3, 4)), boxes, np.array([0, 0, 100, 100]))
    assert cut[0, 2:] == pytest.approx([40 + 5 * np.tan(0.3), 10, 0.3])
    assert cut[1] == pytest.approx(boxes[1])
    assert not hulls[2].any()


def test_nms_keeps_slanted_neighbours_whose_upright_boxes_coincide():
    shapes = np.array(
        [[50, 50, 80, 6, 0.78], [55, 45, 80, 6, 0.78], [50, 50, 79, 6, 0.79], [50, 50, 80, 6, -0.78]]
    )
    found = Found(
        np.zeros((4, 4)), np.array([0.9, 0.8, 0.7, 0.6]), np.zeros(4, int), shapes, RotatedGeometry()
    )
    assert suppress(found, 0.65).tolist() == [0, 1, 3]


def test_votes_from_both_sides_of_the_wrap_agree():
    votes = np.array([[0, 0, 20, 4, np.pi / 2 - 0.02], [0, 0, 20, 4, 0.02 - np.pi / 2]])
    mean = RotatedGeometry().mean(votes[:1], votes, np.zeros(2, int), np.full(2, 0.5))
    assert rotated_iou(mean, np.array([[0, 0, 4, 20, 0.0]])) == pytest.approx(1)


def loss_for(boxes, raw=None):
    grid = Grid.of((64, 64), (8,), torch.device("cpu"))
    raw = raw or (torch.zeros(1, 64, 6), torch.zeros(1, 64, 3))
    return RotatedLoss(raw, torch.tensor(boxes, dtype=torch.float32)[None], grid), grid


def test_the_gaussian_overlap_follows_the_exact_one():
    boxes = random_boxes(1, 200)
    near = boxes + np.random.default_rng(0).normal(0, (1, 1, 0.4, 0.4, 0.03), boxes.shape)
    overlap = gaussian_overlap(*(loss_for(each)[0].overlap.true for each in (boxes, near)))[0]
    assert np.abs(overlap.numpy() - rotated_iou(boxes, near).diagonal()).mean() < 0.05


def test_what_the_loss_asks_for_decodes_to_the_true_box_at_any_angle_and_for_squares():
    boxes = random_boxes(2, 64)
    boxes[::3, 3] = boxes[::3, 2]
    loss, grid = loss_for(boxes)
    upright = loss.box_targets(torch.zeros(1, 64, 5))[..., 1:]
    own = torch.stack([loss.stretch[..., 1], loss.grain[..., 0] - 1, loss.grain[..., 1]], dim=-1)
    branch = RotatedBranch(build_model(ARCHITECTURES["nano"]).head)
    _, decoded = branch.decode((upright.abs().log(), own), upright, grid)
    np.testing.assert_allclose(rotated_iou(decoded[0].numpy(), boxes).diagonal(), 1, atol=1e-4)


def test_one_box_written_in_two_ways_has_one_target():
    first, second = (loss_for([box])[0] for box in ([9, 9, 20, 4, 1.57], [9, 9, 4, 20, 1.57 - np.pi / 2]))
    torch.testing.assert_close(first.overlap.true, second.overlap.true, atol=1e-4, rtol=0)
    torch.testing.assert_close(first.grain, second.grain)
