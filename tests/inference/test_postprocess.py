import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from detector import standalone
from detector.boxes import to_centres
from detector.inference.postprocess import postprocess as in_torch
from detector.inference.postprocess import vote
from detector.models.grid import Grid, activate, encode, with_decoded_boxes
from detector.standalone import InferenceOptions


@pytest.fixture(params=["torch", "numpy"])
def postprocess(request):
    """A checkpoint's and an export's, which must do the same."""
    if request.param == "torch":
        return in_torch
    return lambda output, options: standalone.postprocess(
        [output.numpy()], options, standalone.Geometry(), options.size
    )


@pytest.mark.parametrize(
    ("multi_label", "expected"), [(False, [(0, 0.72), (1, 0.45)]), (True, [(0, 0.72), (1, 0.54)])]
)
def test_scores_nms_within_classes(postprocess, multi_label, expected):
    grid = Grid.of((64, 64), (8, 16, 32), torch.device("cpu"))
    box = torch.tensor([10.0, 20, 40, 20])
    probabilities = torch.full((len(grid.anchors), 3), 1e-4)
    probabilities[:4] = torch.tensor([[0.9, 0.8, 0.6], [0.9, 0.7, 0.1], [0.9, 0.1, 0.5], [0.9, 0.99, 0.1]])
    raw = torch.cat([encode(box, grid.anchors), probabilities.logit()], dim=1)
    raw[3, 2] = 1000  # A box of infinite width.
    found, nothing = (
        postprocess(
            with_decoded_boxes(activate(each), grid.anchors),
            InferenceOptions((64, 64), 0.3, 0.65, multi_label),
        )
        for each in (raw, raw - 50)
    )
    assert found.labels.tolist() == [label for label, _ in expected]
    assert found.scores.tolist() == pytest.approx([score for _, score in expected])
    assert found.boxes[0].tolist() == pytest.approx([-10, 10, 30, 30], abs=1e-3)
    assert nothing.boxes.shape == (0, 4)


def decoded(*rows):
    """From corner boxes with a score and one of two classes."""
    table = torch.tensor(rows, dtype=torch.float32)
    classes = torch.nn.functional.one_hot(table[:, 5].long(), 2)
    return torch.cat([to_centres(table[:, :4]), table[:, 4:5], classes], dim=1)


def test_only_close_boxes_of_its_class_vote_on_a_box_by_score_and_iou(postprocess):
    output = decoded(
        [0, 0, 100, 100, 0.9, 0],
        [0, 0, 100, 90, 0.5, 0],  # An IoU of 0.9, so it weighs half as much as the first.
        [0, 0, 100, 70, 0.8, 0],  # Suppressed, but too far off to vote.
        [0, 0, 100, 95, 0.7, 1],
        [200, 0, 200, 10, 0.6, 0],  # No area.
        [300, 0, 310, 10, 0, 0],  # No score.
    )
    plain, voted = (
        postprocess(output, InferenceOptions((64, 64), 0, 0.65, box_voting=each)) for each in (False, True)
    )
    expected = plain.boxes.copy()
    expected[0, 3] = (2 * 100 + 90) / 3
    np.testing.assert_allclose(voted.boxes, expected, atol=1e-4)
    assert voted.scores.tolist() == plain.scores.tolist()
    assert voted.labels.tolist() == [0, 1, 0, 0]
    assert postprocess(output, InferenceOptions((64, 64), 1, 0.65, box_voting=True)).boxes.shape == (0, 4)


def test_thousands_of_boxes_are_each_voted_on_by_their_own(postprocess):
    corners = 30.0 * np.indices((40, 40)).reshape(2, -1).T
    rows = [
        [x + shift, y, x + shift + 20, y + 20, score, 0]
        for x, y in corners
        for shift, score in [(0, 0.9), (1, 0.5)]
    ]
    plain, voted = (
        postprocess(decoded(*rows), InferenceOptions((64, 64), 0, 0.65, box_voting=each))
        for each in (False, True)
    )
    weight = 0.5 * 19 / 21
    shift = weight / (0.9 + weight)
    np.testing.assert_allclose(voted.boxes - plain.boxes, [[shift, 0, shift, 0]] * 1600, atol=1e-3)


def test_box_voting_has_no_matmul_for_tf32_to_round():
    boxes = torch.tensor([[1000.0, 1000, 1100, 1100], [1002, 1000, 1102, 1100]])
    with FlopCounterMode(display=False) as counter:  # It counts only matmuls and convolutions.
        voted = vote(torch.tensor([0]), boxes, torch.ones(2), torch.zeros(2))
    assert counter.get_total_flops() == 0
    assert voted[0, 0] == pytest.approx(1000.98, abs=0.01)
